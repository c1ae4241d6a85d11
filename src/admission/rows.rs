//! Counts failures in a row, in the order in which their calls started.
//!
//! Results come in another order, since a failure is often quicker than a success. So a call that is
//! still running parts the failures before it from those after it, until it has ended too.

use std::ops::Range;

use crate::lease::{BackPressure, Place, Row};

/// They are stored. Past this the oldest are forgotten, which can only make the breaker open later.
const MOST_ROWS: usize = 64;

/// Whatever started before a success is over.
pub(super) fn succeeded(state: &mut BackPressure, call: Place) {
    state.horizon = call;
    state.failures = 0;
    state.groups.failed.clear();
    state.rows.retain(|row| row.first > call);
}

pub(super) fn failed(state: &mut BackPressure, call: Place, error: &str) {
    state.last_error = Some(error.to_owned());
    let index = state.rows.partition_point(|row| row.first < call);
    state.rows.insert(index, Row { first: call, failures: 1 });
}

/// Joins the rows that nothing parts any more.
pub(super) fn join(state: &mut BackPressure, is_any_running: impl Fn(Range<Place>) -> bool) {
    for row in std::mem::take(&mut state.rows).into_iter().filter(|row| row.first > state.horizon) {
        let (start, failures) = match state.rows.last_mut() {
            Some(last) => (last.first, &mut last.failures),
            None => (state.horizon, &mut state.failures),
        };
        if is_any_running(start.next().min(row.first)..row.first) {
            state.rows.push(row);
        } else {
            *failures = failures.saturating_add(row.failures);
        }
    }
    state.rows.drain(..state.rows.len().saturating_sub(MOST_ROWS));
}

pub(super) fn longest(state: &BackPressure) -> u32 {
    state.rows.iter().map(|row| row.failures).fold(state.failures, u32::max)
}
