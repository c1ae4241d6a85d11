//! Finding one Task in what the user deploys.

use serde_json::{Value, json};

use crate::model::{Arn, states};

const NUMBERS: [&str; 6] =
    ["TimeoutSeconds", "HeartbeatSeconds", "IntervalSeconds", "MaxAttempts", "BackoffRate", "MaxDelaySeconds"];

pub(super) struct Task {
    /// Its timeouts and `Retry`, which the kit runs.
    pub(super) fields: Value,
    pub(super) written: Value,
    /// The definition around it, on the kit's activity, which the worker reads.
    pub(super) definition: Value,
}

/// The error completes a sentence that starts with "the definition".
pub(super) fn read(text: &str, name: &str, activity: &Arn) -> Result<Task, String> {
    let definitions = definitions(text)?;
    let Some((definition, state)) = definitions.iter().flatten().find_map(|json| find_task(json, name)) else {
        let unreadable = definitions.into_iter().find_map(Result::err);
        let hint = unreadable.map(|why| format!(", and one of its state machines can't be read: {why}"));
        return Err(format!("has no Task named {name:?}{}", hint.unwrap_or_default()));
    };
    for field in ["TimeoutSecondsPath", "HeartbeatSecondsPath"] {
        if state.get(field).is_some() {
            return Err(format!("gives {name:?} a {field}, and the kit needs a number"));
        }
    }
    let fields = ["TimeoutSeconds", "HeartbeatSeconds", "Retry"].into_iter();
    let mut definition = definition.clone();
    use_activity(&mut definition, state, activity);
    let written = state.clone();
    let mut state: Value = fields.filter_map(|field| Some((field, state.get(field)?.clone()))).collect();
    read_numbers(&mut state);
    if let Some(Value::Array(rules)) = state.get_mut("Retry") {
        rules.iter_mut().for_each(read_numbers);
    }
    Ok(Task { fields: state, written, definition })
}

#[cfg(feature = "main")]
fn definitions(text: &str) -> Result<Vec<Result<Value, String>>, String> {
    // Any JSON that holds the Task will do, such as one branch of a definition.
    let as_json = serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')).ok().map(Ok);
    match crate::check::machines::in_text(text) {
        Ok(machines) => Ok(machines.into_iter().map(|machine| machine.definition).chain(as_json).collect()),
        Err(why) => as_json.map(|json| vec![json]).ok_or(format!("can't be read: {why}")),
    }
}

#[cfg(not(feature = "main"))]
fn definitions(text: &str) -> Result<Vec<Result<Value, String>>, String> {
    let json = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("is not JSON: {error}. For YAML or a template, turn on the crate's `main` feature"))?;
    Ok(vec![Ok(json)])
}

/// With the outermost definition that holds it.
fn find_task<'a>(json: &'a Value, name: &str) -> Option<(&'a Value, &'a Value)> {
    if let Some(task) = states::all(json).into_iter().find(|it| it.name == name && it.state["Type"] == "Task") {
        return Some((json, task.state));
    }
    let values = json.as_object().into_iter().flat_map(|fields| fields.values());
    values.chain(states::items(json)).find_map(|value| find_task(value, name))
}

/// Puts `task` on the activity, and every other Task that has the same resource.
fn use_activity(json: &mut Value, task: &Value, activity: &Arn) {
    if json == task || (json["Type"] == "Task" && task["Resource"].is_string() && json["Resource"] == task["Resource"])
    {
        json["Resource"] = json!(activity.as_str());
        return;
    }
    match json {
        Value::Object(fields) => fields.values_mut().for_each(|value| use_activity(value, task, activity)),
        Value::Array(items) => items.iter_mut().for_each(|item| use_activity(item, task, activity)),
        _ => {}
    }
}

/// A template's parameter gives a number as text.
fn read_numbers(fields: &mut Value) {
    for name in NUMBERS {
        if let Some(value) = fields.get_mut(name)
            && let Some(number) = value.as_str().and_then(|text| text.trim().parse().ok())
        {
            *value = Value::Number(number);
        }
    }
}
