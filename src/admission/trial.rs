//! While the vendor takes no call at all, or the handler can't be called, one task at a time tries,
//! at waits that double. This holds with or without a breaker.

use std::time::Duration;

use tokio::time::Instant;

use super::{Blocked, InUse, Reason};
use crate::handler::Failure;
use crate::lease::{BackPressure, Millis, Pause};
use crate::model::cut;

const FIRST_HANDLER_WAIT: Millis = 5_000;
const LONGEST_WAIT: Millis = 300_000;
/// A refusal comes quickly. A probe that is still running after this long holds back no other.
const TIME_TO_BE_REFUSED: Duration = Duration::from_secs(10);
const MAX_CAUSE_BYTES: usize = 400;

pub(super) fn is_on(state: &BackPressure) -> bool {
    state.throttle_wait.is_some() || state.handler_wait.is_some()
}

/// A task that waits to start will be the next try, so none is claimed beside it.
pub(super) fn check(state: &BackPressure, in_use: &InUse, now: Instant) -> Result<(), Blocked> {
    if !is_on(state) {
        return Ok(());
    }
    if in_use.polls + in_use.waiting > 0 {
        return Err(Blocked::by(Reason::Paused));
    }
    match in_use.last_probe.map(|arrived| arrived + TIME_TO_BE_REFUSED) {
        Some(until) if in_use.probes > 0 && until > now => Err(Blocked::until(Reason::Paused, until)),
        _ => Ok(()),
    }
}

/// The wait after `last`.
pub(super) fn doubled(last: Option<Millis>, first: Millis) -> Millis {
    last.map_or(first, |last| (last * 2).min(LONGEST_WAIT))
}

pub(super) fn handler_unavailable(state: &mut BackPressure, failure: &Failure, now: Millis) {
    // The other calls of the same try meet the wait that the first has begun.
    if state.handler_wait.is_some() && state.pause.as_ref().is_some_and(|pause| pause.end() > now) {
        return;
    }
    let wait = doubled(state.handler_wait, FIRST_HANDLER_WAIT);
    state.handler_wait = Some(wait);
    // This cause is Lambda's or the worker's own, and holds no payload.
    let cause = format!("the handler can't be called: {}", cut(&failure.to_string(), MAX_CAUSE_BYTES));
    state.extend_pause(Pause { until: Some(now + wait), cause });
}

pub(super) fn handler_ran(state: &mut BackPressure) {
    state.handler_wait = None;
}
