//! Reading a definition in the States Language. JSONPath and JSONata write these parts alike.

use serde_json::Value;

pub(crate) const REQUEUED: &str = "Worker.Requeued";
/// How the cause of a failure begins if the task never reached its handler. `status` finds this in histories.
pub(crate) const NOT_CALLED: &str = "the handler was not called, because";
pub(crate) const TIMEOUT: &str = "States.Timeout";
/// In a state's `Comment`, this declares that the state only sends a release marker.
const RELEASE_MARK: &str = "sfn-activity-worker:release";

/// A state, at any depth of its definition.
pub(crate) struct Placed<'a> {
    #[cfg_attr(not(feature = "stand-in"), expect(dead_code))]
    pub(crate) name: &'a str,
    pub(crate) state: &'a Value,
    /// Empty unless it is a Task.
    pub(crate) resource: &'a str,
    /// The Map and Parallel states that hold it, outermost first.
    pub(crate) holders: Vec<&'a Value>,
}

pub(crate) fn all(definition: &Value) -> Vec<Placed<'_>> {
    let mut states = Vec::new();
    collect(definition, &mut Vec::new(), &mut states);
    states
}

fn collect<'a>(workflow: &'a Value, holders: &mut Vec<&'a Value>, states: &mut Vec<Placed<'a>>) {
    for (name, state) in workflow["States"].as_object().into_iter().flatten() {
        let resource = state["Resource"].as_str().unwrap_or_default().trim();
        states.push(Placed { name, state, resource, holders: holders.clone() });
        holders.push(state);
        items(&state["Branches"]).chain([processor(state)]).for_each(|inner| collect(inner, holders, states));
        holders.pop();
    }
}

/// `Iterator` is the older name.
pub(crate) fn processor(map: &Value) -> &Value {
    map.get("ItemProcessor").unwrap_or(&map["Iterator"])
}

pub(crate) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A number as JSON has it, or as a substitution leaves it.
pub(crate) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

pub(crate) fn is_marked(state: &Value, mark: &str) -> bool {
    state["Comment"].as_str().is_some_and(|comment| comment.to_lowercase().contains(mark))
}

pub(crate) fn is_release(state: &Value) -> bool {
    is_marked(state, RELEASE_MARK)
}

/// Whether a name in `ErrorEquals` covers `error`.
pub(crate) fn name_matches(name: &str, error: &str) -> bool {
    name == error || (is_catch_all(name) && (name == "States.ALL" || error != TIMEOUT))
}

pub(crate) fn is_catch_all(name: &str) -> bool {
    name == "States.ALL" || name == "States.TaskFailed"
}

/// Of a `Retry` or a `Catch` rule.
pub(crate) fn error_names(rule: &Value) -> impl Iterator<Item = &str> {
    items(&rule["ErrorEquals"]).filter_map(Value::as_str)
}

/// The `Retry` rule for an error that goes by any of these names. Only the first that matches counts.
pub(crate) fn first_rule<'a>(state: &'a Value, errors: &[&str]) -> Option<&'a Value> {
    let covers = |rule: &&Value| error_names(rule).any(|name| name_matches(name, errors[0]) || errors.contains(&name));
    items(&state["Retry"]).find(covers)
}

/// The `Catch` rule for an error.
#[cfg(feature = "stand-in")]
pub(crate) fn catcher<'a>(state: &'a Value, error: &str) -> Option<&'a Value> {
    items(&state["Catch"]).find(|rule| error_names(rule).any(|name| name_matches(name, error)))
}

/// Whether such an error is retried. Its rule may allow no attempt.
pub(crate) fn retries(state: &Value, errors: &[&str]) -> bool {
    first_rule(state, errors).is_some_and(|rule| number(&rule["MaxAttempts"]) != Some(0.0))
}

/// The same, by a rule that names it and not by one that catches all.
pub(crate) fn retries_by_name(state: &Value, error: &str) -> bool {
    let is_named = |rule: &Value| error_names(rule).any(|name| name == error);
    first_rule(state, &[error]).is_some_and(is_named) && retries(state, &[error])
}

/// Whether the state's author has decided against another try after a timeout, by a rule or by a `Catch` that names it.
#[cfg(feature = "main")]
pub(crate) fn has_final_timeouts(state: &Value) -> bool {
    let is_caught = items(&state["Catch"]).flat_map(error_names).any(|name| name == TIMEOUT);
    !retries(state, &[TIMEOUT]) && (is_caught || first_rule(state, &[TIMEOUT]).is_some())
}

/// About how long a `Retry` rule waits in all, over this many retries. The defaults are those of the States Language.
pub(crate) fn seconds_of_retries(rule: &Value, retries: f64) -> f64 {
    let first = number(&rule["IntervalSeconds"]).unwrap_or(1.0);
    let growth = number(&rule["BackoffRate"]).unwrap_or(2.0).max(1.0);
    // No execution lasts for more than a year.
    let longest = number(&rule["MaxDelaySeconds"]).unwrap_or(365.0 * 86_400.0);
    // A rule may allow millions of retries. By the thousandth, the waits have as good as stopped growing.
    let counted = retries.min(1_000.0);
    let wait = |retry: f64| longest.min(first * growth.powf(retry));
    let total = (0..counted as u32).map(|retry| wait(retry.into())).sum::<f64>() + (retries - counted) * wait(counted);
    if rule["JitterStrategy"] == "FULL" { total / 2.0 } else { total }
}
