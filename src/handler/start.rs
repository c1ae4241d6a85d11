//! The two ends of a task's time: the wait for its start, and the failure at its cutoff.

use std::time::Duration;

use tokio::time::Instant;

use super::failure::Nature;
use super::{Context, Failure, names};
use crate::admission::{Refusal, Started};
use crate::config::settings::{TASK_SECONDS, TASK_TIMEOUT_SECONDS};
use crate::model::{Cutoff, before};

/// What a job's start needs of the time in which it may be sent.
const TIME_TO_START_JOB: Duration = Duration::from_secs(6);

impl Context {
    /// The last moment at which the handler can wait for the deployed rate and still get its guaranteed time.
    pub(crate) fn latest_start(&self) -> Option<Instant> {
        let scope = self.scope();
        let for_job = scope.spec.job_machine.as_ref().and_then(|_| Some(self.notes().job.as_ref()?.start_by));
        let for_job = for_job.map(|at| before(at, TIME_TO_START_JOB));
        scope.deadlines.latest_start(self.received()).into_iter().chain(for_job).min()
    }

    /// Waits until admission lets the handler start. Returns the tasks of the call, if this one has started it.
    pub(crate) async fn wait_for_start(
        &self,
        input_bytes: usize,
        has_room: impl Fn() -> bool,
    ) -> Result<(Started, Vec<u64>), Failure> {
        let is_stopping = self.scope().deadlines.stop.signalled();
        // The permit gives up the task's place among the ready tasks, so the wait is safe to drop.
        let (started, tasks) = tokio::select! {
            biased;
            start = self.ticket().wait_for_start(input_bytes, || self.latest_start(), has_room, is_stopping) => {
                start.map_err(Failure::refused)?
            }
            () = self.until_cancelled() => return Err(cancelled_before_start()),
        };
        self.mark_started(started);
        Ok((started, tasks))
    }

    /// A process that was frozen may have lost its lease meanwhile.
    pub(crate) fn require_time(&self) -> Result<(), Failure> {
        match (self.has_been_cancelled(), self.is_past_cutoff()) {
            (true, _) => Err(cancelled_before_start()),
            (_, true) => Err(self.out_of_time()),
            _ => Ok(()),
        }
    }

    /// The failure of a task that has reached its cutoff.
    pub(crate) fn out_of_time(&self) -> Failure {
        let started = self.started().unwrap_or(self.received());
        let seconds = started.elapsed().as_secs_f64();
        let cancelled = format!("the handler was cancelled after {seconds:.1} s");
        let fix = format!("raise {TASK_SECONDS} if tasks need longer");
        match self.cutoff().map(|(_, why)| why) {
            Some(Cutoff::LeaseEnd) => {
                Failure::new(names::SHUTDOWN, "the handler was cancelled because the worker could not renew its lease")
            }
            Some(Cutoff::Shutdown) => {
                Failure::new(names::SHUTDOWN, format!("{cancelled} because the worker was told to stop; {fix}"))
            }
            Some(Cutoff::TimeLimit) => Failure::new(
                names::DEADLINE_EXCEEDED,
                format!("{cancelled}; raise {TASK_TIMEOUT_SECONDS} if tasks need longer"),
            ),
            Some(Cutoff::StateTimeout) => Failure::new(
                names::DEADLINE_EXCEEDED,
                format!("{cancelled}, just before its state's timeout; raise TimeoutSeconds if tasks need longer"),
            ),
            Some(Cutoff::Deadline) | None => {
                let cause = format!("{cancelled} at the invocation's deadline; {fix}");
                let nature =
                    if self.scope().deadlines.is_late_start(started) { Nature::StartedLate } else { Nature::Chosen };
                Failure::new(names::DEADLINE_EXCEEDED, cause).of_nature(nature)
            }
        }
    }
}

impl Failure {
    pub(crate) fn refused(refusal: Refusal) -> Self {
        Self::not_started(refusal.why())
    }
}

fn cancelled_before_start() -> Failure {
    Failure::new(names::SHUTDOWN, "the task was cancelled before its handler started")
}
