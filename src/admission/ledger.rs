//! What an activity's permits have in common: what is in use, and the limits that keep a state.
//!
//! A task's start and result change these from any thread, so they lie behind one lock.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::Rate;
use super::breaker::Breaker;
use super::pace::Pacer;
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
}

pub(super) struct Books {
    pub(super) in_use: InUse,
    pub(super) rate: Rate,
    pub(super) pacer: Pacer,
    pub(super) breaker: Breaker,
}

pub(super) struct Ledger {
    pub(super) spec: Arc<ActivitySpec>,
    pub(super) clock: Clock,
    pub(super) changes: Changes,
    books: Mutex<Books>,
    /// What outlasts the drain, in the table or the process. Whoever needs both locks takes `books` first.
    back_pressure: Arc<Mutex<BackPressure>>,
}

impl Ledger {
    pub(super) fn new(
        spec: Arc<ActivitySpec>,
        back_pressure: Arc<Mutex<BackPressure>>,
        clock: Clock,
        changes: Changes,
    ) -> Arc<Self> {
        let books = Books {
            in_use: InUse::default(),
            rate: Rate::of(&spec),
            pacer: Pacer::new(&spec, Instant::now()),
            breaker: Breaker::new(&spec),
        };
        Arc::new(Self { spec, clock, changes, books: Mutex::new(books), back_pressure })
    }

    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock()
    }

    pub(super) fn back_pressure(&self) -> MutexGuard<'_, BackPressure> {
        self.back_pressure.lock()
    }
}
