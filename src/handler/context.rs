//! What a handler can know about its task.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Map, Value};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Span, warn};

use crate::admission::{Started, Ticket};
use crate::config::{ActivitySpec, LivePolicy};
use crate::model::{Cutoff, Deadlines, Reservation, TaskToken, TraceContext, before, sleep_until_some};
use crate::service::Backends;
use crate::telemetry::{CustomMetric, Unit};

/// Tells a handler about its task: how much time is left, whether it has been cancelled, and what its token is. The
/// handler also uses it to add log fields and metrics. It is cheap to clone.
///
/// This handler stops shortly before its deadline and returns how far it got, so that the state machine can pass the
/// rest to another task:
///
/// ```
/// use std::time::Duration;
/// use serde_json::json;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
/// use sfn_activity_worker::{Context, Failure, Worker};
///
/// async fn export(mut page: u32, context: Context) -> Result<u32, Failure> {
///     context.log_field("first_page", page);
///     while page < 100 && !context.should_wrap_up(Duration::from_secs(5)) {
///         tokio::time::sleep(Duration::from_secs(2)).await; // Export one page.
///         page += 1;
///     }
///     Ok(page)
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let kit = TestKit::new(Worker::builder().handler(export).task_timeout(Duration::from_secs(20)))?;
/// // After eight pages, only four of the task's 20 seconds are left.
/// assert_eq!(kit.run(0).await?, Outcome::Succeeded(json!(8)));
/// # Ok(())
/// # }
/// ```
///
/// # Cancellation
///
/// A task is cancelled when its time is up, or when Step Functions has closed it because it timed out or its execution
/// was stopped. The worker then drops the handler's future at once. If the handler has ever called
/// [`cancelled`](Self::cancelled) or [`is_cancelled`](Self::is_cancelled), it first gets up to two seconds to clean up.
///
/// The context is also cancelled when its task ends in any other way, so that work which the handler has spawned can
/// stop. The exception is a task that was deferred.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

#[derive(Clone)]
pub(crate) struct LambdaInvocation {
    pub(crate) request_id: String,
    /// The ARN of the worker's own function.
    #[cfg_attr(not(any(feature = "functions", feature = "runtimes")), expect(dead_code))]
    pub(crate) function_arn: String,
    /// The invocation's own trace, if the function has tracing on.
    #[cfg_attr(not(feature = "runtimes"), expect(dead_code))]
    pub(crate) xray_header: Option<String>,
}

/// What all tasks of one activity share during one drain.
#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) spec: Arc<ActivitySpec>,
    pub(crate) deadlines: Deadlines,
    /// The time that each task is guaranteed.
    pub(crate) task_time: Duration,
    pub(crate) policy: LivePolicy,
    pub(crate) can_cancel_probes: bool,
    pub(crate) backends: Backends,
    /// In Lambda.
    pub(crate) invocation: Option<LambdaInvocation>,
}

impl Scope {
    /// How long a probe may run, counted from when its task was received. A probe has no short timeout of its own,
    /// because the work may need any amount of time. But if its state timed it out, that would use up one of the task's
    /// retries. So it is cancelled just before that, and requeued.
    fn time_for_probe(&self) -> Option<Duration> {
        let policy = self.policy.get();
        policy.time_to_report().filter(|_| self.can_cancel_probes && policy.requeues)
    }
}

struct Inner {
    scope: Arc<Scope>,
    token: TaskToken,
    received: Instant,
    /// A batch's call and a test's context have none.
    ticket: Option<Ticket>,
    started: Mutex<Option<Started>>,
    start_changed: Notify,
    trace: Option<TraceContext>,
    cancellation: CancellationToken,
    watches_cancellation: AtomicBool,
    blocking_work: OnceLock<TaskTracker>,
    notes: Mutex<Notes>,
}

/// The slot that the table holds for a task's job.
#[derive(Clone)]
pub(crate) struct JobSlot {
    pub(crate) name: String,
    /// StartExecution must not be sent after this, because a sweep frees the slot if no execution has appeared some
    /// minutes later.
    pub(crate) start_by: Instant,
    /// StartExecution has been sent and was not refused. The job may be running, so it keeps its slot whatever the
    /// task's answer is.
    pub(crate) may_be_running: bool,
}

/// What the worker and the handler record about a task while it runs. It is cleared when the task ends, so that a
/// context which the handler keeps doesn't hold the span open.
#[derive(Default)]
pub(crate) struct Notes {
    pub(crate) span: Option<Span>,
    pub(crate) job: Option<JobSlot>,
    /// The units that the task has used, according to its handler or its output.
    pub(crate) units: Option<f64>,
    pub(crate) metrics: Vec<CustomMetric>,
    /// Held until its output is stored or reported. The tasks of a batch share one.
    pub(crate) output_memory: Option<Arc<Reservation>>,
    log_fields: Map<String, Value>,
}

/// What the worker does with a context.
impl Context {
    pub(crate) fn new(
        scope: Arc<Scope>,
        token: TaskToken,
        received: Instant,
        ticket: Option<Ticket>,
        trace: Option<TraceContext>,
    ) -> Self {
        Self(Arc::new(Inner {
            scope,
            token,
            received,
            ticket,
            started: Mutex::new(None),
            start_changed: Notify::new(),
            trace,
            cancellation: CancellationToken::new(),
            watches_cancellation: AtomicBool::new(false),
            blocking_work: OnceLock::new(),
            notes: Mutex::default(),
        }))
    }

    /// Makes the context for a whole batch's call from that of its first task.
    pub(crate) fn for_batch(&self, started: Started) -> Self {
        let Inner { scope, received, trace, .. } = &*self.0;
        let whole = Self::new(scope.clone(), TaskToken::new(""), *received, None, *trace);
        whole.mark_started(started);
        whole
    }

    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.0.scope
    }

    pub(crate) fn notes(&self) -> MutexGuard<'_, Notes> {
        self.0.notes.lock()
    }

    pub(crate) fn received(&self) -> Instant {
        self.0.received
    }

    /// When its handler started.
    pub(crate) fn started(&self) -> Option<Instant> {
        self.0.started.lock().map(|started| started.at)
    }

    /// Only the first start counts, so that a layer which calls the handler twice doesn't extend the task's time.
    pub(crate) fn mark_started(&self, started: Started) {
        self.0.started.lock().get_or_insert(started);
        self.0.start_changed.notify_waiters();
    }

    /// Clears the start after a throttled call, so that the next call gets the task's full time.
    pub(crate) fn forget_start(&self) {
        *self.0.started.lock() = None;
        self.0.start_changed.notify_waiters();
    }

    pub(crate) fn ticket(&self) -> &Ticket {
        self.0.ticket.as_ref().expect("every task that a drain runs should have a ticket")
    }

    /// Ends early if the task is cancelled, or as the worker is told to stop, which leaves less time for waiting.
    pub(crate) async fn sleep_until(&self, at: Instant) {
        let stop = &self.0.scope.deadlines.stop;
        let is_stopping = stop.is_signalled();
        // All of these only wait.
        tokio::select! {
            biased;
            () = sleep_until_some(Some(at)) => {}
            () = self.until_cancelled() => {}
            () = stop.signalled(), if !is_stopping => {}
        }
    }

    /// When the task's own time limit ends, if it has started and has one.
    fn own_end(&self) -> Option<(Instant, Cutoff)> {
        let (scope, started) = (&self.0.scope, (*self.0.started.lock())?);
        let by_setting = scope.spec.task_timeout.map(|limit| (started.at + limit, Cutoff::TimeLimit));
        let as_probe = if started.is_breakers_probe { scope.time_for_probe() } else { None };
        by_setting.into_iter().chain(as_probe.map(|time| (self.0.received + time, Cutoff::StateTimeout))).min()
    }

    /// When the handler is cancelled, and why.
    pub(crate) fn cutoff(&self) -> Option<(Instant, Cutoff)> {
        self.0.scope.deadlines.cutoff(self.0.received).into_iter().chain(self.own_end()).min()
    }

    fn announced_cutoff(&self) -> Option<Instant> {
        let cutoffs = self.0.scope.deadlines.announced_cutoff(self.0.received).into_iter().chain(self.own_end());
        cutoffs.map(|(at, _)| at).min()
    }

    pub(super) fn is_past_cutoff(&self) -> bool {
        self.cutoff().is_some_and(|(at, _)| at <= Instant::now())
    }

    pub(crate) async fn until_cutoff(&self) {
        // Both only wait.
        tokio::select! {
            biased;
            () = self.0.scope.deadlines.until_cutoff(self.0.received) => {}
            () = self.until_own_end(Duration::ZERO) => {}
        }
    }

    async fn until_own_end(&self, lead: Duration) {
        loop {
            let start_changed = self.0.start_changed.notified();
            let end = self.own_end().map(|(end, _)| before(end, lead));
            // Both only wait.
            tokio::select! {
                biased;
                () = start_changed => {}
                () = sleep_until_some(end) => return,
            }
        }
    }

    /// Whether something that takes this long would end within the invocation and its lease.
    #[cfg(feature = "functions")]
    pub(crate) fn has_time_for(&self, span: Duration) -> bool {
        self.0.scope.deadlines.calls_end(self.0.received).is_none_or(|end| Instant::now() + span <= end)
    }

    /// Unlike `is_cancelled`, this doesn't record that the handler watches for cancellation, which would give it time
    /// to clean up.
    pub(crate) fn has_been_cancelled(&self) -> bool {
        self.0.cancellation.is_cancelled()
    }

    /// Like `cancelled`, but doesn't record that the handler watches for cancellation.
    pub(super) async fn until_cancelled(&self) {
        self.0.cancellation.cancelled().await;
    }

    pub(crate) fn watch_cancellation(&self) -> &CancellationToken {
        self.0.watches_cancellation.store(true, Ordering::Relaxed);
        &self.0.cancellation
    }

    pub(crate) async fn until_blocking_work_has_ended(&self) {
        if let Some(work) = self.0.blocking_work.get() {
            work.close();
            work.wait().await;
        }
    }

    /// Cancels the task, and says whether its handler may notice.
    pub(crate) fn cancel(&self) -> bool {
        self.0.cancellation.cancel();
        self.0.watches_cancellation.load(Ordering::Relaxed)
    }
}

/// What a handler does with it.
impl Context {
    /// Returns the trace that the task belongs to, if its input has a trace header at `WORKER_TRACE_KEY`.
    pub fn trace(&self) -> Option<TraceContext> {
        self.0.trace
    }

    /// Adds a field to every later log line about this task, including the lines that the worker writes.
    pub fn log_field(&self, name: impl Into<String>, value: impl Into<Value>) {
        let notes = &mut *self.notes();
        notes.log_fields.insert(name.into(), value.into());
        if let Some(span) = &notes.span {
            span.record("fields", tracing::field::display(Value::Object(notes.log_fields.clone())));
        }
    }

    /// Records a value for a CloudWatch metric of your own. It is published with the worker's metrics, and has the same
    /// `Activity` dimension.
    ///
    /// The value is dropped with a warning if it is not finite, if the worker uses that name itself, or if CloudWatch
    /// would refuse the name.
    pub fn metric(&self, name: impl Into<String>, value: f64, unit: Unit) {
        self.notes().metrics.extend(CustomMetric::new(name.into(), value, unit));
    }

    /// Reports how many units, such as a model's tokens, this task has used, for a
    /// [limit on units](crate::Builder::units_per_minute).
    ///
    /// If you call this several times, the amounts are added up. The total takes precedence over any number in the
    /// task's output. An amount that is negative or not finite is dropped with a warning.
    pub fn add_units(&self, units: f64) {
        if !units.is_finite() || units < 0.0 {
            return warn!(units, "add_units ignored this amount. Pass a finite number that is 0 or more");
        }
        *self.notes().units.get_or_insert(0.0) += units;
    }

    /// Runs blocking work on a separate thread, as Tokio's `spawn_blocking` does.
    ///
    /// A thread can't be stopped from outside. So the task counts against the concurrency limit until the work has
    /// ended, even if the task is cancelled or answered before then. Work that takes long should check
    /// [`is_cancelled`](Self::is_cancelled) regularly.
    ///
    /// # Panics
    ///
    /// Panics if the work panics.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let span = Span::current();
        let running = self.0.blocking_work.get_or_init(TaskTracker::new).spawn_blocking(move || span.in_scope(work));
        match running.await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(result) => result,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this future.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    /// The ARN of the activity that this task came from.
    pub fn activity_arn(&self) -> &str {
        self.0.scope.spec.arn.as_str()
    }

    /// Looks up a variable in `WORKER_ENVIRONMENT`, and then in the process's environment. The SAM template passes its
    /// `HandlerEnvironment` parameter in `WORKER_ENVIRONMENT`.
    pub fn env(&self, name: &str) -> Option<String> {
        self.0.scope.spec.environment.get(name).cloned().or_else(|| std::env::var(name).ok())
    }

    /// The request id of the Lambda invocation that runs this task, or `None` outside Lambda.
    pub fn request_id(&self) -> Option<&str> {
        self.0.scope.invocation.as_ref().map(|invocation| invocation.request_id.as_str())
    }

    /// The task's token. Before you return [`Reply::Deferred`](crate::Reply::Deferred), pass it to whoever will answer
    /// the task.
    pub fn token(&self) -> &TaskToken {
        &self.0.token
    }

    /// The moment at which the handler will be cancelled.
    ///
    /// In a long-running worker this is `None` until the worker is told to stop, unless `WORKER_TASK_TIMEOUT_SECONDS`
    /// is set.
    pub fn deadline(&self) -> Option<std::time::Instant> {
        self.announced_cutoff().map(Instant::into_std)
    }

    /// The time until the [`deadline`](Self::deadline).
    pub fn time_left(&self) -> Option<Duration> {
        self.announced_cutoff().map(|at| at.saturating_duration_since(Instant::now()))
    }

    /// Completes when only `lead` is left before the [`deadline`](Self::deadline). The handler can then return a
    /// cursor, and leave the rest of the work to the next task.
    ///
    /// Keep `lead` below `WORKER_TASK_SECONDS`, or a task may be told to wrap up as soon as it starts.
    pub async fn wrap_up(&self, lead: Duration) {
        // Both only wait.
        tokio::select! {
            biased;
            () = self.0.scope.deadlines.until_wrap_up(self.0.received, lead) => {}
            () = self.until_own_end(lead) => {}
        }
    }

    /// Whether at most `lead` is left before the [`deadline`](Self::deadline). This is the form of
    /// [`wrap_up`](Self::wrap_up) that a loop can check between two steps.
    pub fn should_wrap_up(&self, lead: Duration) -> bool {
        self.time_left().is_some_and(|left| left <= lead)
    }

    /// Whether the task has been cancelled. Work on a blocking thread should check this regularly.
    pub fn is_cancelled(&self) -> bool {
        self.watch_cancellation().is_cancelled()
    }

    /// Completes when the task is cancelled. What the handler returns after that is ignored.
    pub async fn cancelled(&self) {
        self.watch_cancellation().cancelled().await;
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("activity_arn", &self.activity_arn()).finish_non_exhaustive()
    }
}
