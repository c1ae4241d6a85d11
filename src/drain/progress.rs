//! Keeps an activity's recent figures up to date, while this worker holds its lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::admission::{QueueState, Reason};
use crate::config::Limits;
use crate::lease::{Millis, NOT_HELD, Now, PauseKind, Recent};
use crate::task::report::Delivery;

/// Under a backlog, a poll brings its task sooner.
pub(super) const DRY_POLL: Duration = Duration::from_secs(1);

pub(super) struct Progress {
    recent: Option<Arc<Recent>>,
    /// What blocks the activity, and since when.
    blocked_by: (Option<Reason>, Instant),
    /// The time before that which `recent` has yet to get.
    held: Vec<(Option<Reason>, Duration)>,
    /// The limits that the rate is measured under, and the time of the last `resume` before it.
    conditions: Option<(Limits, Millis)>,
}

impl Progress {
    pub(super) fn new(now: Instant) -> Self {
        Self { recent: None, blocked_by: (None, now), held: Vec::new(), conditions: None }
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

    /// The rate so far says nothing about the rate after a stop, or under other limits. The API's own pauses are part
    /// of the rate.
    pub(super) fn apply_state(&mut self, state: &QueueState) {
        let conditions = (state.limits, state.resumed_at);
        let has_changed = self.conditions.replace(conditions).is_some_and(|before| before != conditions);
        if has_changed || state.pause.as_ref().is_some_and(|pause| pause.kind != PauseKind::Api) {
            self.ran_dry();
        }
    }

    /// No task waits or is held, so the measurement starts again with the next one.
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
