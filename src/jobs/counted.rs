//! A handler whose tasks each get a slot in the table before they run, and keep it if they are deferred.
//!
//! The slot is taken first because the worker can't know whether a handler will defer, and may crash just after it has.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;
use tracing::{Instrument, warn};

use super::OpenJobs;
use super::items::{Job, START_WINDOW, job_name};
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, JobSlot, Nature, Reply, interrupted};
use crate::model::before;
use crate::service::Calls;

const TIME_TO_OPEN: Duration = Duration::from_secs(15);
/// This is short, because the task's answer isn't reported until the job is closed.
const TIME_TO_CLOSE: Duration = Duration::from_secs(3);
const BEFORE_CUTOFF: Duration = Duration::from_millis(500);

#[derive(Clone)]
struct Counted {
    inner: Arc<dyn Handler>,
    jobs: Arc<OpenJobs>,
    /// Calls to the table run here. The lease shares their connections, which would stall if they ran on a thread that
    /// a handler can block.
    io_runtime: Handle,
}

/// Call this on the I/O thread, because it keeps the current runtime for its calls to the table.
pub(crate) fn counted(inner: Arc<dyn Handler>, jobs: Arc<OpenJobs>) -> Arc<dyn Handler> {
    Arc::new(Counted { inner, jobs, io_runtime: Handle::current() })
}

impl Handler for Counted {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        Box::pin(self.clone().run(input, context))
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.inner)
    }
}

impl Counted {
    async fn run(self, input: String, context: Context) -> Answer {
        let name = job_name(context.token());
        let _running = self.jobs.hold(&name, context.ticket().group().map(|group| group.digest));
        let slot = self.on_io_thread(open(self.jobs.clone(), name.clone(), context.clone())).await??;
        context.notes().job = Some(slot);
        let answer = self.inner.call(input, context.clone()).await;
        let may_be_running = context.notes().job.take().is_some_and(|slot| slot.may_be_running);
        if !may_be_running && !matches!(answer, Ok(Reply::Deferred)) {
            self.on_io_thread(close(self.jobs.clone(), name, context)).await?;
        }
        answer
    }

    async fn on_io_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Failure> {
        let running = self.io_runtime.spawn(work.in_current_span().with_current_subscriber());
        AbortOnDropHandle::new(running).await.map_err(interrupted)
    }
}

async fn open(jobs: Arc<OpenJobs>, name: String, context: Context) -> Result<JobSlot, Failure> {
    let job = Job {
        activity: jobs.spec.arn.to_string(),
        token: context.token().clone(),
        machine: jobs.spec.job_machine.as_ref().map(ToString::to_string),
        input: Some(context.ticket().input()),
        group: context.ticket().group().cloned(),
    };
    let calls = calls_for(&context, TIME_TO_OPEN);
    let not_stored = |failed| format!("its job can't be stored: {failed}");
    let since = match jobs.take_slot(calls, &name).await {
        Ok(Some(since)) => since,
        // The limit was lowered while this task's poll was open.
        Ok(None) => return Err(Failure::not_started("open jobs are using all the slots")),
        Err(failed) => return Err(Failure::retryable(not_stored(failed)).of_nature(Nature::NotCalled)),
    };
    // The task goes back to Step Functions, because another try with the same token would repeat the write.
    jobs.store(calls, &name, &job).await.map_err(|failed| Failure::not_started(&not_stored(failed)))?;
    Ok(JobSlot { name, start_by: jobs.clock.read().moment_of(since + START_WINDOW), may_be_running: false })
}

async fn close(jobs: Arc<OpenJobs>, name: String, context: Context) {
    let calls = calls_for(&context, TIME_TO_CLOSE);
    let closing = async {
        jobs.delete(calls, &name).await?;
        jobs.free_slots(calls, &[&name]).await
    };
    if let Err(failed) = closing.await {
        warn!(job = name, "the job's slot stays taken until a later check of the open jobs frees it, because {failed}");
    }
}

fn calls_for(context: &Context, time: Duration) -> Calls {
    let end = Instant::now() + time;
    let end = context.cutoff().map_or(end, |(cutoff, _)| end.min(before(cutoff, BEFORE_CUTOFF)));
    Calls { lifetime: context.scope().deadlines.lifetime, end }
}
