//! What a handler may return.

use serde::Serialize;

use super::{Answer, encode};

/// A handler's output, for a handler that may leave its task to be answered later.
///
/// ```
/// use sfn_activity_worker::{Context, Failure, Reply};
///
/// async fn approve(cents: u64, context: Context) -> Result<Reply<bool>, Failure> {
///     if cents < 10_000 {
///         return Ok(Reply::Now(true));
///     }
///     send_mail(format!("https://example.com/approve/{}", context.token().to_url_safe())).await?;
///     Ok(Reply::Deferred)
/// }
/// # async fn send_mail(_: String) -> std::io::Result<()> { Ok(()) }
/// # let _ = sfn_activity_worker::Worker::builder().handler(approve);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply<T = ()> {
    /// The task succeeds with this output.
    Now(T),
    /// The worker sends no report and no more heartbeats, and frees the task's slot, unless it
    /// [counts deferred tasks](crate::Builder::count_deferred). Whoever holds the [token](crate::Context::token) answers, through [`Callbacks`](crate::Callbacks) or any AWS SDK.
    Deferred,
}

/// A handler's output: any [`Serialize`] type, or a [`Reply`] of one.
pub trait Output: Sealed {}

impl<T: Serialize> Output for T {}
impl<T: Serialize> Output for Reply<T> {}

/// No other crate can name this, so none can implement [`Output`].
pub trait Sealed {
    #[doc(hidden)]
    fn into_answer(self) -> Answer;
}

impl<T: Serialize> Sealed for T {
    fn into_answer(self) -> Answer {
        encode(&self).map(Reply::Now)
    }
}

impl<T: Serialize> Sealed for Reply<T> {
    fn into_answer(self) -> Answer {
        match self {
            Self::Now(output) => output.into_answer(),
            Self::Deferred => Ok(Reply::Deferred),
        }
    }
}
