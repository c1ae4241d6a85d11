//! A rate limiter that keeps all workers' visits to one activity's jobs within AWS's quotas. This is stored data.
//!
//! It is an item of its own because a write is billed by the item's size, and the index can be large.

use serde::{Deserialize, Serialize};

use crate::lease::Millis;
use crate::lease::stored::{Edited, Stored};
use crate::model::Arn;

/// Where it is smallest, the quota for DescribeExecution is a burst of 250 and then 10 a second. All of a worker's
/// sweeps and wake-ups take under a third of both: this many in a burst, and one for each `DESCRIBE_GAP` after it.
const DESCRIBE_BURST: usize = 80;
const DESCRIBE_GAP: Millis = 375;
pub(super) const SHORTEST_SWEEP_GAP: Millis = 5_000;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(super) struct Visits {
    revision: u64,
    /// When the token bucket will be full again.
    refilled_at: Millis,
    /// No sweep begins before this.
    pub(super) next_sweep: Millis,
    /// The random id of the last sweep, by which a worker recognises its own claim.
    pub(super) swept_by: String,
    /// The last job whose execution a sweep read. The next sweep continues after it.
    pub(super) swept_to: String,
}

/// One activity's part of the quota.
#[derive(Clone, Copy)]
pub(super) struct QuotaShare {
    pub(super) burst: usize,
    pub(super) gap: Millis,
}

impl QuotaShare {
    pub(super) fn among(activities: usize) -> Self {
        Self { burst: (DESCRIBE_BURST / activities).max(1), gap: DESCRIBE_GAP * activities as Millis }
    }
}

impl Visits {
    pub(super) fn id(activity: &Arn) -> String {
        format!("visits:{activity}")
    }

    /// Takes quota for up to `wanted` DescribeExecution calls, and returns how many it got.
    pub(super) fn take(&mut self, wanted: usize, share: QuotaShare, now: Millis) -> usize {
        let used = self.refilled_at.saturating_sub(now).div_ceil(share.gap) as usize;
        let taken = wanted.min(share.burst.saturating_sub(used));
        if taken > 0 {
            self.refilled_at = self.refilled_at.max(now) + taken as Millis * share.gap;
        }
        taken
    }
}

impl Stored for Visits {
    const REPAIR: &str = "delete it";
}

impl Edited for Visits {
    fn revision(&self) -> u64 {
        self.revision
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lease::stored;

    #[test]
    fn the_stored_item_opens_whole() {
        stored::assert_opens_whole::<Visits>(include_str!("../../tests/stored/visits-1.json"));
    }
}
