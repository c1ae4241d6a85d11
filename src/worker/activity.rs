//! One activity's handler and settings, given together.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use tower::{BoxError, Layer, Service};

use super::setters::activity_setters;
use crate::builtin::layers::{self, BoxLayer, TaskRequest, TaskService};
use crate::config::{Override, settings};
use crate::handler::{Context, Failure, Handler, Output, Reply, typed_batch_handler, typed_handler};

/// One activity with its own handler and limits, for [`Builder::activity`](crate::Builder::activity).
///
/// What is set here overrides the activity's entry in `WORKER_ACTIVITIES`. What is set in neither
/// comes from the worker's own settings.
///
/// ```
/// use sfn_activity_worker::{Activity, Context, Failure, Worker};
///
/// async fn quote(items: u32, _: Context) -> Result<u32, Failure> { Ok(items * 250) }
/// async fn store(cents: u32, _: Context) -> Result<u32, Failure> { Ok(cents) }
///
/// let builder = Worker::from_env()
///     .activity(Activity::new("quote").handler(quote).concurrency(3).tasks_per_second(5.0))
///     .activity(Activity::new("store").handler(store));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Activity {
    pub(crate) given: Override,
    pub(crate) handler: Option<Arc<dyn Handler>>,
    pub(super) layers: Vec<BoxLayer>,
}

impl Activity {
    /// The activity with this name among the worker's settings, or the one with this ARN, which the
    /// settings need not list.
    pub fn new(name_or_arn: impl Into<String>) -> Self {
        let activity = name_or_arn.into();
        let arn = activity.starts_with("arn:").then(|| activity.clone());
        Self { given: Override { activity, arn, ..Override::default() }, handler: None, layers: Vec::new() }
    }

    /// Says which activity the name stands for, so that the settings need not list it.
    pub fn arn(mut self, arn: impl Into<String>) -> Self {
        self.given.arn = Some(arn.into());
        self
    }

    /// Its handler: see [`Builder::handler`](crate::Builder::handler).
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

    /// Its handler for batches: see [`Builder::batch_handler`](crate::Builder::batch_handler).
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

    /// A tower layer for this activity alone. It lies inside those of [`Builder::layer`](crate::Builder::layer).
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

    /// Its release machine.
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
