//! A [`Context`] for calling a handler directly.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::config::{LivePolicy, Policy, Settings, default_activity};
use crate::handler::{Context, Scope};
use crate::model::{Deadlines, Lifetime, Resource, Stop, TaskToken};
use crate::service::Backends;
use crate::stand_in::arn;

/// Makes a [`Context`] without a worker, and plays the worker's part for it.
///
/// ```
/// use std::time::Duration;
/// use sfn_activity_worker::testing::TestContext;
///
/// let test = TestContext::with_time_left(Duration::from_secs(5));
/// let context = test.context();
/// assert!(context.should_wrap_up(Duration::from_secs(10)) && !context.is_cancelled());
/// test.cancel();
/// assert!(context.is_cancelled());
/// ```
#[derive(Clone, Debug)]
pub struct TestContext(Context);

impl TestContext {
    /// For a task with no deadline, as under `run`.
    pub fn new() -> Self {
        Self::with(None)
    }

    /// For a task whose deadline is this far away. Nothing cancels it by itself.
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

    /// What to pass to the handler.
    pub fn context(&self) -> Context {
        self.0.clone()
    }

    /// The values that the handler has given this [metric](Context::metric).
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
