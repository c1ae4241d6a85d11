//! What a drain did.

use std::collections::BTreeMap;

use serde::Serialize;

/// How a task ended. [`Summary`] counts each of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskOutcome {
    /// The worker reported it as a success.
    Succeeded,
    /// The worker reported it as a failure.
    Failed,
    /// Step Functions had already closed it, because it timed out or its execution was stopped.
    Revoked,
    /// The worker could not deliver its result to Step Functions.
    Unreported,
    /// It was left open, to be answered by whoever has its token.
    Deferred,
}

/// Counts what the worker did in one invocation or one long run, over all its activities. The Lambda function returns
/// this as its response.
///
/// `succeeded`, `failed`, `revoked`, `unreported` and `deferred` add up to `received`.
///
/// ```
/// use std::time::Duration;
/// use serde_json::json;
/// use sfn_activity_worker::testing::TestKit;
/// use sfn_activity_worker::{Context, Failure, Stopped, Worker};
///
/// async fn parse(text: String, _: Context) -> Result<u32, Failure> {
///     Ok(text.parse::<u32>()?)
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let kit = TestKit::new(Worker::builder().handler(parse))?;
/// for input in ["1", "2", "three"] {
///     kit.start(input);
/// }
///
/// let summary = kit.invoke(json!({}), Duration::from_secs(300)).await?;
/// assert_eq!((summary.received, summary.succeeded, summary.failed), (3, 2, 1));
/// assert_eq!(summary.stopped, Stopped::Idle); // The queue was empty.
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Why the worker stopped.
    pub stopped: Stopped,
    /// How many GetActivityTask calls the worker made.
    pub polls: u64,
    /// Tasks received. This leaves out the no-op tasks that end open polls.
    pub received: u64,
    /// Tasks reported as a success.
    pub succeeded: u64,
    /// Tasks reported as a failure.
    pub failed: u64,
    /// Tasks that Step Functions had already closed, because they timed out or their execution was stopped.
    pub revoked: u64,
    /// Tasks whose result could not be delivered to Step Functions. The invocation fails if there are any.
    pub unreported: u64,
    /// Tasks that were left open, to be answered by whoever has their token, or when their job ends.
    pub deferred: u64,
    /// Executions of a release state machine that the worker started to end its open polls.
    pub releases: u64,
    /// Tasks among `succeeded` and `failed` whose result may not have arrived. The worker got no clear reply when it
    /// reported the result, and found the task closed when it tried again. The first report probably arrived, but the
    /// task may have timed out instead.
    pub unconfirmed: u64,
    /// Tasks among `failed` that the worker failed as `Worker.Requeued` to put them back in the queue, for example
    /// because the API throttled them or the queue was paused.
    pub requeued: u64,
    /// Polls whose reply was lost. Each may have carried a task, which then stays unanswered until its timeout.
    pub lost_polls: u64,
    /// Jobs that have ended, and no longer count against the concurrency limit. The invocation that started a job
    /// counted its task as `deferred`.
    pub jobs_ended: u64,
    /// The same figures for each activity, by name. In these nested summaries, this field is empty.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub activities: BTreeMap<String, Summary>,
}

/// Why the worker stopped taking tasks and returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stopped {
    /// No task came for `WORKER_POLL_SECONDS`.
    Idle,
    /// The invocation's time for polling was over. Either too little was left for another poll, or the worker left the
    /// next poll to the next scheduled invocation, or an invocation started by a wake-up had polled for its one minute.
    Budget,
    /// An activity had taken as many tasks as the event's `max_tasks` allows.
    MaxTasks,
    /// The worker was told to stop.
    Shutdown,
    /// No state machine in `WORKER_WATCH_ARNS` had a running execution, so the worker did not poll.
    NothingRunning,
    /// This invocation left the polling to another invocation.
    AlreadyAwake,
    /// The worker failed. Only the summary inside an [`Error`](crate::Error) has this value.
    Error,
    /// An activity is paused, either by an operator, by its circuit breaker, or because the API told its handler to
    /// wait.
    Paused,
    /// Running jobs take up an activity's whole concurrency limit. The worker looks again when a job ends, or at the
    /// next scheduled invocation.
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
