//! Keeps an activity's recent figures up to date, while this worker holds its lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::admission::Reason;
use crate::lease::{NOT_HELD, Now, Recent};
use crate::task::report::Delivery;

/// Under a backlog, a poll brings its task sooner.
pub(super) const DRY_POLL: Duration = Duration::from_secs(1);

pub(super) struct Progress {
    recent: Option<Arc<Recent>>,
    /// What blocks the activity, and since when.
    blocked_by: (Option<Reason>, Instant),
    /// The time before that which `recent` has yet to get.
    held: Vec<(Option<Reason>, Duration)>,
}

impl Progress {
    pub(super) fn new(now: Instant) -> Self {
        Self { recent: None, blocked_by: (None, now), held: Vec::new() }
    }

    /// `stored` is there while this worker is the holder.
    pub(super) fn apply_lease(&mut self, stored: Option<Arc<Recent>>, now: Instant) {
        if self.recent.is_some() != stored.is_some() {
            *self = Self { recent: stored, ..Self::new(now) };
        }
    }

    pub(super) fn recent(&self) -> Option<Arc<Recent>> {
        self.recent.clone()
    }

    pub(super) fn set_blocked_by(&mut self, reason: Option<Reason>, now: Instant) {
        let (last, since) = std::mem::replace(&mut self.blocked_by, (reason, now));
        match self.held.iter_mut().find(|(listed, _)| *listed == last) {
            Some((_, time)) => *time += now - since,
            None => self.held.push((last, now - since)),
        }
    }

    /// No task waits or is held, or an operator has stopped the work.
    pub(super) fn ran_dry(&mut self) {
        if let Some(recent) = self.recent.as_mut().filter(|recent| recent.timed_until.is_some()) {
            Arc::make_mut(recent).ran_dry();
        }
    }

    pub(super) fn task_received(&mut self, now: Now) {
        if let Some(recent) = self.recent.as_mut().filter(|recent| recent.timed_until.is_none()) {
            Arc::make_mut(recent).advance(now.wall);
            self.blocked_by.1 = now.instant;
            self.held.clear();
        }
    }

    pub(super) fn task_ended(&mut self, delivery: &Delivery, now: Now) {
        self.set_blocked_by(self.blocked_by.0, now.instant);
        let Some(recent) = self.recent.as_mut().map(Arc::make_mut) else { return };
        if recent.timed_until.is_some() {
            recent.advance(now.wall);
            recent.add_tasks(usize::from(!delivery.is_requeued()));
        }
        if let Some(failure) = delivery.failure.as_ref().filter(|_| !delivery.is_requeued()) {
            recent.add_failure(failure.error());
        }
        for (reason, time) in &mut self.held {
            // What is less than a millisecond stays, and adds up.
            let whole = time.as_millis() as u64;
            if whole > 0 {
                recent.add_time_held(reason.map_or(NOT_HELD, Reason::name), whole);
                *time -= Duration::from_millis(whole);
            }
        }
    }
}
