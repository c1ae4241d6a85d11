//! One execution in the stand-in, and its record.

use std::sync::Arc;

use tokio::time::Instant;

use super::definition::Definition;
use crate::model::Arn;

pub(crate) struct Machine {
    pub(crate) arn: Arn,
    pub(crate) definition: Definition,
    pub(crate) source: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Succeeded { output: String },
    Failed { error: String, cause: String },
    TimedOut,
    Aborted,
}

/// What happens to an execution's task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Scheduled,
    Started { worker: String },
    Succeeded,
    Failed { error: String },
    TimedOut,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Queued,
    Started { at: Instant, last_heartbeat: Instant },
    AwaitingRetry,
    Ended { at: Instant, ending: Ending },
}

pub(crate) struct Execution {
    pub(crate) arn: String,
    pub(crate) machine: Arc<Machine>,
    pub(crate) input: Arc<str>,
    pub(crate) began: Instant,
    pub(crate) stage: Stage,
    pub(crate) history: Vec<(Instant, Step)>,
    pub(crate) heartbeats: u32,
    /// Each try has a token of its own.
    pub(super) tries: u32,
    /// The retries made so far under each of the state's rules.
    pub(super) retries: Vec<u32>,
}

impl Execution {
    pub(crate) fn ending(&self) -> Option<&Ending> {
        match &self.stage {
            Stage::Ended { ending, .. } => Some(ending),
            _ => None,
        }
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
    pub(super) fn fail(&mut self, now: Instant, error: &str, cause: &str) -> Option<Instant> {
        let rules = self.machine.definition.task.iter().flat_map(|task| &task.retry);
        let rule = rules.zip(&mut self.retries).find(|(rule, _)| rule.matches(error));
        let pause = rule.and_then(|(rule, retries)| rule.pause(*retries).inspect(|_| *retries += 1));
        self.stage = match pause {
            Some(_) => Stage::AwaitingRetry,
            None => Stage::Ended { at: now, ending: Ending::Failed { error: error.into(), cause: cause.into() } },
        };
        pause.map(|pause| now + pause)
    }

    pub(super) fn end(&mut self, now: Instant, ending: Ending) {
        if self.ending().is_none() {
            self.stage = Stage::Ended { at: now, ending };
        }
    }
}
