//! What a program is told about its tasks.

use std::sync::Arc;
use std::time::Duration;

use tracing::Span;

use crate::handler::{Context, Failure};
use crate::model::{TaskOutcome, TraceContext};

/// How a task ended, for [`Builder::on_task_end`](crate::Builder::on_task_end).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskEnd {
    /// The context that its handler had.
    pub context: Context,
    /// What became of it.
    pub outcome: TaskOutcome,
    /// The failure that was reported, or was to be.
    pub failure: Option<Failure>,
    /// Whether Step Functions confirmed its report. It is false for an unconfirmed one too.
    pub report_arrived: bool,
    /// How long its handler took.
    pub duration: Duration,
}

type TaskEndHook = Arc<dyn Fn(&TaskEnd) + Send + Sync>;
type TraceHook = Arc<dyn Fn(&Span, TraceContext) + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(crate) on_trace: Option<TraceHook>,
    pub(crate) on_task_end: Vec<TaskEndHook>,
}
