//! A [`Context`] for calling a handler directly.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::config::{LivePolicy, Policy, Settings, default_activity};
use crate::handler::{Context, Scope};
use crate::model::{Deadlines, Lifetime, Resource, Stop, TaskToken};
use crate::service::Backends;
use crate::stand_in::arn;

/// Creates a [`Context`], so that a test can call a handler directly, without a worker. The test can then cancel the
/// task, and read the metrics that the handler recorded.
///
/// ```
/// use sfn_activity_worker::testing::TestContext;
/// use sfn_activity_worker::{Context, Failure, Unit};
///
/// async fn import(rows: u32, context: Context) -> Result<(), Failure> {
///     if !context.is_cancelled() {
///         context.metric("Rows", f64::from(rows), Unit::Count);
///     }
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Failure> {
/// let test = TestContext::new();
/// import(5, test.context()).await?;
/// test.cancel();
/// import(7, test.context()).await?;
/// assert_eq!(test.metric("Rows"), [5.0]);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct TestContext(Context);

impl TestContext {
    /// Creates a context for a task with no deadline, as in a long-running worker.
    pub fn new() -> Self {
        Self::with(None)
    }

    /// Creates a context for a task whose deadline is `time` from now. The task is not cancelled when the deadline
    /// passes, only when you call [`cancel`](Self::cancel).
    pub fn with_time_left(time: Duration) -> Self {
        Self::with(Some(time))
    }

    fn with(time_left: Option<Duration>) -> Self {
        let mut spec = default_activity(&Settings::new());
        spec.arn = arn(Resource::Activity, "test").unwrap_or_default();
        let deadlines = Deadlines::new(Lifetime::from_now(time_left), Stop::default(), spec.task_time, Duration::ZERO);
        let scope = Scope {
            task_time: spec.task_time,
            policy: LivePolicy::fixed(Policy::new(&spec, None)),
            spec: Arc::new(spec),
            deadlines,
            can_cancel_probes: false,
            backends: Backends::default(),
            invocation: None,
        };
        Self(Context::new(Arc::new(scope), TaskToken::new("test"), Instant::now(), None, None))
    }

    /// Returns the context to pass to the handler.
    pub fn context(&self) -> Context {
        self.0.clone()
    }

    /// Returns the values that the handler has recorded for this [metric](Context::metric).
    pub fn metric(&self, name: &str) -> Vec<f64> {
        self.0.notes().metrics.iter().filter(|metric| metric.name == name).map(|metric| metric.value).collect()
    }

    /// Cancels the task, as the worker does when Step Functions has closed it.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

impl Default for TestContext {
    fn default() -> Self {
        Self::new()
    }
}
