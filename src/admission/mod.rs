//! Whether to claim a task. This is the only place that decides it.
//!
//! A poll can't be taken back, so everything that its task will need is set aside before it opens.
//! [`Admission::try_acquire`] asks each limit in turn, and answers with a [`Permit`], or with the first
//! limit's [`Reason`] and when to ask again. The permit passes from the poll to its task. It says when
//! the task's handler may start, takes the result for the limits that learn from it, and gives
//! everything back when it is dropped.
//!
//! Admission makes no call and sets no timer: the caller brings the time. Each limit is a small type in
//! a file of its own, with one `check` method.

mod blocked;
mod breaker;
mod budget;
mod concurrency;
mod handler;
mod holder;
mod in_a_row;
mod ledger;
mod max_tasks;
mod outcome;
mod pace;
mod pause;
mod permit;
mod rate;
mod start;
mod trial;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::config::ActivitySpec;
use crate::lease::{BackPressure, Clock, Standing};
use crate::model::Changes;
pub(crate) use blocked::{Blocked, Reason};
pub(crate) use budget::{Budget, POLL_TIMEOUT};
use concurrency::Concurrency;
pub(crate) use handler::Readiness;
pub(crate) use ledger::InUse;
use ledger::Ledger;
use max_tasks::MaxTasks;
pub(crate) use outcome::{CallResult, Verdict};
pub(crate) use permit::Permit;
pub(crate) use rate::Rate;
pub(crate) use start::{Retries, Start};

/// What the drain knows and the limits go by.
#[derive(Clone, Copy)]
pub(crate) struct Situation {
    pub(crate) now: Instant,
    pub(crate) lease: Standing,
    pub(crate) handler: Readiness,
}

/// One activity's limits, for one drain. Those that a task's start or result changes are in the ledger.
pub(crate) struct Admission {
    pub(crate) budget: Budget,
    max_tasks: MaxTasks,
    concurrency: Concurrency,
    ledger: Arc<Ledger>,
}

impl Admission {
    pub(crate) fn new(
        spec: &Arc<ActivitySpec>,
        budget: Budget,
        max_tasks: u64,
        back_pressure: Arc<Mutex<BackPressure>>,
        clock: Clock,
        changes: Changes,
    ) -> Self {
        Self {
            budget,
            max_tasks: MaxTasks(max_tasks),
            concurrency: Concurrency(spec.concurrency),
            ledger: Ledger::new(spec.clone(), back_pressure, clock, changes),
        }
    }

    /// The limits that also end the polls which are open already.
    pub(crate) fn allows_polling(&self, situation: &Situation) -> Result<(), Blocked> {
        pause::check(&self.back_pressure(), self.ledger.clock)?;
        holder::check(situation.lease)
    }

    /// A permit for one more poll. `has_room` is asked last, because asking may start a process.
    pub(crate) fn try_acquire(
        &self,
        situation: &Situation,
        has_room: impl FnOnce(usize) -> bool,
    ) -> Result<Permit, Blocked> {
        self.check(situation)?;
        handler::check_room(has_room(self.in_use().slots()))?;
        Ok(Permit::for_poll(&self.ledger))
    }

    /// Every limit but the handler's room, in the order in which their reasons are given.
    fn check(&self, situation: &Situation) -> Result<(), Blocked> {
        self.allows_polling(situation)?;
        let now = situation.now;
        let books = self.ledger.books();
        let state = self.back_pressure();
        let in_use = &books.in_use;
        self.budget.check(now)?;
        self.max_tasks.check(in_use)?;
        situation.handler.check()?;
        books.breaker.check(&state, in_use, now)?;
        trial::check(&state, in_use, now)?;
        self.concurrency.check(in_use, situation.lease)?;
        books.rate.check(in_use, now)?;
        books.pacer.check(&state, in_use, now)
    }

    /// A reason in words, for the log and `status`.
    pub(crate) fn explain(&self, reason: Reason, situation: &Situation) -> String {
        let clock = self.ledger.clock;
        let state = self.back_pressure();
        match reason {
            Reason::Paused | Reason::Breaker => match state.pause_at(clock.now()) {
                Some(pause) => pause.cause.clone(),
                None => "the tasks in hand are probes, and show whether the work can go on".to_owned(),
            },
            Reason::NotHolder => "this worker doesn't hold the lease".to_owned(),
            Reason::Concurrency => self.concurrency.explain(situation.lease, clock),
            Reason::Rate => pace::explain(&state),
            Reason::HandlerStarting => "the handler is not ready yet".to_owned(),
            Reason::NoRoom => "the handler has no room: memory or CPU is short, or Lambda throttles it".to_owned(),
            Reason::Budget => "the invocation has no time for another poll and its task".to_owned(),
            Reason::MaxTasks => "the event's max_tasks is reached".to_owned(),
        }
    }

    /// Ends a round of probes that has failed, which pauses the activity. Otherwise says when to ask again.
    pub(crate) fn end_failed_round(&self, is_claiming: bool, now: Instant) -> Option<Instant> {
        let books = &mut *self.ledger.books();
        if books.in_use.probes > 0 {
            return None;
        }
        let state = &mut *self.back_pressure();
        let gap = books.rate.interval.max(books.pacer.interval(state));
        books.breaker.end_round(state, is_claiming, gap, self.ledger.clock, now)
    }

    /// A worker that has the breaker turned off closes one that an earlier deployment left open.
    pub(crate) fn close_breaker_if_off(&self) {
        if self.ledger.spec.breaker_failures.is_none() {
            self.back_pressure().close_breaker();
        }
    }

    pub(crate) fn in_use(&self) -> InUse {
        self.ledger.books().in_use
    }

    pub(crate) fn back_pressure(&self) -> MutexGuard<'_, BackPressure> {
        self.ledger.back_pressure()
    }

    /// The pause in force.
    pub(crate) fn pause(&self) -> Option<Blocked> {
        pause::check(&self.back_pressure(), self.ledger.clock).err()
    }

    /// Whether the event's `max_tasks` is used up.
    pub(crate) fn has_reached_max_tasks(&self) -> bool {
        self.max_tasks.is_reached(&self.in_use())
    }

    /// Whether no poll can ever open again in this drain.
    pub(crate) fn is_spent(&self, now: Instant) -> bool {
        self.has_reached_max_tasks() || !self.budget.allows_poll(now)
    }

    /// When the rate and the pace allow the next start.
    pub(crate) fn next_start(&self) -> Instant {
        let books = self.ledger.books();
        books.rate.next_start.max(books.pacer.next_start())
    }

    /// An earlier holder of the lease has booked the starts before this.
    pub(crate) fn start_nothing_before(&self, next_start: Instant) {
        let rate = &mut self.ledger.books().rate;
        rate.next_start = rate.next_start.max(next_start);
    }
}
