//! A worker that is ready to run, and the ways to run it.

use std::fmt;
use std::future::{Future, Pending, pending};
use std::sync::{Arc, Once};
use std::time::Duration;

use aws_config::SdkConfig;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::horizon::{Stop, deadline_after};
use crate::invocation::{Invocation, Plan};
use crate::service::aws::{self, Aws};
use crate::{Builder, Error, Summary, config, host};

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
    on_signal: bool,
}

impl Shutdown<Pending<()>> {
    pub(crate) fn on_signal() -> Self {
        Self { when: pending(), on_signal: true }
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
    /// Outside Lambda, or if the Lambda runtime API fails. A failed invocation is no error here.
    pub async fn serve_lambda(self) -> Result<(), Error> {
        crate::init_logging();
        host::lambda::serve(self).await
    }

    /// Does what one Lambda invocation with this event and timeout would do.
    ///
    /// Dropping the future leaves no poll behind: the drain stops as it would on a signal.
    ///
    /// # Errors
    ///
    /// Whatever would fail the invocation: see [`ErrorKind`](crate::ErrorKind).
    pub async fn invoke(&self, event: Value, timeout: Duration) -> Result<Summary, Error> {
        self.drain_until(event, Some(timeout), Shutdown { when: pending(), on_signal: false }).await
    }

    pub(crate) async fn drain_until(
        &self,
        event: Value,
        timeout: Option<Duration>,
        shutdown: Shutdown<impl Future<Output = ()>>,
    ) -> Result<Summary, Error> {
        let deadline = timeout.map(|timeout| deadline_after(Instant::now(), timeout));
        let Shutdown { when, on_signal } = shutdown;
        let (worker, handler_runtime) = (self.clone(), Handle::current());
        let name = format!("{}-{}", gethostname::gethostname().to_string_lossy(), std::process::id());
        host::with_stop(when, move |stop| async move {
            let drain = worker.drain(&event, handler_runtime, name, deadline, stop.clone());
            if on_signal { host::signals::obey(stop, drain).await } else { drain.await }
        })
        .await
    }

    /// Runs on the I/O thread.
    pub(crate) async fn drain(
        &self,
        event: &Value,
        handler_runtime: Handle,
        default_name: String,
        deadline: Option<Instant>,
        stop: Stop,
    ) -> Result<Summary, Error> {
        let Inner { plan, sdk, warned } = &*self.0;
        let config = &plan.config;
        warned.call_once(|| config.warnings.iter().for_each(|warning| tracing::warn!("{warning}")));
        let sdk = sdk.get_or_init(|| aws::load_config(config.activities[0].region())).await;
        // Fresh connections each time: those kept through a freeze may be dead without a sign.
        let service = Arc::new(Aws::new(sdk, config.regions()));
        Invocation { service, handler_runtime, default_name, deadline, stop }.run(plan, event).await
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(self.config()).finish()
    }
}
