//! What one activity has done, for its summary and its metrics.

use tokio::time::Instant;

use super::shared::Drain;
use crate::config::ActivitySpec;
use crate::model::{Stopped, Summary, TaskOutcome};
use crate::task::Ended;
use crate::telemetry::Metrics;

pub(super) struct Tally {
    pub(super) summary: Summary,
    pub(super) metrics: Metrics,
    /// Handlers that were cancelled and did not stop.
    pub(super) blocked_handlers: usize,
    /// A task that has started a machine's job counts in the metrics when that ends.
    starts_jobs: bool,
}

impl Tally {
    pub(super) fn new(drain: &Drain, spec: &ActivitySpec) -> Self {
        let metrics = Metrics::new(drain.host.metrics_output(drain.config), spec.arn.clone());
        Self {
            summary: Summary::empty(Stopped::Idle),
            metrics,
            blocked_handlers: 0,
            starts_jobs: spec.job_machine.is_some(),
        }
    }

    pub(super) fn task_ended(&mut self, ended: &mut Ended, now: Instant) {
        for metric in ended.metrics.drain(..) {
            self.metrics.record(metric, now);
        }
        let is_requeued = ended.delivery.is_requeued();
        if !(self.starts_jobs && ended.delivery.outcome == TaskOutcome::Deferred) {
            self.metrics.task_ended(ended.delivery.outcome, is_requeued, ended.duration, now);
        }
        self.summary.requeued += u64::from(is_requeued);
        self.summary.count(ended.delivery.outcome);
        self.summary.unconfirmed += u64::from(ended.delivery.is_unconfirmed);
        self.blocked_handlers += usize::from(ended.handler_blocked);
    }

    pub(super) fn released(&mut self, now: Instant) {
        self.summary.releases += 1;
        self.metrics.released(now);
    }
}
