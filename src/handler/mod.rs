//! What runs a task, behind one shape: JSON text in, JSON text or a failure out.

mod adapters;
mod batch;
mod clients;
mod closures;
mod context;
mod failure;
mod json;
mod named;
pub(crate) mod names;
mod outcome;
mod reply;
mod result;
mod start;
mod wait;
mod wrapped;

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use crate::model::Error;
pub use adapters::{HandlerError, State, handler_fn};
pub(crate) use batch::{BatchAnswer, Shape, for_each_task};
pub(crate) use closures::{raw_handler, typed_batch_handler, typed_handler};
pub use context::Context;
pub(crate) use context::{JobSlot, LambdaInvocation, Scope};
pub use failure::Failure;
pub(crate) use failure::{Nature, interrupted, panicked, too_large};
pub(crate) use json::{decode, encode};
pub use named::{NamedError, Retry};
pub(crate) use reply::Answer;
pub use reply::{Output, Reply};
pub use result::ResultExt;
pub(crate) use wrapped::register_error_type;

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

pub(crate) type Starting = BoxFuture<Result<(), Error>>;

/// A handler lives as long as its worker. The futures that it returns run on the user's runtime. The drain calls its
/// other methods on the I/O thread, so those must not block.
pub(crate) trait Handler: Send + Sync {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer>;

    /// Whether it takes single tasks, batches or both.
    fn shape(&self) -> Shape {
        Shape::Either
    }

    /// A program gets a batch as one JSON list, and answers with another.
    fn call_batch(&self, tasks: Vec<(String, Context)>, whole: Context) -> BoxFuture<BatchAnswer> {
        let answering = self.call(batch::join(tasks), whole);
        let items_are_thrown = self.is_lambda_handler();
        Box::pin(async move { batch::split(answering.await, items_are_thrown) })
    }

    /// What must succeed before a drain claims a task for it, if anything.
    fn start(&self, scope: &Arc<Scope>) -> Option<Starting> {
        self.inner()?.start(scope)
    }

    /// The time that each task needs, if the handler knows better than the default. A start may change it.
    fn task_time(&self) -> Option<Duration> {
        self.inner()?.task_time()
    }

    /// What is worth doing in Lambda's init phase, if anything.
    fn warm_up(&self) -> Option<Starting> {
        self.inner()?.warm_up()
    }

    /// Whether it has room for one more task. `claimed` counts the tasks that the worker holds and its open polls.
    /// After returning false, it must announce a change when it may have room again, so that the drain asks again.
    fn has_room(&self, claimed: usize) -> bool {
        self.inner().is_none_or(|inner| inner.has_room(claimed))
    }

    /// Why it has no room, if a setting is the cause.
    fn why_no_room(&self) -> Option<String> {
        self.inner()?.why_no_room()
    }

    /// An error since its start that would fail every task. The drain then stops taking tasks.
    fn error(&self) -> Option<Error> {
        self.inner()?.error()
    }

    /// If not, a cancelled call keeps its slot until it returns.
    fn can_be_cancelled(&self) -> bool {
        self.inner().is_none_or(|inner| inner.can_be_cancelled())
    }

    /// Whether it is a function or a runtime. Their error names are exception classes, which nobody chose for `Catch`.
    fn is_lambda_handler(&self) -> bool {
        false
    }

    /// Ends whatever it keeps running, at once: the worker is gone, or the process is about to exit.
    fn shut_down(&self) {
        self.inner().inspect(|inner| inner.shut_down());
    }

    /// The handler that this one wraps. Most of the default methods delegate to it.
    fn inner(&self) -> Option<&dyn Handler> {
        None
    }
}
