//! One check of one open job. It sends a heartbeat for the job's task. If the job has ended, it answers the task and
//! deletes the job's item, which are steps 4 and 5 in `jobs`.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use super::items::{ABANDON_AFTER, Job, call_seq};
use super::record::record_outcome;
use super::{OpenJobs, SweepContext};
use crate::admission::Outcome;
use crate::handler::{Failure, names};
use crate::lease::Millis;
use crate::model::{Arn, Error, Fields, Resource, TaskOutcome};
use crate::service::{CallFailed, Calls, Progress, ServiceFault};
use crate::task::report::{Delivery, Recipient, ReportError, deliver};

pub(super) struct Visit<'a> {
    pub(super) context: &'a SweepContext,
    pub(super) jobs: &'a OpenJobs,
    pub(super) calls: Calls,
    pub(super) name: &'a str,
    /// When the job took its slot.
    pub(super) since: Millis,
    /// Whether the quotas leave room to read its execution, and to stop it.
    pub(super) may_describe: bool,
    pub(super) may_stop: bool,
}

pub(super) enum JobStatus {
    StillOpen,
    /// The job is over, and had no result for the worker to report.
    Closed,
    Ended {
        delivery: Delivery,
        duration: Duration,
    },
}

/// What a heartbeat says of a task.
#[derive(PartialEq)]
enum TaskState {
    Open,
    Closed,
    /// The service doesn't know the token. LocalStack says that of a live task too.
    Unknown,
}

impl Visit<'_> {
    pub(super) async fn run(&self) -> Result<JobStatus, Error> {
        let Some(job) = self.jobs.read_job(self.calls, self.name).await.map_err(|it| self.error(it))? else {
            return if self.is_overdue() { self.close(JobStatus::Closed).await } else { Ok(JobStatus::StillOpen) };
        };
        let task = self.heartbeat(&job).await;
        let Some(state_machine) = job.machine.as_ref().and_then(|arn| Arn::parse(arn, Resource::StateMachine)) else {
            return if task? == TaskState::Open {
                Ok(JobStatus::StillOpen)
            } else {
                self.close(JobStatus::Closed).await
            };
        };
        // A job that has ended must free its slot even if the heartbeat or the stop failed, so their errors are
        // returned only while it is still open.
        let is_closed = task.as_ref().is_ok_and(|task| *task == TaskState::Closed);
        let stopped = if is_closed && self.may_stop { self.stop(&state_machine).await } else { Ok(()) };
        let Some(result) = self.result(&state_machine).await? else {
            return task.and(stopped).map(|()| JobStatus::StillOpen);
        };
        let delivery = if is_closed { Delivery::new(TaskOutcome::Revoked) } else { self.report(&job, result).await? };
        let duration = Duration::from_millis(self.jobs.clock.now().saturating_sub(self.since));
        self.close(JobStatus::Ended { delivery, duration }).await
    }

    /// Whether so much time has passed that the job's StartExecution call can no longer arrive.
    fn is_overdue(&self) -> bool {
        self.jobs.clock.now() >= self.since + ABANDON_AFTER
    }

    async fn heartbeat(&self, job: &Job) -> Result<TaskState, Error> {
        let send = || self.context.service.heartbeat(self.jobs.spec.arn.region(), &job.token);
        match self.calls.retry("states:SendTaskHeartbeat", send).await {
            Ok(()) => Ok(TaskState::Open),
            Err(failed) if failed.error.fault == ServiceFault::TaskGone => Ok(TaskState::Closed),
            Err(failed) if failed.error.fault == ServiceFault::InvalidToken => Ok(TaskState::Unknown),
            Err(failed) => Err(self.error(failed)),
        }
    }

    async fn stop(&self, state_machine: &Arn) -> Result<(), Error> {
        let stop = self.context.executions.stop(state_machine, self.name);
        match self.calls.once("states:StopExecution", stop).await {
            Ok(()) => warn!(
                activity = self.jobs.spec.name,
                job = self.name,
                "the worker stopped a job, because Step Functions has closed its task"
            ),
            // It has not started yet, or never will.
            Err(failed) if failed.error.code.as_deref() == Some("ExecutionDoesNotExist") => {}
            // It has ended by itself.
            Err(failed) if failed.error.fault == ServiceFault::Rejected => {}
            Err(failed) => return Err(self.error(failed)),
        }
        Ok(())
    }

    /// The answer for the job's task, if the job is known to be over.
    async fn result(&self, state_machine: &Arn) -> Result<Option<Result<String, Failure>>, Error> {
        if !self.may_describe {
            return Ok(None);
        }
        // Read the clock first. Otherwise the execution could start just after it was described as missing, and the job
        // would be abandoned while it runs.
        let is_overdue = self.is_overdue();
        let describe = self.context.executions.describe(state_machine, self.name);
        let progress = self.calls.once("states:DescribeExecution", describe).await.map_err(|it| self.error(it))?;
        let execution = state_machine.execution(self.name);
        let failure = match progress {
            Progress::Missing if is_overdue => Failure::not_started("the worker stopped before it had started the job"),
            Progress::Missing | Progress::Running => return Ok(None),
            Progress::Succeeded { output } => return Ok(Some(Ok(output))),
            Progress::Failed { error, cause } if error.is_empty() => Failure::thrown(names::JOB_FAILED, &cause, &cause),
            Progress::Aborted { error, .. } if error.is_empty() => {
                Failure::thrown(names::JOB_ABORTED, "", &format!("{execution} was stopped"))
            }
            Progress::Failed { error, cause } | Progress::Aborted { error, cause } => {
                // If a Lambda function's error ended the job, the cause is that error's whole JSON body.
                Failure::thrown(&error, Fields::of(&cause).text("errorMessage").as_ref().unwrap_or(&cause), &cause)
            }
            Progress::TimedOut => Failure::thrown(names::JOB_TIMED_OUT, "", &format!("{execution} timed out")),
        };
        Ok(Some(Err(failure)))
    }

    async fn report(&self, job: &Job, result: Result<String, Failure>) -> Result<Delivery, Error> {
        let outcome = match &result {
            Ok(_) => Outcome::Succeeded,
            Err(failure) => {
                // Half of the time is left for the table and the report.
                let latest = Instant::now() + (self.calls.end - Instant::now()) / 2;
                failure.outcome(&self.jobs.spec, &*self.jobs.policy.settled(Some(latest)).await)
            }
        };
        let recorded = record_outcome(self.jobs, call_seq(self.name, self.since), job, &outcome, self.calls).await;
        let verdict = recorded.map_err(|it| self.error(it))?;
        let result = result.map_err(|failure| failure.after(verdict, &self.jobs.spec, &self.jobs.policy.get()));
        let to = Recipient {
            service: &*self.context.service,
            region: self.jobs.spec.arn.region(),
            token: &job.token,
            lifetime: self.calls.lifetime,
        };
        match deliver(to, result, || Some(self.calls.end)).await {
            // The job keeps its result, so the next sweep tries again.
            Delivery {
                outcome: TaskOutcome::Unreported,
                problem: Some(ReportError::Everyone(error) | ReportError::ThisTask(error)),
                ..
            } => Err(if Instant::now() >= self.calls.end { error.passing() } else { error }),
            delivery => Ok(delivery),
        }
    }

    async fn close(&self, status: JobStatus) -> Result<JobStatus, Error> {
        self.jobs.delete(self.calls, self.name).await.map_err(|it| self.error(it))?;
        let activity = &self.jobs.spec.name;
        match &status {
            JobStatus::Ended { delivery: Delivery { failure: Some(failure), .. }, .. } => {
                let error = failure.requeued_for().unwrap_or(failure.error());
                warn!(activity, job = self.name, error, requeued = failure.requeued_for().is_some(), "a job failed");
            }
            _ => info!(activity, job = self.name, "a job has ended"),
        }
        Ok(status)
    }

    fn error(&self, failed: CallFailed) -> Error {
        failed.into_error(&format!("the job {} of {}", self.name, self.jobs.spec.name))
    }
}
