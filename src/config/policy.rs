//! How an activity's failures and heartbeats are handled. A setting that is given comes first, then what its states
//! say, and then the default.

use std::time::Duration;

use super::contract::COMPUTED_SECONDS;
use super::kinds::{BreakerSetting, Kind};
use super::settings::HEARTBEAT_SECONDS;
use super::{ActivitySpec, Contract, LONGEST_WAIT_FOR_TURN};
use crate::model::is_same_error;

/// How many failures in a row open the circuit breaker, if it is not set and the states' Retry rules allow one.
pub(crate) const USUAL_BREAKER_FAILURES: usize = 10;
/// The worker sends this many heartbeats within a state's `HeartbeatSeconds`, so that losing one does no harm.
const HEARTBEATS_PER_TIMEOUT: u32 = 3;
/// A safety margin. A state's timeout starts before the task reaches the worker, and runs until the result reaches AWS.
const TIME_FOR_REPORT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Policy {
    pub(crate) requeues: bool,
    /// Whether an activity with groups may take more tasks than it can start. The surplus is requeued, and times out
    /// if the worker dies, so every execution has to retry both.
    pub(crate) claims_ahead: bool,
    pub(crate) breaker_failures: Option<usize>,
    pub(crate) heartbeat: Option<Duration>,
    pub(crate) input_errors: Vec<String>,
    contract: Contract,
    /// False until the worker has tried to read the definitions. Until then, the circuit breaker may only seem to be
    /// off.
    pub(crate) is_known: bool,
}

impl Policy {
    pub(crate) fn new(spec: &ActivitySpec, contract: Option<&Contract>) -> Self {
        let (given, contract) = (&spec.given, contract.cloned().unwrap_or_default());
        let requeues = given.requeues.unwrap_or(contract.requeues);
        // The failures that open a breaker keep their own names, so they need a retry.
        let suits_a_breaker = requeues && contract.requeues && contract.retries_any_error;
        let breaker_failures = match given.breaker_failures {
            Some(BreakerSetting::AfterFailures(failures)) => Some(failures),
            Some(BreakerSetting::Off) => None,
            // The bad items that it held in the queue could fill the Map for good.
            Some(BreakerSetting::On) | None if contract.passes_over_bad_rows => None,
            Some(BreakerSetting::On) => Some(USUAL_BREAKER_FAILURES),
            None => suits_a_breaker.then_some(USUAL_BREAKER_FAILURES),
        };
        let usual_heartbeat = HEARTBEAT_SECONDS.kind.parse(HEARTBEAT_SECONDS.declared.default).ok().flatten();
        let needed_heartbeat =
            contract.heartbeat_seconds.map(|it| Duration::from_secs(it.into()) / HEARTBEATS_PER_TIMEOUT);
        let mut input_errors = given.breaker_ignore.clone();
        input_errors.extend(contract.input_errors.iter().filter(|name| !given.breaker_ignore.contains(name)).cloned());
        Self {
            requeues,
            claims_ahead: given.requeues.unwrap_or(contract.requeues && contract.retries_timeouts),
            breaker_failures,
            heartbeat: given.heartbeat.unwrap_or(usual_heartbeat.into_iter().chain(needed_heartbeat).min()),
            input_errors,
            contract,
            is_known: true,
        }
    }

    /// What an activity with groups loses, and the fix, if it may not claim ahead.
    pub(crate) fn why_groups_are_held_back(&self) -> Option<&'static str> {
        match (self.claims_ahead, self.requeues) {
            (true, _) => None,
            (false, true) => Some(
                "the worker doesn't take tasks ahead of time, so a small group's tasks can't overtake a large group's \
                 backlog. Give each state that uses the activity a Retry rule for States.Timeout. The rule takes \
                 effect once every running execution has it",
            ),
            (false, false) => Some(
                "the worker doesn't take tasks ahead of time or requeue them, so the whole queue waits whenever one \
                 group has to. Give each state that uses the activity Retry rules for Worker.Requeued and \
                 States.Timeout. The rules take effect once the state machine is watched and every running execution \
                 has them, or once WORKER_REQUEUE is true",
            ),
        }
    }

    /// Whether an input is to blame for an error of this name.
    pub(crate) fn blames_input(&self, error: &str) -> bool {
        self.input_errors.iter().any(|listed| is_same_error(listed, error))
    }

    /// Whether every state retries this error, which shows that its author considers it transient.
    pub(crate) fn is_retried(&self, error: &str) -> bool {
        self.contract.retries(error)
    }

    /// Whether the evidence may have a task with this error requeued. That repeats its handler, so every state must be
    /// ready for a requeue, and must be one that would have repeated the handler anyway.
    pub(crate) fn may_judge(&self, error: &str) -> bool {
        self.requeues && self.contract.requeues && self.contract.retries(error)
    }

    /// Whether a task with this error comes back with another input, so that the worker won't know it for a retry.
    pub(crate) fn is_retried_unrecognised(&self, error: &str) -> bool {
        self.contract.has_changing_input && self.may_judge(error)
    }

    /// Whether every state names this error in a `Catch`, and in no `Retry` rule that gives it another try.
    pub(crate) fn is_caught(&self, error: &str) -> bool {
        self.contract.caught_errors.contains(error)
    }

    /// How long the states go on retrying this error, if they do so as a loop of their own.
    pub(crate) fn own_loop(&self, error: &str) -> Option<Duration> {
        self.contract.own_loops.get(error).map(|seconds| Duration::from_secs((*seconds).into()))
    }

    /// How long a task that the worker holds can wait. Its state's timeout runs meanwhile, and must leave time for the call.
    pub(crate) fn time_to_wait(&self, task_time: Duration) -> Duration {
        time_left_for_waiting(self.contract.timeout_seconds.unwrap_or(u32::MAX), task_time)
    }

    /// Like `time_to_wait`, for a task that is requeued if it can't start in time. Requeueing loses nothing, so a
    /// timeout that is computed at run time is assumed to be short.
    pub(crate) fn time_to_wait_for_turn(&self, task_time: Duration) -> Duration {
        let longest = LONGEST_WAIT_FOR_TURN.min(self.time_to_wait(task_time));
        match self.contract.has_computed_timeout {
            true => longest.min(time_left_for_waiting(COMPUTED_SECONDS, task_time)),
            false => longest,
        }
    }

    /// From a task's receipt to the last moment at which any state would still take its report, if that is known.
    pub(crate) fn time_to_report(&self) -> Option<Duration> {
        let timeout = Duration::from_secs(self.contract.longest_timeout_seconds?.into());
        Some(timeout - TIME_FOR_REPORT.min(timeout / 10))
    }
}

fn time_left_for_waiting(timeout_seconds: u32, task_time: Duration) -> Duration {
    let timeout = Duration::from_secs(timeout_seconds.into());
    timeout - task_time.min(timeout / 2)
}
