//! One invocation, from its event to its summary, on any host and against any service.

mod event;
mod plan;
mod wake;
mod watch;

use std::time::Duration;

use tokio::time::Instant;

use crate::admission::Budget;
use crate::drain::{DrainOptions, Host, drain};
use crate::lease::{STANDBY_WINDOW, millis};
use crate::model::{Error, Lifetime, Stopped, Summary};
use event::Event;
pub(crate) use plan::{Plan, ReplyHook};

enum Decision {
    Skip(Stopped),
    Drain,
    /// Drain though no watched machine runs.
    Sweep,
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
            let budget = Budget::new(spec, config.reserve, host.lifetime);
            match budget.require_one_poll(&spec.name, now) {
                Ok(()) => {
                    self.warn_of_gaps(host, &spec.name, budget.time_to_last_poll(now));
                    timeouts.push(budget.call_timeout(now));
                }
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
            Decision::Drain | Decision::Sweep => None,
            Decision::DrainWoken(window) => Some(window),
        };
        if host.lifetime == Lifetime::LongRunning {
            for spec in &config.activities {
                tracing::info!(activity = spec.name, arn = spec.arn.as_str(), mode = %spec.poll_mode, "polling until told to stop");
            }
        }
        let now = Instant::now();
        let options = DrainOptions {
            max_tasks: event.max_tasks,
            is_wake_up: event.is_wake_up,
            expects_no_backlog: matches!(decision, Decision::Sweep),
            busy_until: now + window.unwrap_or_default(),
            last_poll: window.map(|_| now + wake::CLAIMING_TIME),
        };
        drain(config, &self.served, &self.changes, host, options).await
    }

    async fn decide(&self, host: &Host, event: &Event, timeout: Duration) -> Result<Decision, Error> {
        let config = &self.config;
        // A rule that matches every machine would have the worker wake itself for ever.
        if config.own_machines().any(|machine| Some(machine.as_str()) == event.woken_by.as_deref()) {
            return Ok(Decision::Skip(Stopped::AlreadyAwake));
        }
        // A lease bounds a burst by itself, and must hear of every wake-up.
        if let (Some(machine), Some(started), None) = (&config.wake_gate, event.woken_at, &host.table) {
            let window = self.gate.pass(&*host.service, machine, started, &host.id, timeout).await?;
            return Ok(window.map_or(Decision::Skip(Stopped::AlreadyAwake), Decision::DrainWoken));
        }
        let asks = host.lifetime != Lifetime::LongRunning && !event.is_wake_up;
        Ok(match asks && watch::nothing_runs(&host.service, &config.watched, timeout).await {
            true if event.always_poll => Decision::Sweep,
            true => Decision::Skip(Stopped::NothingRunning),
            false => Decision::Drain,
        })
    }

    fn warn_of_gaps(&self, host: &Host, activity: &str, polling_time: Duration) {
        if host.table.is_some() && millis(polling_time) < STANDBY_WINDOW {
            self.warned_of_gaps.call_once(|| {
                let more = (STANDBY_WINDOW - millis(polling_time)).div_ceil(1_000);
                tracing::warn!(activity, "the timeout is too short to hand the lease from tick to tick, so a backlog drains with gaps. Raise it by {more} s or more");
            });
        }
    }
}
