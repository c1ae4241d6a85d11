//! A worker that is ready to run, and the ways to run it.

mod builder;
mod callbacks;
mod io_thread;
mod lambda;
mod signals;

use std::fmt;
use std::future::{Future, Pending, pending};
use std::sync::{Arc, Once};
use std::time::Duration;

use aws_config::SdkConfig;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::config;
use crate::invocation::{Invocation, Plan};
use crate::model::{Error, Stop, Summary, deadline_after};
use crate::service::aws::{self, Aws};
pub use builder::Builder;
pub use callbacks::Callbacks;
pub(crate) use io_thread::on_io_thread;

/// Runs Step Functions activities. Cheap to clone.
///
/// Polls, heartbeats and reports have a thread of their own, so they go on even while handlers
/// block every thread of your runtime.
#[derive(Clone)]
pub struct Worker(Arc<Inner>);

struct Inner {
    plan: Plan,
    sdk: OnceCell<SdkConfig>,
    warned: Once,
}

/// What stops a drain outside Lambda.
pub(crate) struct Shutdown<F> {
    when: F,
    /// If signals are obeyed, what to do before a second one ends the process.
    on_signal: Option<fn()>,
}

impl Shutdown<Pending<()>> {
    pub(crate) fn on_signal(before_exit: fn()) -> Self {
        Self { when: pending(), on_signal: Some(before_exit) }
    }
}

impl Worker {
    /// Starts from the `WORKER_*` environment variables.
    pub fn from_env() -> Builder {
        let mut builder = Builder::default();
        builder.settings = config::from_env();
        builder
    }

    /// Starts from the defaults, and reads no `WORKER_*` variable.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(plan: Plan, sdk: Option<SdkConfig>) -> Self {
        Self(Arc::new(Inner { plan, sdk: OnceCell::new_with(sdk), warned: Once::new() }))
    }

    pub(crate) fn config(&self) -> &config::Config {
        &self.0.plan.config
    }

    /// Serves Lambda invocations, each of which drains the activities within its time.
    ///
    /// It calls [`init_logging`](crate::init_logging). If a cancelled handler can't be stopped, it
    /// fails that invocation and exits the process, so that the handler can't wake in the next.
    ///
    /// # Errors
    ///
    /// Outside Lambda, if the concurrency can't fit Lambda's file descriptors, or if the Lambda
    /// runtime API fails. A failed invocation is no error here.
    pub async fn serve_lambda(self) -> Result<(), Error> {
        crate::telemetry::init_logging();
        self.0.plan.require_fit_in_lambda()?;
        lambda::serve(self).await
    }

    /// Does what one Lambda invocation with this event and timeout would do.
    ///
    /// Dropping the future leaves no poll behind: the drain stops as it would on a signal.
    ///
    /// # Errors
    ///
    /// Whatever would fail the invocation: see [`ErrorKind`](crate::ErrorKind).
    pub async fn invoke(&self, event: Value, timeout: Duration) -> Result<Summary, Error> {
        self.drain_until(event, Some(timeout), Shutdown { when: pending(), on_signal: None }).await
    }

    /// Runs with no deadline, for EC2, ECS or a laptop, until SIGTERM or Ctrl-C.
    ///
    /// The signal ends the open polls as the mode says, and gives running tasks `WORKER_TASK_SECONDS`
    /// before they fail as `Worker.Shutdown`. A second signal exits the process at once. It calls
    /// [`init_logging`](crate::init_logging).
    ///
    /// # Errors
    ///
    /// A permanent error in polling or reporting, once running tasks are finished. Transient errors
    /// are retried for ever.
    pub async fn run(&self) -> Result<Summary, Error> {
        crate::telemetry::init_logging();
        self.drain_until(Value::Null, None, Shutdown::on_signal(|| ())).await
    }

    /// Like [`run`](Self::run), for a program with its own signals and logs: it stops when `shutdown`
    /// completes, or when this future is dropped.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub async fn run_until(&self, shutdown: impl Future<Output = ()>) -> Result<Summary, Error> {
        self.drain_until(Value::Null, None, Shutdown { when: shutdown, on_signal: None }).await
    }

    pub(crate) async fn drain_until(
        &self,
        event: Value,
        timeout: Option<Duration>,
        shutdown: Shutdown<impl Future<Output = ()>>,
    ) -> Result<Summary, Error> {
        if timeout.is_some() {
            self.0.plan.require_fit_in_lambda()?;
        }
        let deadline = timeout.map(|timeout| deadline_after(Instant::now(), timeout));
        let Shutdown { when, on_signal } = shutdown;
        let (worker, handler_runtime) = (self.clone(), Handle::current());
        let name = format!("{}-{}", gethostname::gethostname().to_string_lossy(), std::process::id());
        io_thread::with_stop(when, move |stop| async move {
            let drain = worker.drain(&event, handler_runtime, name, deadline, stop.clone());
            match on_signal {
                Some(before_exit) => signals::obey(stop, before_exit, drain).await,
                None => drain.await,
            }
        })
        .await
    }

    /// Runs on the I/O thread.
    pub(crate) async fn drain(
        &self,
        event: &Value,
        handler_runtime: Handle,
        id: String,
        deadline: Option<Instant>,
        stop: Stop,
    ) -> Result<Summary, Error> {
        let Inner { plan, sdk, warned } = &*self.0;
        let config = &plan.config;
        warned.call_once(|| config.warnings.iter().for_each(|warning| tracing::warn!("{warning}")));
        let sdk = sdk.get_or_init(|| aws::load_config(config.activities[0].region())).await;
        // Fresh connections each time: those kept through a freeze may be dead without a sign.
        let service = Arc::new(Aws::new(sdk, config.regions()));
        let metrics = Arc::new(crate::telemetry::write_line);
        Invocation { service, handler_runtime, id, deadline, stop, metrics }.run(plan, event).await
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(self.config()).finish()
    }
}
