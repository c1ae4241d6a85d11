//! Lets a user's error type choose its task's error name and retry behaviour.

use std::error::Error;
use std::time::Duration;

use super::{Failure, names};

/// Lets your own error type choose the name that `Retry` and `Catch` see, and say whether the task should be tried
/// again.
///
/// To return such an error from a handler, wrap the handler with [`handler_fn`](crate::handler_fn) or
/// [`State`](crate::State). If no handler returns the type directly, and it only passes through `?` or anyhow, register
/// it with [`Builder::error_type`](crate::Builder::error_type).
///
/// ```
/// use std::time::Duration;
/// use sfn_activity_worker::testing::TestKit;
/// use sfn_activity_worker::{Context, NamedError, Retry, Worker, handler_fn};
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
///
/// async fn charge(cents: u32, _: Context) -> Result<u32, BankError> {
///     if cents > 50_000 { Err(BankError::Declined) } else { Ok(cents) }
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let kit = TestKit::new(Worker::builder().handler(handler_fn(charge)))?;
/// assert_eq!(kit.run(60_000).await?.error(), Some("Payment.Declined"));
/// # Ok(())
/// # }
/// ```
///
/// There are two places where Rust hides an error's type, so that the worker can't find it. The first is directly under
/// `#[error(transparent)]`, so give such a variant a message, as `Other` has above. The second is an `anyhow::Error`
/// with no context that `?` turns into a [`Failure`], so a handler that uses anyhow should return `anyhow::Error` or
/// your own type. The worker does find a [`Failure`] in both places.
pub trait NamedError: Error {
    /// The name of this error, such as `Payment.Declined`. If it is empty, the error's sources decide the name.
    fn name(&self) -> &str;

    /// Whether trying again may help. If so, the task fails as `Worker.Retryable`, whatever [`name`](Self::name)
    /// returns.
    fn retry(&self) -> Retry {
        Retry::No
    }
}

/// Whether a task that failed with a [`NamedError`] should be tried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retry {
    /// The task fails with the error's own name.
    No,
    /// The error is temporary, such as an outage. This has the same effect as [`Failure::retryable`].
    Later,
    /// The API has throttled the call, and may have said how long to wait. This has the same effect as
    /// [`Failure::retry_after`], or as [`Failure::throttled`] if there is no wait.
    Throttled(Option<Duration>),
}

/// A copy of a `NamedError`'s name and retry behaviour, which can be used after the error has been consumed.
pub(super) struct NameAndRetry {
    name: String,
    retry: Retry,
}

impl NameAndRetry {
    pub(super) fn of(error: &dyn NamedError) -> Self {
        Self { name: error.name().to_owned(), retry: error.retry() }
    }

    /// Gives this name and retry behaviour to `failure`, which was made from the error's message and sources.
    pub(super) fn apply_to(self, failure: Failure) -> Failure {
        match self.retry {
            Retry::No if self.name.trim().is_empty() => failure,
            Retry::No => failure.renamed(&self.name),
            Retry::Later => failure.renamed(names::RETRYABLE),
            Retry::Throttled(Some(wait)) => Failure::retry_after(wait, failure.cause()),
            Retry::Throttled(None) => Failure::throttled(failure.cause()),
        }
    }
}
