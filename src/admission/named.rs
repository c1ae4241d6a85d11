//! A named limit, which several activities share.
//!
//! An open poll on an idle queue must not hold a shared slot. So this limit sets nothing aside for a poll. Each
//! activity claims one call ahead, and that call asks for its turn here when its own limits have let it through.
//! The vendor's throttles are kept here too, so that they slow all the activities.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::concurrency::Concurrency;
use super::in_force::InForce;
use super::pace::Pacer;
use super::turns::Turns;
use super::units::Units;
use super::{Blocked, Holdings, InUse, Rate, Reason, holder, trial};
use crate::config::{ActivitySpec, LimitSpec};
use crate::lease::{BackPressure, Clock, Standing};
use crate::model::{Changes, before};

/// No task is claimed while the limit's next start is known to be further away.
const CLAIM_AHEAD: Duration = Duration::from_secs(10);
/// So that calls which cost nothing still take turns.
const LEAST_COST: f64 = 0.001;

/// For one drain. Whoever needs an activity's locks too takes those first, and `books` before `back_pressure`.
pub(crate) struct NamedLimit {
    pub(crate) spec: LimitSpec,
    clock: Clock,
    changes: Changes,
    books: Mutex<Books>,
    back_pressure: Arc<Mutex<BackPressure>>,
}

struct Books {
    limits: InForce,
    rate: Rate,
    pacer: Pacer,
    turns: Turns,
    lease: Standing,
    /// Each from its start until its task is reported.
    calls: usize,
    last_start: Option<Instant>,
    /// Its activities have stopped polling, and the lease is due to the next invocation.
    is_handing_over: bool,
}

impl NamedLimit {
    pub(crate) fn new(
        spec: &LimitSpec,
        activities: &[ActivitySpec],
        back_pressure: Arc<Mutex<BackPressure>>,
        clock: Clock,
        changes: Changes,
    ) -> Arc<Self> {
        let now = Instant::now();
        let members = activities.iter().filter(|activity| spec.covers(activity));
        let books = Books {
            limits: InForce::new(&spec.name, spec.limits),
            rate: Rate::new(spec.limits.tasks_per_second, None, now),
            pacer: Pacer::new(spec.limits.tasks_per_second, None, now),
            turns: Turns::new(members.map(|activity| (activity.name.clone(), activity.weight))),
            lease: Standing::NotHolder,
            calls: 0,
            last_start: None,
            is_handing_over: false,
        };
        Arc::new(Self { spec: spec.clone(), clock, changes, books: Mutex::new(books), back_pressure })
    }

    pub(crate) fn back_pressure(&self) -> MutexGuard<'_, BackPressure> {
        self.back_pressure.lock()
    }

    /// Takes up what the drain has learned from the table.
    pub(crate) fn follow(&self, lease: Standing, now: Instant) {
        let books = &mut *self.books.lock();
        let slots = |books: &Books| books.concurrency().map(|limit| limit.available(books.lease));
        let slots_before = slots(books);
        books.lease = lease;
        let is_new = books.limits.follow(&self.back_pressure(), &mut books.rate, &mut books.pacer, self.clock, now);
        if is_new || slots(books) != slots_before {
            self.changes.announce();
        }
    }

    pub(crate) fn begin_hand_over(&self) {
        if !std::mem::replace(&mut self.books.lock().is_handing_over, true) {
            self.changes.announce();
        }
    }

    pub(crate) fn holdings(&self) -> Holdings {
        let books = self.books.lock();
        Holdings {
            slots: books.calls,
            // A successor that has a limit on concurrency must assume the worst of a holder that had none.
            most_slots: books.limits.get().concurrency.unwrap_or(u32::MAX as usize),
            start_interval: books.rate.interval,
            next_start: books.last_start.map(|_| books.rate.next_start.max(books.pacer.next_start())),
        }
    }

    /// An earlier holder of the lease has booked the starts before this.
    pub(crate) fn start_nothing_before(&self, next_start: Instant) {
        let rate = &mut self.books.lock().rate;
        rate.next_start = rate.next_start.max(next_start);
    }

    pub(super) fn check_holder(&self) -> Result<(), Blocked> {
        holder::check(self.books.lock().lease)
    }

    pub(super) fn units(&self) -> Option<Units> {
        Units::new(self.books.lock().limits.get().units_per_minute, self.clock)
    }

    /// Whether an activity may open a poll.
    pub(super) fn check(&self, in_use: &InUse, tasks_per_call: usize, now: Instant) -> Result<(), Blocked> {
        if in_use.polls + in_use.waiting >= tasks_per_call {
            return Err(Blocked::by(Reason::NamedLimit));
        }
        let books = self.books.lock();
        let next_start = books.check_start(&self.back_pressure(), self.clock, now).err().and_then(|it| it.until);
        match next_start.map(|at| before(at, CLAIM_AHEAD)) {
            Some(opens) if opens > now => Err(Blocked::until(Reason::NamedLimit, opens)),
            _ => Ok(()),
        }
    }

    /// Starts a call of this activity, if the limit has room and it is its turn. It must then `end_call`.
    pub(super) fn try_start(&self, activity: &str, mean_units: f64, now: Instant) -> Result<(), Blocked> {
        let books = &mut *self.books.lock();
        let state = &mut *self.back_pressure();
        // This runs on a handler's thread, which may wake from a freeze before the drain does.
        match books.lease {
            Standing::NoTable => {}
            Standing::Holder(holding) if now <= holding.until => {}
            Standing::Holder(_) | Standing::NotHolder => return Err(Blocked::by(Reason::NotHolder)),
        }
        // No queue is polled any more, so this call could pass a task that has the better right.
        if books.is_handing_over && !books.turns.is_first_of_all(activity, &state.leads) {
            return Err(Blocked::by(Reason::NotHolder));
        }
        books.turns.get_in_line(activity, now);
        books.check_start(state, self.clock, now)?;
        books.turns.check(activity, &state.leads, now)?;

        // Under a limit on units it is those that are shared, and otherwise starts.
        let mut cost = 1.0;
        if let Some(units) = Units::new(books.limits.get().units_per_minute, self.clock) {
            units.charge(&mut state.units, mean_units);
            cost = mean_units.max(LEAST_COST);
        }
        books.turns.take(activity, cost, &mut state.leads, now);
        books.rate.book(now);
        books.pacer.book(state, now);
        books.calls += 1;
        books.last_start = Some(now);
        Ok(())
    }

    pub(super) fn end_call(&self) {
        self.books.lock().calls -= 1;
        self.changes.announce();
    }

    /// This activity has no call that is ready to start, so no other need wait for it.
    pub(super) fn leave_line(&self, activity: &str) {
        if self.books.lock().turns.leave_line(activity) {
            self.changes.announce();
        }
    }

    pub(super) fn with_pacer(&self, learn: impl FnOnce(&mut Pacer, &mut BackPressure)) {
        let mut books = self.books.lock();
        learn(&mut books.pacer, &mut self.back_pressure());
    }

    pub(super) fn explain(&self) -> String {
        let books = self.books.lock();
        let name = &self.spec.name;
        match books.concurrency() {
            Some(limit) if books.lease.slots_elsewhere().lapsed_until.is_some() => {
                format!("under the limit {name}, {}", limit.explain(books.lease, self.clock))
            }
            _ => format!("it waits for its turn under the limit {name}"),
        }
    }
}

impl Books {
    fn concurrency(&self) -> Option<Concurrency> {
        self.limits.get().concurrency.map(Concurrency)
    }

    /// Whether any call could start now.
    fn check_start(&self, state: &BackPressure, clock: Clock, now: Instant) -> Result<(), Blocked> {
        // To the limits that it has in common with an activity, each call is a task.
        let in_use = InUse { tasks: self.calls, probes: self.calls, last_probe: self.last_start, ..InUse::default() };
        if let Some(units) = Units::new(self.limits.get().units_per_minute, clock) {
            units.check_start(state.units, now)?;
        }
        self.rate.check_start(now)?;
        self.pacer.check_start(state, now)?;
        trial::check(state, &in_use, now)?;
        self.concurrency().map_or(Ok(()), |limit| limit.check(&in_use, self.lease))
    }
}
