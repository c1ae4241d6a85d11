//! The span that names a task in every line about it.

use serde_json::Value;
use tracing::{Span, error_span};

use crate::config::ActivitySpec;
use crate::model::cut;
use crate::service::Task;

/// Room for an execution's ARN with something after it.
const MAX_KEY_BYTES: usize = 512;

/// At ERROR the span is on at every log level.
pub(super) fn new(spec: &ActivitySpec, task: &Task) -> Span {
    let input: Option<Value> = spec.log_key.as_ref().and_then(|_| serde_json::from_str(&task.input).ok());
    // An object or a list would be payload, which stays out of logs.
    let key = match input.as_ref().zip(spec.log_key.as_ref()).and_then(|(input, pointer)| input.pointer(pointer)) {
        Some(Value::String(text)) => Some(cut(text, MAX_KEY_BYTES).to_owned()),
        Some(value @ (Value::Number(_) | Value::Bool(_))) => Some(value.to_string()),
        _ => None,
    };
    error_span!("task", activity = spec.name, task = task.token.task_id(), key)
}
