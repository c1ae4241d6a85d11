//! Converts a task's input from JSON and its output to JSON.

use serde::Serialize;

use super::{Failure, names};

pub(crate) fn decode<'a, I: serde::Deserialize<'a>>(input: &'a str) -> Result<I, Failure> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(input)).map_err(|error| {
        let path = error.path().to_string();
        let dot = if path.starts_with(['.', '[']) { "" } else { "." };
        let path = path.trim_start_matches('.');
        Failure::new(names::INVALID_INPUT, format!("at ${dot}{path}: {}", error.inner()))
    })
}

pub(crate) fn encode(output: &impl Serialize) -> Result<String, Failure> {
    serde_json::to_string(output)
        .map_err(|error| Failure::new(names::INVALID_OUTPUT, format!("the output is not JSON: {error}")))
}
