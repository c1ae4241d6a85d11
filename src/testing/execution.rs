//! What a test can see of an execution.

use std::fmt;

use serde_json::Value;

use crate::handler::names;
use crate::model::states::{self, TIMEOUT};
use crate::stand_in::StandIn;
use crate::stand_in::execution::{Ending, Step};

/// An execution that a [`TestKit`](super::TestKit) has started. Use it to see how its task ended, how often the task
/// was tried, and which `Catch` rule matched.
///
/// ```
/// use serde_json::json;
/// use sfn_activity_worker::testing::TestKit;
/// use sfn_activity_worker::{Context, Failure, Worker};
///
/// async fn charge(_cents: u32, _: Context) -> Result<(), Failure> {
///     Err(Failure::retryable("the bank is down"))
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let definition = json!({"StartAt": "Charge", "States": {
///     "Charge": {
///         "Type": "Task",
///         "Resource": "arn:aws:states:us-east-1:123456789012:activity:charge",
///         "Retry": [{"ErrorEquals": ["Worker.Retryable"], "IntervalSeconds": 10, "MaxAttempts": 2}],
///         "Catch": [{"ErrorEquals": ["States.ALL"], "Next": "CancelOrder"}],
///         "End": true
///     },
///     "CancelOrder": {"Type": "Fail"}
/// }});
/// let kit = TestKit::new(Worker::builder().handler(charge))?.with_state(&definition.to_string(), "Charge")?;
///
/// let execution = kit.start(250);
/// kit.finish(&execution).await?;
/// assert_eq!(execution.attempts().len(), 3); // The first attempt and two retries.
/// assert_eq!(execution.caught_by().as_deref(), Some("CancelOrder"));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Execution {
    pub(super) stand_in: StandIn,
    pub(super) id: usize,
}

/// One attempt at a task. Both fields are `None` if the attempt succeeded or has not ended yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// The name that `Retry` and `Catch` saw.
    pub error: Option<String>,
    /// The description of what happened, for people to read.
    pub cause: Option<String>,
}

/// How an execution ended, or that it is still running.
///
/// ```
/// use serde_json::json;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
/// use sfn_activity_worker::{Context, Failure, Worker};
///
/// async fn reserve(items: u32, _: Context) -> Result<u32, Failure> {
///     10_u32.checked_sub(items).ok_or_else(|| Failure::new("OutOfStock", "only 10 are left"))
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let kit = TestKit::new(Worker::builder().handler(reserve))?;
/// assert_eq!(kit.run(3).await?, Outcome::Succeeded(json!(7)));
///
/// let Outcome::Failed { error, cause, .. } = kit.run(11).await? else { panic!("the task should fail") };
/// assert_eq!(error, "OutOfStock");
/// assert_eq!(cause, "only 10 are left");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Its task is queued, in progress or deferred.
    Running,
    /// Its task succeeded with this output.
    Succeeded(Value),
    /// Its task failed.
    #[non_exhaustive]
    Failed {
        /// The name that `Retry` and `Catch` would match.
        error: String,
        /// The description of what happened, for people to read.
        cause: String,
    },
    /// It was stopped.
    Stopped,
}

impl Execution {
    /// Returns how the execution ended, or [`Outcome::Running`] if it has not ended yet.
    ///
    /// # Panics
    ///
    /// If the output is nested too deeply for a [`Value`].
    pub fn outcome(&self) -> Outcome {
        match self.stand_in.with(|model, _| model.executions[self.id].ending().cloned()) {
            None => Outcome::Running,
            Some(Ending::Succeeded { output }) => {
                Outcome::Succeeded(serde_json::from_str(&output).expect("the output should fit a Value"))
            }
            Some(Ending::Failed { error, cause }) => Outcome::Failed { error, cause },
            Some(Ending::Aborted | Ending::TimedOut) => Outcome::Stopped,
        }
    }

    /// Returns each attempt at the task that a worker has taken from the queue, oldest first.
    pub fn attempts(&self) -> Vec<Attempt> {
        let mut attempts = Vec::new();
        for (_, step) in self.stand_in.with(|model, _| model.executions[self.id].history.clone()) {
            let (error, cause) = match step {
                Step::Failed { error, cause } => (error, cause),
                Step::TimedOut => (TIMEOUT.to_owned(), String::new()),
                Step::Started { .. } => {
                    attempts.push(Attempt { error: None, cause: None });
                    continue;
                }
                Step::Scheduled | Step::Succeeded => continue,
            };
            attempts.pop();
            attempts.push(Attempt { error: Some(error), cause: Some(cause) });
        }
        attempts
    }

    /// Returns how many times the task has been [requeued](crate::Builder::requeue).
    pub fn requeues(&self) -> usize {
        self.attempts().iter().filter(|attempt| attempt.error.as_deref() == Some(names::REQUEUED)).count()
    }

    /// If the task has failed with no retries left, returns the name of the state that the matching `Catch` rule of
    /// [your state](super::TestKit::with_state) leads to.
    ///
    /// The kit doesn't run that next state, so the execution's outcome is the task's failure whether or not it was
    /// caught.
    pub fn caught_by(&self) -> Option<String> {
        let outcome = self.outcome();
        let machine = self.stand_in.with(|model, _| model.executions[self.id].machine.clone());
        Some(states::catcher(&machine.users_state, outcome.error()?)?["Next"].as_str()?.to_owned())
    }

    /// Stops the execution, as StopExecution would. The worker learns of it at its next heartbeat.
    pub fn stop(&self) {
        self.stand_in.with(|model, now| model.stop(now, self.id));
    }
}

impl Outcome {
    /// The error's name, if the task failed.
    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Failed { error, .. } => Some(error),
            _ => None,
        }
    }
}

impl fmt::Debug for Execution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Execution").field(&self.id).finish()
    }
}
