//! The start of a call that can't be booked ahead.
//!
//! Under a rate alone, a task's start is known as it arrives. Under a limit on units, a named limit or an
//! override, it depends on what other calls and the operator do meanwhile. So such calls stand in line, and the
//! first starts at the moment when all limits allow it.

use std::sync::Arc;

use tokio::time::Instant;

use super::ledger::{Books, Ledger};
use super::{Blocked, Reason};
use crate::lease::BackPressure;

/// What a call holds from its start until its tasks have ended. Dropping it gives that back.
pub(super) struct Call {
    ledger: Arc<Ledger>,
    /// Its tasks' true costs take the place of this.
    charged_units: f64,
}

/// Whether calls have to pass the gate.
pub(super) fn is_in_use(ledger: &Ledger, books: &Books) -> bool {
    ledger.named.is_some() || books.limits.is_overridden() || books.limits.get().units_per_minute.is_some()
}

/// For the call that is first in its activity's line.
pub(super) fn try_pass(
    ledger: &Arc<Ledger>,
    books: &mut Books,
    state: &mut BackPressure,
    now: Instant,
) -> Result<Call, Blocked> {
    let tasks = books.in_use.waiting.min(ledger.spec.tasks_per_call());
    let charged_units = tasks as f64 * state.mean_units.map_or(0.0, |mean| mean.units);
    let own_units = books.units(ledger.clock);
    let own_limits = || {
        own_units.map_or(Ok(()), |units| units.check_start(state.units, now))?;
        books.rate.check_start(now)?;
        books.pacer.check_start(state, now)?;
        check_slots(books, tasks)
    };
    match (own_limits(), &ledger.named) {
        (Ok(()), Some(named)) => named.try_start(&ledger.spec.name, charged_units, now)?,
        (Ok(()), None) => {}
        (Err(blocked), _) => {
            ledger.leave_line();
            return Err(blocked);
        }
    }
    if let Some(units) = own_units {
        units.charge(&mut state.units, charged_units);
    }
    books.rate.book(now);
    books.pacer.book(state, now);
    Ok(Call { ledger: ledger.clone(), charged_units })
}

/// A task has its slot from its poll on, unless the concurrency has been lowered since.
fn check_slots(books: &Books, tasks_of_call: usize) -> Result<(), Blocked> {
    let slots = books.concurrency().0.saturating_sub(books.slots_elsewhere);
    let running = books.in_use.tasks - books.in_use.waiting;
    if running + tasks_of_call <= slots { Ok(()) } else { Err(Blocked::by(Reason::Concurrency)) }
}

impl Drop for Call {
    fn drop(&mut self) {
        let books = self.ledger.books();
        self.ledger.charge(&books, &mut self.ledger.back_pressure(), -self.charged_units);
        drop(books);
        if let Some(named) = &self.ledger.named {
            named.end_call();
        }
        self.ledger.changes.announce();
    }
}
