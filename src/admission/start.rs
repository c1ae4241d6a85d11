//! When the handler of a task in hand may start: after any pause, at the vendor's pace, and within the rate.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::ledger::{Books, Ledger};
use super::{pause, trial};
use crate::handler::{Failure, Next, PendingStart};

/// How long a task in hand waits for a pause to end, if it could be requeued instead, and if not.
const PATIENCE_WITH_REQUEUE: Duration = Duration::from_secs(10);
const PATIENCE_WITHOUT: Duration = Duration::from_secs(65);

pub(crate) enum Start {
    Now,
    Later(Box<dyn PendingStart>),
    /// The handler is not to be called.
    Refused(Failure),
}

/// For a task that has just arrived.
pub(super) fn first(ledger: &Arc<Ledger>, input_bytes: usize, now: Instant) -> Start {
    let mut books = ledger.books();
    let state = ledger.back_pressure();
    let is_paused = pause::check(&state, ledger.clock).is_err();
    if is_paused && ledger.spec.requeues {
        return Start::Refused(paused());
    }
    if !is_paused && !ledger.spec.books_late() && state.pace.is_none() && books.rate.next_start <= now {
        books.rate.book(now);
        return Start::Now;
    }
    Start::Later(Box::new(Waiting::new(ledger, &mut books, input_bytes)))
}

fn paused() -> Failure {
    Failure::not_started("the activity is paused")
}

/// A task whose handler has yet to start. While there is one the lease is not handed over, since it may book again.
struct Waiting {
    ledger: Arc<Ledger>,
    /// Of a call. It counts in `InUse` until the task has booked its start.
    share: u64,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Arrived,
    /// It has a place in the vendor's pace, which holds until that is cut again.
    Paced {
        at: Instant,
        since_cut: Option<Instant>,
    },
    Booked {
        at: Instant,
    },
}

impl Waiting {
    fn new(ledger: &Arc<Ledger>, books: &mut Books, input_bytes: usize) -> Self {
        let share = books.rate.share_of_call(input_bytes);
        books.in_use.waiting += 1;
        books.in_use.unbooked_shares += share;
        Self { ledger: ledger.clone(), share, stage: Stage::Arrived }
    }

    fn move_to(&mut self, books: &mut Books, stage: Stage) {
        match (self.stage, stage) {
            (Stage::Booked { .. }, Stage::Booked { .. }) => {}
            (Stage::Booked { .. }, _) => books.in_use.unbooked_shares += self.share,
            (_, Stage::Booked { .. }) => books.in_use.unbooked_shares -= self.share,
            _ => {}
        }
        self.stage = stage;
    }
}

impl PendingStart for Waiting {
    fn next(&mut self, now: Instant, latest: Option<Instant>) -> Next {
        let ledger = self.ledger.clone();
        let requeues = ledger.spec.requeues;
        let books = &mut *ledger.books();
        let state = ledger.back_pressure();
        let can_wait_until = |at: Instant| at <= now || latest.is_none_or(|latest| at <= latest);

        // A task that can neither wait nor be requeued runs, since failing it would spend a retry for sure.
        if let Some(end) = pause::check(&state, ledger.clock).err().and_then(|pause| pause.until) {
            let patience = if requeues { PATIENCE_WITH_REQUEUE } else { PATIENCE_WITHOUT };
            if end - now <= patience && can_wait_until(end) {
                self.move_to(books, Stage::Arrived);
                return Next::WaitUntil(end);
            }
            if requeues {
                return Next::Refuse(paused());
            }
        }

        let since_cut = books.pacer.last_cut();
        let paced = match self.stage {
            Stage::Booked { .. } => now,
            Stage::Paced { at, since_cut: same } if same == since_cut => at,
            Stage::Arrived | Stage::Paced { .. } => books.pacer.book(&state, now),
        };
        if paced > now && can_wait_until(paced) {
            self.move_to(books, Stage::Paced { at: paced, since_cut });
            return Next::WaitUntil(paced);
        }
        if paced > now && requeues {
            return Next::Refuse(Failure::not_started("the vendor's pace has no start in time"));
        }

        // The budget has left time for this wait.
        let at = match self.stage {
            Stage::Booked { at } => at,
            Stage::Arrived | Stage::Paced { .. } => books.rate.book(now),
        };
        self.move_to(books, Stage::Booked { at });
        if at > now { Next::WaitUntil(at) } else { Next::Go }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let mut books = self.ledger.books();
        books.in_use.waiting -= 1;
        if !matches!(self.stage, Stage::Booked { .. }) {
            books.in_use.unbooked_shares -= self.share;
        }
        drop(books);
        self.ledger.changes.announce();
    }
}

/// Further tries for a task whose handler could not be called, and which can't be requeued.
pub(crate) struct Retries(Arc<Ledger>);

impl Retries {
    pub(super) fn new(ledger: Arc<Ledger>) -> Self {
        Self(ledger)
    }

    /// When the handler is worth another try, and the start for that.
    pub(crate) fn after(
        &self,
        failure: &Failure,
        input_bytes: usize,
        now: Instant,
    ) -> (Instant, Box<dyn PendingStart>) {
        let Self(ledger) = self;
        let mut books = ledger.books();
        let mut state = ledger.back_pressure();
        trial::handler_unavailable(&mut state, failure, ledger.clock.now());
        let again = state.pause.as_ref().map_or(now, |pause| ledger.clock.moment_of(pause.end()));
        let pending = Box::new(Waiting::new(ledger, &mut books, input_bytes));
        drop((state, books));
        ledger.changes.announce();
        (again, pending)
    }
}
