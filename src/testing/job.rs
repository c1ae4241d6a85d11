//! A job that a test ends as it likes.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Execution, Outcome};
use crate::stand_in::execution::Ending;

/// An execution that the worker has started for a task, when its handler is a
/// [state machine](crate::Builder::state_machine).
///
/// The kit doesn't run that state machine. The job stays open until your test ends it, and the next invocation then
/// answers its task.
///
/// ```
/// use serde_json::json;
/// use sfn_activity_worker::Worker;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let restore = "arn:aws:states:eu-west-1:123456789012:stateMachine:restore";
/// let kit = TestKit::new(Worker::builder().state_machine(restore).concurrency(2))?;
/// let executions = ["orders", "users", "events"].map(|database| kit.start(database));
///
/// // The limit lets only two of the three jobs start.
/// kit.tick().await?;
/// let jobs = kit.jobs();
/// assert_eq!(jobs.len(), 2);
/// assert_eq!(jobs[0].input(), json!("orders"));
///
/// jobs[0].succeed("restored");
/// kit.tick().await?;
/// assert_eq!(executions[0].outcome(), Outcome::Succeeded(json!("restored")));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Job(pub(super) Execution);

impl Job {
    /// Returns the input that the job was started with.
    ///
    /// # Panics
    ///
    /// If the input is nested too deeply for a [`Value`].
    pub fn input(&self) -> Value {
        let input = self.0.stand_in.with(|model, _| model.executions[self.0.id].input.clone());
        serde_json::from_str(&input).expect("the input should fit a Value")
    }

    /// Returns how the job ended, or that it is still running. The outcome is `Stopped` if the worker stopped the job
    /// because Step Functions had closed its task.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome()
    }

    /// Makes the job succeed with this output. It does nothing if the job has already ended.
    ///
    /// # Panics
    ///
    /// If the output is not JSON.
    pub fn succeed(&self, output: impl Serialize) {
        self.end(Ending::Succeeded { output: json!(output).to_string() });
    }

    /// Makes the job fail with this error name and cause. It does nothing if the job has already ended.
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
