//! One invocation, from its event to its summary, on any host and against any service.

use std::num::NonZeroU64;
use std::sync::Arc;

use serde_json::Value;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::config::{self, Config};
use crate::drain::Drain;
use crate::event::Options;
use crate::handler::Handler;
use crate::horizon::{Horizon, Stop};
use crate::service::{MAX_WORKER_NAME_BYTES, Service, cut};
use crate::task::Desk;
use crate::{Error, Summary};

/// The checked settings, and a handler for each of their activities.
pub(crate) struct Plan {
    pub(crate) config: Config,
    pub(crate) handlers: Vec<Handler>,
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

/// What the host supplies.
pub(crate) struct Invocation {
    pub(crate) service: Arc<dyn Service>,
    pub(crate) handler_runtime: Handle,
    /// The worker's name, unless the settings give one.
    pub(crate) default_name: String,
    /// A long-running worker has none.
    pub(crate) deadline: Option<Instant>,
    pub(crate) stop: Stop,
}

impl Invocation {
    pub(crate) async fn run(self, plan: &Plan, event: &Value) -> Result<Summary, Error> {
        let result = self.drain(plan, event).await;
        if let Some(summary) = result.as_ref().map_or_else(Error::summary, Some) {
            summary.log();
        }
        result
    }

    async fn drain(self, plan: &Plan, event: &Value) -> Result<Summary, Error> {
        let config = &plan.config;
        let options = Options::from_event(event)?;
        let horizon = Horizon::new(config, self.deadline, self.stop);
        let desks = config.activities.iter().zip(&plan.handlers).map(|(activity, handler)| Desk {
            activity: activity.clone(),
            handler: handler.clone(),
            handler_runtime: self.handler_runtime.clone(),
            service: self.service.clone(),
            horizon: horizon.clone(),
            heartbeat: config.heartbeat,
        });
        let desks = desks.collect();
        let name = cut(config.name.as_ref().unwrap_or(&self.default_name), MAX_WORKER_NAME_BYTES);
        let max_tasks = options.max_tasks.map_or(u64::MAX, NonZeroU64::get);
        Drain::new(config, horizon, desks, name, max_tasks).run().await
    }
}
