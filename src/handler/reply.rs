//! What a handler may return.

use serde::Serialize;

use super::{Failure, encode};

pub(crate) type Answer = Result<Reply<String>, Failure>;

/// Lets a handler choose between answering its task now and leaving it to be answered later, for example by a person.
///
/// ```
/// use serde_json::json;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
/// use sfn_activity_worker::{Context, Failure, Reply, Worker};
///
/// async fn approve(cents: u64, context: Context) -> Result<Reply<bool>, Failure> {
///     if cents < 10_000 {
///         return Ok(Reply::Now(true));
///     }
///     send_mail(format!("https://example.com/approve/{}", context.token().to_url_safe())).await?;
///     Ok(Reply::Deferred)
/// }
/// # async fn send_mail(_: String) -> std::io::Result<()> { Ok(()) }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let kit = TestKit::new(Worker::builder().handler(approve))?;
/// assert_eq!(kit.run(500).await?, Outcome::Succeeded(json!(true)));
/// // A large amount waits until someone follows the link.
/// assert_eq!(kit.run(50_000).await?, Outcome::Running);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply<T = ()> {
    /// The task succeeds with this output.
    Now(T),
    /// The task stays open, and whoever has its [token](crate::Context::token) answers it, through
    /// [`Callbacks`](crate::Callbacks) or any AWS SDK.
    ///
    /// The worker reports no result and sends no more heartbeats. The task stops counting against the concurrency
    /// limit, unless you turn on [`count_deferred`](crate::Builder::count_deferred).
    Deferred,
}

/// What a handler may return as its output: any [`Serialize`] type, or a [`Reply`] that holds one.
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
