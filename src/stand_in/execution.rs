//! One execution in the stand-in, and its record.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::definition::Definition;
pub(crate) use super::ending::Ending;
use crate::model::Arn;
use crate::model::states::{TIMEOUT, catcher};

pub(crate) struct Machine {
    pub(crate) arn: Arn,
    pub(crate) definition: Definition,
    pub(crate) source: String,
    /// How often it had been updated, and when it got this definition.
    pub(crate) revision: u32,
    pub(crate) updated: Instant,
    /// In the test kit: the state of which it runs only the timeouts and the `Retry`.
    pub(crate) users_state: Value,
}

/// What happens to an execution's task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Scheduled,
    Started { worker: String },
    Succeeded,
    Failed { error: String, cause: String },
    TimedOut,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Queued,
    Started {
        at: Instant,
        last_heartbeat: Instant,
    },
    AwaitingRetry,
    /// In a Wait state, after which it will end so.
    Waiting {
        ending: Ending,
    },
    Ended {
        at: Instant,
        ending: Ending,
    },
}

pub(crate) struct Execution {
    pub(crate) arn: String,
    pub(crate) machine: Arc<Machine>,
    /// It was started on a version of its machine, or through an alias.
    pub(super) is_on_version: bool,
    pub(crate) input: Arc<str>,
    /// What the states before the Task have made of it, and what the activity gets of that.
    pub(super) state_input: Arc<str>,
    pub(super) task_input: Arc<str>,
    pub(crate) began: Instant,
    /// By its machine's timeout.
    pub(super) deadline: Option<Instant>,
    pub(crate) stage: Stage,
    pub(crate) history: Vec<(Instant, Step)>,
    pub(crate) heartbeats: u32,
    /// Each try has a token of its own.
    pub(super) tries: u32,
    /// The retries made so far under each of the state's rules.
    pub(super) retries: Vec<u32>,
}

impl Machine {
    /// A machine that has never been updated has none.
    pub(super) fn revision_id(&self) -> Option<String> {
        (self.revision > 0).then(|| format!("revision-{}", self.revision))
    }
}

impl Execution {
    pub(super) fn version_arn(&self) -> Option<String> {
        self.is_on_version.then(|| format!("{}:{}", self.machine.arn, self.machine.revision + 1))
    }

    pub(crate) fn ending(&self) -> Option<&Ending> {
        match &self.stage {
            Stage::Ended { ending, .. } => Some(ending),
            _ => None,
        }
    }

    pub(super) fn latest_change(&self) -> Instant {
        if let Stage::Ended { at, .. } = self.stage { at } else { self.began }
    }

    /// When the started task times out, unless a heartbeat comes first.
    pub(super) fn expiry(&self) -> Option<Instant> {
        let (Stage::Started { at, last_heartbeat }, Some(task)) = (&self.stage, &self.machine.definition.task) else {
            return None;
        };
        let limits = [task.timeout.map(|limit| *at + limit), task.heartbeat.map(|limit| *last_heartbeat + limit)];
        limits.into_iter().flatten().min()
    }

    /// Ends the current try in an error, and says when the next is due if a `Retry` rule allows one.
    pub(super) fn fail(
        &mut self,
        now: Instant,
        error: &str,
        cause: &str,
        jitter: Option<&mut fastrand::Rng>,
    ) -> Option<Instant> {
        let rules = self.machine.definition.task.iter().flat_map(|task| &task.retry);
        let rule = rules.zip(&mut self.retries).find(|(rule, _)| rule.matches(error));
        let pause = rule.and_then(|(rule, retries)| rule.pause(*retries, jitter).inspect(|_| *retries += 1));
        self.stage = match pause {
            Some(_) => Stage::AwaitingRetry,
            None => Stage::Ended { at: now, ending: self.after_failure(error, cause) },
        };
        pause.map(|pause| now + pause)
    }

    pub(super) fn after_success(&self, output: String) -> Ending {
        let Definition { task, flow, .. } = &self.machine.definition;
        flow.after_task(task.as_ref().map_or(&Value::Null, |task| &task.written), &self.state_input, output, &self.arn)
    }

    fn after_failure(&self, error: &str, cause: &str) -> Ending {
        let Definition { task, flow, .. } = &self.machine.definition;
        match task.as_ref().and_then(|task| catcher(&task.written, error)) {
            Some(rule) => {
                flow.after_task(rule, &self.state_input, json!({"Error": error, "Cause": cause}).to_string(), &self.arn)
            }
            None => Ending::Failed { error: error.into(), cause: cause.into() },
        }
    }

    /// Whether it has ended in a Fail state, and not with its task's own error.
    pub(super) fn has_entered_fail_state(&self) -> bool {
        let Some(Ending::Failed { error, .. }) = self.ending() else { return false };
        let is_caught = |error| self.machine.definition.task.iter().any(|task| catcher(&task.written, error).is_some());
        match self.history.last().map(|(_, step)| step) {
            Some(Step::Failed { error, .. }) => is_caught(error),
            Some(Step::TimedOut) => is_caught(TIMEOUT),
            _ => error != "States.Runtime",
        }
    }

    pub(crate) fn end(&mut self, now: Instant, ending: Ending) {
        if self.ending().is_none() {
            self.stage = Stage::Ended { at: now, ending };
        }
    }
}
