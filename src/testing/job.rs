//! A job that a test ends as it likes.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Execution, Outcome};
use crate::stand_in::execution::Ending;

/// An execution that the worker has started on its [state machine](crate::Builder::state_machine). It runs until
/// the test ends it, and the next invocation then answers its task.
#[derive(Clone)]
pub struct Job(pub(super) Execution);

impl Job {
    /// What it was started with.
    ///
    /// # Panics
    ///
    /// If that is nested too deeply for a [`Value`].
    pub fn input(&self) -> Value {
        let input = self.0.stand_in.with(|model, _| model.executions[self.0.id].input.clone());
        serde_json::from_str(&input).expect("the input should fit a Value")
    }

    /// Where it stands. It is `Stopped` if the worker has stopped it, because its task was closed.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome()
    }

    /// Ends it with this output, unless it has ended.
    ///
    /// # Panics
    ///
    /// If the output is not JSON.
    pub fn succeed(&self, output: impl Serialize) {
        self.end(Ending::Succeeded { output: json!(output).to_string() });
    }

    /// Ends it with this error, unless it has ended.
    pub fn fail(&self, error: &str, cause: &str) {
        self.end(Ending::Failed { error: error.to_owned(), cause: cause.to_owned() });
    }

    fn end(&self, ending: Ending) {
        self.0.stand_in.with(|model, now| model.executions[self.0.id].end(now, ending));
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Job").field(&self.0.id).finish()
    }
}
