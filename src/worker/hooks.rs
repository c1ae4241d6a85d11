//! The builder's hooks: middleware, traces, a task's end and an invocation's reply.

use std::sync::Arc;

use tower::{BoxError, Layer, Service};
use tracing::Span;

use super::Builder;
use crate::builtin::layers::{self, TaskRequest, TaskService};
use crate::handler::Reply;
use crate::model::{Error, Summary, TraceContext};
use crate::task::TaskEnd;

impl Builder {
    /// Wraps every activity's handler in a tower layer, which sees each task's JSON input and its
    /// result. The first layer is the outermost, and each activity gets a service of its own.
    ///
    /// A [`Failure`](crate::Failure) keeps its name on the way out. A layer's own error becomes `Worker.TaskFailed`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use sfn_activity_worker::{TaskRequest, Worker};
    /// use tower::timeout::TimeoutLayer;
    /// use tower::util::MapRequestLayer;
    ///
    /// let builder = Worker::from_env().layer(TimeoutLayer::new(Duration::from_secs(10))).layer(
    ///     MapRequestLayer::new(|task: TaskRequest| {
    ///         task.context.log_field("input_bytes", task.input.len());
    ///         task
    ///     }),
    /// );
    /// ```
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

    /// Calls this when a task has ended and its report has been tried. It runs where handlers do,
    /// and the task keeps its slot meanwhile.
    pub fn on_task_end(mut self, hook: impl Fn(&TaskEnd) + Send + Sync + 'static) -> Self {
        self.hooks.on_task_end.push(Arc::new(hook));
        self
    }

    /// Calls this with a task's span before it is entered, if the input names a trace at
    /// [`trace_key`](Self::trace_key). That is the moment to give the span its remote parent.
    /// It runs on the worker's I/O thread, so it must not block.
    pub fn on_trace(mut self, hook: impl Fn(&Span, TraceContext) + Send + Sync + 'static) -> Self {
        self.hooks.on_trace = Some(Arc::new(hook));
        self
    }

    /// Awaits this before an invocation replies or a long-running worker returns, for flushing
    /// telemetry. Every span of the worker's is closed by then. It is given up on just before the deadline.
    pub fn before_reply<F, Fut>(mut self, hook: F) -> Self
    where
        F: Fn(Result<Summary, Error>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.before_reply.push(Arc::new(move |result| Box::pin(hook(result))));
        self
    }
}
