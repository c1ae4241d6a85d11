//! The state's input and result, without the wrappers of `lambda:invoke`.

use serde_json::{Map, Value, json};

use crate::check::cloudformation::intrinsic;
use crate::check::invoke::{Reading, unwrap_reply};
use crate::check::tasks;
use crate::model::states::Placed;

/// What the reply has beside `Payload` and `StatusCode`, which is 200 for any call that returns.
const LOST_FIELDS: [&str; 4] = ["ExecutedVersion", "LogResult", "SdkHttpMetadata", "SdkResponseMetadata"];

/// The error completes "it can't be converted, because".
pub(super) fn convert(
    definition: &Value,
    placed: &Placed,
    activity: &str,
    notes: &mut Vec<String>,
) -> Result<Value, String> {
    let is_invoke = calls_through_invoke(placed)?;
    if placed.state.get("Credentials").is_some() {
        return Err("it calls the function with the role in its Credentials, and the worker can use only its own role"
            .to_owned());
    }
    if tasks::is_in_express_map(&placed.holders) {
        return Err("it is inside a Map that uses Express executions, which can't run activities. Set the Map's \
                    ExecutionType to STANDARD"
            .to_owned());
    }
    let mut state = placed.state.clone();
    let mut function = std::mem::replace(&mut state["Resource"], json!(activity));
    if is_invoke {
        let is_jsonata = placed.state.get("QueryLanguage").unwrap_or(&definition["QueryLanguage"]) == "JSONata";
        function = unwrap_request(&mut state, is_jsonata)?;
        unwrap_result(&mut state, definition, is_jsonata, notes)?;
    }
    notes.insert(
        0,
        format!(
            "{:?} now uses {activity}. Set the worker's function to {function}, and add this state machine to the \
             ones that the worker watches.",
            placed.name
        ),
    );
    Ok(state)
}

/// In a template, `!Sub` may fill a part of it in.
pub(super) fn resource_text<'a>(placed: &Placed<'a>) -> &'a str {
    intrinsic(&placed.state["Resource"]).map_or(Some(placed.resource), |(_, text)| text.as_str()).unwrap_or_default()
}

/// Or else by the function's own ARN, which has no wrappers.
fn calls_through_invoke(placed: &Placed) -> Result<bool, String> {
    if placed.state["Type"] != "Task" {
        return Err(format!("it is a {} state. Name the Task that calls the function", placed.state["Type"]));
    }
    let (written, resource) = (&placed.state["Resource"], resource_text(placed));
    let is_placeholder = !resource.starts_with("arn:") && (resource.starts_with("${") || intrinsic(written).is_some());
    match resource {
        _ if resource.ends_with(":states:::lambda:invoke") => Ok(true),
        _ if resource.ends_with(".waitForTaskToken") => {
            Err("it waits for a task token, and an activity's input can't contain one. Have the handler defer the \
                 task instead"
                .to_owned())
        }
        _ if resource.contains(":lambda:") && resource.contains(":function:") => Ok(false),
        _ if resource.contains(":activity:") || (is_placeholder && resource.to_lowercase().contains("activity")) => {
            Err("it uses an activity already".to_owned())
        }
        _ if is_placeholder => Ok(false),
        _ => Err(format!("its Resource is {written}, which is not lambda:invoke or a function's ARN")),
    }
}

/// Returns the function.
fn unwrap_request(state: &mut Value, is_jsonata: bool) -> Result<Value, String> {
    let field = if is_jsonata { "Arguments" } else { "Parameters" };
    let Some(Value::Object(mut request)) = fields(state).remove(field) else {
        return Err(format!("its {field} field is not an object, so the function is chosen at run time"));
    };
    let function = take_function(&mut request)?;
    let (payload, path) = (request.remove("Payload"), request.remove("Payload.$"));
    request.retain(|key, value| key != "LogType" && !(key == "InvocationType" && value == "RequestResponse"));
    if let Some((key, value)) = request.iter().next() {
        return Err(format!(
            "it sets {key} to {value}, and the worker only makes a plain synchronous call to the function"
        ));
    }
    match (payload, path) {
        (None, Some(Value::String(path))) => select_input(state, path.trim())?,
        (Some(payload), None) if payload.is_object() || (is_jsonata && is_expression(&payload)) => {
            state[field] = payload
        }
        // With no payload, a function gets an empty object.
        (None, None) => state[field] = json!({}),
        _ => {
            return Err("its Payload is neither an object nor a path or an expression. Make it one of those".to_owned());
        }
    }
    Ok(function)
}

fn take_function(request: &mut Map<String, Value>) -> Result<Value, String> {
    let (name, qualifier) = (request.remove("FunctionName"), request.remove("Qualifier"));
    let is_fixed = !request.contains_key("Qualifier.$") && !name.iter().chain(&qualifier).any(is_expression);
    let Some(name) = name.filter(|_| is_fixed) else {
        return Err("its FunctionName or Qualifier is missing or chosen at run time, and the worker always calls the \
                    same function for an activity"
            .to_owned());
    };
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Ok(match qualifier {
        Some(qualifier) => json!(format!("{}:{}", text(name), text(qualifier))),
        None => name,
    })
}

fn is_expression(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim_start().starts_with("{%"))
}

/// Makes the value at `path` the task's whole input. `ResultPath` goes by the input before `InputPath`, so it stays right.
fn select_input(state: &mut Value, path: &str) -> Result<(), String> {
    if path == "$" {
        return Ok(());
    }
    let in_a_pass_state = "Build the payload in a Pass state before this state";
    if !path.starts_with('$') {
        return Err(format!(
            "its Payload.$ is {path:?}, and only a plain path can select a task's whole input. {in_a_pass_state}"
        ));
    }
    if let Some(field) = ["TimeoutSecondsPath", "HeartbeatSecondsPath"].into_iter().find(|it| state.get(it).is_some()) {
        return Err(format!(
            "its {field} reads from the state's input, which would be reduced to the part that Payload.$ selects. \
             Give a fixed number of seconds instead"
        ));
    }
    let is_into_input = path[1..].starts_with(['.', '[']);
    state["InputPath"] = match state.get("InputPath").filter(|_| is_into_input) {
        None => json!(path),
        Some(Value::String(outer)) if !outer.contains(['*', '?', ':', ',']) && !outer.contains("..") => {
            json!(format!("{outer}{}", &path[1..]))
        }
        Some(outer) => {
            return Err(format!("its Payload.$ can't be combined with the InputPath {outer}. {in_a_pass_state}"));
        }
    };
    Ok(())
}

fn unwrap_result(
    state: &mut Value,
    definition: &Value,
    is_jsonata: bool,
    notes: &mut Vec<String>,
) -> Result<(), String> {
    // That is the default, spelled out.
    if state["Output"].as_str().is_some_and(|output| output.replace(' ', "") == "{%$states.result%}") {
        fields(state).remove("Output");
    }
    let readings = unwrap_reply(state);
    for (field, reading) in &readings {
        match reading {
            Reading::Field(name) => {
                return Err(format!(
                    "its {field} reads {name} from Lambda's reply, and an activity returns only the payload"
                ));
            }
            Reading::Whole if *field != "OutputPath" => {
                return Err(format!(
                    "its {field} reads all of Lambda's reply. Change it to read only the reply's Payload"
                ));
            }
            Reading::Payload | Reading::Whole => {}
        }
    }
    let is_dropped = ["ResultPath", "OutputPath"].iter().any(|field| state.get(field) == Some(&Value::Null));
    let is_replaced = ["ResultSelector", "Output"].iter().any(|field| state.get(field).is_some());
    if is_dropped || is_replaced || readings.contains(&("OutputPath", Reading::Payload)) {
        return Ok(());
    }
    // The next states get the reply itself, so it is put together again.
    let text = definition.to_string();
    if let Some(name) = LOST_FIELDS.into_iter().find(|name| text.contains(name)) {
        return Err(format!(
            "it passes Lambda's whole reply on to later states, and the state machine reads {name}, which an \
             activity doesn't return"
        ));
    }
    let (field, reply) = match is_jsonata {
        true => ("Output", json!({"Payload": "{% $states.result %}", "StatusCode": 200})),
        false => ("ResultSelector", json!({"Payload.$": "$", "StatusCode": 200})),
    };
    state[field] = reply;
    notes.push(format!(
        "Added the field {field}, so that the next states still get Payload and StatusCode. They no longer get \
         ExecutedVersion or the SDK's metadata, but no state reads those."
    ));
    Ok(())
}

fn fields(state: &mut Value) -> &mut Map<String, Value> {
    state.as_object_mut().expect("a Task should be an object")
}
