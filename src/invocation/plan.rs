//! What a worker keeps from one invocation to the next.

use std::sync::Once;

use super::wake::Gate;
use crate::config::names::{CONCURRENCY, FUNCTION, MAX_POLLERS};
use crate::config::{ActivitySpec, Config, refuse};
use crate::drain::Served;
use crate::model::Error;
use crate::service::MAX_CALLS_IN_FLIGHT;

/// The checked settings, and a handler for each of their activities.
pub(crate) struct Plan {
    pub(crate) config: Config,
    pub(crate) served: Vec<Served>,
    pub(super) gate: Gate,
    pub(super) warned_of_gaps: Once,
}

impl Plan {
    pub(crate) fn new(config: Config, served: Vec<Served>) -> Self {
        Self { config, served, gate: Gate::default(), warned_of_gaps: Once::new() }
    }

    pub(crate) fn shut_down(&self) {
        self.served.iter().for_each(|served| served.handler.shut_down());
    }

    /// Refuses settings that could run a Lambda function out of file descriptors.
    pub(crate) fn require_fit_in_lambda(&self) -> Result<(), Error> {
        const LIMIT: usize = 1_024;
        const FOR_THE_PROCESS: usize = 64;
        let polls: usize = self.config.activities.iter().map(|spec| spec.max_pollers.min(spec.concurrency)).sum();
        let calls_function = |spec: &&ActivitySpec| spec.program.as_ref().is_some_and(|it| it.variable == FUNCTION);
        let calls: usize = self.config.activities.iter().filter(calls_function).map(|spec| spec.concurrency).sum();
        // Commands and runtimes start no process that there are no descriptors for.
        let needed = FOR_THE_PROCESS + MAX_CALLS_IN_FLIGHT + polls + calls;
        if needed <= LIMIT {
            return Ok(());
        }
        let setting = if calls > polls { CONCURRENCY } else { MAX_POLLERS };
        refuse(&[format!(
            "the activities may have {polls} polls and {calls} function calls open, which can take {needed} file descriptors, and Lambda \
             allows {LIMIT}; lower {setting} by {} in all, or serve fewer activities from one function",
            needed - LIMIT
        )])
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        self.shut_down();
    }
}
