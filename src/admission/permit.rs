//! The right to one poll, and then to the task that it brings.

use std::sync::Arc;

use tokio::time::Instant;

use super::ledger::Ledger;
use super::outcome::{self, Claimed};
use super::start::{self, Retries, Start};
use super::{CallResult, Verdict, trial};

/// Dropping it gives back all that it holds, and wakes the drain.
pub(crate) struct Permit {
    ledger: Arc<Ledger>,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Poll,
    Task(Claimed),
}

impl Permit {
    pub(super) fn for_poll(ledger: &Arc<Ledger>) -> Self {
        ledger.books().in_use.polls += 1;
        Self { ledger: ledger.clone(), stage: Stage::Poll }
    }

    /// Passes from the poll to the task that it has brought, and says when that task's handler may start.
    pub(crate) fn receive(&mut self, input_bytes: usize, now: Instant) -> Start {
        let mut books = self.ledger.books();
        let state = self.ledger.back_pressure();
        let is_breakers_probe = books.breaker.is_open(&state);
        let is_probe = is_breakers_probe || trial::is_on(&state);
        books.in_use.polls -= 1;
        books.in_use.tasks += 1;
        books.in_use.received += 1;
        if is_probe {
            books.in_use.probes += 1;
            books.in_use.last_probe = Some(now);
        }
        let number = books.in_use.received;
        books.breaker.task_arrived(number);
        self.stage = Stage::Task(Claimed { number, is_probe, is_breakers_probe });
        drop((state, books));
        start::first(&self.ledger, input_bytes, now)
    }

    /// Whether the task was claimed while the breaker was open.
    pub(crate) fn is_breakers_probe(&self) -> bool {
        matches!(self.stage, Stage::Task(Claimed { is_breakers_probe: true, .. }))
    }

    /// For a task that is to wait for its handler, if that can't be called.
    pub(crate) fn retries(&self) -> Retries {
        Retries::new(self.ledger.clone())
    }

    /// Takes what became of the task, once, and says how a failure is to be reported.
    pub(crate) fn settle(&self, result: CallResult, now: Instant) -> Verdict {
        let Stage::Task(claimed) = self.stage else { return Verdict::AsItIs };
        let verdict = outcome::settle(&self.ledger, claimed, &result, now);
        // A failure may have begun a pause, which ends the open polls.
        if result.failure.is_some() {
            self.ledger.changes.announce();
        }
        verdict
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut books = self.ledger.books();
        match self.stage {
            Stage::Poll => books.in_use.polls -= 1,
            Stage::Task(claimed) => {
                books.in_use.tasks -= 1;
                books.in_use.probes -= usize::from(claimed.is_probe);
            }
        }
        drop(books);
        self.ledger.changes.announce();
    }
}
