//! A worker that is ready to run, and the ways to run it.

mod activity;
mod assembly;
mod builder;
mod callbacks;
mod hooks;
mod io_thread;
mod lambda;
mod limit;
mod setters;
pub(crate) mod settings_machine;
pub(crate) mod signals;

use std::fmt;
use std::future::{Future, pending};
use std::sync::{Arc, Once};
use std::time::Duration;

use aws_config::SdkConfig;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::config::{self, Config};
use crate::drain::Host;
use crate::invocation::Plan;
use crate::lease::{Clock, Table};
use crate::model::{Error, Lifetime, Stop, Summary};
use crate::service::aws::Aws;
use crate::service::{Backends, Sdk};
use crate::telemetry::{NonBlockingLogs, flush_logs, init_logging, inside_lambda, write_line};
pub use activity::Activity;
pub use builder::Builder;
pub use callbacks::Callbacks;
pub(crate) use io_thread::on_io_thread;
pub use limit::Limit;
pub(crate) use signals::Obey;

/// Runs Step Functions activities. Cheap to clone.
///
/// Polls, heartbeats and reports have a thread of their own, so they go on even while handlers
/// block every thread of your runtime.
#[derive(Clone)]
pub struct Worker(Arc<Inner>);

struct Inner {
    plan: Plan,
    sdk: OnceCell<Arc<Sdk>>,
    warned: Once,
}

impl Worker {
    /// Starts from the `WORKER_*` environment variables.
    pub fn from_env() -> Builder {
        Builder { variables: config::from_env(), has_lambdas_limits: inside_lambda(), ..Builder::default() }
    }

    /// Starts from the defaults, and reads no `WORKER_*` variable.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(plan: Plan, sdk: Option<SdkConfig>) -> Self {
        Self(Arc::new(Inner { plan, sdk: OnceCell::new_with(sdk.map(Sdk::given)), warned: Once::new() }))
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.plan.config
    }

    /// Serves Lambda invocations, each of which drains the activities within its time.
    ///
    /// It calls [`init_logging`](crate::init_logging). If a cancelled handler can't be stopped, it
    /// fails that invocation and exits the process, so that the handler can't wake in the next.
    ///
    /// # Errors
    ///
    /// Outside Lambda, if a limit is set without a [table](Builder::table), if the open polls can't fit Lambda's
    /// file descriptors, or if the Lambda runtime API fails. A failed invocation is no error here.
    pub async fn serve_lambda(self) -> Result<(), Error> {
        init_logging();
        self.0.plan.require_fit_in_lambda()?;
        self.serving_lambda().await
    }

    /// An `async fn` is compiled in each crate that awaits it. The box spares users' own builds that work.
    fn serving_lambda(self) -> BoxFuture<'static, Result<(), Error>> {
        Box::pin(lambda::serve(self))
    }

    /// Does what one Lambda invocation with this event and timeout would do.
    ///
    /// If the future is dropped, the drain stops in the background as it would on a signal. That
    /// needs the process to keep running, so before a freeze use [`invoke_until`](Self::invoke_until).
    ///
    /// # Errors
    ///
    /// Whatever would fail the invocation: see [`ErrorKind`](crate::ErrorKind).
    pub async fn invoke(&self, event: Value, timeout: Duration) -> Result<Summary, Error> {
        self.invoke_until(event, timeout, pending()).await
    }

    /// Like [`invoke`](Self::invoke), but it stops claiming when `stop` completes. Await it to the
    /// end: it returns once its polls have ended and every task in hand is reported.
    ///
    /// # Errors
    ///
    /// As [`invoke`](Self::invoke).
    pub async fn invoke_until(
        &self,
        event: Value,
        timeout: Duration,
        stop: impl Future<Output = ()>,
    ) -> Result<Summary, Error> {
        self.drain_until(event.to_string(), Some(timeout), stop, None).await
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
    /// are retried for ever, and credentials that are refused are reloaded for a minute.
    pub async fn run(&self) -> Result<Summary, Error> {
        init_logging();
        self.drain_until("null".to_owned(), None, pending(), Some(Obey::Terminate)).await
    }

    /// Like [`run`](Self::run), for a program with its own signals and logs: it stops when `shutdown`
    /// completes, or when this future is dropped.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub async fn run_until(&self, shutdown: impl Future<Output = ()>) -> Result<Summary, Error> {
        self.drain_until("null".to_owned(), None, shutdown, None).await
    }

    pub(crate) async fn drain_until(
        &self,
        event: String,
        timeout: Option<Duration>,
        shutdown: impl Future<Output = ()>,
        obey: Option<Obey>,
    ) -> Result<Summary, Error> {
        if timeout.is_some() {
            self.0.plan.require_fit_in_lambda()?;
        }
        let lifetime = Lifetime::from_now(timeout);
        let (worker, handler_runtime) = (self.clone(), Handle::current());
        let span = Span::current();
        let name = format!("{}-{}", gethostname::gethostname().to_string_lossy(), std::process::id());
        io_thread::with_stop(shutdown, move |stop| async move {
            let _logs = NonBlockingLogs::begin();
            let host = worker.host(handler_runtime, name, lifetime, stop.clone()).await;
            let drain = async {
                let result = worker.plan().invoke(&host, &event).instrument(span).await;
                worker.plan().before_reply(&host, &result).await;
                result
            };
            let result = match obey {
                Some(obey) => signals::obey(obey, stop, || worker.plan().shut_down(), drain).await,
                None => drain.await,
            };
            flush_before(lifetime.deadline());
            result
        })
        .await
    }

    async fn sdk(&self) -> Arc<Sdk> {
        self.0.sdk.get_or_init(|| Sdk::load(self.region())).await.clone()
    }

    fn region(&self) -> &str {
        self.config().activities[0].arn.region()
    }

    /// What one drain runs on. Its connections are fresh, since those kept through a freeze may be
    /// dead without a sign.
    pub(crate) async fn host(&self, handler_runtime: Handle, id: String, lifetime: Lifetime, stop: Stop) -> Host {
        self.warn_once();
        let sdk = self.sdk().await;
        Host {
            service: Arc::new(Aws::new(sdk.clone())),
            backends: Backends::connect(&sdk),
            table: connect_table(self.config(), sdk),
            clock: Clock::System,
            invocation: None,
            metrics: Arc::new(write_line),
            handler_runtime,
            id,
            lifetime,
            stop,
        }
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.0.plan
    }

    fn warn_once(&self) {
        self.0.warned.call_once(|| self.config().warnings.iter().for_each(|warning| tracing::warn!("{warning}")));
    }
}

#[cfg(feature = "dynamodb")]
pub(crate) fn connect_table(config: &Config, sdk: Arc<Sdk>) -> Option<Arc<dyn Table>> {
    let region = config.activities[0].arn.region();
    Some(Arc::new(crate::lease::dynamodb::DynamoDb::new(sdk, config.table.as_ref()?, region)))
}

#[cfg(not(feature = "dynamodb"))]
pub(crate) fn connect_table(_: &Config, _: Arc<Sdk>) -> Option<Arc<dyn Table>> {
    None
}

/// Lambda may freeze the process as soon as it has the reply, and lines still queued would be late.
fn flush_before(deadline: Option<Instant>) {
    const FOR_THE_REPLY: Duration = Duration::from_millis(250);
    let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
    flush_logs(left.saturating_sub(FOR_THE_REPLY).max(FOR_THE_REPLY / 5));
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(self.config()).finish()
    }
}
