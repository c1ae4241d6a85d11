//! Finding the Tasks in a definition that run an activity, or may. JSONPath and JSONata write these parts alike.

use serde_json::Value;

use crate::model::states::name_matches;

/// In a state's `Comment`, these declare what the state is for.
const DEFERRED_MARK: &str = "sfn-activity-worker:deferred";
const RELEASE_MARK: &str = "sfn-activity-worker:release";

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
        self.is_marked(RELEASE_MARK)
    }

    pub(super) fn is_deferred(&self) -> bool {
        self.is_marked(DEFERRED_MARK)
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

    fn is_marked(&self, mark: &str) -> bool {
        self.state["Comment"].as_str().is_some_and(|comment| comment.to_lowercase().contains(mark))
    }

    pub(crate) fn is_in_express_map(&self) -> bool {
        // An inline Map runs in whatever execution holds it.
        let settings = self.holders.iter().map(|holder| &processor(holder)["ProcessorConfig"]);
        settings.rev().find(|map| map["Mode"] == "DISTRIBUTED").is_some_and(|map| map["ExecutionType"] == "EXPRESS")
    }
}

/// A number as JSON has it, or as a substitution leaves it.
pub(super) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

/// The rule for an error that goes by any of these names. Only the first that matches counts.
pub(super) fn first_rule<'a>(state: &'a Value, errors: &[&str]) -> Option<&'a Value> {
    let covers = |rule: &&Value| error_names(rule).any(|name| name_matches(name, errors[0]) || errors.contains(&name));
    items(&state["Retry"]).find(covers)
}

/// Whether such an error is retried. Its rule may allow no attempt.
pub(super) fn retries(state: &Value, errors: &[&str]) -> bool {
    first_rule(state, errors).is_some_and(|rule| number(&rule["MaxAttempts"]) != Some(0.0))
}

fn error_names(rule: &Value) -> impl Iterator<Item = &str> {
    items(&rule["ErrorEquals"]).filter_map(Value::as_str)
}

/// Nothing, for a state that certainly runs no activity.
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
    // After its region and account, an ARN says what it is of.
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
    let mut tasks = Vec::new();
    collect(definition, &mut Vec::new(), &mut tasks);
    tasks
}

fn collect<'a>(workflow: &'a Value, holders: &mut Vec<&'a Value>, tasks: &mut Vec<Task<'a>>) {
    for (name, state) in workflow["States"].as_object().into_iter().flatten() {
        let resource = state["Resource"].as_str().unwrap_or_default().trim();
        tasks.extend(kind(state, resource).map(|kind| Task { name, state, resource, kind, holders: holders.clone() }));
        holders.push(state);
        items(&state["Branches"]).chain([processor(state)]).for_each(|inner| collect(inner, holders, tasks));
        holders.pop();
    }
}

/// `Iterator` is the older name.
fn processor(map: &Value) -> &Value {
    map.get("ItemProcessor").unwrap_or(&map["Iterator"])
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
