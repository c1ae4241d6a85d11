//! What an activity makes of each piece of work that comes back.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::activity::{ActivityState, Readiness};
use super::pollers::PROMPT;
use super::work::Event;
use super::{Shared, breaker, release, sharing};
use crate::model::{Error, ErrorKind, TaskOutcome};
use crate::service::{ServiceError, ServiceFault, Task};
use crate::task::Ended;
use crate::task::report::ReportError;

const POLL: &str = "states:GetActivityTask";
/// An invocation gives up after this long, and leaves the queue to the next.
const MAX_OUTAGE: Duration = Duration::from_secs(30);

impl ActivityState {
    pub(super) fn apply(&mut self, shared: &mut Shared, event: Event, now: Instant) {
        match event {
            Event::HandlerStarted(Ok(task_time)) => self.handler_started(shared, task_time),
            Event::Polled { began, reply: Ok(Some(task)) } => self.receive(shared, task, began, now),
            Event::Polled { began, reply: Ok(None) } => self.pollers.got_nothing(began),
            Event::Polled { began, reply: Err(error) } => self.poll_failed(shared, error, began, now),
            Event::HungUp { began } => self.pollers.closed(began),
            Event::TaskEnded { ended, is_probe } => self.task_ended(shared, *ended, is_probe, now),
            Event::TableReplied(call) => self.table_replied(shared, &call.0, call.1, now),
            Event::ReleaseStarted(started) => self.release_started(started, now),
            Event::HandlerStarted(Err(error))
            | Event::Fault(error)
            | Event::MarkerAnswered(Some(ReportError::Everyone(error))) => {
                self.faults.stop_claiming(error);
            }
            Event::MarkerAnswered(Some(ReportError::ThisTask(error))) => self.faults.fail_at_the_end(error),
            Event::MarkerAnswered(_) => {}
        }
    }

    fn handler_started(&mut self, shared: &Shared, task_time: Option<Duration>) {
        self.readiness = Readiness::Ready;
        let Some(task_time) = task_time else { return };
        self.budget.task_time = task_time;
        Arc::make_mut(&mut Arc::make_mut(&mut self.runner).scope).deadlines.task_time =
            self.budget.time_after_stop(&self.spec);
        if let Some(sharing) = &mut self.sharing {
            sharing.lease.applicant.term = sharing::term(shared, self.budget);
        }
        // A standby may come this far with little time left, which is no fault of the settings.
        if let Err(error) = self.budget.require_one_poll(&self.spec.name, shared.began) {
            self.faults.stop_claiming(error);
        }
    }

    fn receive(&mut self, shared: &mut Shared, task: Task, began: Instant, now: Instant) {
        if let Some(named) = release::marked_activity(&task.input) {
            self.pollers.got_reply(began);
            self.check_marker(shared, &named);
            let answer = release::answer(self.runner.clone(), task.token);
            return shared.work.spawn(self.index, async { Event::MarkerAnswered(answer.await) });
        }
        if shared.options.expects_no_backlog && self.summary.received == 0 && now - began <= PROMPT {
            warn!(
                activity = self.spec.name,
                "a task was waiting while no watched machine ran. Add its machine to WORKER_WATCH_ARNS"
            );
        }
        let is_probe = self.is_probing() && self.pressure.probes_in_hand == 0 && self.pause_end(shared).is_none();
        self.pressure.probes_in_hand += usize::from(is_probe);
        self.pollers.got_task(began, now);
        self.in_hand += 1;
        self.summary.received += 1;
        let (start, turn) =
            if self.spec.books_late() { (now, Some(self.rate.turn())) } else { (self.rate.get().book(now), None) };
        let ending = self.runner.clone().run(task, start, turn);
        shared.work.spawn(self.index, async move { Event::TaskEnded { ended: Box::new(ending.await), is_probe } });
    }

    /// A marker names the activity whose poll it was meant to end.
    fn check_marker(&mut self, shared: &Shared, named: &str) {
        if named == self.spec.arn.as_str() {
            return;
        }
        let fix =
            "Give each activity the release machine whose Task names it: in WORKER_RELEASE_ARN, in the same order";
        match shared.config.activities.iter().find(|other| other.arn.as_str() == named) {
            Some(other) => {
                let message =
                    format!("the release machine of {} sends its markers to {}. {fix}", other.arn, self.spec.arn);
                warn!(activity = self.spec.name, "{message}");
                self.faults.fail_at_the_end(Error::new(ErrorKind::InvalidSettings, message));
            }
            None => {
                warn!(activity = self.spec.name, "a worker of another activity sends its release markers here. {fix}")
            }
        }
    }

    fn task_ended(&mut self, shared: &mut Shared, ended: Ended, is_probe: bool, now: Instant) {
        let Ended { delivery, duration, handler_blocked, is_passenger, metrics } = ended;
        self.in_hand -= 1;
        self.pressure.probes_in_hand -= usize::from(is_probe);
        let (failure, wall_time) = (delivery.failure.as_ref(), || shared.host.clock.now());
        if let Some(delay) = failure.and_then(|failure| failure.retry_after) {
            breaker::wait(&mut self.pressure.state(), delay, wall_time());
        }
        if self.spec.breaker_failures.is_some()
            && delivery.outcome != TaskOutcome::Revoked
            && (is_probe || !is_passenger)
        {
            breaker::record(&mut self.pressure.state(), &self.spec, failure, is_probe, wall_time());
        }
        shared.busy_until = shared.busy_until.max(now);
        metrics.into_iter().for_each(|metric| self.metrics.record(metric, now));
        self.metrics.task_ended(delivery.outcome, duration, now);
        self.summary.count(delivery.outcome);
        self.summary.unconfirmed += u64::from(delivery.is_unconfirmed);
        self.faults.task_ended(delivery);
        self.blocked_handlers += usize::from(handler_blocked);
    }

    fn release_started(&mut self, started: Result<(), ServiceError>, now: Instant) {
        self.rounds.started(now, started.as_ref().err());
        match started {
            Ok(()) => {
                self.summary.releases += 1;
                self.metrics.released(now);
            }
            Err(error) => warn!(
                activity = self.spec.name,
                %error,
                "states:StartExecution failed on the release machine, so a poll may have to be waited out"
            ),
        }
    }

    fn poll_failed(&mut self, shared: &Shared, error: ServiceError, began: Instant, now: Instant) {
        let (activity, has_deadline) = (&self.spec.name, shared.host.deadline.is_some());
        let is_last = self.pollers.open() == 1;
        let outage = self.pollers.got_error(began, now, error.clone());
        let gives_up = match () {
            () if !error.is_worth_a_retry(has_deadline) => Some("failed"),
            () if has_deadline && is_last && now - outage.since >= MAX_OUTAGE => Some("met only errors for 30 s"),
            // Otherwise a long-running worker keeps trying: it has no next invocation to hand over to.
            () if outage.credentials_stay_refused(now) => {
                Some("was refused for a minute, with reloaded credentials too")
            }
            () => None,
        };
        if error.fault == ServiceFault::NoReply {
            self.summary.lost_polls += 1;
            warn!(activity, %error, "a poll's reply was lost. If it held a task, that task waits for its state's timeout");
        } else if gives_up.is_none() && outage.is_due_a_warning(now) {
            warn!(activity, %error, "{POLL} failed, and is retried");
        }
        if let Some(what) = gives_up {
            self.faults.stop_claiming(self.polling_error(what, &error));
        }
    }

    pub(super) fn polling_error(&self, what: &str, error: &ServiceError) -> Error {
        let message = format!("{POLL} on {} {what}: {error}. {}", self.spec.arn, error.advice(POLL));
        Error::new(ErrorKind::PollFailed, message)
    }
}
