//! What a test can see of an execution.

use std::fmt;

use serde_json::Value;

use crate::handler::names;
use crate::model::states::{self, TIMEOUT};
use crate::stand_in::StandIn;
use crate::stand_in::execution::{Ending, Step};

/// An execution that a [`TestKit`](super::TestKit) has started.
#[derive(Clone)]
pub struct Execution {
    pub(super) stand_in: StandIn,
    pub(super) id: usize,
}

/// One try of a task. Neither field is set if it succeeded, or has not ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// The name that `Retry` and `Catch` saw.
    pub error: Option<String>,
    /// What happened, in words.
    pub cause: Option<String>,
}

/// Where an execution stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Its task is queued, in hand or deferred.
    Running,
    /// Its task succeeded with this output.
    Succeeded(Value),
    /// Its task failed.
    #[non_exhaustive]
    Failed {
        /// The name that `Retry` and `Catch` would match.
        error: String,
        /// What happened, in words.
        cause: String,
    },
    /// It was stopped.
    Stopped,
}

impl Execution {
    /// Where the execution stands now.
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

    /// Each try of its task that a worker has taken, oldest first.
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

    /// How many times its task has been requeued, as [`Builder::requeue`](crate::Builder::requeue) does.
    pub fn requeues(&self) -> usize {
        self.attempts().iter().filter(|attempt| attempt.error.as_deref() == Some(names::REQUEUED)).count()
    }

    /// If its task has failed for good: the state that a `Catch` of [your state](super::TestKit::with_state) leads
    /// to. The kit runs no further, so the outcome is the task's failure either way.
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
