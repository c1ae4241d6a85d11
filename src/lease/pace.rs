//! What a vendor's throttles have taught. This is stored data. `admission::pace` does the learning.

use serde::{Deserialize, Serialize};

use super::Millis;

/// How fast calls may start. Its rates are in calls a second.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Pace {
    pub(crate) per_second: f64,
    /// The pace at which it was last throttled, if it had kept near that pace for a while.
    pub(crate) ceiling: Option<f64>,
    /// The vendor has been seen to count in windows of many seconds.
    pub(crate) has_long_window: bool,
    /// With the wait that the vendor asked for.
    pub(crate) throttled_at: Millis,
    /// A rate that the vendor has been seen to take, so its limit was no lower.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) floor: Option<f64>,
    /// The latest cuts that were made below the floor, where no limit explains a throttle.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) early_cuts: u32,
    /// The wait that the vendor asked for at the last cut.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) wait: Millis,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) dip: Option<Dip>,
    /// The calls of the last burst that ended in a long wait.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) last_burst: usize,
    /// The long refusals that are still to be taken for outages, and not for the ends of windows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) expected_outages: u32,
    /// The most tasks in a call, after the vendor has taken only a part of one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) batch_size: Option<usize>,
}

/// A spell at a pace well below any limit, which shows how many calls are throttled whatever the pace.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Dip {
    /// How many calls it lasts.
    pub(crate) length: f64,
    /// The pace after it.
    pub(crate) back_to: f64,
    pub(crate) calls: f64,
    pub(crate) throttles: f64,
}

/// The throttles that come whatever the pace, as the dips have counted them.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Chance {
    pub(crate) calls: f64,
    pub(crate) throttles: f64,
    /// How many more throttles there have lately been than chance explains.
    pub(crate) excess: f64,
}

/// The calls that the vendor took in a row, up to a throttle.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Burst {
    pub(crate) began: Millis,
    pub(crate) ended: Millis,
    pub(crate) calls: usize,
    /// Its first calls may be missing: an earlier holder made them, or a throttle by chance came after them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_partial: bool,
}

impl Pace {
    /// The lowest rate that can be set.
    const SLOWEST_STORED: f64 = 0.0001;

    /// A pace that has forgotten its cuts. It keeps what is known of the vendor's windows, outages and batches.
    pub(crate) fn afresh(&self, per_second: f64) -> Self {
        let Self { throttled_at, last_burst, expected_outages, batch_size, .. } = *self;
        Self { per_second, throttled_at, last_burst, expected_outages, batch_size, ..Self::default() }
    }

    pub(super) fn is_possible(&self) -> bool {
        [Some(self.per_second), self.ceiling, self.floor].into_iter().flatten().all(|it| it >= Self::SLOWEST_STORED)
    }
}

/// What says nothing is left out, since a write is billed by its size.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
