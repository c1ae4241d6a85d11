//! One invocation, from its event to its summary, on any host and against any service.

mod event;
mod plan;
mod wake;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::drain::{Budget, Drain, DrainOptions};
use crate::model::{Arn, Deadlines, Error, MAX_WORKER_NAME_BYTES, Stop, Stopped, Summary, cut};
use crate::service::Service;
use crate::task::TaskRunner;
use crate::telemetry::MetricsSink;
use event::Event;
pub(crate) use plan::Plan;

/// What the host supplies.
pub(crate) struct Invocation {
    pub(crate) service: Arc<dyn Service>,
    pub(crate) handler_runtime: Handle,
    /// Tells this invocation from others. It is the worker's name, unless the settings give one.
    pub(crate) id: String,
    /// A long-running worker has none.
    pub(crate) deadline: Option<Instant>,
    pub(crate) stop: Stop,
    pub(crate) metrics: MetricsSink,
}

enum Decision {
    Skip(Stopped),
    Drain,
    /// Drain on behalf of all the executions that start within this time.
    DrainWoken(Duration),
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
        let (config, event) = (&plan.config, Event::read(event)?);
        let (budget, now) = (Budget::new(config, self.deadline, None), Instant::now());
        // First, so that a timeout that is too short shows before there is any work.
        budget.require_one_poll(now)?;
        let window = match self.decide(plan, &event, budget.call_timeout(now)).await? {
            Decision::Skip(stopped) => return Ok(Summary::empty(stopped)),
            Decision::Drain => None,
            Decision::DrainWoken(window) => Some(window),
        };
        if self.deadline.is_none() {
            let activities = Vec::from_iter(config.activities.iter().map(Arn::as_str)).join(",");
            tracing::info!(activities, mode = %config.poll_mode, "polling until told to stop");
        }
        let (now, deadlines) =
            (Instant::now(), Deadlines::new(self.deadline, self.stop, config.task_time, config.reserve));
        let runners = config.activities.iter().zip(&plan.handlers).map(|(activity, handler)| TaskRunner {
            activity: activity.clone(),
            handler: handler.clone(),
            handler_runtime: self.handler_runtime.clone(),
            service: self.service.clone(),
            deadlines: deadlines.clone(),
            heartbeat: config.heartbeat,
        });
        let runners = runners.collect();
        let options = DrainOptions {
            worker_name: cut(config.name.as_ref().unwrap_or(&self.id), MAX_WORKER_NAME_BYTES).into(),
            max_tasks: event.max_tasks,
            busy_until: now + window.unwrap_or_default(),
            last_poll: window.map(|_| now + wake::CLAIMING_TIME),
            metrics: self.metrics,
        };
        Drain::new(config, deadlines, runners, options).run().await
    }

    async fn decide(&self, plan: &Plan, event: &Event<'_>, timeout: Duration) -> Result<Decision, Error> {
        let config = &plan.config;
        // A rule that matches every machine would have the worker wake itself for ever.
        if config.own_machines().any(|machine| Some(machine.as_str()) == event.woken_by) {
            return Ok(Decision::Skip(Stopped::AlreadyAwake));
        }
        if let (Some(machine), Some(started)) = (&config.wake_gate, event.woken_at) {
            let window = plan.gate.pass(&*self.service, machine, started, &self.id, timeout).await?;
            return Ok(window.map_or(Decision::Skip(Stopped::AlreadyAwake), Decision::DrainWoken));
        }
        let may_skip = self.deadline.is_some() && !event.always_poll;
        let skips = may_skip && watch::nothing_runs(&self.service, &config.watched, timeout).await;
        Ok(if skips { Decision::Skip(Stopped::NothingRunning) } else { Decision::Drain })
    }
}
