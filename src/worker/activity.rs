//! One activity's handler and settings, given together.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use tower::{BoxError, Layer, Service};

use super::setters::activity_setters;
use crate::builtin::layers::{self, BoxLayer, TaskRequest, TaskService};
use crate::config::{Override, settings};
use crate::handler::{Context, Failure, Handler, Output, Reply, typed_batch_handler, typed_handler};

/// Gives one activity its own handler and limits, in a worker that serves several. Pass it to
/// [`Builder::activity`](crate::Builder::activity).
///
/// What you set here takes precedence over the activity's entry in `WORKER_ACTIVITIES`. A setting that is in neither
/// place comes from the worker's own settings.
///
/// ```
/// use serde_json::json;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
/// use sfn_activity_worker::{Activity, Context, Failure, Worker};
///
/// async fn quote(items: u32, _: Context) -> Result<u32, Failure> { Ok(items * 250) }
/// async fn store(cents: u32, _: Context) -> Result<u32, Failure> { Ok(cents) }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// // Only `quote` calls an API with limits, so only that activity is slowed down.
/// let builder = Worker::builder()
///     .activity(Activity::new("quote").handler(quote).concurrency(3).tasks_per_second(5.0))
///     .activity(Activity::new("store").handler(store));
///
/// let kit = TestKit::new(builder)?;
/// let execution = kit.start_on("quote", 2);
/// assert_eq!(kit.finish(&execution).await?, Outcome::Succeeded(json!(500)));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Activity {
    pub(crate) given: Override,
    pub(crate) handler: Option<Arc<dyn Handler>>,
    pub(super) layers: Vec<BoxLayer>,
}

impl Activity {
    /// Selects an activity by its name or its ARN.
    ///
    /// A name refers to an activity that the worker's settings list. An ARN adds the activity if the settings don't
    /// list it.
    pub fn new(name_or_arn: impl Into<String>) -> Self {
        let activity = name_or_arn.into();
        let arn = activity.starts_with("arn:").then(|| activity.clone());
        Self { given: Override { activity, arn, ..Override::default() }, handler: None, layers: Vec::new() }
    }

    /// Sets the activity's ARN, so that the worker's settings don't need to list it.
    pub fn arn(mut self, arn: impl Into<String>) -> Self {
        self.given.arn = Some(arn.into());
        self
    }

    /// Sets this activity's handler. See [`Builder::handler`](crate::Builder::handler).
    pub fn handler<F, Fut, I, O>(mut self, handler: F) -> Self
    where
        F: Fn(I, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Failure>> + Send + 'static,
        I: DeserializeOwned,
        O: Output,
    {
        self.handler = Some(typed_handler(handler));
        self
    }

    /// Sets a handler that takes this activity's tasks in batches. See
    /// [`Builder::batch_handler`](crate::Builder::batch_handler).
    pub fn batch_handler<F, Fut, I, O>(mut self, handler: F) -> Self
    where
        F: Fn(Vec<(I, Context)>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Vec<Result<O, Failure>>, Failure>> + Send + 'static,
        I: DeserializeOwned,
        O: Output,
    {
        self.handler = Some(typed_batch_handler(handler));
        self
    }

    /// Wraps only this activity's handler in a tower layer. It runs inside any layers that you add with
    /// [`Builder::layer`](crate::Builder::layer).
    pub fn layer<L>(mut self, layer: L) -> Self
    where
        L: Layer<TaskService> + Send + Sync + 'static,
        L::Service: Service<TaskRequest, Response = Reply<String>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + Sync
            + 'static,
    {
        self.layers.push(layers::boxed(layer));
        self
    }

    /// Sets the ARN of this activity's release state machine. See
    /// [`Builder::release_arn`](crate::Builder::release_arn).
    pub fn release_arn(self, arn: impl Into<String>) -> Self {
        self.set(settings::RELEASE_ARN, arn.into())
    }

    activity_setters!();

    fn set(mut self, setting: impl fmt::Display, value: impl ToString) -> Self {
        self.given.settings.insert(setting.to_string(), value.to_string());
        self
    }
}

impl fmt::Debug for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Activity").field(&self.given).finish()
    }
}
