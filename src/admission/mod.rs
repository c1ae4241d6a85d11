//! Whether to claim a task. This is the only place that decides it.
//!
//! A poll can't be taken back, so everything that its task will need is set aside before it opens.
//! [`Admission::try_acquire`] asks each limit in turn, and answers with a [`Permit`], or with the first
//! limit's [`Reason`] and when to ask again. The permit passes from the poll to its task, and gives
//! everything back when it is dropped.
//!
//! Admission is pure: the caller brings the time, and it makes no call. Each limit is a small type in
//! a file of its own, with one `check` method.

mod blocked;
mod breaker;
mod budget;
mod concurrency;
mod handler;
mod holder;
mod max_tasks;
mod pause;
mod permit;
mod rate;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::config::ActivitySpec;
use crate::handler::Failure;
use crate::lease::{BackPressure, Clock, Standing};
use crate::model::Changes;
pub(crate) use blocked::{Blocked, Reason};
use breaker::Breaker;
pub(crate) use budget::{Budget, POLL_TIMEOUT};
use concurrency::Concurrency;
pub(crate) use handler::Readiness;
use max_tasks::MaxTasks;
use permit::Ledger;
pub(crate) use permit::{InUse, Permit, Start};
pub(crate) use rate::Rate;

/// What the drain knows and the limits go by.
#[derive(Clone, Copy)]
pub(crate) struct Situation {
    pub(crate) now: Instant,
    pub(crate) lease: Standing,
    pub(crate) handler: Readiness,
}

/// One activity's limits, for one drain.
pub(crate) struct Admission {
    pub(crate) budget: Budget,
    max_tasks: MaxTasks,
    breaker: Breaker,
    concurrency: Concurrency,
    rate: Rate,
    clock: Clock,
    back_pressure: Arc<Mutex<BackPressure>>,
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
        let rate = Rate::of(spec);
        Self {
            budget,
            max_tasks: MaxTasks(max_tasks),
            breaker: Breaker(spec.clone()),
            concurrency: Concurrency(spec.concurrency),
            rate,
            clock,
            back_pressure,
            ledger: Ledger::new(rate, changes),
        }
    }

    /// The limits that also end the polls which are open already.
    pub(crate) fn allows_polling(&self, situation: &Situation) -> Result<(), Blocked> {
        pause::check(&self.back_pressure(), self.clock)?;
        holder::check(situation.lease)
    }

    /// A permit for one more poll. `has_room` is asked last, because asking may start a process.
    pub(crate) fn try_acquire(
        &self,
        situation: &Situation,
        has_room: impl FnOnce(usize) -> bool,
    ) -> Result<Permit, Blocked> {
        let in_use = self.in_use();
        self.check(situation, &in_use)?;
        handler::check_room(has_room(in_use.slots()))?;
        Ok(Permit::for_poll(&self.ledger))
    }

    /// Every limit but the handler's room, in the order in which their reasons are given.
    fn check(&self, situation: &Situation, in_use: &InUse) -> Result<(), Blocked> {
        self.allows_polling(situation)?;
        self.budget.check(situation.now)?;
        self.max_tasks.check(in_use)?;
        situation.handler.check()?;
        self.breaker.check(&self.back_pressure(), in_use)?;
        self.concurrency.check(in_use, situation.lease)?;
        self.rate.check(in_use, situation.now)
    }

    /// A reason in words, for the log and `status`.
    pub(crate) fn explain(&self, reason: Reason, situation: &Situation) -> String {
        match reason {
            Reason::Paused | Reason::Breaker => match self.back_pressure().pause_at(self.clock.now()) {
                Some(pause) => pause.cause.clone(),
                None => "the breaker is open, and waits for its probe".to_owned(),
            },
            Reason::NotHolder => "this worker doesn't hold the lease".to_owned(),
            Reason::Concurrency => self.concurrency.explain(situation.lease, self.clock),
            Reason::Rate => "the rate allows no further start yet".to_owned(),
            Reason::HandlerStarting => "the handler is not ready yet".to_owned(),
            Reason::NoRoom => "the handler has no room: memory or CPU is short, or Lambda throttles it".to_owned(),
            Reason::Budget => "the invocation has no time for another poll and its task".to_owned(),
            Reason::MaxTasks => "the event's max_tasks is reached".to_owned(),
        }
    }

    /// Hands a poll's permit on to the task that it brought.
    pub(crate) fn receive(&self, permit: &mut Permit) {
        let is_probe = self.breaker.wants_probe(&self.back_pressure(), &self.in_use()) && self.pause().is_none();
        permit.pass_to_task(is_probe);
    }

    /// Takes the result of a handler's call.
    pub(crate) fn record(&self, permit: &Permit, failure: Option<&Failure>) {
        self.breaker.record(&mut self.back_pressure(), failure, permit.is_probe(), self.clock);
    }

    /// The handler was told to wait.
    pub(crate) fn wait(&self, delay: Duration) {
        pause::wait(&mut self.back_pressure(), delay, self.clock.now());
    }

    /// A worker that has the breaker turned off closes one that an earlier release left open.
    pub(crate) fn close_breaker_if_off(&self) {
        self.breaker.close_if_off(&mut self.back_pressure());
    }

    pub(crate) fn in_use(&self) -> InUse {
        self.ledger.in_use()
    }

    pub(crate) fn back_pressure(&self) -> MutexGuard<'_, BackPressure> {
        self.back_pressure.lock()
    }

    /// The pause in force.
    pub(crate) fn pause(&self) -> Option<Blocked> {
        pause::check(&self.back_pressure(), self.clock).err()
    }

    /// Whether the event's `max_tasks` is used up.
    pub(crate) fn has_reached_max_tasks(&self) -> bool {
        self.max_tasks.is_reached(&self.in_use())
    }

    /// Whether no poll can ever open again in this drain.
    pub(crate) fn is_spent(&self, now: Instant) -> bool {
        self.has_reached_max_tasks() || !self.budget.allows_poll(now)
    }

    /// An earlier holder of the lease has booked the starts before this.
    pub(crate) fn start_nothing_before(&self, next_start: Instant) {
        self.ledger.start_nothing_before(next_start);
    }
}
