//! The timeouts and `Retry` rules that a Task on an activity needs, beside its own.

use serde_json::{Value, json};

use crate::handler::names;
use crate::model::states::{TIMEOUT, error_names, first_rule, is_catch_all, items, number, retries, retries_by_name};

const HEARTBEAT_SECONDS: f64 = 30.0;
/// Two of the worker's heartbeats.
const LEAST_HEARTBEAT_SECONDS: f64 = 20.0;
/// Above a function's longest, so that its own timeout still comes first and keeps its name.
const TIMEOUT_SECONDS: u32 = 960;
/// The worker has crashed, was stopped or had no time, or could not yet tell that it may requeue.
const WORKERS_FAULTS: [&str; 4] = [TIMEOUT, names::DEADLINE_EXCEEDED, names::SHUTDOWN, names::RETRYABLE];
const ANY_ERROR: &str = "States.TaskFailed";

/// The error completes "it can't be converted, since".
pub(super) fn add_rules(state: &mut Value, retries_any_error: bool, notes: &mut Vec<String>) -> Result<(), String> {
    if state
        .get("Retry")
        .is_some_and(|rules| !rules.is_array() || items(rules).any(|rule| !rule["ErrorEquals"].is_array()))
    {
        return Err("a placeholder stands for its Retry or for a rule in it. Write the rules out".to_owned());
    }
    add_timeouts(state, notes);
    let mut rules = Vec::new();
    if !retries_by_name(state, names::REQUEUED) {
        rules.push(names::requeue_rule());
        notes.push(format!("Added a Retry rule for {}, which brings a throttled task back.", names::REQUEUED));
    }
    let unretried = Vec::from_iter(WORKERS_FAULTS.into_iter().filter(|name| !retries(state, &[name])));
    if !unretried.is_empty() {
        notes.push(format!(
            "Added a Retry rule for {}, which brings a lost task back. So the handler must be safe to repeat.",
            unretried.join(", ")
        ));
        rules.push(json!({"ErrorEquals": unretried, "MaxAttempts": 5}));
    }
    rules.extend(items(&state["Retry"]).cloned());
    match (first_rule(state, &[ANY_ERROR]), retries_any_error) {
        (Some(_), _) => {}
        (None, true) => rules.extend(for_any_error(state, notes)),
        (None, false) => notes.push(
            "Any other error still fails the task at once. With --retry-any-error it gets two more tries, so that an outage \
             or a bad release makes the queue wait."
                .to_owned(),
        ),
    }
    state["Retry"] = Value::Array(rules);
    Ok(())
}

fn add_timeouts(state: &mut Value, notes: &mut Vec<String>) {
    let has = |state: &Value, field: &str| state.get(field).or(state.get(format!("{field}Path"))).is_some();
    if !has(state, "TimeoutSeconds") {
        let above_heartbeat = number(&state["HeartbeatSeconds"]).map_or(0, |seconds| seconds as u32 + 1);
        state["TimeoutSeconds"] = json!(TIMEOUT_SECONDS.max(above_heartbeat));
        notes.push(format!("Set TimeoutSeconds to {}, which bounds one try.", state["TimeoutSeconds"]));
    }
    let is_too_short = number(&state["HeartbeatSeconds"]).is_some_and(|seconds| seconds < LEAST_HEARTBEAT_SECONDS);
    if has(state, "HeartbeatSeconds") && !is_too_short {
        return;
    }
    // A timeout this short notices a crash as soon.
    if number(&state["TimeoutSeconds"]).is_none_or(|timeout| timeout > 2.0 * HEARTBEAT_SECONDS) {
        state["HeartbeatSeconds"] = json!(HEARTBEAT_SECONDS as u32);
        notes.push(format!("Set HeartbeatSeconds to {HEARTBEAT_SECONDS}, which notices a worker that has crashed."));
    } else if state.as_object_mut().and_then(|fields| fields.remove("HeartbeatSeconds")).is_some() {
        notes.push("Removed HeartbeatSeconds, which was too short for the worker's heartbeats.".to_owned());
    }
}

/// An error that a `Catch` names is still caught at once.
fn for_any_error(state: &Value, notes: &mut Vec<String>) -> Vec<Value> {
    let caught = items(&state["Catch"]).flat_map(error_names).filter(|name| !is_catch_all(name) && *name != TIMEOUT);
    let caught = Vec::from_iter(caught.filter(|name| first_rule(state, &[name]).is_none()));
    notes.push(format!(
        "Added a Retry rule for {ANY_ERROR}, so the handler runs up to three times for any other error."
    ));
    let mut rules = Vec::new();
    if !caught.is_empty() {
        notes.push(format!("Added a rule with no attempt for {}, which a Catch names.", caught.join(", ")));
        rules.push(json!({"ErrorEquals": caught, "MaxAttempts": 0}));
    }
    rules.push(json!({"ErrorEquals": [ANY_ERROR], "IntervalSeconds": 10, "MaxAttempts": 2}));
    rules
}
