//! Finding the Tasks in a definition that run an activity, or may.

use serde_json::Value;

use crate::model::states::{self, Placed, error_names, items, processor};

/// In a state's `Comment`, this declares that its handler defers.
const DEFERRED_MARK: &str = "sfn-activity-worker:deferred";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Activity,
    /// The file doesn't say, so it is checked as an activity, with warnings only.
    Unknown,
    /// The file doesn't say, but it looks like a Lambda function.
    LikeFunction,
    /// It can't be read as a state at all.
    NoState,
}

pub(crate) struct Task<'a> {
    pub(crate) name: &'a str,
    pub(crate) state: &'a Value,
    pub(crate) resource: &'a str,
    pub(crate) kind: Kind,
    /// The Map and Parallel states that hold it.
    pub(crate) holders: Vec<&'a Value>,
}

impl Task<'_> {
    pub(crate) fn is_release(&self) -> bool {
        states::is_release(self.state)
    }

    pub(super) fn is_deferred(&self) -> bool {
        states::is_marked(self.state, DEFERRED_MARK)
    }

    pub(super) fn has_heartbeat(&self) -> bool {
        ["HeartbeatSeconds", "HeartbeatSecondsPath"].iter().any(|field| !self.state[field].is_null())
    }

    /// Whether a variable stands for its `Retry`, for one of the rules, or for the errors of one.
    pub(super) fn has_unknown_retry(&self) -> bool {
        let is_variable = |value: &Value| value.as_str().is_some_and(|text| text.contains("${"));
        let is_unknown = |rule: &Value| {
            is_variable(rule) || is_variable(&rule["ErrorEquals"]) || items(&rule["ErrorEquals"]).any(is_variable)
        };
        is_variable(&self.state["Retry"]) || items(&self.state["Retry"]).any(is_unknown)
    }

    /// The activity's name, if the file gives that much of its ARN. Each variable in it is a `*`.
    pub(super) fn activity_name(&self) -> Option<String> {
        Some(with_stars(self.resource).split_once(":activity:")?.1.to_owned())
    }
}

/// `holders` are the Map and Parallel states around a Task.
pub(crate) fn is_in_express_map(holders: &[&Value]) -> bool {
    // An inline Map runs in whatever execution holds it.
    let settings = holders.iter().map(|holder| &processor(holder)["ProcessorConfig"]);
    settings.rev().find(|map| map["Mode"] == "DISTRIBUTED").is_some_and(|map| map["ExecutionType"] == "EXPRESS")
}

/// Returns `None` for a state that certainly runs no activity.
fn kind(state: &Value, resource: &str) -> Option<Kind> {
    const OTHER_TYPES: [&str; 5] = ["Choice", "Fail", "Pass", "Succeed", "Wait"];
    let is_readable = |workflow: &Value| workflow["States"].is_object();
    match state["Type"].as_str().unwrap_or_default() {
        "Task" => {}
        "Map" if is_readable(processor(state)) => return None,
        "Parallel" if state["Branches"].as_array().is_some_and(|branches| branches.iter().all(is_readable)) => {
            return None;
        }
        other => return (!OTHER_TYPES.contains(&other)).then_some(Kind::NoState),
    }
    if resource.contains(":activity:") {
        return Some(Kind::Activity);
    }
    // An ARN's resource type comes after its region and account.
    let is_other_resource = with_stars(resource).split(':').nth(5).is_some_and(|kind| !kind.contains('*'));
    if resource.starts_with("arn:")
        && (is_other_resource
            || resource.contains(":::")
            || resource.contains(":function:")
            || !resource.contains("${"))
    {
        return None;
    }
    let name = resource.to_lowercase();
    let names_function = |name: &str| name.contains("function") || name.contains("lambda");
    let retries_lambda = items(&state["Retry"]).flat_map(error_names).any(|name| name.starts_with("Lambda."));
    let apart_from_the_service = name.replace(['_', '-'], "").replace("stepfunction", "");
    Some(match () {
        () if resource.starts_with("${") && name.contains("activity") && !names_function(&name) => Kind::Activity,
        () if !name.contains("activity") && (names_function(&apart_from_the_service) || retries_lambda) => {
            Kind::LikeFunction
        }
        () => Kind::Unknown,
    })
}

/// The text with a `*` for each `${…}`, which may hold colons and further variables.
fn with_stars(text: &str) -> String {
    let mut plain = String::new();
    let mut depth = 0_usize;
    for letter in text.chars() {
        match letter {
            '{' if depth > 0 => depth += 1,
            '{' if plain.ends_with('$') => {
                plain.pop();
                plain.push('*');
                depth = 1;
            }
            '}' if depth > 0 => depth -= 1,
            _ if depth == 0 => plain.push(letter),
            _ => {}
        }
    }
    plain
}

pub(crate) fn find(definition: &Value) -> Vec<Task<'_>> {
    let task = |Placed { name, state, resource, holders }| {
        Some(Task { name, state, resource, kind: kind(state, resource)?, holders })
    };
    states::all(definition).into_iter().filter_map(task).collect()
}
