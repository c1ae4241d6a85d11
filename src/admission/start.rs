//! When the handler of a task in hand may start: after any pause, at the vendor's pace, and within the rate.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::ledger::{Books, Ledger};
use super::{Blocked, Rate, Reason, gate, trial};
use crate::config::LONGEST_WAIT_FOR_TURN;
use crate::handler::{Failure, Next, PendingStart};
use crate::lease::BackPressure;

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
    let is_paused = ledger.check_pause(&state).is_err();
    if is_paused && ledger.spec.requeues {
        return Start::Refused(paused());
    }
    if books.has_lost_rate(now) {
        return Start::Refused(lease_lapsed());
    }
    let may_wait = is_paused || ledger.spec.books_late() || state.pace.is_some() || gate::is_in_use(ledger, &books);
    if !may_wait && books.rate.next_start <= now {
        books.rate.book(now);
        return Start::Now;
    }
    Start::Later(Box::new(Waiting::new(ledger, &mut books, input_bytes, now)))
}

fn paused() -> Failure {
    Failure::not_started("the activity is paused")
}

fn lease_lapsed() -> Failure {
    Failure::not_started("the lease had lapsed, and another worker may be using the rate")
}

/// A task whose handler has yet to start. While there is one the lease is not handed over, since it may book again.
struct Waiting {
    ledger: Arc<Ledger>,
    /// Of a call. It counts in `InUse` until the task has booked its start.
    share: u64,
    arrived: Instant,
    /// Its place in the line at the gate, once it has come there.
    ticket: Option<u64>,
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
    fn new(ledger: &Arc<Ledger>, books: &mut Books, input_bytes: usize, now: Instant) -> Self {
        let share = books.rate.share_of_call(input_bytes);
        books.in_use.waiting += 1;
        books.in_use.unbooked_shares += share;
        Self { ledger: ledger.clone(), share, arrived: now, ticket: None, stage: Stage::Arrived }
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

    fn wait_at_gate(
        &mut self,
        books: &mut Books,
        state: &mut BackPressure,
        now: Instant,
        latest: Option<Instant>,
    ) -> Next {
        let changed = Box::pin(self.ledger.changes.next_owned());
        let ticket = *self.ticket.get_or_insert_with(|| {
            books.tickets += 1;
            books.line.push_back(books.tickets);
            books.tickets
        });
        let passed = match books.line.front() {
            Some(first) if *first != ticket => Err(Blocked::by(Reason::Concurrency)),
            _ => gate::try_pass(&self.ledger, books, state, now),
        };
        let blocked = match passed {
            Ok(call) => {
                self.move_to(books, Stage::Booked { at: now });
                return Next::Go(Some(Arc::new(call)));
            }
            Err(blocked) => blocked,
        };
        let spec = &self.ledger.spec;
        // The budget has left time for a wait under the deployed rate.
        let out_of_time = latest.map(|latest| latest + Rate::of(spec).longest_wait());
        let out_of_patience = spec.requeues.then_some(self.arrived + LONGEST_WAIT_FOR_TURN);
        let give_up = out_of_time.into_iter().chain(out_of_patience).min();
        // What the drain last saw of the lease may be out of date, and it announces the next that it sees.
        let until = blocked.until.filter(|at| *at > now);
        if blocked.reason == Reason::NotHolder || give_up.is_some_and(|at| at <= until.unwrap_or(now)) {
            return Next::Refuse(Failure::not_started("its turn under the limits did not come in time"));
        }
        Next::WaitForChange { changed, until: until.or(give_up) }
    }
}

impl PendingStart for Waiting {
    fn next(&mut self, now: Instant, latest: Option<Instant>) -> Next {
        let ledger = self.ledger.clone();
        let requeues = ledger.spec.requeues;
        let books = &mut *ledger.books();
        let state = &mut *ledger.back_pressure();
        let can_wait_until = |at: Instant| at <= now || latest.is_none_or(|latest| at <= latest);

        if books.has_lost_rate(now) {
            return Next::Refuse(lease_lapsed());
        }

        // A task that can neither wait nor be requeued runs, since failing it would spend a retry for sure.
        if let Some(end) = ledger.check_pause(state).err().and_then(|pause| pause.until) {
            ledger.leave_line();
            let patience = if requeues { PATIENCE_WITH_REQUEUE } else { PATIENCE_WITHOUT };
            if end - now <= patience && can_wait_until(end) {
                self.move_to(books, Stage::Arrived);
                return Next::WaitUntil(end);
            }
            if requeues {
                return Next::Refuse(paused());
            }
        }

        if !matches!(self.stage, Stage::Booked { .. }) && gate::is_in_use(&ledger, books) {
            return self.wait_at_gate(books, state, now, latest);
        }

        let since_cut = books.pacer.last_cut();
        let paced = match self.stage {
            Stage::Booked { .. } => now,
            Stage::Paced { at, since_cut: same } if same == since_cut => at,
            Stage::Arrived | Stage::Paced { .. } => books.pacer.book(state, now),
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
        if at > now { Next::WaitUntil(at) } else { Next::Go(None) }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let mut books = self.ledger.books();
        books.in_use.waiting -= 1;
        if !matches!(self.stage, Stage::Booked { .. }) {
            books.in_use.unbooked_shares -= self.share;
            if self.ticket.is_some() && books.line.front() == self.ticket.as_ref() {
                self.ledger.leave_line();
            }
        }
        if let Some(ticket) = self.ticket {
            books.line.retain(|other| *other != ticket);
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
        let pending = Box::new(Waiting::new(ledger, &mut books, input_bytes, now));
        drop((state, books));
        ledger.changes.announce();
        (again, pending)
    }
}
