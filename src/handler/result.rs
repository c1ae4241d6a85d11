//! Short ways from a result's error to a task's failure.

use std::error::Error;

use super::named::NameAndRetry;
use super::{Failure, NamedError, names};

type BoxError = Box<dyn Error + Send + Sync>;

/// Adds methods to `Result` that turn its error into a [`Failure`] with the name that you choose.
///
/// The failure's cause is the error's message followed by those of its sources. An error that counts as a throttle
/// still does afterwards.
///
/// ```
/// use sfn_activity_worker::testing::TestKit;
/// use sfn_activity_worker::{Context, Failure, ResultExt, Worker};
///
/// async fn reserve(quantity: String, _: Context) -> Result<u32, Failure> {
///     // A bad quantity gets a name for `Catch`, and an error from the warehouse asks for a retry.
///     let quantity = quantity.parse::<u32>().or_fail("Order.BadQuantity")?;
///     call_warehouse(quantity).await.or_retry()
/// }
///
/// async fn call_warehouse(_quantity: u32) -> std::io::Result<u32> {
///     Err(std::io::Error::other("the warehouse is down"))
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let kit = TestKit::new(Worker::builder().handler(reserve))?;
/// assert_eq!(kit.run("a few").await?.error(), Some("Order.BadQuantity"));
/// assert_eq!(kit.run("3").await?.error(), Some("Worker.Retryable"));
/// # Ok(())
/// # }
/// ```
pub trait ResultExt<T, E>: Sealed {
    /// Turns the error into a failure with this name.
    fn or_fail(self, name: &str) -> Result<T, Failure>;

    /// Turns the error into a failure named `Worker.Retryable`, which asks for the task to be tried again.
    fn or_retry(self) -> Result<T, Failure>;

    /// Converts the error as `?` would. Use this for `Box<dyn Error + Send + Sync>`, which `?` can't convert.
    fn or_failure(self) -> Result<T, Failure>;

    /// Turns the error into a failure with the name and the retry behaviour that its [`NamedError`] implementation
    /// gives.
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
        self.map_err(|error| NameAndRetry::of(&error).apply_to(Failure::from_boxed(error.into())))
    }
}
