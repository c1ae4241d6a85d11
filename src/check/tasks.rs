//! Finding the activity Tasks in a definition. JSONPath and JSONata write these parts alike.

use serde_json::Value;

use crate::model::states::name_matches;

pub(crate) struct Task<'a> {
    pub(crate) name: &'a str,
    pub(crate) state: &'a Value,
    pub(crate) resource: &'a str,
    /// The resource is a substitution that may stand for anything.
    pub(crate) is_guess: bool,
    /// The Map and Parallel states that hold it.
    pub(crate) holders: Vec<&'a Value>,
}

impl Task<'_> {
    pub(crate) fn is_marked(&self, mark: &str) -> bool {
        self.state["Comment"].as_str().is_some_and(|comment| comment.to_lowercase().contains(mark))
    }

    pub(crate) fn is_in_express_map(&self) -> bool {
        // An inline Map runs in whatever execution holds it.
        let settings = self.holders.iter().map(|holder| &processor(holder)["ProcessorConfig"]);
        settings.rev().find(|map| map["Mode"] == "DISTRIBUTED").is_some_and(|map| map["ExecutionType"] == "EXPRESS")
    }
}

/// Only the first rule that matches counts, even if it allows no attempt.
pub(crate) fn retries(state: &Value, error: &str) -> bool {
    let covers =
        |rule: &&Value| items(&rule["ErrorEquals"]).filter_map(Value::as_str).any(|name| name_matches(name, error));
    items(&state["Retry"]).find(covers).is_some_and(|rule| rule["MaxAttempts"].as_f64() != Some(0.0))
}

pub(crate) fn find(definition: &Value) -> Vec<Task<'_>> {
    let mut tasks = Vec::new();
    collect(definition, &mut Vec::new(), &mut tasks);
    tasks
}

fn collect<'a>(workflow: &'a Value, holders: &mut Vec<&'a Value>, tasks: &mut Vec<Task<'a>>) {
    for (name, state) in workflow["States"].as_object().into_iter().flatten() {
        let resource = state["Resource"].as_str().unwrap_or_default().trim();
        let mentions = |word| resource.to_lowercase().contains(word);
        let is_substituted = resource.starts_with("${") && resource.ends_with('}');
        let is_activity = resource.contains(":activity:") || (is_substituted && mentions("activity"));
        let is_guess = is_substituted && !is_activity && !mentions("function") && !mentions("lambda");
        if state["Type"] == "Task" && (is_activity || is_guess) {
            tasks.push(Task { name, state, resource, is_guess, holders: holders.clone() });
        }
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
