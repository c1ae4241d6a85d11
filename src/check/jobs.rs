//! What a state needs if its task stays open for a job.

use serde_json::Value;

use super::finding::{Finding, error, warning};
use super::tasks::Task;
use crate::model::states::number;

/// Allows for the worker being down for five minutes, plus the gaps between scheduled invocations before and after.
const LEAST_HEARTBEAT_SECONDS: f64 = 600.0;

pub(super) fn heartbeat(task: &Task) -> Option<Finding> {
    if !task.has_heartbeat() {
        return None;
    }
    let fix = format!("set \"HeartbeatSeconds\" to {LEAST_HEARTBEAT_SECONDS} or more, or remove it");
    let Some(seconds) = number(&task.state["HeartbeatSeconds"]) else {
        return Some(warning(
            "heartbeat-unknown",
            "the value of its HeartbeatSeconds is not known until deploy time or run time, so it can't be checked",
            fix,
        ));
    };
    let problem = format!(
        "HeartbeatSeconds is {seconds}, but a job gets only one heartbeat for each scheduled invocation, so a \
         healthy job would time out"
    );
    (seconds < LEAST_HEARTBEAT_SECONDS).then(|| error("job-heartbeat", problem, fix))
}

/// `job_machine` is the handler's definition, if that is known.
pub(super) fn timeout(task: &Task, job_machine: Option<&Value>) -> Option<Finding> {
    if task.state["TimeoutSeconds"].is_null() && task.state["TimeoutSecondsPath"].is_null() {
        let problem = "it has no TimeoutSeconds, so a job that never ends keeps its slot for a year";
        return Some(error("job-timeout", problem, "add a \"TimeoutSeconds\" that is longer than the job may take"));
    }
    let own = number(&task.state["TimeoutSeconds"])?;
    let jobs = number(&job_machine?["TimeoutSeconds"])?;
    let problem = format!(
        "TimeoutSeconds is {own}, but the job's state machine may run for {jobs} s, so a healthy job could be stopped"
    );
    let fix = format!("set \"TimeoutSeconds\" to {} or more", jobs + LEAST_HEARTBEAT_SECONDS);
    (own <= jobs).then(|| error("job-timeout", problem, fix))
}
