//! A template's Lambda functions, and the check that a worker's timeout leaves it time to poll.

use std::time::Duration;

use tokio::time::Instant;

use super::finding::{Finding, error};
use crate::admission::Budget;
use crate::config::{ActivitySpec, Settings};
use crate::model::Lifetime;

pub(crate) struct Function {
    /// Its logical id.
    pub(crate) name: String,
    pub(crate) timeout: Option<Duration>,
    /// If the function is a worker, the `WORKER_*` variables whose values the template gives.
    pub(crate) variables: Option<Settings>,
}

/// Reports a worker whose timeout is too short to open a poll. `handlers_timeout` is the timeout of the Lambda function
/// that is the activity's handler.
pub(crate) fn time_to_poll(
    spec: &ActivitySpec,
    reserve: Duration,
    workers_timeout: Duration,
    handlers_timeout: Option<Duration>,
) -> Option<Finding> {
    let began = Instant::now();
    let budget = Budget::new(spec, reserve, Lifetime::Invocation { deadline: began + workers_timeout });
    let budget = spec.timing_function().and(handlers_timeout).map_or(budget, |timeout| budget.with_task_time(timeout));
    // No poll opens at the very start.
    let (needs, fix) = budget.shortfall(spec, began + Duration::from_nanos(1))?;
    Some(error("no-time-to-poll", format!("the worker's timeout is {} s, and {needs}", workers_timeout.as_secs()), fix))
}
