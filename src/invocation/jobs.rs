//! What an invocation does for open jobs, before its drain and beside it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Plan;
use super::event::Event;
use crate::admission::Budget;
use crate::config::{ActivitySpec, LivePolicies};
use crate::drain::Host;
use crate::jobs::{SweepContext, Sweeper, is_job_name};

/// Even an invocation that is too short for a poll keeps its jobs' tasks alive.
const LEAST_TIME: Duration = Duration::from_secs(2);

impl Plan {
    /// There is one if any activity has jobs.
    pub(super) fn sweeper(&self, host: &Host, policies: &Arc<LivePolicies>) -> Option<Sweeper> {
        let with_jobs = self.served.iter().enumerate().filter(|(_, it)| it.spec.has_jobs());
        let specs = Vec::from_iter(with_jobs.map(|(index, it)| (it.spec.clone(), policies.of(index))));
        if specs.is_empty() {
            return None;
        }
        let context = SweepContext {
            service: host.service.clone(),
            executions: host.backends.executions.clone()?,
            table: host.table.clone()?,
            clock: host.clock,
            lifetime: host.lifetime,
            stop: host.stop.clone(),
            metrics: host.metrics_output(&self.config),
        };
        Some(Sweeper::new(context, specs, &self.changes))
    }

    /// A tick sweeps all open jobs, and a job's end visits that one. This comes first, since it frees slots.
    pub(super) async fn visit_jobs(&self, sweeper: &Sweeper, host: &Host, event: &Event) {
        let now = Instant::now();
        let budgets = self.served.iter().map(|it| Budget::new(&it.spec, self.config.reserve, host.lifetime));
        let to_last_poll = budgets.map(|budget| budget.time_to_last_poll(now)).min().unwrap_or_default();
        let time = (to_last_poll / 2).max(LEAST_TIME);
        if !event.is_wake_up {
            return sweeper.sweep(time).await;
        }
        for jobs in &sweeper.activities {
            if let Some(name) = ended_job(event, &jobs.spec) {
                sweeper.visit_ended(jobs, name, time).await;
            }
        }
    }

    /// Whether the event is only about an execution that somebody else has started on a job's machine.
    pub(super) fn is_about_anothers_job(&self, event: &Event) -> bool {
        let is_watched = self.config.watched.iter().any(|machine| Some(machine.as_str()) == event.woken_by.as_deref());
        let is_anothers = |spec: &ActivitySpec| is_about_job_machine(event, spec) && ended_job(event, spec).is_none();
        !is_watched && self.config.activities.iter().any(is_anothers)
    }
}

/// The name of this activity's job that the event is about, if it is about one.
pub(super) fn ended_job<'a>(event: &'a Event, spec: &ActivitySpec) -> Option<&'a str> {
    let name = event.execution.as_deref()?;
    (is_about_job_machine(event, spec) && is_job_name(name)).then_some(name)
}

fn is_about_job_machine(event: &Event, spec: &ActivitySpec) -> bool {
    spec.job_machine.as_ref().is_some_and(|machine| Some(machine.as_str()) == event.woken_by.as_deref())
}

/// Runs `drain`, and sweeps now and then while it lasts.
pub(super) async fn sweeping_beside<T>(sweeper: Option<&Sweeper>, drain: impl Future<Output = T>) -> T {
    let Some(sweeper) = sweeper else { return drain.await };
    let is_over = CancellationToken::new();
    let draining = async {
        let result = drain.await;
        is_over.cancel();
        result
    };
    tokio::join!(biased; draining, sweeper.keep_sweeping(&is_over)).0
}
