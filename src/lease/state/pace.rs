//! What the API's throttles have taught. `admission::pace` does the learning.

use serde::{Deserialize, Serialize};

use super::merge::{is_default, take_if_unchanged};
use crate::lease::clock::Millis;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Pacing {
    pub(crate) pace: Option<Pace>,
    #[serde(rename = "chance")]
    pub(crate) background: Option<BackgroundThrottles>,
    /// Kept from a throttle until the API accepts a call again, which is often in another invocation.
    pub(crate) burst: Option<Burst>,
}

/// How fast calls may start. Its rates are in calls a second.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Pace {
    pub(crate) per_second: f64,
    /// The pace at which it was last throttled, if it had kept near that pace for a while.
    pub(crate) ceiling: Option<f64>,
    /// The API has been seen to count in windows of many seconds.
    pub(crate) has_long_window: bool,
    /// With the wait that the API asked for.
    pub(crate) throttled_at: Millis,
    /// A rate that the API has been seen to take, so its limit was no lower.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) floor: Option<f64>,
    /// The latest cuts that were made below the floor, where no limit explains a throttle.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) early_cuts: u32,
    /// The wait that the API asked for at the last cut.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) wait: Millis,
    #[serde(rename = "dip", default, skip_serializing_if = "is_default")]
    pub(crate) probe_down: Option<ProbeDown>,
    /// The calls of the last burst that ended in a long wait.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) last_burst: usize,
    /// The long refusals that are still to be taken for outages, and not for the ends of windows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) expected_outages: u32,
    /// The most tasks in a call, after the API has taken only a part of one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) batch_size: Option<usize>,
}

/// A time at a pace well below any limit, which shows how many calls are throttled whatever the pace.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ProbeDown {
    /// How many calls it lasts.
    pub(crate) length: f64,
    /// The pace after it.
    pub(crate) back_to: f64,
    pub(crate) calls: f64,
    pub(crate) throttles: f64,
}

/// The throttles that come whatever the pace, as counted while probing down.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct BackgroundThrottles {
    pub(crate) calls: f64,
    pub(crate) throttles: f64,
    /// How many more throttles there have lately been than the background rate explains.
    pub(crate) excess: f64,
}

/// The calls that the API took in a row, up to a throttle.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Burst {
    pub(crate) began: Millis,
    pub(crate) ended: Millis,
    pub(crate) calls: usize,
    /// Its first calls may be missing: an earlier holder made them, or a random throttle came after them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_partial: bool,
}

impl Pacing {
    pub(super) fn throttled_at(&self) -> Option<Millis> {
        self.pace.as_ref().map(|pace| pace.throttled_at)
    }

    /// The pace changes with every success, so the side that has met the later throttle wins.
    pub(super) fn merge(&mut self, base: &Self, theirs: &Self) {
        take_if_unchanged(&mut self.burst, &base.burst, &theirs.burst);
        let [own, known, their] = [&*self, base, theirs].map(Self::throttled_at);
        let was_forgotten = their.is_none() && own == known;
        if was_forgotten || (their != known && their > own) {
            self.pace.clone_from(&theirs.pace);
            self.background = theirs.background;
        }
    }
}

impl Pace {
    /// The lowest rate that can be set.
    const SLOWEST_STORED: f64 = 0.0001;

    /// A pace that has forgotten its cuts. It keeps what is known of the API's windows, outages and batches.
    pub(crate) fn afresh(&self, per_second: f64) -> Self {
        let Self { throttled_at, last_burst, expected_outages, batch_size, .. } = *self;
        Self { per_second, throttled_at, last_burst, expected_outages, batch_size, ..Self::default() }
    }

    pub(super) fn is_possible(&self) -> bool {
        [Some(self.per_second), self.ceiling, self.floor].into_iter().flatten().all(|it| it >= Self::SLOWEST_STORED)
    }
}
