//! How fast an activity with groups takes tasks that it can't start yet, and when it has seen enough of them.
//!
//! Step Functions shows a task only once a worker has taken it. So the worker *claims ahead*, to find the other groups
//! behind a large one, and requeues the surplus. Each requeue costs money and some of the account's quota.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::before;

/// Between two claims that no start makes up for. That is 90 a second, of the 300 that the smallest quotas refill.
const CLAIM_GAP: Duration = Duration::from_millis(11);
/// An activity that has claimed ahead this lately shares that quota.
const LATELY: Duration = Duration::from_secs(1);
/// A task waits for a minute at most. So a new lane would be requeued if more lanes are ahead of it than have been
/// served in somewhat less than that.
const RECENT: Duration = Duration::from_secs(45);
/// So many lanes may wait however slow the work is. With fewer, a few large groups would hide all the others.
pub(super) const FEW_LANES: usize = 32;
/// No more lanes than this can wait, so there is no use in counting further.
const MOST_RECENT_CALLS: usize = 500;

pub(super) struct ClaimQuota {
    pub(super) next_claim: Instant,
    /// When each of the latest calls got its slots, newest first.
    recent_calls: VecDeque<Instant>,
}

impl ClaimQuota {
    pub(super) fn new(now: Instant) -> Self {
        Self { next_claim: now, recent_calls: VecDeque::new() }
    }

    pub(super) fn is_in_use(&self, now: Instant) -> bool {
        now < self.next_claim + LATELY
    }

    /// A poll opens, while this many activities are using the quota.
    pub(super) fn record_claim(&mut self, activities: usize, now: Instant) {
        self.next_claim = self.next_claim.max(before(now, CLAIM_GAP)) + CLAIM_GAP * activities.max(1) as u32;
    }

    /// A call of this many tasks has got its slots. Each of them makes up for a claim.
    pub(super) fn record_call(&mut self, tasks: usize, now: Instant) {
        self.next_claim = self.next_claim.checked_sub(CLAIM_GAP * tasks as u32).unwrap_or(now);
        self.recent_calls.truncate(MOST_RECENT_CALLS);
        self.recent_calls.push_front(now);
    }

    pub(super) fn latest_call(&self) -> Option<Instant> {
        self.recent_calls.front().copied()
    }

    pub(super) fn delay(&mut self, time: Duration, now: Instant) {
        self.next_claim = self.next_claim.max(now) + time;
    }

    /// With this many lanes waiting, a further one would not be served in time.
    pub(super) fn enough_lanes(&self, now: Instant) -> usize {
        self.recent_calls.partition_point(|at| now < *at + RECENT).max(FEW_LANES)
    }
}
