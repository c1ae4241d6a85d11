//! Pauses: an operator's, the breaker's, or a vendor's that has said to wait.

use std::time::Duration;

use super::{Blocked, Reason};
use crate::lease::{BackPressure, Clock, Millis, Pause, millis};

pub(super) fn check(state: &BackPressure, clock: Clock) -> Result<(), Blocked> {
    // Most drains never meet a pause, and need not read the wall clock.
    if state.pause.is_none() && state.operator_pause.is_none() {
        return Ok(());
    }
    match state.pause_at(clock.now()) {
        Some(pause) => Err(Blocked::until(Reason::of_pause(pause, state), clock.moment_of(pause.end()))),
        None => Ok(()),
    }
}

pub(super) fn wait(state: &mut BackPressure, delay: Duration, now: Millis) {
    let cause = format!("the handler was told to wait for {} s", delay.as_secs_f64());
    state.extend_pause(Pause { until: Some(now + millis(delay)), cause });
}
