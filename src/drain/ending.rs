//! Whether an activity has anything left to do in this drain, and why not.

use std::time::Duration;

use tokio::time::Instant;

use super::Drain;
use super::pollers::Pollers;
use crate::admission::{Admission, Blocked};
use crate::config::ActivitySpec;
use crate::model::{Lifetime, Stopped};

/// An invocation sits out a pause this long. For a longer one it returns, since waiting is billed.
const MAX_SIT_OUT: Duration = Duration::from_secs(10);
/// With a table, it leaves a start that is further away than this to the next tick.
const TICK: Duration = Duration::from_secs(60);

/// A look at one activity at one moment.
pub(super) struct Ending<'a> {
    pub(super) drain: &'a Drain<'a>,
    pub(super) spec: &'a ActivitySpec,
    pub(super) admission: &'a Admission,
    pub(super) pollers: &'a Pollers,
    /// Another worker polls, and this one will not wait for it.
    pub(super) is_turned_away: bool,
    /// Open jobs have all the slots that there are.
    pub(super) waits_for_jobs: bool,
    /// When the latest limit that was met ends, if that is known.
    pub(super) blocked_until: Option<Instant>,
    pub(super) now: Instant,
}

impl Ending<'_> {
    fn has_table(&self) -> bool {
        self.drain.host.table.is_some()
    }

    fn is_long_running(&self) -> bool {
        self.drain.host.lifetime == Lifetime::LongRunning
    }

    /// For an activity that has no task in hand.
    pub(super) fn has_nothing_to_wait_for(&self) -> bool {
        if self.is_turned_away {
            return true;
        }
        if let Some(pause) = self.admission.pause() {
            return self.admission.has_reached_max_tasks() || self.is_too_long_to_sit_out(pause);
        }
        if self.waits_past_next_tick() || (self.waits_for_jobs && !self.is_long_running()) {
            return true;
        }
        let has_no_more_polls = self.is_idle() || self.is_exhausted();
        has_no_more_polls && self.rate_gap_end().is_none_or(|at| at <= self.now)
    }

    fn is_too_long_to_sit_out(&self, pause: Blocked) -> bool {
        let is_too_long = |end: Instant| end - self.now > MAX_SIT_OUT || !self.admission.budget.allows_poll(end);
        !self.is_long_running() && pause.until.is_some_and(is_too_long)
    }

    /// With a table, the next tick knows as much as this one, so a long wait for a start or a slot is not billed.
    pub(super) fn waits_past_next_tick(&self) -> bool {
        if !self.has_table() || self.is_long_running() || self.pollers.open() > 0 {
            return false;
        }
        let Some(until) = self.blocked_until else { return false };
        until - self.now > TICK || (until > self.now && !self.admission.budget.allows_poll(until))
    }

    /// When it will have listened in vain for long enough. A long-running worker never has.
    pub(super) fn idle_at(&self) -> Option<Instant> {
        if self.is_long_running() {
            return None;
        }
        Some(self.pollers.listening_since()?.max(self.drain.busy_until) + self.spec.poll_time)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.idle_at().is_some_and(|at| at <= self.now)
    }

    /// Whether it has no poll open and can never open another.
    pub(super) fn is_exhausted(&self) -> bool {
        self.pollers.open() == 0 && self.admission.is_spent(self.now)
    }

    /// Without a table the next invocation knows nothing of this one's last start, so a slow rate's gap is sat out here.
    pub(super) fn rate_gap_end(&self) -> Option<Instant> {
        if self.has_table() || self.admission.has_reached_max_tasks() {
            return None;
        }
        Some(self.admission.rate_gap_end()?.min(self.admission.budget.last_receipt()?))
    }

    pub(super) fn why(&self, polls_made: u64) -> Stopped {
        if self.drain.host.stop.is_signalled() {
            Stopped::Shutdown
        } else if self.admission.has_reached_max_tasks() {
            Stopped::MaxTasks
        } else if self.admission.pause().is_some() {
            Stopped::Paused
        } else if self.waits_for_jobs {
            Stopped::JobsRunning
        } else if self.waits_past_next_tick() {
            Stopped::Budget
        } else if self.has_table() && polls_made == 0 {
            Stopped::AlreadyAwake
        } else if self.is_idle() || self.is_turned_away {
            Stopped::Idle
        } else {
            Stopped::Budget
        }
    }
}
