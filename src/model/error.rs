//! The worker's own errors. A task's failure is a [`Failure`](crate::Failure).

use std::fmt;

use super::Summary;

/// Says why the worker could not start, or why an invocation or a callback failed.
///
/// This is the worker's own error. A handler fails its task with a [`Failure`](crate::Failure) instead. Match on
/// [`kind`](Self::kind()) in code, and show the message to people.
///
/// ```
/// use sfn_activity_worker::{Context, ErrorKind, Failure, Worker};
///
/// async fn quote(items: u32, _: Context) -> Result<u32, Failure> { Ok(items * 250) }
///
/// let error = Worker::builder()
///     .activity_arn("arn:aws:states:us-east-1:123456789012:activity:quote")
///     .handler(quote)
///     .concurrency(0)
///     .build()
///     .unwrap_err();
///
/// assert_eq!(error.kind(), ErrorKind::InvalidSettings);
/// assert!(error.to_string().contains("WORKER_CONCURRENCY"));
/// ```
#[derive(Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    summary: Option<Box<Summary>>,
    may_pass: bool,
}

/// The kind of an [`Error`]. Its name is the `errorType` of a failed Lambda invocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is missing or malformed, or conflicts with another.
    InvalidSettings,
    /// The `worker` options in the invocation's event are malformed.
    InvalidEvent,
    /// The invocation's timeout is too short for even one poll.
    TimeoutTooShort,
    /// A poll failed with a permanent error, or every poll failed for 30 seconds.
    PollFailed,
    /// A task's result or its heartbeats could not be delivered.
    ReportFailed,
    /// A cancelled handler did not stop, because it blocks its thread.
    HandlerBlocked,
    /// Something that the worker runs on has failed: the Lambda runtime API, a thread or a signal handler.
    Host,
    /// The text given to [`TaskToken::from_url_safe`](crate::TaskToken::from_url_safe) is not a token in its URL-safe
    /// form.
    InvalidToken,
    /// A [`Callbacks`](crate::Callbacks) call found no open task with its token.
    TaskClosed,
    /// An output given to [`Callbacks::succeed`](crate::Callbacks::succeed) could not be used, so the task failed
    /// instead.
    OutputRejected,
    /// A handler can't run any task, so the worker took none for it.
    HandlerUnavailable,
    /// The DynamoDB table could not be reached or read, so the worker stopped polling or never began.
    LeaseFailed,
    /// The test kit gave up on an execution that would not end.
    NotFinished,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), summary: None, may_pass: false }
    }

    pub(crate) fn host(what: &str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Host, format!("{what}: {cause}"))
    }

    /// Marks an error that may be gone at the next try, with nobody doing anything about it.
    pub(crate) fn passing(self) -> Self {
        Self { may_pass: true, ..self }
    }

    pub(crate) fn may_pass(&self) -> bool {
        self.may_pass
    }

    /// This error, with a mention of another.
    pub(crate) fn and(self, other: Self) -> Self {
        if self.message.contains(&other.message) {
            return self;
        }
        Self { message: format!("{}. Also, {other}", self.message), ..self }
    }

    pub(crate) fn with_summary(mut self, summary: Summary) -> Self {
        self.summary = Some(Box::new(summary));
        self
    }

    /// What went wrong, for a program to match on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What the worker had done before it failed, or `None` if it failed before it began.
    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_deref()
    }
}

// A `main` that returns an error prints it with Debug, so Debug is the message too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

/// An error and its sources, outermost first.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let links = std::iter::successors(Some(error), |link| link.source());
    links.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Whether two names are those of one error. Either may lack what a runtime puts around it: a package, a module, or
/// Ruby's `Function<…>`. Two packages that differ make two errors.
pub(crate) fn is_same_error(one: &str, other: &str) -> bool {
    fn parts(name: &str) -> impl Iterator<Item = &str> {
        name.rsplit(['.', '$', ':', '<', '>']).filter(|part| !part.is_empty())
    }
    let mut pairs = parts(one).zip(parts(other)).peekable();
    one == other || (pairs.peek().is_some() && pairs.all(|(one, other)| one == other))
}
