//! What is in use, and the permits that use it. Only a permit changes the counts.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Rate;
use crate::handler::PendingStart;
use crate::model::Changes;

#[derive(Clone, Copy)]
pub(crate) struct InUse {
    pub(crate) polls: usize,
    /// From its arrival until it is reported and its handler has stopped.
    pub(crate) tasks: usize,
    /// The tasks that wait for their batch or their payload, and so have no start yet.
    pub(crate) unbooked: usize,
    /// Their shares of a call, added up.
    pub(super) unbooked_shares: u64,
    /// The tasks that test whether an open breaker can close.
    pub(super) probes: usize,
    /// All tasks so far, ended or not.
    pub(crate) received: u64,
    /// The rate allows the next start then.
    pub(crate) next_start: Instant,
}

impl InUse {
    /// An open poll holds a slot for the task that it may bring.
    pub(crate) fn slots(&self) -> usize {
        self.polls + self.tasks
    }
}

pub(super) struct Ledger {
    in_use: Mutex<InUse>,
    rate: Rate,
    changes: Changes,
}

impl Ledger {
    pub(super) fn new(rate: Rate, changes: Changes) -> Arc<Self> {
        let in_use = InUse {
            polls: 0,
            tasks: 0,
            unbooked: 0,
            unbooked_shares: 0,
            probes: 0,
            received: 0,
            next_start: Instant::now(),
        };
        Arc::new(Self { in_use: Mutex::new(in_use), rate, changes })
    }

    pub(super) fn in_use(&self) -> InUse {
        *self.in_use.lock()
    }

    pub(super) fn start_nothing_before(&self, next_start: Instant) {
        let mut in_use = self.in_use.lock();
        in_use.next_start = in_use.next_start.max(next_start);
    }

    fn book(&self, now: Instant) -> Instant {
        self.rate.book(&mut self.in_use.lock(), now)
    }
}

/// The right to one poll, and then to the task that it brings.
pub(crate) struct Permit {
    ledger: Arc<Ledger>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Poll,
    Task,
    Probe,
}

/// When a task's handler is to start.
pub(crate) enum Start {
    At(Instant),
    /// Once its batch or its payload is ready, and the rate allows it.
    Later(Box<dyn PendingStart>),
}

impl Permit {
    pub(super) fn for_poll(ledger: &Arc<Ledger>) -> Self {
        ledger.in_use.lock().polls += 1;
        Self { ledger: ledger.clone(), stage: Stage::Poll }
    }

    pub(super) fn pass_to_task(&mut self, is_probe: bool) {
        let mut in_use = self.ledger.in_use.lock();
        in_use.polls -= 1;
        in_use.tasks += 1;
        in_use.received += 1;
        in_use.probes += usize::from(is_probe);
        self.stage = if is_probe { Stage::Probe } else { Stage::Task };
    }

    pub(crate) fn is_probe(&self) -> bool {
        self.stage == Stage::Probe
    }

    pub(crate) fn start_soon(&self, now: Instant) -> Start {
        Start::At(self.ledger.book(now))
    }

    pub(crate) fn start_later(&self, input_bytes: usize) -> Start {
        let share = self.ledger.rate.share_of_call(input_bytes);
        let mut in_use = self.ledger.in_use.lock();
        in_use.unbooked += 1;
        in_use.unbooked_shares += share;
        Start::Later(Box::new(Unbooked { ledger: self.ledger.clone(), share, booked: None }))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut in_use = self.ledger.in_use.lock();
        match self.stage {
            Stage::Poll => in_use.polls -= 1,
            Stage::Task => in_use.tasks -= 1,
            Stage::Probe => {
                in_use.tasks -= 1;
                in_use.probes -= 1;
            }
        }
        drop(in_use);
        self.ledger.changes.announce();
    }
}

/// A task's place under the rate until it starts. While there is one, the lease is not handed over.
struct Unbooked {
    ledger: Arc<Ledger>,
    share: u64,
    booked: Option<Instant>,
}

impl PendingStart for Unbooked {
    fn book(&mut self, now: Instant) -> Instant {
        *self.booked.get_or_insert_with(|| self.ledger.book(now))
    }
}

impl Drop for Unbooked {
    fn drop(&mut self) {
        let mut in_use = self.ledger.in_use.lock();
        in_use.unbooked -= 1;
        in_use.unbooked_shares -= self.share;
        drop(in_use);
        self.ledger.changes.announce();
    }
}
