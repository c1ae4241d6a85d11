//! What a program is told about its tasks.

use std::sync::Arc;
use std::time::Duration;

use tracing::Span;

use crate::handler::{Context, Failure};
use crate::model::{TaskOutcome, TraceContext};

/// How a task ended. It is passed to the hook that you set with
/// [`Builder::on_task_end`](crate::Builder::on_task_end).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskEnd {
    /// The context that the handler was given.
    pub context: Context,
    /// The outcome of the task.
    pub outcome: TaskOutcome,
    /// The failure that the worker reported, or tried to report, to Step Functions.
    pub failure: Option<Failure>,
    /// Whether Step Functions confirmed that it received the task's result. This is also false if the report got no
    /// clear reply, although it may have arrived.
    pub report_arrived: bool,
    /// How long the handler ran.
    pub duration: Duration,
}

type TaskEndHook = Arc<dyn Fn(&TaskEnd) + Send + Sync>;
type TraceHook = Arc<dyn Fn(&Span, TraceContext) + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(crate) on_trace: Option<TraceHook>,
    pub(crate) on_task_end: Vec<TaskEndHook>,
}
