//! What the API's rejections have taught. `admission::pace` does the learning.

use serde::{Deserialize, Serialize};

use super::merge::{is_default, take_if_unchanged};
use crate::lease::clock::Millis;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Pacing {
    pub(crate) pace: Option<Pace>,
    #[serde(rename = "chance")]
    pub(crate) background: Option<Background>,
    pub(crate) window: Option<Window>,
    /// The pace before the failures of retries cut it. It comes back if their inputs turn out to be bad.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) before_retries: Option<f64>,
}

/// How fast calls may start. Its rates are in calls a second.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(from = "StoredPace", into = "StoredPace")]
pub(crate) struct Pace {
    pub(crate) per_second: f64,
    pub(crate) phase: Phase,
    /// The last cut, with the wait that the API asked for.
    pub(crate) throttled_at: Millis,
    pub(crate) wait: Millis,
    /// The API has been seen to count in windows of many seconds.
    pub(crate) has_long_window: bool,
    pub(crate) cycle: Option<Cycle>,
    /// The calls of the cycle after which the pace was lowered. With a long window, that is the API's quota.
    pub(crate) last_burst: usize,
    /// The most tasks in a call, after the API has taken only a part of one.
    pub(crate) batch_size: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    /// No limit is known, so the pace doubles each second. The API has been seen to accept the rate `from`.
    SlowStart { from: f64 },
    /// The pace stays just below the limit.
    Cruise { calls_left: f64 },
    /// The pace grows `from` where it cruised, slowly at first, in case the limit has risen.
    ProbeUp { from: f64 },
    /// The pace stays well below any limit, which shows how many calls are rejected at random.
    ProbeDown(ProbeDown),
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ProbeDown {
    /// How many calls it lasts.
    pub(crate) length: f64,
    /// The pace after it, if the rejections turn out to be random.
    pub(crate) back_to: f64,
    pub(crate) calls: f64,
    #[serde(rename = "throttles")]
    pub(crate) rejections: f64,
}

/// The rejections that come whatever the pace, as counted while probing down.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Background {
    pub(crate) calls: f64,
    #[serde(rename = "throttles")]
    pub(crate) rejections: f64,
    /// How many more there have lately been than their normal share explains.
    pub(crate) excess: f64,
}

/// The calls that have succeeded since the API last came back from accepting none.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Cycle {
    pub(crate) began: Millis,
    pub(crate) last_success: Millis,
    pub(crate) calls: usize,
}

/// How many calls may run at once.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Window {
    pub(crate) calls: usize,
    /// How many have to succeed before it may grow.
    pub(crate) hold: usize,
    pub(crate) cause: WindowCause,
    pub(crate) rejected_at: Millis,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WindowCause {
    Cap(Cap),
    /// The API got slow, and a call timed out `after` this long.
    Timeouts {
        after: Millis,
    },
}

/// The API rejects a call while this many are running.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Cap {
    pub(crate) calls: usize,
    /// How long the last such rejection took.
    pub(crate) rejected_after: Millis,
    /// How often a larger window has met the same cap.
    pub(crate) failed_tries: u32,
}

/// A pace as its attribute has it. Every release can read this form, in which the phase follows from what is present.
#[derive(Deserialize, Serialize)]
pub(super) struct StoredPace {
    pub(super) per_second: f64,
    /// A rate near the limit, if one is known.
    pub(super) ceiling: Option<f64>,
    pub(super) has_long_window: bool,
    pub(super) throttled_at: Millis,
    /// A rate that the API has been seen to take.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) floor: Option<f64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) cruise: Option<f64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) dip: Option<ProbeDown>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) wait: Millis,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) cycle: Option<Cycle>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) last_burst: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) batch_size: Option<usize>,
}

impl Default for Phase {
    fn default() -> Self {
        Self::SlowStart { from: 0.0 }
    }
}

impl Pacing {
    pub(super) fn throttled_at(&self) -> Option<Millis> {
        self.pace.as_ref().map(|pace| pace.throttled_at)
    }

    /// The pace changes with every call, so the side that has met the later rejection wins.
    pub(super) fn merge(&mut self, base: &Self, theirs: &Self) {
        take_if_unchanged(&mut self.window, &base.window, &theirs.window);
        let [own, known, their] = [&*self, base, theirs].map(Self::throttled_at);
        let was_forgotten = their.is_none() && own == known;
        if was_forgotten || (their != known && their > own) {
            self.pace.clone_from(&theirs.pace);
            self.background = theirs.background;
            self.before_retries = theirs.before_retries;
        }
    }

    /// The attribute whose value no worker could have written, if there is one.
    pub(super) fn impossible_attribute(&self) -> Option<&'static str> {
        let is_too_slow = self.pace.as_ref().is_some_and(|pace| pace.per_second < Pace::SLOWEST_STORED);
        let is_shut = self.window.is_some_and(|window| window.calls == 0);
        is_too_slow.then_some("pace").or(is_shut.then_some("window"))
    }
}

impl Pace {
    /// The lowest rate that can be set.
    const SLOWEST_STORED: f64 = 0.0001;
    /// A long window hides a pace that is too fast, and then refuses calls for about this long. A longer wait is about a
    /// quota, which no pace avoids.
    const MOST_SECONDS_LOST: f64 = 30.0;

    pub(crate) fn slow_down_to(&mut self, per_second: f64) {
        if per_second < self.per_second {
            self.per_second = per_second;
            self.phase = Phase::ProbeUp { from: per_second };
        }
    }

    /// How long the queue stands still when this pace passes the limit.
    pub(crate) fn seconds_lost_to_rejection(&self) -> f64 {
        if self.has_long_window {
            Self::MOST_SECONDS_LOST
        } else {
            Self::MOST_SECONDS_LOST.min(self.wait as f64 / 1_000.0)
        }
    }
}

impl Window {
    /// For the log and `status`.
    pub(crate) fn explain(self) -> String {
        let why = match self.cause {
            WindowCause::Cap(Cap { calls, .. }) => format!("the API seems to take only {calls} at once"),
            WindowCause::Timeouts { .. } => {
                "calls were slow to fail while more were running, as if they had timed out".to_owned()
            }
        };
        format!("at most {} at a time, because {why}", self.calls)
    }
}

impl From<Pace> for StoredPace {
    fn from(pace: Pace) -> Self {
        let Pace { per_second, phase, throttled_at, wait, has_long_window, cycle, last_burst, batch_size } = pace;
        let (ceiling, floor, cruise, dip) = match phase {
            Phase::SlowStart { from } => (None, (from >= Pace::SLOWEST_STORED).then_some(from), None, None),
            Phase::Cruise { calls_left } => (Some(per_second), None, Some(calls_left), None),
            Phase::ProbeUp { from } => (Some(from), None, None, None),
            Phase::ProbeDown(probe) => (Some(probe.back_to), None, None, Some(probe)),
        };
        Self {
            per_second,
            ceiling,
            has_long_window,
            throttled_at,
            floor,
            cruise,
            dip,
            wait,
            cycle,
            last_burst,
            batch_size,
        }
    }
}

impl From<StoredPace> for Pace {
    fn from(stored: StoredPace) -> Self {
        let StoredPace { per_second, has_long_window, throttled_at, wait, cycle, last_burst, batch_size, .. } = stored;
        let phase = match stored {
            StoredPace { dip: Some(probe), .. } => {
                Phase::ProbeDown(ProbeDown { back_to: probe.back_to.max(per_second), ..probe })
            }
            StoredPace { cruise: Some(calls_left), .. } => Phase::Cruise { calls_left },
            StoredPace { ceiling: Some(from), .. } => {
                Phase::ProbeUp { from: from.min(per_second).max(Self::SLOWEST_STORED) }
            }
            StoredPace { floor, .. } => Phase::SlowStart { from: floor.unwrap_or(0.0) },
        };
        Self { per_second, phase, throttled_at, wait, has_long_window, cycle, last_burst, batch_size }
    }
}
