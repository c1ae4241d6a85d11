//! Running one task: its handler and its heartbeats, and then its report.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::instrument::WithSubscriber;
use tracing::{Instrument, debug, info, warn};

use super::hooks::TaskEnd;
use super::report::{self, Delivery};
use super::runner::TaskRunner;
use super::running::Running;
use super::{group, heartbeat, span};
use crate::admission::{FinishedTask, Outcome, PollPermit, Refusal, TaskPermit};
use crate::builtin::payload;
use crate::handler::{Answer, Context, Reply, names};
use crate::model::TaskOutcome;
use crate::service::Task;
use crate::telemetry::CustomMetric;

pub(crate) struct Ended {
    pub(crate) delivery: Delivery,
    pub(crate) duration: Duration,
    /// Why it was refused as it arrived, if it was.
    pub(crate) refusal: Option<Refusal>,
    pub(crate) handler_blocked: bool,
    pub(crate) metrics: Vec<CustomMetric>,
    /// The drain drops it once it has taken the rest, so that no poll opens before that.
    _slot: FinishedTask,
}

impl TaskRunner {
    /// Sets the handler to start, or says why it will not be called. The future owns the task's token and its permit,
    /// and completes once the task is answered and its handler has stopped.
    pub(crate) fn run(
        self: Arc<Self>,
        task: Task,
        poll: PollPermit,
        now: Instant,
    ) -> (Option<Refusal>, impl Future<Output = Ended>) {
        let spec = &self.scope.spec;
        let group = group::of(spec, &task.input, &self.warned_of_no_group);
        let (span, trace) = span::new(spec, &task, group.as_ref().map(|group| &*group.name), &self.hooks);
        let (permit, refusal) = poll.into_task(&task.input, group);
        if spec.payload_bucket.is_none() && spec.job_machine.is_none() {
            span.in_scope(|| payload::warn_of_pointers(&task.input));
        }
        let context = Context::new(self.scope.clone(), task.token, now, Some(permit.ticket()), trace);
        context.notes().span = Some(span.clone());
        if context.ticket().is_suspect() {
            let input_digest = context.ticket().input();
            warn!(parent: &span, %input_digest, "this input was in progress when a worker died, so it runs alone");
        }
        self.scope.policy.ask_for_reading();
        if refusal.is_none()
            && spec.starts_on_arrival()
            && let Some(started) = context.ticket().try_start(task.input.len(), context.latest_start())
        {
            context.mark_started(started);
        }
        // Here and not in the future, so that tasks that arrive together wake the handlers' thread once.
        let running = Running::start(&self, context.clone(), task.input, refusal, &span);
        // It holds an SDK call, and would otherwise be copied whole by each layer on its way to the runtime.
        (
            refusal,
            Box::pin(async move { self.run_and_report(context, running, permit, refusal).await }.instrument(span)),
        )
    }

    async fn run_and_report(
        &self,
        context: Context,
        mut running: Running,
        permit: TaskPermit,
        refusal: Option<Refusal>,
    ) -> Ended {
        let mut gone = pin!(heartbeat::until_gone(self, context.token()));

        // The handler and the heartbeats are only borrowed here, so losing the race ends neither.
        let answer = tokio::select! {
            biased;
            answer = running.answer() => Some(answer),
            () = context.until_cutoff() => {
                let failure = context.out_of_time();
                // Unlike a handler's cause, this one quotes no data. It names the setting to raise.
                warn!("{}", failure.cause());
                Some(Err(failure))
            }
            () = &mut gone => None,
        };
        let duration = context.started().map_or(Duration::ZERO, |started| started.elapsed());

        let reporting = async {
            let Some(answer) = answer else {
                warn!("Step Functions had closed the task: it timed out or was stopped");
                let (_, finished) = permit.finish(&self.revoked(&context), None);
                return (Delivery::new(TaskOutcome::Revoked), finished);
            };
            let mut delivery = pin!(self.report(answer, &context, permit));
            // Only the report's own reply decides now: a heartbeat that finds the task closed may be
            // seeing this very report. A heartbeat is safe to drop.
            tokio::select! {
                biased;
                delivery = &mut delivery => delivery,
                () = gone => delivery.await,
            }
        };
        let ((delivery, finished), stopped) = tokio::join!(biased; reporting, running.stop());

        if delivery.outcome == TaskOutcome::Revoked {
            self.scope.policy.doubt();
        }
        log_end(&delivery, duration, &context);
        if !self.hooks.on_task_end.is_empty() {
            self.run_hooks(&context, &delivery, duration).await;
        }
        let notes = std::mem::take(&mut *context.notes());
        Ended { delivery, duration, refusal, handler_blocked: !stopped, metrics: notes.metrics, _slot: finished }
    }

    async fn report(&self, answer: Answer, context: &Context, permit: TaskPermit) -> (Delivery, FinishedTask) {
        let spec = &self.scope.spec;
        let to = self.recipient(context.token());
        let end = || self.scope.deadlines.io_end(context.received());
        let units = context.notes().units;
        match answer {
            Ok(Reply::Deferred) => {
                let outcome = if spec.job_machine.is_some() { Outcome::JobStarted } else { Outcome::Succeeded };
                let (_, finished) = permit.finish(&outcome, units);
                (Delivery::new(TaskOutcome::Deferred), finished)
            }
            // Step Functions may yet reject an output, so a success is known only after its report.
            Ok(Reply::Now(output)) => {
                let delivery = report::deliver(to, Ok(output), end).await;
                let outcome = match &delivery.failure {
                    _ if delivery.outcome == TaskOutcome::Revoked => self.revoked(context),
                    Some(failure) => failure.outcome(spec, &self.scope.policy.get()),
                    None => Outcome::Succeeded,
                };
                let (_, finished) = permit.finish(&outcome, units);
                (delivery, finished)
            }
            // A failure is recorded at once, so that a pause holds back the very next start.
            Err(failure) => {
                let policy = self.scope.policy.get();
                let (verdict, finished) = permit.finish(&failure.outcome(spec, &policy), units);
                let failure = failure.after(verdict, spec, &policy);
                (report::deliver(to, Err(failure), end).await, finished)
            }
        }
    }

    /// What it means that Step Functions has closed the task.
    fn revoked(&self, context: &Context) -> Outcome {
        let is_overdue = context.started().is_some_and(|started| started.elapsed() > self.scope.task_time);
        if is_overdue { Outcome::Hung } else { Outcome::Nothing }
    }

    async fn run_hooks(&self, context: &Context, delivery: &Delivery, duration: Duration) {
        let outcome = delivery.outcome;
        let report_arrived =
            matches!(outcome, TaskOutcome::Succeeded | TaskOutcome::Failed) && !delivery.is_unconfirmed;
        let end =
            TaskEnd { context: context.clone(), outcome, failure: delivery.failure.clone(), report_arrived, duration };
        let hooks = self.hooks.on_task_end.clone();
        let calling = async move { hooks.iter().for_each(|hook| hook(&end)) };
        // The user's code runs where handlers do. The task is over, so nothing depends on how that ends.
        tokio::select! {
            biased;
            _ = self.handler_runtime.spawn(calling.in_current_span().with_current_subscriber()) => {}
            () = self.scope.deadlines.until_io_end(context.received()) => {}
        }
    }
}

fn log_end(delivery: &Delivery, duration: Duration, context: &Context) {
    let input = context.ticket().input();
    // Up to 90 a second are requeued in the search for other groups, and their lines would cost more than the worker does.
    let is_surplus = context.ticket().group().is_some() && context.started().is_none();
    if let Some(failure) = &delivery.failure {
        let stderr = failure.stderr();
        match failure.requeued_for() {
            Some(error) if is_surplus => debug!(error, input_digest = %input, "task requeued"),
            Some(error) => info!(error, stderr, input_digest = %input, "task requeued"),
            None => warn!(error = failure.error(), stderr, input_digest = %input, "task failed"),
        }
        // A cause may quote data. But of an error with no name, it is all that there is to know.
        if failure.error() == names::TASK_FAILED {
            debug!(cause = failure.cause(), "the error has no name");
        }
    }
    debug!(outcome = ?delivery.outcome, milliseconds = duration.as_millis() as u64, "task ended");
}
