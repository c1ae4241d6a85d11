//! Open jobs keep their slots, and a machine's jobs tell the breaker how the work is going.
//!
//! A job ends in any invocation, long after its start. So its result goes straight to the stored state,
//! and a round of probes is simply the jobs that may be open while the breaker is.

use std::time::Duration;

use super::breaker::{FIRST_PAUSE, LARGEST_ROUND, LONGEST_PAUSE, pause};
use super::{Blocked, InUse, Reason, Verdict};
use crate::config::ActivitySpec;
use crate::handler::{Failure, Nature};
use crate::lease::{BackPressure, Millis, Pause, millis};

/// After a throttle that names no wait. Jobs are too few and too slow to learn a pace from.
const THROTTLE_WAIT: Duration = Duration::from_secs(60);

/// `slots` is what the concurrency leaves to this worker.
pub(super) fn check(
    spec: &ActivitySpec,
    state: &BackPressure,
    open_jobs: usize,
    in_use: &InUse,
    slots: usize,
) -> Result<(), Blocked> {
    if open_jobs == 0 {
        return Ok(());
    }
    let taken = open_jobs + in_use.slots();
    let is_probing = spec.job_machine.is_some() && spec.breaker_failures.is_some() && state.breaker_pause.is_some();
    if is_probing && taken >= state.probes.max(1) {
        return Err(Blocked::by(Reason::Breaker));
    }
    if taken >= slots { Err(Blocked::by(Reason::Concurrency)) } else { Ok(()) }
}

/// Takes the result of a machine's job, and says how a failure is to be reported.
pub(crate) fn settle_job(
    spec: &ActivitySpec,
    state: &mut BackPressure,
    failure: Option<&Failure>,
    now: Millis,
) -> Verdict {
    let is_ignored = |failure: &Failure| spec.breaker_ignore.iter().any(|ignored| ignored == failure.error());
    let is_blameless = match failure.map(|failure| (failure, failure.nature)) {
        Some((_, Nature::NotStarted)) => true,
        Some((_, Nature::Throttled { wait })) => throttled(state, wait, now),
        Some((failure, _)) if spec.is_throttle(failure.error()) => throttled(state, None, now),
        Some((failure, _)) if !is_ignored(failure) => failed(spec, state, failure.error(), now),
        _ => {
            state.close_breaker();
            false
        }
    };
    if is_blameless && spec.requeues { Verdict::Requeue } else { Verdict::AsItIs }
}

/// Says whether the task is blameless, as `failed` does.
fn throttled(state: &mut BackPressure, wait: Option<Duration>, now: Millis) -> bool {
    let until = now + millis(wait.unwrap_or(THROTTLE_WAIT));
    state.extend_pause(Pause { until: Some(until), cause: "the vendor has throttled a job".to_owned() });
    true
}

/// A task is blameless if the breaker is open after its job's failure.
fn failed(spec: &ActivitySpec, state: &mut BackPressure, error: &str, now: Millis) -> bool {
    let Some(threshold) = spec.breaker_failures else { return false };
    match state.breaker_pause {
        None if (state.failures as usize) + 1 < threshold => state.failures += 1,
        None => {
            let cause = format!("{threshold} failures in a row opened the breaker, the last as {error}");
            pause(state, FIRST_PAUSE, 1, error, cause, now);
        }
        // The other jobs of a round meet the pause that the first has begun.
        Some(_) if state.pause_at(now).is_some() => {}
        Some(last_pause) => {
            let next_round = if spec.requeues { (state.probes * 2).clamp(1, LARGEST_ROUND) } else { 1 };
            let cause = format!("the breaker's probe failed as {error}");
            pause(state, (last_pause * 2).min(LONGEST_PAUSE), next_round, error, cause, now);
        }
    }
    state.breaker_pause.is_some()
}
