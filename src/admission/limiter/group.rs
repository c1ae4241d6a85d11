//! What only a group's limiter does.

use std::time::Duration;

use tokio::time::Instant;

use super::{Call, Limiter};
use crate::admission::blocked::{Blocked, Reason};
use crate::admission::pace::Attempt;
use crate::config::Limits;
use crate::lease::{BackPressure, Now};
use crate::model::before;

/// A turn comes this long before the group's rate allows the start, so that timers' lateness doesn't add up. For so
/// long a task may hold up the line.
const LEAD: Duration = Duration::from_millis(10);
/// Vendors count by the second, so a call that long after its group's last can't have passed a rate of the group's own.
const BUSY_FOR: Duration = Duration::from_secs(2);

impl Limiter {
    /// For one of this activity's groups.
    pub(crate) fn for_group(&self, name: &str, deployed: Limits, state: BackPressure, now: Now) -> Self {
        let mut group = Self { is_shared: false, state, ..Self::shared(name, deployed, now) };
        group.follow_activity(self);
        group
    }

    pub(in crate::admission) fn follow_activity(&mut self, activity: &Self) {
        self.breaker_failures = activity.breaker_failures;
        self.is_policy_known = activity.is_policy_known;
    }

    /// Takes what others have of its slots, and when its rate allows the next start as far as they and its own
    /// earlier life go.
    pub(in crate::admission) fn follow_others(&mut self, slots_elsewhere: usize, not_before: Instant) {
        self.slots_elsewhere = slots_elsewhere;
        self.not_before = not_before;
    }

    /// Whether it may have another turn, with this many tasks that have had theirs and this many calls yet to start.
    /// Returns its free slots.
    pub(in crate::admission) fn check_turn(
        &self,
        with_turn: usize,
        unstarted: usize,
        calls: u32,
        now: Now,
    ) -> Result<usize, Blocked> {
        self.check_pause(now)?;
        self.check_backoff(unstarted, now)?;
        let taken = self.open_jobs.len() + with_turn;
        self.check_slots(taken + 1, now)?;
        let spacing = self.gap() * calls;
        if spacing > LEAD {
            return Err(Blocked::by(Reason::Rate));
        }
        Blocked::before(Reason::Rate, before(self.next_start(), LEAD - spacing), now.instant)?;
        Ok(self.slots() - taken)
    }

    /// Whether a call of this many tasks may start. The error is when, or nothing if that is too far to hold up the
    /// other groups for.
    pub(in crate::admission) fn check_start(&self, tasks: usize, now: Now) -> Result<(), Option<Blocked>> {
        let is_near = |blocked: &Blocked| blocked.until.is_some_and(|until| until <= now.instant + 2 * LEAD);
        let allowed = self.check_advice(now).and_then(|()| self.check_limits(self.open_jobs.len() + tasks, now));
        let allowed = allowed.and_then(|()| Blocked::before(Reason::Rate, self.next_start(), now.instant));
        allowed.map_err(|blocked| Some(blocked).filter(is_near))
    }

    /// A call of the activity, which is `due` then, as this group's.
    pub(in crate::admission) fn as_own(&self, call: Call, due: Instant) -> Call {
        let (was_held_back, is_probe) = (self.holds_back(due), self.is_backing_off());
        let is_recent = self.last_start.is_some_and(|last| due < last + BUSY_FOR);
        let was_busy = was_held_back || is_probe || is_recent || !self.running.is_empty();
        Call { place: call.place, attempt: Attempt { was_held_back, ..call.attempt }, is_probe, was_busy }
    }
}
