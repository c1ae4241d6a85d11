//! One task, from receipt to report.

mod heartbeat;
mod hooks;
pub(crate) mod report;
mod running;
mod span;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tracing::instrument::WithSubscriber;
use tracing::{Instrument, debug, warn};

use crate::admission::Start;
use crate::handler::{Answer, Context, Failure, Handler, Reply, Scope, names};
use crate::model::{Cutoff, Deadlines, Error, TaskOutcome, TaskToken};
use crate::service::{Service, Task};
use crate::telemetry::CustomMetric;
pub(crate) use hooks::Hooks;
pub use hooks::TaskEnd;
use report::{Delivery, Recipient};
use running::Running;

/// Runs the tasks of one activity.
#[derive(Clone)]
pub(crate) struct TaskRunner {
    pub(crate) scope: Arc<Scope>,
    pub(crate) handler: Arc<dyn Handler>,
    /// Handlers run apart from the worker's I/O, so that one that blocks can't hold up a heartbeat.
    pub(crate) handler_runtime: Handle,
    pub(crate) service: Arc<dyn Service>,
    pub(crate) hooks: Hooks,
    /// Takes a fault that would hit every task, while the task that met it is still running.
    pub(crate) stop_claiming: Arc<dyn Fn(Error) + Send + Sync>,
}

pub(crate) struct Ended {
    pub(crate) delivery: Delivery,
    pub(crate) duration: Duration,
    pub(crate) handler_blocked: bool,
    /// Of a batch's tasks, only one does.
    pub(crate) stands_for_call: bool,
    pub(crate) metrics: Vec<CustomMetric>,
}

impl TaskRunner {
    /// Sets the handler to start. The future owns the task's token, and completes once the task is answered and its handler has stopped.
    pub(crate) fn run(self: Arc<Self>, task: Task, start: Start, now: Instant) -> impl Future<Output = Ended> {
        let (span, trace) = span::new(&self.scope.spec, &task, &self.hooks);
        let (start, pending_start) = match start {
            Start::At(start) => (start, None),
            Start::Later(pending) => (now, Some(pending)),
        };
        let context = Context::new(self.scope.clone(), task.token.clone(), start, trace);
        let mut notes = context.notes();
        notes.span = Some(span.clone());
        notes.pending_start = pending_start;
        drop(notes);
        // Here and not in the future, so that tasks that arrive together wake the handlers' thread once.
        let running = Running::start(&self, context.clone(), task.input, start, &span);
        async move { self.run_and_report(context, running, start).await }.instrument(span)
    }

    pub(crate) fn recipient<'a>(&'a self, token: &'a TaskToken) -> Recipient<'a> {
        Recipient {
            service: &*self.service,
            region: self.scope.spec.arn.region(),
            token,
            lifetime: self.scope.deadlines.lifetime,
        }
    }

    async fn run_and_report(&self, context: Context, mut running: Running, start: Instant) -> Ended {
        let (deadlines, token) = (&self.scope.deadlines, context.token());
        let mut gone = pin!(heartbeat::until_gone(self, token));

        // The handler and the heartbeats are only borrowed here, so losing the race ends neither.
        let answer = tokio::select! {
            biased;
            answer = running.answer() => Some(answer),
            () = deadlines.until_cutoff(start) => Some(out_of_time(deadlines, start)),
            () = &mut gone => None,
        };
        let duration = start.elapsed();

        let reporting = async {
            let result = match answer {
                None => {
                    warn!("Step Functions had closed the task: it timed out or was stopped");
                    return Delivery::new(TaskOutcome::Revoked);
                }
                Some(Ok(Reply::Deferred)) => return Delivery::new(TaskOutcome::Deferred),
                Some(Ok(Reply::Now(output))) => Ok(output),
                Some(Err(failure)) => Err(failure),
            };
            let mut delivery = pin!(report::deliver(self.recipient(token), result, || deadlines.io_end(start)));
            // Only the report's own reply decides now: a heartbeat that finds the task closed may be
            // seeing this very report. A heartbeat is safe to drop.
            tokio::select! {
                biased;
                delivery = &mut delivery => delivery,
                () = gone => delivery.await,
            }
        };
        let (delivery, stopped) = tokio::join!(biased; reporting, running.stop(deadlines, start));

        if let Some(failure) = &delivery.failure {
            warn!(error = failure.error(), stderr = failure.stderr.as_deref(), "task failed");
        }
        debug!(outcome = ?delivery.outcome, milliseconds = duration.as_millis() as u64, "task ended");
        if !self.hooks.on_task_end.is_empty() {
            self.tell_hooks(&context, &delivery, duration, start).await;
        }
        let notes = std::mem::take(&mut *context.notes());
        Ended {
            delivery,
            duration,
            handler_blocked: !stopped,
            stands_for_call: !notes.is_one_of_many,
            metrics: notes.metrics,
        }
    }

    async fn tell_hooks(&self, context: &Context, delivery: &Delivery, duration: Duration, start: Instant) {
        let (outcome, hooks) = (delivery.outcome, self.hooks.on_task_end.clone());
        let report_arrived =
            matches!(outcome, TaskOutcome::Succeeded | TaskOutcome::Failed) && !delivery.is_unconfirmed;
        let end =
            TaskEnd { context: context.clone(), outcome, failure: delivery.failure.clone(), report_arrived, duration };
        let telling = async move { hooks.iter().for_each(|hook| hook(&end)) };
        // The user's code runs where handlers do. The task is over, so nothing depends on how that ends.
        tokio::select! {
            biased;
            _ = self.handler_runtime.spawn(telling.in_current_span().with_current_subscriber()) => {}
            () = self.scope.deadlines.until_io_end(start) => {}
        }
    }
}

fn out_of_time(deadlines: &Deadlines, start: Instant) -> Answer {
    let (name, when) = match deadlines.cutoff(start) {
        Some((_, Cutoff::Shutdown)) => (names::SHUTDOWN, "because the worker was told to stop"),
        Some((_, Cutoff::LeaseEnd)) => {
            return Err(Failure::new(
                names::SHUTDOWN,
                "the handler was cancelled because the worker could not renew its lease",
            ));
        }
        _ => (names::DEADLINE_EXCEEDED, "at the invocation's deadline"),
    };
    let seconds = start.elapsed().as_secs_f64();
    let fix = "raise WORKER_TASK_SECONDS if tasks need longer";
    Err(Failure::new(name, format!("the handler was cancelled after {seconds:.1} s {when}; {fix}")))
}
