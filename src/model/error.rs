//! The worker's own errors. A task's failure is a [`Failure`](crate::Failure).

use std::fmt;

use super::Summary;

/// Why the worker could not start, or why an invocation or a callback failed.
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
    /// A setting is missing, malformed or at odds with another.
    InvalidSettings,
    /// The event's `worker` options are malformed.
    InvalidEvent,
    /// The invocation has no time for even one poll.
    TimeoutTooShort,
    /// Polling met a permanent error, or nothing but errors for 30 seconds.
    PollFailed,
    /// A task's result or its heartbeats could not be delivered.
    ReportFailed,
    /// A cancelled handler did not stop, because it blocks its thread.
    HandlerBlocked,
    /// The host failed: the Lambda runtime API, a thread or a signal handler.
    Host,
    /// A text is not a token in its URL-safe form.
    InvalidToken,
    /// A [`Callbacks`](crate::Callbacks) call found no open task with its token.
    TaskClosed,
    /// An output given to [`Callbacks::succeed`](crate::Callbacks::succeed) could not be used, and failed the task.
    OutputRejected,
    /// A handler can't take tasks at all, so none was claimed for it.
    HandlerUnavailable,
    /// The table could not be reached or read, so polling stopped or never began.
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

    /// What the drain got done before it failed, if it began.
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
