//! A user's function, behind one shape: JSON text in, JSON text or a failure out.

mod context;
mod failure;
mod reply;

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use context::Context;
pub use failure::Failure;
pub(crate) use failure::{names, too_large};
pub use reply::{Output, Reply};

pub(crate) type Answer = Result<Reply<String>, Failure>;
type Answering = Pin<Box<dyn Future<Output = Answer> + Send>>;

#[derive(Clone)]
pub(crate) struct Handler {
    function: Arc<dyn Fn(String, Context) -> Answering + Send + Sync>,
    /// The file descriptors that each running task is known to hold.
    pub(crate) descriptors: usize,
}

impl Handler {
    pub(crate) fn raw<F, Fut>(function: F) -> Self
    where
        F: Fn(String, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Answer> + Send + 'static,
    {
        Self { function: Arc::new(move |input, context| Box::pin(function(input, context))), descriptors: 0 }
    }

    pub(crate) fn typed<F, Fut, I, O>(function: F) -> Self
    where
        F: Fn(I, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Failure>> + Send + 'static,
        I: DeserializeOwned,
        O: Output,
    {
        Self::raw(move |input, context| {
            let running = decode(&input).map(|input| function(input, context));
            async move { running?.await?.into_answer() }
        })
    }

    pub(crate) fn call(&self, input: String, context: Context) -> Answering {
        (self.function)(input, context)
    }
}

pub(crate) fn decode<'a, I: serde::Deserialize<'a>>(input: &'a str) -> Result<I, Failure> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(input)).map_err(|error| {
        let path = error.path().to_string();
        let dot = if path.starts_with(['.', '[']) { "" } else { "." };
        let path = path.trim_start_matches('.');
        Failure::new(names::INVALID_INPUT, format!("at ${dot}{path}: {}", error.inner()))
    })
}

pub(crate) fn encode(output: &impl Serialize) -> Result<String, Failure> {
    serde_json::to_string(output)
        .map_err(|error| Failure::new(names::INVALID_OUTPUT, format!("the output is not JSON: {error}")))
}
