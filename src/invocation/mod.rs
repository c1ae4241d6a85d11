//! One invocation, from its event to its summary, on any host and against any service.

mod event;
mod plan;
mod wake;
mod watch;

use std::time::Duration;

use tokio::time::Instant;

use crate::drain::{Budget, DrainOptions, Host, drain};
use crate::model::{Error, Stopped, Summary};
use event::Event;
pub(crate) use plan::Plan;

enum Decision {
    Skip(Stopped),
    Drain,
    /// Drain on behalf of all the executions that start within this time.
    DrainWoken(Duration),
}

impl Plan {
    /// `event` is JSON text.
    pub(crate) async fn invoke(&self, host: &Host, event: &str) -> Result<Summary, Error> {
        let result = self.drain_or_skip(host, event).await;
        if let Some(summary) = result.as_ref().map_or_else(Error::summary, Some) {
            summary.log();
        }
        result
    }

    async fn drain_or_skip(&self, host: &Host, event: &str) -> Result<Summary, Error> {
        let (config, event, now) = (&self.config, Event::read(event)?, Instant::now());
        // First, so that a timeout that is too short shows before there is any work.
        let (mut timeouts, mut too_short) = (Vec::new(), None);
        for spec in &config.activities {
            let budget = Budget::new(spec, config.reserve, host.deadline);
            match budget.require_one_poll(&spec.name, now) {
                Ok(()) => timeouts.push(budget.call_timeout(now)),
                Err(error) => too_short = too_short.or(Some(error)),
            }
        }
        let decision = match timeouts.into_iter().min() {
            Some(timeout) => self.decide(host, &event, timeout).await?,
            None => Decision::Skip(Stopped::Budget),
        };
        let window = match decision {
            Decision::Skip(stopped) => {
                let each = config.activities.iter().map(|spec| (spec.name.clone(), Summary::empty(stopped)));
                return too_short.map_or_else(|| Ok(Summary::total(stopped, each)), Err);
            }
            Decision::Drain => None,
            Decision::DrainWoken(window) => Some(window),
        };
        for spec in config.activities.iter().filter(|_| host.deadline.is_none()) {
            tracing::info!(activity = spec.name, arn = spec.arn.as_str(), mode = %spec.poll_mode, "polling until told to stop");
        }
        let now = Instant::now();
        let options = DrainOptions {
            max_tasks: event.max_tasks,
            busy_until: now + window.unwrap_or_default(),
            last_poll: window.map(|_| now + wake::CLAIMING_TIME),
        };
        drain(config, &self.served, host, options).await
    }

    async fn decide(&self, host: &Host, event: &Event, timeout: Duration) -> Result<Decision, Error> {
        let config = &self.config;
        // A rule that matches every machine would have the worker wake itself for ever.
        if config.own_machines().any(|machine| Some(machine.as_str()) == event.woken_by.as_deref()) {
            return Ok(Decision::Skip(Stopped::AlreadyAwake));
        }
        if let (Some(machine), Some(started)) = (&config.wake_gate, event.woken_at) {
            let window = self.gate.pass(&*host.service, machine, started, &host.id, timeout).await?;
            return Ok(window.map_or(Decision::Skip(Stopped::AlreadyAwake), Decision::DrainWoken));
        }
        let may_skip = host.deadline.is_some() && !event.always_poll && !event.is_wake_up;
        let skips = may_skip && watch::nothing_runs(&host.service, &config.watched, timeout).await;
        Ok(if skips { Decision::Skip(Stopped::NothingRunning) } else { Decision::Drain })
    }
}
