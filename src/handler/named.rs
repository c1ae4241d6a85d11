//! An error type that says what it means to a state machine.

use std::error::Error;
use std::time::Duration;

use super::{Failure, names};

/// An error that knows the name which `Retry` and `Catch` should see, and whether another try may help.
///
/// A handler returns one through [`handler_fn`](crate::handler_fn) or [`State`](crate::State). Where it only passes
/// through `?` or anyhow, tell the worker of its type with [`Builder::error_type`](crate::Builder::error_type).
///
/// ```
/// use std::time::Duration;
/// use sfn_activity_worker::{NamedError, Retry};
///
/// #[derive(Debug, thiserror::Error)]
/// enum BankError {
///     #[error("the card was declined")]
///     Declined,
///     #[error("the bank is busy")]
///     Busy(Option<Duration>),
///     #[error("the payment failed")]
///     Other(#[from] anyhow::Error),
/// }
///
/// impl NamedError for BankError {
///     fn name(&self) -> &str {
///         if let Self::Declined = self { "Payment.Declined" } else { "" }
///     }
///
///     fn retry(&self) -> Retry {
///         if let Self::Busy(wait) = self { Retry::Throttled(*wait) } else { Retry::No }
///     }
/// }
/// ```
///
/// Rust hides such an error in two places: right under `#[error(transparent)]`, and as an `anyhow::Error` with no
/// context that `?` turns into a [`Failure`]. So give that variant a message, as `Other` has, and let a handler that
/// uses anyhow return anyhow's error or your own. A [`Failure`] is found in those places too.
pub trait NamedError: Error {
    /// The name of this error, such as `Payment.Declined`. An empty one leaves the name to the error's sources.
    fn name(&self) -> &str;

    /// Whether another try may help. If so, the task fails as `Worker.Retryable`, whatever the name is.
    fn retry(&self) -> Retry {
        Retry::No
    }
}

/// What a [`NamedError`] says about another try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retry {
    /// The task fails under the error's name.
    No,
    /// As [`Failure::retryable`]: the error may pass, as an outage does.
    Later,
    /// As [`Failure::retry_after`]: the vendor has turned the call away, and may have said how long to wait.
    Throttled(Option<Duration>),
}

/// What an error has said, which outlasts the error itself.
pub(super) struct Meaning {
    name: String,
    retry: Retry,
}

impl Meaning {
    pub(super) fn of(error: &dyn NamedError) -> Self {
        Self { name: error.name().to_owned(), retry: error.retry() }
    }

    /// `failure` is what the error and its sources would be without it.
    pub(super) fn given_to(self, failure: Failure) -> Failure {
        match self.retry {
            Retry::No if self.name.trim().is_empty() => failure,
            Retry::No => failure.renamed(&self.name),
            Retry::Later => failure.renamed(names::RETRYABLE),
            Retry::Throttled(Some(wait)) => Failure::retry_after(wait, failure.cause()),
            Retry::Throttled(None) => Failure::throttled(failure.cause()),
        }
    }
}
