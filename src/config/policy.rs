//! How an activity's failures and heartbeats are handled. A setting that is given comes first, then what its states
//! say, and then the default.

use std::time::Duration;

use super::kinds::Kind;
use super::settings::HEARTBEAT_SECONDS;
use super::{ActivitySpec, Contract};
use crate::model::is_same_error;

/// The breaker of an activity whose states suit one.
pub(crate) const USUAL_BREAKER_FAILURES: usize = 10;
/// So many fit in a state's `HeartbeatSeconds`, and one that is lost does no harm.
const HEARTBEATS_PER_TIMEOUT: u32 = 3;

/// The settings that a state can stand in for. Each is `None` if it is unset, and may be set to off.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Given {
    pub(crate) requeues: Option<bool>,
    pub(crate) breaker_failures: Option<Option<usize>>,
    pub(crate) heartbeat: Option<Option<Duration>>,
    pub(crate) breaker_ignore: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Policy {
    pub(crate) requeues: bool,
    pub(crate) breaker_failures: Option<usize>,
    pub(crate) heartbeat: Option<Duration>,
    pub(crate) input_errors: Vec<String>,
    contract: Contract,
    /// Until the states have been looked for, a breaker that seems to be off may be on.
    pub(crate) is_known: bool,
}

impl Policy {
    pub(crate) fn new(spec: &ActivitySpec, contract: Option<&Contract>) -> Self {
        let (given, contract) = (&spec.given, contract.cloned().unwrap_or_default());
        let requeues = given.requeues.unwrap_or(contract.requeues);
        // The failures that open a breaker keep their own names, so they need a retry.
        let suits_a_breaker =
            requeues && contract.requeues && contract.retries_any_error && !contract.passes_over_bad_rows;
        let usual_heartbeat = HEARTBEAT_SECONDS.kind.parse(HEARTBEAT_SECONDS.declared.default).ok().flatten();
        let needed_heartbeat =
            contract.heartbeat_seconds.map(|it| Duration::from_secs(it.into()) / HEARTBEATS_PER_TIMEOUT);
        let mut input_errors = given.breaker_ignore.clone();
        input_errors.extend(contract.input_errors.iter().filter(|name| !given.breaker_ignore.contains(name)).cloned());
        Self {
            requeues,
            breaker_failures: given.breaker_failures.unwrap_or(suits_a_breaker.then_some(USUAL_BREAKER_FAILURES)),
            heartbeat: given.heartbeat.unwrap_or(usual_heartbeat.into_iter().chain(needed_heartbeat).min()),
            input_errors,
            contract,
            is_known: true,
        }
    }

    /// Whether an input is to blame for an error of this name.
    pub(crate) fn blames_input(&self, error: &str) -> bool {
        self.input_errors.iter().any(|listed| is_same_error(listed, error))
    }

    /// Whether every state gives such an error another try, and so takes it for a passing one.
    pub(crate) fn is_retried(&self, error: &str) -> bool {
        self.contract.retries(error)
    }

    /// How long a task in hand can wait. Its state's timeout runs meanwhile, and must leave time for the call.
    pub(crate) fn time_to_wait(&self, task_time: Duration) -> Duration {
        let timeout = Duration::from_secs(self.contract.timeout_seconds.unwrap_or(u32::MAX).into());
        timeout - task_time.min(timeout / 2)
    }
}
