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
mod gate;
mod handler;
mod holder;
mod in_a_row;
mod in_force;
mod jobs;
mod ledger;
mod max_tasks;
mod named;
mod outcome;
mod pace;
mod pause;
mod permit;
mod rate;
mod start;
mod trial;
mod turns;
mod units;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::config::ActivitySpec;
use crate::lease::{BackPressure, Clock, Pause, Standing};
use crate::model::Changes;
pub(crate) use blocked::{Blocked, Reason};
pub(crate) use budget::{Budget, POLL_TIMEOUT};
pub(crate) use handler::Readiness;
pub(crate) use jobs::settle_job;
pub(crate) use ledger::InUse;
use ledger::Ledger;
use max_tasks::MaxTasks;
pub(crate) use named::NamedLimit;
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
    /// Those whose tasks are no longer in hand.
    pub(crate) open_jobs: usize,
}

/// What a lease has to cover.
pub(crate) struct Holdings {
    pub(crate) slots: usize,
    /// The concurrency in force.
    pub(crate) most_slots: usize,
    pub(crate) start_interval: Duration,
    /// When the rate and the pace allow the next start, if there has been one.
    pub(crate) next_start: Option<Instant>,
}

/// One activity's limits, for one drain. Those that a task's start or result changes are in the ledger.
pub(crate) struct Admission {
    pub(crate) budget: Budget,
    max_tasks: MaxTasks,
    ledger: Arc<Ledger>,
}

impl Admission {
    pub(crate) fn new(
        spec: &Arc<ActivitySpec>,
        named: Option<Arc<NamedLimit>>,
        budget: Budget,
        max_tasks: u64,
        back_pressure: Arc<Mutex<BackPressure>>,
        clock: Clock,
        changes: Changes,
    ) -> Self {
        Self {
            budget,
            max_tasks: MaxTasks(max_tasks),
            ledger: Ledger::new(spec.clone(), named, back_pressure, clock, changes),
        }
    }

    /// Takes up what the drain has learned from the table.
    pub(crate) fn follow(&self, situation: &Situation) {
        let books = &mut *self.ledger.books();
        let clock = self.ledger.clock;
        let mut is_new =
            books.limits.follow(&self.back_pressure(), &mut books.rate, &mut books.pacer, clock, situation.now);
        if let Standing::Holder(holding) = situation.lease {
            is_new |= books.slots_elsewhere != holding.elsewhere.all;
            books.slots_elsewhere = holding.elsewhere.all;
        }
        if is_new {
            self.ledger.changes.announce();
        }
    }

    /// The limits that also end the polls which are open already.
    pub(crate) fn allows_polling(&self, situation: &Situation) -> Result<(), Blocked> {
        self.ledger.check_pause(&self.back_pressure())?;
        self.ledger.named.as_ref().map_or(Ok(()), |named| named.check_holder())?;
        holder::check(situation.lease)
    }

    /// A permit for one more poll. `has_room` is asked last, because asking may start a process.
    pub(crate) fn try_acquire(
        &self,
        situation: &Situation,
        has_room: impl FnOnce(usize) -> bool,
    ) -> Result<Permit, Blocked> {
        let allowed = self.check(situation).and_then(|()| handler::check_room(has_room(self.in_use().slots())));
        if allowed.is_err() && self.ledger.named.is_some() && !self.in_use().is_claiming() {
            self.ledger.leave_line();
        }
        allowed.map(|()| Permit::for_poll(&self.ledger))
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
        books.concurrency().check(in_use, situation.lease)?;
        let slots = books.concurrency().available(situation.lease);
        jobs::check(&self.ledger.spec, &state, situation.open_jobs, in_use, slots)?;
        books.rate.check(in_use, now)?;
        books.pacer.check(&state, in_use, now)?;
        let tasks_per_call = self.ledger.spec.tasks_per_call();
        let [own_units, shared_units] = self.ledger.unit_limits(&books);
        if own_units.or(shared_units).is_some() {
            units::check_mean(state.mean_units, in_use, tasks_per_call)?;
        }
        if let Some((units, mean)) = own_units.zip(state.mean_units) {
            units.check(state.units, mean.units, in_use, tasks_per_call, now)?;
        }
        self.ledger.named.as_ref().map_or(Ok(()), |named| named.check(in_use, tasks_per_call, now))
    }

    /// A reason in words, for the log and `status`.
    pub(crate) fn explain(&self, reason: Reason, situation: &Situation) -> String {
        match reason {
            Reason::Paused | Reason::Breaker => match self.pause_in_force() {
                Some(pause) => pause.cause,
                None => "the tasks or jobs under way are probes, and show whether the work can go on".to_owned(),
            },
            Reason::NotHolder => "this worker doesn't hold the lease".to_owned(),
            Reason::Concurrency if self.is_held_by_jobs(situation.open_jobs) => {
                format!("{} open jobs have all the slots", situation.open_jobs)
            }
            Reason::Concurrency => self.ledger.books().concurrency().explain(situation.lease, self.ledger.clock),
            Reason::Rate => pace::explain(&self.back_pressure()),
            Reason::Units if self.back_pressure().mean_units.is_none() => {
                "one call runs at a time until an output has said what it cost".to_owned()
            }
            Reason::Units => "the units that were spent are not yet paid off".to_owned(),
            Reason::NamedLimit => self.ledger.named.as_ref().map(|named| named.explain()).unwrap_or_default(),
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
        self.ledger.check_pause(&self.back_pressure()).err()
    }

    /// The same, as it is stored.
    pub(crate) fn pause_in_force(&self) -> Option<Pause> {
        self.pause()?;
        let pause_of = |state: MutexGuard<BackPressure>| state.pause_at(self.ledger.clock.now()).cloned();
        pause_of(self.back_pressure()).or_else(|| pause_of(self.ledger.named.as_ref()?.back_pressure()))
    }

    /// The calls a second that the vendor's throttles have taught.
    pub(crate) fn pace(&self) -> Option<f64> {
        let state = self.ledger.named.as_ref().map_or_else(|| self.back_pressure(), |named| named.back_pressure());
        Some(state.pace.as_ref()?.per_second)
    }

    /// Whether no task can be claimed before one of these jobs has ended.
    pub(crate) fn is_held_by_jobs(&self, open_jobs: usize) -> bool {
        let slots = self.ledger.books().concurrency().0;
        jobs::check(&self.ledger.spec, &self.back_pressure(), open_jobs, &InUse::default(), slots).is_err()
    }

    /// Whether the event's `max_tasks` is used up.
    pub(crate) fn has_reached_max_tasks(&self) -> bool {
        self.max_tasks.is_reached(&self.in_use())
    }

    /// Whether no poll can ever open again in this drain.
    pub(crate) fn is_spent(&self, now: Instant) -> bool {
        self.has_reached_max_tasks() || !self.budget.allows_poll(now)
    }

    pub(crate) fn holdings(&self) -> Holdings {
        let books = self.ledger.books();
        Holdings {
            slots: books.in_use.slots(),
            most_slots: books.concurrency().0,
            start_interval: books.rate.interval,
            next_start: (books.in_use.received > 0).then(|| books.rate.next_start.max(books.pacer.next_start())),
        }
    }

    /// When the gap after the last start ends, under the activity's own rate or that of its named limit.
    pub(crate) fn rate_gap_end(&self) -> Option<Instant> {
        let all = std::iter::once(self.holdings()).chain(self.ledger.named.as_ref().map(|named| named.holdings()));
        all.filter(|holdings| !holdings.start_interval.is_zero()).filter_map(|holdings| holdings.next_start).max()
    }

    /// An earlier holder of the lease has booked the starts before this.
    pub(crate) fn start_nothing_before(&self, next_start: Instant) {
        let rate = &mut self.ledger.books().rate;
        rate.next_start = rate.next_start.max(next_start);
    }

    /// A later holder of the lease may book the starts after this.
    pub(crate) fn start_nothing_after(&self, lease_lapses: Instant) {
        self.ledger.books().lease_lapses = Some(lease_lapses);
    }
}
