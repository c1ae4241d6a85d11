//! A task's failure, as a state machine's `Retry` and `Catch` rules see it.

use std::cell::RefCell;
use std::error::Error;
use std::fmt;
use std::ops::Deref;
use std::time::{Duration, SystemTime};

use tracing::warn;

use super::clients::{self, Sign};
use super::names;
use super::wait;
use crate::model::states::NOT_CALLED;
use crate::model::{MAX_CAUSE_BYTES, MAX_ERROR_BYTES, MAX_PAYLOAD_BYTES, cut, is_same_error};

/// Long enough to wait for a daily quota, even on the day that the clocks go back.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(25 * 3_600);

/// The error that a handler returns to fail its task. It has a name, which the state's `Retry` and `Catch` rules match,
/// and a cause for people to read.
///
/// The `?` operator turns an error into a failure named `Worker.TaskFailed`, whose cause is the error's message
/// followed by those of its sources. Use [`ResultExt`](crate::ResultExt) to choose another name, or to convert a
/// `Box<dyn Error + Send + Sync>`.
///
/// ```
/// use sfn_activity_worker::testing::TestKit;
/// use sfn_activity_worker::{Context, Failure, Worker};
///
/// async fn charge(cents: String, _: Context) -> Result<u32, Failure> {
///     let cents: u32 = cents.parse()?;
///     if cents > 50_000 {
///         return Err(Failure::new("Payment.OverLimit", "the limit is $500"));
///     }
///     Ok(cents)
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let kit = TestKit::new(Worker::builder().handler(charge))?;
/// assert_eq!(kit.run("60000").await?.error(), Some("Payment.OverLimit"));
/// assert_eq!(kit.run("a lot").await?.error(), Some("Worker.TaskFailed"));
/// # Ok(())
/// # }
/// ```
///
/// A failure keeps its name and its retry behaviour inside another error: in a field of a thiserror type, in
/// `anyhow!(failure)`, or after [`into_error`](Self::into_error). It loses them only if you format it into a string, as
/// `anyhow!("{failure}")` does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure(Details);

/// `Failure` can't implement `Error`, because its blanket `From` would then collide with `From<T> for T`. So this inner
/// type implements `Error` in its place.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    error: String,
    cause: String,
    nature: Nature,
    /// Why the API refused the call, if this is the error of a known client.
    sign: Option<Sign>,
    /// A command's last lines, which are logged with the failure.
    stderr: Option<Box<str>>,
}

/// How a failure came about. This decides how it counts for the circuit breaker and the learned rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nature {
    /// A handler or the worker chose its name.
    Chosen,
    /// A function or a runtime threw it, so nobody chose its name.
    Thrown,
    /// The API throttled the call, and may have said how long to wait.
    Throttled { wait: Option<Duration> },
    /// The handler could not be called, for a reason that would affect any other task too.
    NotCalled,
    /// The worker did not let the task start, so its handler never ran.
    NotStarted,
    /// The invocation ended under a task that had started late in it. An earlier start might have been enough.
    StartedLate,
    /// The task is being requeued. The cause holds the name and cause of the original failure.
    Requeued,
}

impl Failure {
    /// Creates a failure with an error name of your own.
    ///
    /// The name is cut to 256 bytes and the cause to 32,768. Step Functions reserves names that start with `States.`,
    /// so such a name is prefixed with `Worker.`.
    pub fn new(error: impl AsRef<str>, cause: impl fmt::Display) -> Self {
        let error = match error.as_ref() {
            name if name.trim().is_empty() => names::TASK_FAILED.to_owned(),
            name if name.starts_with("States.") => format!("Worker.{name}"),
            name => name.to_owned(),
        };
        let cause = cut(&cause.to_string(), MAX_CAUSE_BYTES).to_owned();
        let sign = clients::classify(&error, &cause, "");
        let error = cut(&error, MAX_ERROR_BYTES).to_owned();
        Self(Details { error, cause, nature: Nature::Chosen, sign, stderr: None })
    }

    /// Creates a failure named `Worker.Retryable`, for a temporary error. The state's `Retry` rule decides when the
    /// task is tried again.
    pub fn retryable(cause: impl fmt::Display) -> Self {
        Self::new(names::RETRYABLE, cause)
    }

    /// Like [`retryable`](Self::retryable), for when the API that your handler calls has throttled it and said how long
    /// to wait.
    ///
    /// The worker takes no task from the activity for `delay`, or 25 hours at most. It then continues at a rate that it
    /// learns from the throttles. With a [DynamoDB table](crate::Builder::table), this applies to all workers.
    ///
    /// The task is [requeued](crate::Builder::requeue). If its state has no `Retry` rule for that and `delay` is at
    /// most a minute, the worker calls the handler again instead, up to ten times.
    pub fn retry_after(delay: Duration, cause: impl fmt::Display) -> Self {
        if delay > LONGEST_WAIT {
            warn!(seconds = delay.as_secs(), "the wait that the API asked for is too long, and is cut to 25 hours");
        }
        Self::retryable(cause).of_nature(Nature::Throttled { wait: Some(delay.min(LONGEST_WAIT)) })
    }

    /// Like [`retry_after`](Self::retry_after), but takes the wait as the API wrote it, for example in a `Retry-After`
    /// header.
    ///
    /// The text may be a number of seconds, a duration such as `500ms` or `6m0s`, an HTTP date, an ISO date, or the
    /// seconds since 1970. If it can't be parsed, the failure still counts as a throttle.
    pub fn retry_after_header(header: &str, cause: impl fmt::Display) -> Self {
        if let Some(delay) = wait::read(header, SystemTime::now()) {
            return Self::retry_after(delay, cause);
        }
        warn!(
            "the wait that the API asked for can't be parsed, so the worker slows down without that wait. \
             Pass a number of seconds, such as 30, or a date"
        );
        Self::throttled(cause)
    }

    /// Like [`retry_after`](Self::retry_after), for when the API has throttled a call without saying how long to wait.
    pub fn throttled(cause: impl fmt::Display) -> Self {
        Self::retryable(cause).of_nature(Nature::Throttled { wait: None })
    }

    /// An error that a Lambda handler threw, or gave for an item of its batch.
    pub(crate) fn thrown(name: &str, message: &str, cause: &str) -> Self {
        if is_same_error(name, "RetryAfter") {
            return Self::retry_after_header(message, cause);
        }
        let sign = clients::classify(name, message, cause);
        Self(Details { sign, nature: Nature::Thrown, ..Self::new(name, cause).0 })
    }

    pub(crate) fn not_started(why: &str) -> Self {
        Self::retryable(format!("{NOT_CALLED} {why}")).of_nature(Nature::NotStarted)
    }

    pub(crate) fn of_nature(self, nature: Nature) -> Self {
        Self(Details { nature, ..self.0 })
    }

    pub(crate) fn nature(&self) -> Nature {
        self.0.nature
    }

    pub(super) fn sign(&self) -> Option<Sign> {
        self.0.sign
    }

    #[cfg(feature = "commands")]
    pub(crate) fn with_stderr(self, last_lines: &str) -> Self {
        Self(Details { stderr: (!last_lines.is_empty()).then(|| last_lines.into()), ..self.0 })
    }

    pub(crate) fn stderr(&self) -> Option<&str> {
        self.0.stderr.as_deref()
    }

    /// The same failure under another name. A throttle stays one.
    pub(super) fn renamed(self, name: &str) -> Self {
        let Details { error, sign, .. } = Self::new(name, &self.0.cause).0;
        Self(Details { error, sign: self.0.sign.or(sign), ..self.0 })
    }

    /// Wraps this failure in `Worker.Requeued`, whose `Retry` rule puts the task back in the queue.
    pub(crate) fn requeued(self) -> Self {
        let requeued = Self::new(names::REQUEUED, &self).0;
        Self(Details { stderr: self.0.stderr, nature: Nature::Requeued, ..requeued })
    }

    /// If this is a requeue, the name of the original failure.
    pub(crate) fn requeued_for(&self) -> Option<&str> {
        if self.nature() != Nature::Requeued {
            return None;
        }
        Some(self.cause().split_once(": ").map_or(names::REQUEUED, |(name, _)| name))
    }

    /// Converts this failure into a standard error, so that you can use anyhow's `?` and `.context()` on it. Write
    /// `.map_err(Failure::into_error)`.
    pub fn into_error(self) -> impl Error + Send + Sync + 'static {
        self.0
    }

    /// Converts this failure into a boxed standard error. The `?` operator does this too.
    pub fn into_boxed(self) -> Box<dyn Error + Send + Sync> {
        Box::new(self.0)
    }

    /// The name that `Retry` and `Catch` match.
    pub fn error(&self) -> &str {
        &self.0.error
    }

    /// The description of what happened, for people to read.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }
}

impl From<Failure> for Box<dyn Error + Send + Sync> {
    fn from(failure: Failure) -> Self {
        failure.into_boxed()
    }
}

/// Dereferences to a standard error, as `anyhow::Error` does. This lets thiserror accept a failure with `#[from]`,
/// `#[source]` and `transparent`.
impl Deref for Failure {
    type Target = dyn Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        record_displayed(|| Failure(self.clone()));
        write!(f, "{}: {}", self.error, self.cause)
    }
}

impl Error for Details {}

thread_local! {
    /// The failures that have been displayed during `displayed_during`. It is `None` at any other time.
    static DISPLAYED: RefCell<Option<Vec<Failure>>> = const { RefCell::new(None) };
}

/// anyhow and thiserror's `transparent` hide the error that they hold from `source` and from a downcast, but both
/// display it. So a failure records itself when it is displayed, which is the only way to find it inside them.
pub(super) fn record_displayed(failure: impl FnOnce() -> Failure) {
    // This fails only as the thread ends, when no search is under way.
    let _ = DISPLAYED.try_with(|displayed| {
        if let Some(displayed) = &mut *displayed.borrow_mut() {
            displayed.push(failure());
        }
    });
}

/// Runs `format`, and returns its text with the failures that it displayed.
pub(super) fn displayed_during(format: impl FnOnce() -> String) -> (String, Vec<Failure>) {
    let outer_search = DISPLAYED.replace(Some(Vec::new()));
    let text = format();
    (text, DISPLAYED.replace(outer_search).unwrap_or_default())
}

pub(crate) fn too_large(bytes: impl std::fmt::Display) -> Failure {
    let fix = "set WORKER_PAYLOAD_BUCKET, or store the data elsewhere and return where it is";
    let cause = format!("the output is {bytes} bytes and the limit is {MAX_PAYLOAD_BYTES}; {fix}");
    Failure::new(names::OUTPUT_TOO_LARGE, cause)
}

/// The failure of a handler whose future did not complete.
pub(crate) fn interrupted(error: tokio::task::JoinError) -> Failure {
    match error.try_into_panic() {
        Ok(panic) => panicked(&*panic),
        Err(_) => Failure::new(names::SHUTDOWN, "the handler's runtime was shut down"),
    }
}

pub(crate) fn panicked(panic: &(dyn std::any::Any + Send)) -> Failure {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    Failure::new(names::PANICKED, message.unwrap_or("the handler panicked"))
}
