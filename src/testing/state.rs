//! Finding one Task's timeouts and `Retry` in what the user deploys.

use serde_json::Value;

const NUMBERS: [&str; 6] =
    ["TimeoutSeconds", "HeartbeatSeconds", "IntervalSeconds", "MaxAttempts", "BackoffRate", "MaxDelaySeconds"];

/// The error completes a sentence that starts with "the definition".
pub(super) fn read(text: &str, name: &str) -> Result<Value, String> {
    let definitions = definitions(text)?;
    let Some(state) = definitions.iter().flatten().find_map(|definition| find_task(definition, name)) else {
        let unreadable = definitions.into_iter().find_map(Result::err);
        let hint = unreadable.map(|why| format!(", and one of its machines can't be read: {why}"));
        return Err(format!("has no Task named {name:?}{}", hint.unwrap_or_default()));
    };
    for field in ["TimeoutSecondsPath", "HeartbeatSecondsPath"] {
        if state.get(field).is_some() {
            return Err(format!("gives {name:?} a {field}, and the kit needs a number"));
        }
    }
    let fields = ["TimeoutSeconds", "HeartbeatSeconds", "Retry"].into_iter();
    let mut state: Value = fields.filter_map(|field| Some((field, state.get(field)?.clone()))).collect();
    read_numbers(&mut state);
    if let Some(Value::Array(rules)) = state.get_mut("Retry") {
        rules.iter_mut().for_each(read_numbers);
    }
    Ok(state)
}

#[cfg(feature = "cli")]
fn definitions(text: &str) -> Result<Vec<Result<Value, String>>, String> {
    // Any JSON that holds the Task will do, such as one branch of a definition.
    let as_json = serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')).ok().map(Ok);
    match crate::check::machines::in_text(text) {
        Ok(machines) => Ok(machines.into_iter().map(|machine| machine.definition).chain(as_json).collect()),
        Err(why) => as_json.map(|json| vec![json]).ok_or(format!("can't be read: {why}")),
    }
}

#[cfg(not(feature = "cli"))]
fn definitions(text: &str) -> Result<Vec<Result<Value, String>>, String> {
    let json = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("is not JSON: {error}. For YAML or a template, turn on the crate's `cli` feature"))?;
    Ok(vec![Ok(json)])
}

fn find_task<'a>(json: &'a Value, name: &str) -> Option<&'a Value> {
    let own = &json["States"][name];
    if own["Type"] == "Task" {
        return Some(own);
    }
    let values = json.as_object().into_iter().flat_map(|fields| fields.values());
    values.chain(json.as_array().into_iter().flatten()).find_map(|value| find_task(value, name))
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
