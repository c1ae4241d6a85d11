//! Pauses: an operator's, the breaker's, or a vendor's that has said to wait.

use super::{Blocked, Reason};
use crate::lease::{BackPressure, Clock};

pub(super) fn check(state: &BackPressure, clock: Clock) -> Result<(), Blocked> {
    // Most drains never meet a pause, and need not read the wall clock.
    if state.pause.is_none() && state.operator_pause.is_none() {
        return Ok(());
    }
    match state.pause_at(clock.now()) {
        Some(pause) => Err(Blocked::until(Reason::of_pause(pause), clock.moment_of(pause.end()))),
        None => Ok(()),
    }
}
