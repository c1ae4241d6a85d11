//! Short ways from a result's error to a task's failure.

use std::error::Error;

use super::named::Meaning;
use super::{Failure, NamedError, names};

type BoxError = Box<dyn Error + Send + Sync>;

/// Turns a result's error into a [`Failure`], with the error's chain as its cause. A throttle stays one.
///
/// ```
/// use sfn_activity_worker::{Failure, ResultExt};
///
/// fn fetch() -> Result<String, Box<dyn std::error::Error + Send + Sync>> { Ok("a few".into()) }
///
/// fn quantity() -> Result<u32, Failure> {
///     fetch().or_retry()?.parse().or_fail("Order.BadQuantity")
/// }
/// assert_eq!(quantity().unwrap_err().error(), "Order.BadQuantity");
/// ```
pub trait ResultExt<T, E>: Sealed {
    /// Fails under this name.
    fn or_fail(self, name: &str) -> Result<T, Failure>;

    /// Asks for another try, as `Worker.Retryable`.
    fn or_retry(self) -> Result<T, Failure>;

    /// What `?` does, for the one error that it can't take: `Box<dyn Error + Send + Sync>`.
    fn or_failure(self) -> Result<T, Failure>;

    /// Fails as the error itself says.
    fn or_named(self) -> Result<T, Failure>
    where
        E: NamedError;
}

/// No other crate can name this, so methods can be added.
pub trait Sealed {}

impl<T, E> Sealed for Result<T, E> {}

impl<T, E: Into<BoxError>> ResultExt<T, E> for Result<T, E> {
    fn or_fail(self, name: &str) -> Result<T, Failure> {
        self.or_failure().map_err(|failure| failure.renamed(name))
    }

    fn or_retry(self) -> Result<T, Failure> {
        self.or_failure().map_err(|failure| failure.renamed(names::RETRYABLE))
    }

    fn or_failure(self) -> Result<T, Failure> {
        self.map_err(|error| Failure::from_boxed(error.into()))
    }

    fn or_named(self) -> Result<T, Failure>
    where
        E: NamedError,
    {
        self.map_err(|error| Meaning::of(&error).given_to(Failure::from_boxed(error.into())))
    }
}
