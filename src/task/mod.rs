//! One task, from receipt to report.

mod heartbeat;
pub(crate) mod report;
mod running;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tracing::{debug, warn};

use crate::handler::{Answer, Failure, Handler, Reply, names};
use crate::model::{Arn, Cutoff, Deadlines, Error, TaskOutcome, TaskToken};
use crate::service::{Service, Task};
use report::{Delivery, Recipient};
use running::Running;

/// What all tasks of one activity share.
pub(crate) struct TaskRunner {
    pub(crate) activity: Arn,
    pub(crate) handler: Handler,
    /// Handlers run apart from the worker's I/O, so that one that blocks can't hold up a heartbeat.
    pub(crate) handler_runtime: Handle,
    pub(crate) service: Arc<dyn Service>,
    pub(crate) deadlines: Deadlines,
    pub(crate) heartbeat: Option<Duration>,
}

pub(crate) struct Ended {
    pub(crate) outcome: TaskOutcome,
    pub(crate) duration: Duration,
    /// An error that must stop the drain and fail the invocation.
    pub(crate) error: Option<Error>,
    pub(crate) handler_blocked: bool,
}

/// Sets the handler to start at `start`. The future owns the task's token, and completes once the
/// task is answered and its handler has stopped.
pub(crate) fn take(
    runner: Arc<TaskRunner>,
    Task { token, input }: Task,
    start: Instant,
) -> impl Future<Output = Ended> {
    // Here and not in the future, so that tasks that arrive together wake the handlers' thread once.
    let running = Running::start(&runner, token.clone(), input, start);
    async move { run_and_report(&runner, token, running, start).await }
}

async fn run_and_report(runner: &TaskRunner, token: TaskToken, mut running: Running, start: Instant) -> Ended {
    let recipient = Recipient { service: &*runner.service, region: runner.activity.region(), token: &token };
    let mut gone = pin!(heartbeat::until_gone(recipient, runner.heartbeat));

    // The handler and the heartbeats are only borrowed here, so losing the race ends neither.
    let answer = tokio::select! {
        biased;
        answer = running.answer() => Some(answer),
        () = runner.deadlines.until_cutoff(start, Duration::ZERO) => Some(out_of_time(&runner.deadlines, start)),
        () = &mut gone => None,
    };
    let duration = start.elapsed();

    let reporting = async {
        let result = match answer {
            None => return Delivery::unsent(TaskOutcome::Revoked),
            Some(Ok(Reply::Deferred)) => return Delivery::unsent(TaskOutcome::Deferred),
            Some(Ok(Reply::Now(output))) => Ok(output),
            Some(Err(failure)) => Err(failure),
        };
        let mut delivery = pin!(report::deliver(recipient, result, || runner.deadlines.io_end(start)));
        // Only the report's own reply decides now: a heartbeat that finds the task closed may be
        // seeing this very report. A heartbeat is safe to drop.
        tokio::select! {
            biased;
            delivery = &mut delivery => delivery,
            () = gone => delivery.await,
        }
    };
    let (delivery, stopped) = tokio::join!(biased; reporting, running.stop(&runner.deadlines, start));

    let Delivery { outcome, failure, error } = delivery;
    if let Some(failure) = failure {
        warn!(activity = runner.activity.name(), error = failure.error(), "task failed");
    }
    if outcome == TaskOutcome::Revoked {
        warn!(activity = runner.activity.name(), "Step Functions had closed the task: it timed out or was stopped");
    }
    debug!(activity = runner.activity.name(), ?outcome, milliseconds = duration.as_millis() as u64, "task ended");
    Ended { outcome, duration, error, handler_blocked: !stopped }
}

fn out_of_time(deadlines: &Deadlines, start: Instant) -> Answer {
    let (name, when) = match deadlines.cutoff(start) {
        Some((_, Cutoff::Shutdown)) => (names::SHUTDOWN, "because the worker was told to stop"),
        _ => (names::DEADLINE_EXCEEDED, "at the invocation's deadline"),
    };
    let seconds = start.elapsed().as_secs_f64();
    let fix = "raise WORKER_TASK_SECONDS if tasks need longer";
    Err(Failure::new(name, format!("the handler was cancelled after {seconds:.1} s {when}; {fix}")))
}
