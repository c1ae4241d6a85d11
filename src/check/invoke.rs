//! What a state has because it calls a function through `lambda:invoke`.
//!
//! That integration takes a request with the function's input as its `Payload`, and gives a reply with the function's
//! output as its `Payload`. An activity has neither wrapper.

use serde_json::Value;

use super::finding::{Finding, error};

/// What an expression takes from the reply.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reading {
    Payload,
    Field(String),
    Whole,
}

/// What is left of such a state after only its `Resource` was changed to an activity.
pub(super) fn leftovers(state: &Value) -> Vec<Finding> {
    let fix = "restore the state as it was when it called the function, and then convert it with `adopt`";
    let request = state.get("Parameters").unwrap_or(&state["Arguments"]);
    let mut findings = Vec::new();
    if request.get("FunctionName").or(request.get("FunctionName.$")).is_some() {
        let problem = "its input is still a lambda:invoke request, so the handler would get FunctionName and Payload \
                       instead of only the payload";
        findings.push(error("lambda-request", problem, fix));
    }
    if unwrap_reply(&mut state.clone()).iter().any(|(_, reading)| *reading == Reading::Payload) {
        let problem = "it reads Payload from its result, but an activity's result is the handler's output itself, \
                       with no Payload around it";
        findings.push(error("lambda-reply", problem, fix));
    }
    findings
}

/// Makes the state read from its result what it has read from the reply's `Payload`. Returns all that it reads, each
/// with the state's field that does.
pub(crate) fn unwrap_reply(state: &mut Value) -> Vec<(&'static str, Reading)> {
    let mut all = Vec::new();
    // Where OutputPath finds the reply, unless a selector has taken its place.
    let place = state.get("ResultPath").map_or(Some("$"), Value::as_str).map(str::to_owned);
    if let Some(place) = place.filter(|_| state.get("ResultSelector").is_none())
        && let Some(Value::String(path)) = state.get_mut("OutputPath")
    {
        all.extend(unwrap_in(path, &place).into_iter().map(|reading| ("OutputPath", reading)));
    }
    for field in ["ResultSelector", "Assign", "Output"] {
        let readings = state.get_mut(field).map(|template| unwrap_template(template, false)).unwrap_or_default();
        all.extend(readings.into_iter().map(|reading| (field, reading)));
    }
    all
}

/// In JSONPath a key that ends in `.$` holds a path, and in JSONata a text in `{% %}` is an expression.
fn unwrap_template(template: &mut Value, is_path: bool) -> Vec<Reading> {
    match template {
        Value::String(text) if is_path => unwrap_in(text, "$"),
        Value::String(text) if text.trim_start().starts_with("{%") => unwrap_in(text, "$states.result"),
        Value::Array(items) => items.iter_mut().flat_map(|item| unwrap_template(item, false)).collect(),
        Value::Object(fields) => {
            fields.iter_mut().flat_map(|(key, it)| unwrap_template(it, key.ends_with(".$"))).collect()
        }
        _ => Vec::new(),
    }
}

/// `reply` is what the expression calls the reply.
fn unwrap_in(expression: &mut String, reply: &str) -> Vec<Reading> {
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let has_literals = expression.trim_start().starts_with("States.");
    let (mut unwrapped, mut readings) = (String::new(), Vec::new());
    let (mut rest, mut is_in_literal) = (expression.as_str(), false);
    while let Some(next) = rest.chars().next() {
        // `$$` is the context, and `$name` a variable.
        let after = rest.strip_prefix(reply).filter(|after| !after.starts_with(|it| is_in_name(it) || it == '$'));
        if let Some(after) = after.filter(|_| !is_in_literal && !unwrapped.ends_with('$')) {
            let by_dot =
                after.strip_prefix('.').map(|it| it.split_at(it.find(|it| !is_in_name(it)).unwrap_or(it.len())));
            let in_brackets = after.strip_prefix("['").and_then(|it| it.split_once("']"));
            let (reading, unread) = match by_dot.or(in_brackets) {
                Some(("Payload", beyond)) => (Reading::Payload, beyond),
                Some((field, _)) if !field.is_empty() => (Reading::Field(field.to_owned()), after),
                _ => (Reading::Whole, after),
            };
            readings.push(reading);
            unwrapped.push_str(reply);
            rest = unread;
            continue;
        }
        is_in_literal ^= has_literals && next == '\'' && !unwrapped.ends_with('\\');
        unwrapped.push(next);
        rest = &rest[next.len_utf8()..];
    }
    *expression = unwrapped;
    readings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_reads_the_replys_payload_changes() {
        let field = |name: &str| Reading::Field(name.to_owned());
        for (written, reply, unwrapped, readings) in [
            ("$.Payload", "$", "$", vec![Reading::Payload]),
            ("$['Payload'][0].Payload", "$", "$[0].Payload", vec![Reading::Payload]),
            ("$.PayloadSize", "$", "$.PayloadSize", vec![field("PayloadSize")]),
            ("$..lat", "$", "$..lat", vec![Reading::Whole]),
            ("$$.Payload", "$", "$$.Payload", vec![]),
            ("$saved.Payload", "$", "$saved.Payload", vec![]),
            (
                r"States.Format('\'$.Payload {}', $.Payload.a)",
                "$",
                r"States.Format('\'$.Payload {}', $.a)",
                vec![Reading::Payload],
            ),
            ("$.results.Payload", "$.result", "$.results.Payload", vec![]),
            (
                "{% $states.result.Payload.a + $states.result.StatusCode %}",
                "$states.result",
                "{% $states.result.a + $states.result.StatusCode %}",
                vec![Reading::Payload, field("StatusCode")],
            ),
        ] {
            let mut expression = written.to_owned();
            assert_eq!((unwrap_in(&mut expression, reply), expression.as_str()), (readings, unwrapped));
        }
    }
}
