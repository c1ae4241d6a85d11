//! A task's failure, as a state machine's `Retry` and `Catch` rules see it.

use std::fmt;
use std::time::Duration;

use crate::model::{MAX_CAUSE_BYTES, MAX_ERROR_BYTES, MAX_PAYLOAD_BYTES, chain, cut};

/// State machines match on these, so they never change.
pub(crate) mod names {
    pub(crate) const INVALID_INPUT: &str = "Worker.InvalidInput";
    pub(crate) const TASK_FAILED: &str = "Worker.TaskFailed";
    pub(crate) const PANICKED: &str = "Worker.Panicked";
    pub(crate) const OUTPUT_TOO_LARGE: &str = "Worker.OutputTooLarge";
    pub(crate) const INVALID_OUTPUT: &str = "Worker.InvalidOutput";
    pub(crate) const DEADLINE_EXCEEDED: &str = "Worker.DeadlineExceeded";
    pub(crate) const SHUTDOWN: &str = "Worker.Shutdown";
    pub(crate) const RETRYABLE: &str = "Worker.Retryable";
}

/// Why a task failed: an error name for `Retry` and `Catch`, and a cause for people.
///
/// `?` turns an error into a failure named `Worker.TaskFailed`, with the error's chain as its cause.
/// [`ResultExt`](crate::ResultExt) gives it another name, and takes a `Box<dyn Error + Send + Sync>` too.
///
/// ```
/// use sfn_activity_worker::{Context, Failure};
///
/// async fn charge(cents: String, _: Context) -> Result<u32, Failure> {
///     let cents: u32 = cents.parse()?;
///     if cents > 50_000 {
///         return Err(Failure::new("Payment.OverLimit", "the limit is $500"));
///     }
///     Ok(cents)
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    error: String,
    cause: String,
    pub(crate) retry_after: Option<Duration>,
    /// A function or a runtime threw it, so nobody chose its name.
    pub(crate) is_thrown: bool,
    /// A command's last lines, which are logged with the failure.
    pub(crate) stderr: Option<Box<str>>,
}

impl Failure {
    /// A failure with a name of your own.
    ///
    /// The name is cut to 256 bytes and the cause to 32,768. Step Functions keeps names that start
    /// with `States.` to itself, so such a name gets `Worker.` in front.
    pub fn new(error: impl AsRef<str>, cause: impl fmt::Display) -> Self {
        let error = match error.as_ref() {
            name if name.trim().is_empty() => names::TASK_FAILED.to_owned(),
            name if name.starts_with("States.") => format!("Worker.{name}"),
            name => name.to_owned(),
        };
        Self {
            error: cut(&error, MAX_ERROR_BYTES).to_owned(),
            cause: cut(&cause.to_string(), MAX_CAUSE_BYTES).to_owned(),
            retry_after: None,
            is_thrown: false,
            stderr: None,
        }
    }

    /// Asks for another try, as `Worker.Retryable`. The state's `Retry` rule decides when.
    pub fn retryable(cause: impl fmt::Display) -> Self {
        Self::new(names::RETRYABLE, cause)
    }

    /// Like [`retryable`](Self::retryable), for a vendor that says to wait: the activity also claims
    /// no task for that long, an hour at most. With a table, that holds for the whole fleet.
    pub fn retry_after(delay: Duration, cause: impl fmt::Display) -> Self {
        Self { retry_after: Some(delay.min(Duration::from_secs(3_600))), ..Self::retryable(cause) }
    }

    /// A failure from a boxed error. One that [`into_boxed`](Self::into_boxed) made keeps its name,
    /// even as the source of another.
    pub fn from_boxed(error: Box<dyn std::error::Error + Send + Sync>) -> Self {
        Self::from(error as Box<dyn std::error::Error>)
    }

    /// This failure as an error, for code that wants one. `?` does the same.
    pub fn into_boxed(self) -> Box<dyn std::error::Error + Send + Sync> {
        Box::new(Boxed(self))
    }

    /// The name that `Retry` and `Catch` match.
    pub fn error(&self) -> &str {
        &self.error
    }

    /// What happened, in words.
    pub fn cause(&self) -> &str {
        &self.cause
    }
}

// `Failure` can't implement `std::error::Error`, or this would collide with `From<T> for T`.
impl<E: Into<Box<dyn std::error::Error>>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let mut links = std::iter::successors(Some(&*error), |link| (*link).source());
        let inner = links.find_map(|link| link.downcast_ref::<Boxed>());
        inner.map_or_else(|| Self::new(names::TASK_FAILED, chain(&*error)), |Boxed(failure)| failure.clone())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Boxed(Failure);

impl From<Failure> for Box<dyn std::error::Error + Send + Sync> {
    fn from(failure: Failure) -> Self {
        failure.into_boxed()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.error, self.cause)
    }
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
