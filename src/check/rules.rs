//! What a state machine needs in order to lose no task, given the worker's settings.

use serde::Serialize;

use super::source::Machine;
use super::tasks::{Task, retries};
use crate::config::names::{ACTIVITY_ARN, HEARTBEAT_SECONDS, WATCH_ARNS};
use crate::config::{ActivitySpec, Config};
use crate::handler::names;
use crate::model::states::TIMEOUT;
use crate::model::{Arn, Resource};

/// In a state's `Comment`, these declare what the state is for.
const DEFERRED_MARK: &str = "sfn-activity-worker:deferred";
const RELEASE_MARK: &str = "sfn-activity-worker:release";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Severity {
    Error,
    Warning,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    pub(crate) severity: Severity,
    /// Programs match on it, so it never changes.
    pub(crate) code: &'static str,
    pub(crate) state: Option<String>,
    pub(crate) problem: String,
    pub(crate) fix: String,
}

fn error(code: &'static str, problem: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { severity: Severity::Error, code, state: None, problem: problem.into(), fix: fix.into() }
}

fn warning(code: &'static str, problem: impl Into<String>, fix: impl Into<String>) -> Finding {
    error(code, problem, fix).only_warning_if(true)
}

impl Finding {
    pub(crate) fn unreadable(cause: &dyn std::error::Error) -> Self {
        error(
            "unreadable",
            cause.to_string(),
            "give a definition's file, or the ARN of a machine that you may describe",
        )
    }

    fn only_warning_if(self, is_minor: bool) -> Self {
        Self { severity: if is_minor { Severity::Warning } else { self.severity }, ..self }
    }
}

pub(crate) struct Rules<'a> {
    pub(crate) config: &'a Config,
    /// For a Task whose activity has no entry, or is not known.
    pub(crate) defaults: &'a ActivitySpec,
    pub(crate) deferred: &'a [String],
}

impl Rules<'_> {
    pub(crate) fn check(&self, machine: &Machine, tasks: &[Task]) -> Vec<Finding> {
        let mut findings = Vec::new();
        if machine.is_express {
            findings.push(error(
                "express",
                "an Express machine can't run activities",
                "create it as a Standard machine",
            ));
        }
        if tasks.is_empty() {
            findings.push(warning(
                "no-activity",
                "no Task runs an activity",
                "name a substituted activity with --set NAME=ARN",
            ));
            return findings;
        }
        if machine.definition["TimeoutSeconds"].is_null() {
            let problem = "the machine has no TimeoutSeconds, so nothing bounds a task's time in the queue";
            findings.push(error("no-timeout", problem, "add \"TimeoutSeconds\" beside \"StartAt\""));
        }
        let is_release = |task: &Task| {
            task.is_marked(RELEASE_MARK)
                || machine.arn.as_ref().is_some_and(|arn| self.config.own_machines().any(|own| own == arn))
        };
        let (watched, serves_any) = (&self.config.watched, tasks.iter().any(|task| self.serves(task)));
        if let Some(arn) = machine.arn.as_ref().filter(|arn| !watched.is_empty() && !watched.contains(arn))
            && !tasks.iter().all(is_release)
        {
            let problem =
                format!("{WATCH_ARNS} doesn't list it, so its tasks wait until something else makes the worker poll");
            findings.push(error(
                "unwatched",
                problem,
                format!("add {arn} to {WATCH_ARNS} (WatchArns in the template)"),
            ));
        }
        for task in tasks {
            let found = if !self.serves(task) {
                let (problem, fix) =
                    ("this worker doesn't serve its activity, so it is not checked", "if it should, add");
                vec![
                    error("not-served", problem, format!("{fix} {} to {ACTIVITY_ARN}", task.resource))
                        .only_warning_if(serves_any),
                ]
            } else if is_release(task) {
                release_state(task)
            } else if task.is_marked(DEFERRED_MARK) || self.deferred.iter().any(|name| name == task.name) {
                deferred_state(task)
            } else {
                self.heartbeat(task).into_iter().chain(missing_retries(task)).collect()
            };
            findings.extend(found.into_iter().chain(express_map(task)).map(|finding| about(task, finding)));
        }
        findings
    }

    /// Unless both ARNs are known and differ, the task counts as this worker's.
    fn serves(&self, task: &Task) -> bool {
        let served = &self.config.activities;
        served.is_empty()
            || Arn::parse(task.resource, Resource::Activity).is_none_or(|arn| served.iter().any(|spec| spec.arn == arn))
    }

    fn spec_of(&self, task: &Task) -> &ActivitySpec {
        let own = self.config.activities.iter().find(|spec| spec.arn.as_str() == task.resource);
        own.unwrap_or(self.defaults)
    }

    fn heartbeat(&self, task: &Task) -> Option<Finding> {
        let (written, interval) =
            (&task.state["HeartbeatSeconds"], self.spec_of(task).heartbeat.map(|time| time.as_secs_f64()));
        let enough = interval.map_or(30.0, |interval| (3.0 * interval).ceil());
        let turn_on = if interval.is_none() { format!(", and unset {HEARTBEAT_SECONDS}") } else { String::new() };
        let fix = format!("set \"HeartbeatSeconds\" to {enough} or more{turn_on}");
        if written.is_null() && task.state["HeartbeatSecondsPath"].is_null() {
            let problem = "it has no HeartbeatSeconds, so Step Functions won't notice a worker that has crashed";
            return Some(error("no-heartbeat", problem, format!("{fix}; or, if its handler defers, pass --deferred")));
        }
        let Some(limit) = written.as_f64().or_else(|| written.as_str()?.trim().parse().ok()) else {
            return Some(warning("heartbeat-unknown", "its HeartbeatSeconds is not known until later", fix));
        };
        let problem = match interval {
            Some(interval) if limit >= 2.0 * interval => return None,
            Some(interval) => format!(
                "HeartbeatSeconds is {limit}, which leaves no room for one lost heartbeat at {HEARTBEAT_SECONDS}={interval}"
            ),
            None => format!("HeartbeatSeconds is {limit}, and with {HEARTBEAT_SECONDS}=0 any longer task times out"),
        };
        let fits_a_task = interval.is_none() && limit > self.spec_of(task).task_time.as_secs_f64();
        Some(error("heartbeat-too-short", problem, fix).only_warning_if(fits_a_task))
    }
}

fn about(task: &Task, mut finding: Finding) -> Finding {
    if task.is_guess {
        finding.fix += &format!(" (if {:?} is no activity, give its value with --set)", task.resource);
    }
    Finding { state: Some(task.name.to_owned()), ..finding }
}

fn missing_retries(task: &Task) -> impl Iterator<Item = Finding> {
    let needed = [
        ("no-timeout-retry", TIMEOUT, "a task that a crash has lost (States.TaskFailed doesn't cover it)"),
        ("no-deadline-retry", names::DEADLINE_EXCEEDED, "a task that ran into the invocation's deadline"),
        ("no-shutdown-retry", names::SHUTDOWN, "a task that a stopping `run` worker gave up"),
    ];
    needed.into_iter().filter(|(_, name, _)| !retries(task.state, name)).map(|(code, name, what)| {
        let by_holder = task.holders.iter().any(|holder| retries(holder, name));
        let subject = if by_holder { "only the whole Map or Parallel around it" } else { "nothing" };
        let fix = format!("add {{\"ErrorEquals\": [\"{name}\"]}} at the start of its \"Retry\"");
        error(code, format!("{subject} retries {name}, which ends {what}"), fix)
            .only_warning_if(by_holder || name == names::SHUTDOWN)
    })
}

fn deferred_state(task: &Task) -> Vec<Finding> {
    let has_heartbeat = ["HeartbeatSeconds", "HeartbeatSecondsPath"].iter().any(|field| !task.state[field].is_null());
    let heartbeat = has_heartbeat.then(|| {
        let problem = "it is deferred and has HeartbeatSeconds, and the worker sends no heartbeats for it";
        warning("deferred-heartbeat", problem, "remove that, unless the token's holder sends them")
    });
    let retry = retries(task.state, TIMEOUT).then(|| {
        let problem = "it is deferred and retries States.Timeout, so its token may be sent out twice";
        warning("deferred-retry", problem, "catch the timeout instead, unless a second request is what you want")
    });
    heartbeat.into_iter().chain(retry).collect()
}

fn release_state(task: &Task) -> Vec<Finding> {
    let changing = ["Parameters", "Arguments", "InputPath"].into_iter().filter(|field| task.state.get(field).is_some());
    let problem = "a release state must pass its input on unchanged, or the worker won't know the marker";
    changing.map(|field| error("release-changes-input", problem, format!("remove its {field:?}"))).collect()
}

fn express_map(task: &Task) -> Option<Finding> {
    let problem = "it is in a distributed Map of Express executions, which can't run activities";
    task.is_in_express_map().then(|| error("express", problem, "set the Map's \"ExecutionType\" to \"STANDARD\""))
}
