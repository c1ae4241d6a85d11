//! Turns a Rust function into a `Handler`, for one task or for a batch.

use std::future::Future;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::{Answer, BatchAnswer, BoxFuture, Context, Failure, Handler, Output, Shape, decode, for_each_task};

struct Closure<F>(F);

impl<F, Fut> Handler for Closure<F>
where
    F: Fn(String, Context) -> Fut + Send + Sync,
    Fut: Future<Output = Answer> + Send + 'static,
{
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        Box::pin(self.0(input, context))
    }

    fn shape(&self) -> Shape {
        Shape::OneTask
    }
}

pub(crate) fn raw_handler<F, Fut>(function: F) -> Arc<dyn Handler>
where
    F: Fn(String, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Answer> + Send + 'static,
{
    Arc::new(Closure(function))
}

pub(crate) fn typed_handler<F, Fut, I, O>(function: F) -> Arc<dyn Handler>
where
    F: Fn(I, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<O, Failure>> + Send + 'static,
    I: DeserializeOwned,
    O: Output,
{
    raw_handler(move |input, context| {
        let running = decode(&input).map(|input| function(input, context));
        async move { running?.await?.into_answer() }
    })
}

type Function = dyn Fn(Vec<(String, Context)>) -> BoxFuture<BatchAnswer> + Send + Sync;

struct Typed(Box<Function>);

impl Handler for Typed {
    fn call(&self, _: String, _: Context) -> BoxFuture<Answer> {
        unreachable!("a batch handler is refused without a batch size")
    }

    fn shape(&self) -> Shape {
        Shape::Batch
    }

    fn call_batch(&self, tasks: Vec<(String, Context)>, _: Context) -> BoxFuture<BatchAnswer> {
        self.0(tasks)
    }
}

pub(crate) fn typed_batch_handler<F, Fut, I, O>(function: F) -> Arc<dyn Handler>
where
    F: Fn(Vec<(I, Context)>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Vec<Result<O, Failure>>, Failure>> + Send + 'static,
    I: DeserializeOwned,
    O: Output,
{
    Arc::new(Typed(Box::new(move |tasks| {
        // A task whose input doesn't fit fails alone, and the handler never sees it.
        let mut valid = Vec::new();
        let decoded = Vec::from_iter(
            tasks.into_iter().map(|(input, context)| decode(&input).map(|input| valid.push((input, context)))),
        );
        let (count, running) = (valid.len(), (!valid.is_empty()).then(|| function(valid)));
        Box::pin(async move {
            let results = match running {
                Some(running) => {
                    running.await.map(|results| Vec::from_iter(results.into_iter().map(|result| result?.into_answer())))
                }
                None => Ok(Vec::new()),
            };
            let mut answers = for_each_task(results, count).into_iter();
            Ok(decoded
                .into_iter()
                .filter_map(|decoded| decoded.map_or_else(|failure| Some(Err(failure)), |()| answers.next()))
                .collect())
        })
    })))
}
