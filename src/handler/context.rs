//! What a handler can know about its task.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Map, Value};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use crate::config::ActivitySpec;
use crate::model::{Deadlines, TaskToken, TraceContext};
use crate::service::Backends;
use crate::telemetry::{CustomMetric, Unit};

/// A handler's view of its task: the activity, the token, the deadline and cancellation. Cheap to clone.
///
/// A task is cancelled when its time is up or Step Functions has closed it. The handler's future is
/// then dropped: at once, or after up to two seconds for cleaning up if it has ever called
/// [`cancelled`](Self::cancelled) or [`is_cancelled`](Self::is_cancelled).
///
/// The context is also cancelled when its task ends in any other way, unless the task was deferred,
/// so that work which the handler has spawned can stop.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

#[derive(Clone)]
pub(crate) struct LambdaInvocation {
    pub(crate) request_id: String,
    /// The worker's own.
    #[cfg_attr(not(any(feature = "functions", feature = "runtimes")), expect(dead_code))]
    pub(crate) function_arn: String,
}

/// What all tasks of one activity share during one drain.
#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) spec: Arc<ActivitySpec>,
    pub(crate) deadlines: Deadlines,
    pub(crate) backends: Backends,
    /// In Lambda.
    pub(crate) invocation: Option<LambdaInvocation>,
}

struct Inner {
    scope: Arc<Scope>,
    token: TaskToken,
    start: Instant,
    trace: Option<TraceContext>,
    cancellation: CancellationToken,
    watches_cancellation: AtomicBool,
    notes: Mutex<Notes>,
}

/// A task's place under the rate, for one that is not ready to start as it arrives. Dropping it gives the place up.
pub(crate) trait PendingStart: Send {
    /// Books the start, unless that is done, and says when it is.
    fn book(&mut self, now: Instant) -> Instant;
}

/// What the worker and the handler note on a task while it runs. The task's end takes it away, so
/// that a context which is kept holds no span open.
#[derive(Default)]
pub(crate) struct Notes {
    pub(crate) span: Option<Span>,
    pub(crate) pending_start: Option<Box<dyn PendingStart>>,
    /// Another task of its batch stands for their call before the breaker.
    pub(crate) is_one_of_many: bool,
    pub(crate) metrics: Vec<CustomMetric>,
    log_fields: Map<String, Value>,
}

impl Context {
    pub(crate) fn new(scope: Arc<Scope>, token: TaskToken, start: Instant, trace: Option<TraceContext>) -> Self {
        Self(Arc::new(Inner {
            scope,
            token,
            start,
            trace,
            cancellation: CancellationToken::new(),
            watches_cancellation: AtomicBool::new(false),
            notes: Mutex::default(),
        }))
    }

    /// For a batch's call, whose first task this is.
    pub(crate) fn for_batch(&self) -> Self {
        Self::new(self.0.scope.clone(), TaskToken::new(""), self.0.start, self.0.trace)
    }

    pub(crate) fn notes(&self) -> MutexGuard<'_, Notes> {
        self.0.notes.lock()
    }

    /// For a task whose start was not booked when it arrived. False if it is cancelled, and gets none.
    pub(crate) async fn wait_for_start(&self) -> bool {
        let Some(mut pending) = self.notes().pending_start.take() else {
            return !self.0.cancellation.is_cancelled();
        };
        let now = Instant::now();
        let start = pending.book(now);
        if start > now {
            tokio::time::sleep_until(start).await;
        }
        true
    }

    /// The trace that the task's input names at `WORKER_TRACE_KEY`.
    pub fn trace(&self) -> Option<TraceContext> {
        self.0.trace
    }

    /// Adds a field to every later log line about this task, the worker's own too.
    pub fn log_field(&self, name: impl Into<String>, value: impl Into<Value>) {
        let notes = &mut *self.notes();
        notes.log_fields.insert(name.into(), value.into());
        if let Some(span) = &notes.span {
            span.record("fields", tracing::field::display(Value::Object(notes.log_fields.clone())));
        }
    }

    /// Records a value of a CloudWatch metric, beside the worker's own and with the same dimension.
    ///
    /// A name that the worker uses or CloudWatch would refuse, or a value that is not finite, is
    /// dropped with a warning.
    pub fn metric(&self, name: impl Into<String>, value: f64, unit: Unit) {
        self.notes().metrics.extend(CustomMetric::new(name.into(), value, unit));
    }

    /// The ARN of the activity that this task came from.
    pub fn activity_arn(&self) -> &str {
        self.0.scope.spec.arn.as_str()
    }

    /// A variable from `WORKER_ENVIRONMENT`, which is how the template's `HandlerEnvironment` arrives,
    /// or else from the process's environment.
    pub fn env(&self, name: &str) -> Option<String> {
        self.0.scope.spec.environment.get(name).cloned().or_else(|| std::env::var(name).ok())
    }

    /// The request id of the Lambda invocation that runs this task. Outside Lambda there is none.
    pub fn request_id(&self) -> Option<&str> {
        self.0.scope.invocation.as_ref().map(|invocation| invocation.request_id.as_str())
    }

    /// The task's token, to pass on before returning [`Reply::Deferred`](crate::Reply::Deferred).
    pub fn token(&self) -> &TaskToken {
        &self.0.token
    }

    /// When the handler will be cancelled. A long-running worker has no deadline until it is told
    /// to stop.
    pub fn deadline(&self) -> Option<std::time::Instant> {
        self.cutoff().map(Instant::into_std)
    }

    /// The time until the [`deadline`](Self::deadline).
    pub fn time_left(&self) -> Option<Duration> {
        self.cutoff().map(|at| at.saturating_duration_since(Instant::now()))
    }

    /// Completes `lead` before the [`deadline`](Self::deadline): the signal to return a cursor and
    /// leave the rest of the work to the next task. Keep `lead` below `WORKER_TASK_SECONDS`, or a
    /// task may be told to wrap up as it starts.
    pub async fn wrap_up(&self, lead: Duration) {
        self.0.scope.deadlines.until_wrap_up(self.0.start, lead).await;
    }

    /// Whether [`wrap_up`](Self::wrap_up) is due, for a loop to check between two steps.
    pub fn should_wrap_up(&self, lead: Duration) -> bool {
        self.time_left().is_some_and(|left| left <= lead)
    }

    /// Whether the task is cancelled, for work on a blocking thread to check as it goes.
    pub fn is_cancelled(&self) -> bool {
        self.watch_cancellation().is_cancelled()
    }

    /// Completes when the task is cancelled. What the handler returns after that is ignored.
    pub async fn cancelled(&self) {
        self.watch_cancellation().cancelled().await;
    }

    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.0.scope
    }

    /// Whether something that takes this long would end within the invocation and its lease.
    #[cfg(feature = "functions")]
    pub(crate) fn has_time_for(&self, span: Duration) -> bool {
        self.0.scope.deadlines.calls_end(self.0.start).is_none_or(|end| Instant::now() + span <= end)
    }

    /// Whether the task has been cancelled, or is due to be.
    pub(crate) fn is_past_cutoff(&self) -> bool {
        self.0.scope.deadlines.cutoff(self.0.start).is_some_and(|(at, _)| at <= Instant::now())
    }

    fn cutoff(&self) -> Option<Instant> {
        self.0.scope.deadlines.announced_cutoff(self.0.start).map(|(at, _)| at)
    }

    fn watch_cancellation(&self) -> &CancellationToken {
        self.0.watches_cancellation.store(true, Ordering::Relaxed);
        &self.0.cancellation
    }

    /// Cancels the task, and says whether its handler may notice.
    pub(crate) fn cancel(&self) -> bool {
        self.0.cancellation.cancel();
        self.notes().pending_start = None;
        self.0.watches_cancellation.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("activity_arn", &self.activity_arn()).finish_non_exhaustive()
    }
}
