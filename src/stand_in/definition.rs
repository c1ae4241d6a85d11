//! The little of the States Language that the stand-in runs: one activity Task with its `Retry`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::refusal::Refusal;
use crate::model::states::name_matches;
use crate::model::{Arn, Resource};

pub(crate) struct Definition {
    pub(crate) timeout: Option<Duration>,
    /// A machine of one Succeed state has none.
    pub(crate) task: Option<TaskState>,
}

pub(crate) struct TaskState {
    pub(crate) activity: Arn,
    pub(crate) timeout: Option<Duration>,
    pub(crate) heartbeat: Option<Duration>,
    pub(crate) retry: Vec<Retrier>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub(crate) struct Retrier {
    error_equals: Vec<String>,
    interval_seconds: Option<u32>,
    max_attempts: Option<u32>,
    backoff_rate: Option<f64>,
    max_delay_seconds: Option<u32>,
    /// The stand-in is deterministic, so it always takes the longest pause.
    #[serde(rename = "JitterStrategy")]
    _jitter: Option<IgnoredAny>,
    #[serde(rename = "Comment")]
    _comment: Option<IgnoredAny>,
}

impl Retrier {
    pub(crate) fn matches(&self, error: &str) -> bool {
        self.error_equals.iter().any(|name| name_matches(name, error))
    }

    /// The pause before the next try, if one is left after `retries` of them.
    pub(crate) fn pause(&self, retries: u32) -> Option<Duration> {
        let growth = self.backoff_rate.unwrap_or(2.0).max(1.0).powf(retries.into());
        let seconds = f64::from(self.interval_seconds.unwrap_or(1)) * growth;
        let seconds = seconds.min(self.max_delay_seconds.unwrap_or(u32::MAX).into());
        (retries < self.max_attempts.unwrap_or(3)).then(|| Duration::from_secs_f64(seconds))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct WrittenMachine {
    start_at: String,
    states: BTreeMap<String, WrittenState>,
    timeout_seconds: Option<u32>,
    #[serde(rename = "Comment")]
    _comment: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct WrittenState {
    r#type: String,
    #[serde(default)]
    resource: String,
    #[serde(default)]
    end: bool,
    timeout_seconds: Option<u32>,
    heartbeat_seconds: Option<u32>,
    #[serde(default)]
    retry: Vec<Retrier>,
    #[serde(rename = "Comment")]
    _comment: Option<IgnoredAny>,
}

impl Definition {
    pub(crate) fn parse(text: &str) -> Result<Self, Refusal> {
        let refuse = |problem: &dyn std::fmt::Display| {
            let scope =
                "The stand-in runs only one activity Task, with its timeouts and Retry; use LocalStack for more";
            Refusal::new("InvalidDefinition", format!("{problem}. {scope}"))
        };
        let mut machine: WrittenMachine = serde_json::from_str(text).map_err(|error| refuse(&error))?;
        let state = machine.states.remove(&machine.start_at).filter(|_| machine.states.is_empty());
        let state = state.ok_or_else(|| refuse(&"StartAt must name the only state"))?;
        let seconds = |seconds: Option<u32>| seconds.map(|seconds| Duration::from_secs(seconds.into()));
        let task = match (state.r#type.as_str(), Arn::parse(&state.resource, Resource::Activity)) {
            ("Succeed", None) => None,
            ("Task", Some(activity)) if state.end => Some(TaskState {
                activity,
                timeout: seconds(state.timeout_seconds),
                heartbeat: seconds(state.heartbeat_seconds),
                retry: state.retry,
            }),
            _ => return Err(refuse(&"the state must be a Task with an activity's ARN and \"End\": true")),
        };
        Ok(Self { timeout: seconds(machine.timeout_seconds), task })
    }
}
