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
    /// Wraps every activity's handler in a tower layer, which sees each task's JSON input and its result. The first
    /// layer that you add is the outermost, and each activity gets a service of its own.
    ///
    /// A [`Failure`](crate::Failure) keeps its name as it passes through a layer. If the layer returns an error of its
    /// own, the task fails as `Worker.TaskFailed`.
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

    /// Calls `hook` after each task has ended and the worker has tried to report its result. The hook runs on the same
    /// runtime as handlers, and the task counts against the concurrency limit until it returns.
    pub fn on_task_end(mut self, hook: impl Fn(&TaskEnd) + Send + Sync + 'static) -> Self {
        self.hooks.on_task_end.push(Arc::new(hook));
        self
    }

    /// Calls `hook` with a task's span before the span is entered, so that you can set its remote parent. This happens
    /// only if the task's input has a trace header at [`trace_key`](Self::trace_key).
    ///
    /// The hook runs on the worker's I/O thread, so it must not block.
    pub fn on_trace(mut self, hook: impl Fn(&Span, TraceContext) + Send + Sync + 'static) -> Self {
        self.hooks.on_trace = Some(Arc::new(hook));
        self
    }

    /// Awaits `hook` before an invocation replies or a long-running worker returns. Use it to flush telemetry: all of
    /// the worker's spans are closed by then.
    ///
    /// If the hook is still running just before the invocation's deadline, the worker stops waiting for it.
    pub fn before_reply<F, Fut>(mut self, hook: F) -> Self
    where
        F: Fn(Result<Summary, Error>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.before_reply.push(Arc::new(move |result| Box::pin(hook(result))));
        self
    }
}
