//! What an activity's permits have in common: what is in use, and the limits that keep a state.
//!
//! A task's start and result change these from any thread, so they lie behind one lock.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::breaker::Breaker;
use super::concurrency::Concurrency;
use super::in_force::InForce;
use super::pace::Pacer;
use super::units::Units;
use super::{Blocked, NamedLimit, Rate, pause};
use crate::config::ActivitySpec;
use crate::lease::{BackPressure, Clock};
use crate::model::Changes;

/// Only a permit, and the start that it hands out, change these counts.
#[derive(Clone, Copy, Default)]
pub(crate) struct InUse {
    pub(crate) polls: usize,
    /// From its arrival until it is reported and its handler has stopped.
    pub(crate) tasks: usize,
    /// The tasks whose handler has yet to start.
    pub(crate) waiting: usize,
    /// The shares of a call of those that have no start booked, added up.
    pub(super) unbooked_shares: u64,
    /// The tasks that test whether the work can go on.
    pub(super) probes: usize,
    /// When the latest of them arrived.
    pub(super) last_probe: Option<Instant>,
    /// All tasks so far, ended or not.
    pub(crate) received: u64,
}

impl InUse {
    /// An open poll holds a slot for the task that it may bring.
    pub(crate) fn slots(&self) -> usize {
        self.polls + self.tasks
    }

    /// Whether a start is still to come.
    pub(crate) fn is_claiming(&self) -> bool {
        self.polls + self.waiting > 0
    }
}

pub(super) struct Books {
    pub(super) in_use: InUse,
    /// What earlier holders of the lease still use, as last seen.
    pub(super) slots_elsewhere: usize,
    /// With a table: from when another worker may hold the lease, unless this one renews it.
    pub(super) lease_lapses: Option<Instant>,
    /// The calls at the gate, by the numbers of their tickets.
    pub(super) line: VecDeque<u64>,
    pub(super) tickets: u64,
    pub(super) limits: InForce,
    pub(super) rate: Rate,
    pub(super) pacer: Pacer,
    pub(super) breaker: Breaker,
}

impl Books {
    pub(super) fn concurrency(&self) -> Concurrency {
        Concurrency(self.limits.get().concurrency.unwrap_or(usize::MAX))
    }

    /// A successor knows nothing of this worker's starts, so one more could pass the fleet's rate.
    pub(super) fn has_lost_rate(&self, now: Instant) -> bool {
        !self.rate.interval.is_zero() && self.lease_lapses.is_some_and(|lapses| now > lapses)
    }

    pub(super) fn units(&self, clock: Clock) -> Option<Units> {
        Units::new(self.limits.get().units_per_minute, clock)
    }
}

pub(super) struct Ledger {
    pub(super) spec: Arc<ActivitySpec>,
    pub(super) named: Option<Arc<NamedLimit>>,
    pub(super) clock: Clock,
    pub(super) changes: Changes,
    books: Mutex<Books>,
    /// What outlasts the drain, in the table or the process. Whoever needs both locks takes `books` first.
    back_pressure: Arc<Mutex<BackPressure>>,
}

impl Ledger {
    pub(super) fn new(
        spec: Arc<ActivitySpec>,
        named: Option<Arc<NamedLimit>>,
        back_pressure: Arc<Mutex<BackPressure>>,
        clock: Clock,
        changes: Changes,
    ) -> Arc<Self> {
        let books = Books {
            in_use: InUse::default(),
            slots_elsewhere: 0,
            lease_lapses: None,
            line: VecDeque::new(),
            tickets: 0,
            limits: InForce::new(&spec.name, spec.limits()),
            rate: Rate::of(&spec),
            pacer: Pacer::new(spec.tasks_per_second, spec.batch, Instant::now()),
            breaker: Breaker::new(&spec),
        };
        Arc::new(Self { spec, named, clock, changes, books: Mutex::new(books), back_pressure })
    }

    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock()
    }

    pub(super) fn back_pressure(&self) -> MutexGuard<'_, BackPressure> {
        self.back_pressure.lock()
    }

    /// The activity's own pause, or that of its named limit.
    pub(super) fn check_pause(&self, state: &BackPressure) -> Result<(), Blocked> {
        pause::check(state, self.clock)?;
        self.named.as_ref().map_or(Ok(()), |named| pause::check(&named.back_pressure(), self.clock))
    }

    /// Under a named limit, the vendor's pace is learned there.
    pub(super) fn with_pacer(
        &self,
        books: &mut Books,
        state: &mut BackPressure,
        learn: impl FnOnce(&mut Pacer, &mut BackPressure),
    ) {
        match &self.named {
            Some(named) => named.with_pacer(learn),
            None => learn(&mut books.pacer, state),
        }
    }

    /// The activity's own limit on units, and that of its named limit.
    pub(super) fn unit_limits(&self, books: &Books) -> [Option<Units>; 2] {
        [books.units(self.clock), self.named.as_ref().and_then(|named| named.units())]
    }

    pub(super) fn charge(&self, books: &Books, state: &mut BackPressure, units: f64) {
        let [own, shared] = self.unit_limits(books);
        if let Some(own) = own {
            own.charge(&mut state.units, units);
        }
        if let Some((shared, named)) = shared.zip(self.named.as_ref()) {
            shared.charge(&mut named.back_pressure().units, units);
        }
    }

    /// The activity has no call that only its named limit holds back.
    pub(super) fn leave_line(&self) {
        if let Some(named) = &self.named {
            named.leave_line(&self.spec.name);
        }
    }
}
