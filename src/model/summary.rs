//! What a drain did.

use std::collections::BTreeMap;

use serde::Serialize;

/// How a task ended. [`Summary`] counts each of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskOutcome {
    /// It was reported as a success.
    Succeeded,
    /// It was reported as a failure.
    Failed,
    /// Step Functions had closed it.
    Revoked,
    /// Its report could not be delivered.
    Unreported,
    /// It was left for whoever holds its token.
    Deferred,
}

/// What a drain did, over all its activities. This is the Lambda function's reply.
///
/// `succeeded`, `failed`, `revoked`, `unreported` and `deferred` add up to `received`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Why the drain ended.
    pub stopped: Stopped,
    /// GetActivityTask calls.
    pub polls: u64,
    /// Tasks received. Release markers are not tasks.
    pub received: u64,
    /// Tasks reported as a success.
    pub succeeded: u64,
    /// Tasks reported as a failure.
    pub failed: u64,
    /// Tasks that Step Functions had closed: they timed out, or their execution was stopped.
    pub revoked: u64,
    /// Tasks whose report could not be delivered. The invocation fails if there are any.
    pub unreported: u64,
    /// Tasks left for whoever holds their token to answer, or for their job.
    pub deferred: u64,
    /// Executions of a release machine that were started to end polls.
    pub releases: u64,
    /// Tasks among `succeeded` and `failed` whose report got no clear reply, and that were closed
    /// by the next attempt. The report probably arrived, but the task may have timed out instead.
    pub unconfirmed: u64,
    /// Tasks among `failed` that were failed as `Worker.Requeued`, through no fault of their own.
    pub requeued: u64,
    /// Polls whose reply was lost. Each may have carried a task, which waits for its timeout.
    pub lost_polls: u64,
    /// Jobs that gave their slots up. Each was counted as `deferred` by the invocation that began it.
    pub jobs_ended: u64,
    /// The same figures for each activity, by name. In those, this field is empty.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub activities: BTreeMap<String, Summary>,
}

/// Why a drain ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stopped {
    /// No task came for `WORKER_POLL_SECONDS`.
    Idle,
    /// There was no time for another poll, the next one was left to the next tick, or a woken
    /// invocation had polled for its minute.
    Budget,
    /// An activity reached the event's `max_tasks`.
    MaxTasks,
    /// The worker was told to stop.
    Shutdown,
    /// No machine in `WORKER_WATCH_ARNS` had a running execution, so there was no poll.
    NothingRunning,
    /// This invocation left the polling to another.
    AlreadyAwake,
    /// The drain failed. Only the summary inside an [`Error`](crate::Error) says this.
    Error,
    /// An activity is paused: by an operator, by its breaker, or because its handler was told to wait.
    Paused,
    /// Open jobs have all of an activity's slots. The end of one, or a tick, lets the queue go on.
    JobsRunning,
}

impl Summary {
    pub(crate) fn empty(stopped: Stopped) -> Self {
        Self {
            stopped,
            polls: 0,
            received: 0,
            succeeded: 0,
            failed: 0,
            revoked: 0,
            unreported: 0,
            deferred: 0,
            releases: 0,
            unconfirmed: 0,
            requeued: 0,
            lost_polls: 0,
            jobs_ended: 0,
            activities: BTreeMap::new(),
        }
    }

    pub(crate) fn total(stopped: Stopped, activities: impl IntoIterator<Item = (String, Self)>) -> Self {
        let activities = BTreeMap::from_iter(activities);
        let sum = |count: fn(&Self) -> u64| activities.values().map(count).sum();
        Self {
            stopped,
            polls: sum(|it| it.polls),
            received: sum(|it| it.received),
            succeeded: sum(|it| it.succeeded),
            failed: sum(|it| it.failed),
            revoked: sum(|it| it.revoked),
            unreported: sum(|it| it.unreported),
            deferred: sum(|it| it.deferred),
            releases: sum(|it| it.releases),
            unconfirmed: sum(|it| it.unconfirmed),
            requeued: sum(|it| it.requeued),
            lost_polls: sum(|it| it.lost_polls),
            jobs_ended: sum(|it| it.jobs_ended),
            activities,
        }
    }

    /// `ended` has a count for each activity's name.
    pub(crate) fn with_jobs_ended(mut self, ended: &BTreeMap<String, u64>) -> Self {
        for (name, own) in &mut self.activities {
            own.jobs_ended = ended.get(name).copied().unwrap_or(0);
        }
        Self::total(self.stopped, self.activities)
    }

    /// As it stands inside an error.
    pub(crate) fn failed(self) -> Self {
        Self { stopped: Stopped::Error, ..self }
    }

    pub(crate) fn count(&mut self, outcome: TaskOutcome) {
        *match outcome {
            TaskOutcome::Succeeded => &mut self.succeeded,
            TaskOutcome::Failed => &mut self.failed,
            TaskOutcome::Revoked => &mut self.revoked,
            TaskOutcome::Unreported => &mut self.unreported,
            TaskOutcome::Deferred => &mut self.deferred,
        } += 1;
    }

    pub(crate) fn log(&self) {
        let Self { polls, received, succeeded, failed, revoked, unreported, deferred, releases, .. } = self;
        let Self { unconfirmed, requeued, lost_polls, jobs_ended, .. } = self;
        let stopped = serde_json::json!(self.stopped);
        // One activity would only repeat the totals.
        let activities =
            (self.activities.len() > 1).then(|| serde_json::json!({"activities": self.activities}).to_string());
        tracing::info!(
            stopped = stopped.as_str(),
            polls,
            received,
            succeeded,
            failed,
            revoked,
            unreported,
            deferred,
            releases,
            unconfirmed,
            requeued,
            lost_polls,
            jobs_ended,
            fields = activities.map(tracing::field::display),
            "summary"
        );
    }
}
