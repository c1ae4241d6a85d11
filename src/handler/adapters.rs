//! Handlers that return an error type of their own, or borrow shared state.
//!
//! The builder's methods name `Failure` as the error, because a closure's `Ok(1)` and `?` are inferred from that.
//! So other handlers are adapted to that form.

use std::error::Error;
use std::ops::Deref;
use std::sync::Arc;

use super::{BoxFuture, Context, Failure, NamedError, wrapped};

/// The error types that a handler may return: a [`Failure`], a [`NamedError`], `anyhow::Error` or
/// `Box<dyn Error + Send + Sync>`.
///
/// The `Kind` parameter only tells these cases apart. The compiler infers it, so you never need to write it.
#[diagnostic::on_unimplemented(
    message = "a handler can't fail with `{Self}`",
    note = "implement `NamedError` for it, or return `Failure` or `anyhow::Error`"
)]
pub trait HandlerError<Kind>: Sealed<Kind> {}

impl<Kind, E: Sealed<Kind>> HandlerError<Kind> for E {}

/// No other crate can name this, so none can implement [`HandlerError`].
pub trait Sealed<Kind> {
    #[doc(hidden)]
    fn make_known() {}

    #[doc(hidden)]
    fn into_failure(self) -> Failure;
}

pub enum Named {}
pub enum Boxed {}

impl Sealed<Failure> for Failure {
    fn into_failure(self) -> Failure {
        self
    }
}

impl<E: NamedError + 'static> Sealed<Named> for E {
    fn make_known() {
        wrapped::register_error_type::<E>();
    }

    fn into_failure(self) -> Failure {
        wrapped::failure_in(&self)
    }
}

impl<E: AsRef<dyn Error + Send + Sync>> Sealed<Boxed> for E {
    fn into_failure(self) -> Failure {
        wrapped::failure_in(self.as_ref())
    }
}

/// Turns an async function into a handler when its error type is not [`Failure`]. The function may return
/// `anyhow::Error`, your own [`NamedError`], or any other [`HandlerError`].
///
/// ```
/// use anyhow::Context as _;
/// use serde_json::json;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
/// use sfn_activity_worker::{Context, Worker, handler_fn};
///
/// async fn parse(text: String, _: Context) -> anyhow::Result<u32> {
///     text.parse().context("the quantity is not a number")
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let kit = TestKit::new(Worker::builder().handler(handler_fn(parse)))?;
/// assert_eq!(kit.run("3").await?, Outcome::Succeeded(json!(3)));
/// assert_eq!(kit.run("a few").await?.error(), Some("Worker.TaskFailed"));
/// # Ok(())
/// # }
/// ```
pub fn handler_fn<F, Fut, I, O, E, Kind>(
    function: F,
) -> impl Fn(I, Context) -> BoxFuture<Result<O, Failure>> + Send + Sync + 'static
where
    F: Fn(I, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<O, E>> + Send + 'static,
    E: HandlerError<Kind>,
{
    E::make_known();
    move |input, context| {
        let running = function(input, context);
        Box::pin(async move { running.await.map_err(E::into_failure) })
    }
}

/// Shares a value among handlers, such as an HTTP client or a connection pool.
///
/// Each handler borrows the value as its first argument, so your type's methods can be handlers. A `State` is cheap to
/// clone.
///
/// ```
/// use serde_json::json;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
/// use sfn_activity_worker::{Context, Failure, State, Worker};
///
/// struct Shop { cents_each: u32 }
///
/// impl Shop {
///     async fn quote(&self, items: u32, _: Context) -> Result<u32, Failure> {
///         Ok(items * self.cents_each)
///     }
///
///     async fn count(&self, cents: u32, _: Context) -> anyhow::Result<u32> {
///         Ok(cents / self.cents_each)
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let shop = State::new(Shop { cents_each: 250 });
/// let builder = Worker::builder()
///     .handler_for("quote", shop.handler(Shop::quote))
///     .handler_for("count", shop.handler(Shop::count));
///
/// let kit = TestKit::new(builder)?;
/// let execution = kit.start_on("quote", 2);
/// assert_eq!(kit.finish(&execution).await?, Outcome::Succeeded(json!(500)));
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct State<S>(Arc<S>);

type Results<O, E> = Result<Vec<Result<O, E>>, E>;

impl<S: Send + Sync + 'static> State<S> {
    /// Wraps the value that the handlers will share.
    pub fn new(state: S) -> Self {
        Self(Arc::new(state))
    }

    /// Turns an `async fn(&S, input, Context)` into a handler. The function may return any [`HandlerError`].
    pub fn handler<F, I, O, E, Kind>(
        &self,
        method: F,
    ) -> impl Fn(I, Context) -> BoxFuture<Result<O, Failure>> + Send + Sync + use<S, F, I, O, E, Kind>
    where
        F: for<'a> Method<'a, S, (I, Context), Result<O, E>>,
        I: Send + 'static,
        E: HandlerError<Kind>,
    {
        E::make_known();
        let shared = Arc::new((self.clone(), method));
        move |input, context| {
            let shared = shared.clone();
            Box::pin(async move {
                let (state, method) = &*shared;
                method.call(state, (input, context)).await.map_err(E::into_failure)
            })
        }
    }

    /// Like [`handler`](Self::handler), for a function that takes a [batch](crate::Builder::batch_handler) of tasks.
    pub fn batch_handler<F, I, O, E, Kind>(
        &self,
        method: F,
    ) -> impl Fn(Vec<(I, Context)>) -> BoxFuture<Results<O, Failure>> + Send + Sync + use<S, F, I, O, E, Kind>
    where
        F: for<'a> Method<'a, S, Vec<(I, Context)>, Results<O, E>>,
        I: Send + 'static,
        E: HandlerError<Kind>,
    {
        E::make_known();
        let shared = Arc::new((self.clone(), method));
        move |tasks| {
            let shared = shared.clone();
            Box::pin(async move {
                let (state, method) = &*shared;
                let results = method.call(state, tasks).await.map_err(E::into_failure)?;
                Ok(results.into_iter().map(|result| result.map_err(E::into_failure)).collect())
            })
        }
    }
}

impl<S> Clone for State<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> Deref for State<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

/// An async function whose future borrows the state and is `Send`. `AsyncFn` has no way to require `Send`.
pub trait Method<'a, S, Arguments, Output>: Send + Sync + 'static {
    type Future: Future<Output = Output> + Send + 'a;

    fn call(&self, state: &'a S, arguments: Arguments) -> Self::Future;
}

impl<'a, F, Fut, S: 'a, I> Method<'a, S, (I, Context), Fut::Output> for F
where
    F: Fn(&'a S, I, Context) -> Fut + Send + Sync + 'static,
    Fut: Future + Send + 'a,
{
    type Future = Fut;

    fn call(&self, state: &'a S, (input, context): (I, Context)) -> Fut {
        self(state, input, context)
    }
}

impl<'a, F, Fut, S: 'a, I> Method<'a, S, Vec<(I, Context)>, Fut::Output> for F
where
    F: Fn(&'a S, Vec<(I, Context)>) -> Fut + Send + Sync + 'static,
    Fut: Future + Send + 'a,
{
    type Future = Fut;

    fn call(&self, state: &'a S, tasks: Vec<(I, Context)>) -> Fut {
        self(state, tasks)
    }
}
