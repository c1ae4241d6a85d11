//! What a worker keeps from one invocation to the next.

use super::wake::Gate;
use crate::config::{self, Config};
use crate::handler::Handler;
use crate::model::Error;

/// The checked settings, and a handler for each of their activities.
pub(crate) struct Plan {
    pub(crate) config: Config,
    pub(crate) handlers: Vec<Handler>,
    pub(crate) gate: Gate,
}

impl Plan {
    /// Refuses a concurrency that could run a Lambda function out of file descriptors.
    pub(crate) fn require_fit_in_lambda(&self) -> Result<(), Error> {
        const LIMIT: usize = 1_024;
        const FOR_THE_PROCESS: usize = 64;
        let Config { concurrency, max_pollers, .. } = self.config;
        // A task's report may go out beside its heartbeat, and each open poll may need a release.
        let per_slot: usize = self.handlers.iter().map(|handler| 2 + handler.descriptors).sum();
        let needed = |slots: usize| FOR_THE_PROCESS + slots * per_slot + max_pollers.min(slots) * self.handlers.len();
        if needed(concurrency) <= LIMIT {
            return Ok(());
        }
        let fix = match (1..concurrency.min(LIMIT)).rfind(|slots| needed(*slots) <= LIMIT) {
            Some(most) => format!("lower it to {most}"),
            None => "serve fewer activities from one function".to_owned(),
        };
        config::refuse(&[format!(
            "{} is {concurrency}: that can take {} file descriptors, and Lambda allows {LIMIT}; {fix}",
            config::CONCURRENCY,
            needed(concurrency)
        )])
    }
}
