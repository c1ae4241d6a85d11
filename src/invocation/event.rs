//! What an invocation's event asks for. Any JSON starts a drain.

use serde::Deserialize;
use serde_json::Value;

use crate::model::{Error, ErrorKind, timestamp};

#[derive(Debug, PartialEq)]
pub(crate) struct Event<'a> {
    pub(crate) max_tasks: u64,
    pub(crate) always_poll: bool,
    /// For an event from Step Functions: when it happened, in seconds since 1970.
    pub(crate) woken_at: Option<i64>,
    /// For an event from Step Functions: the machine that it is about.
    pub(crate) woken_by: Option<&'a str>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    max_tasks: Value,
    always_poll: bool,
}

impl<'a> Event<'a> {
    pub(crate) fn read(event: &'a Value) -> Result<Self, Error> {
        let options = options(event)?;
        let max_tasks = match options.max_tasks.as_f64() {
            None if options.max_tasks.is_null() => u64::MAX,
            Some(count) if count >= 1.0 && count.fract() == 0.0 => count as u64,
            _ => return Err(invalid("worker.max_tasks must be a whole number from 1, without quotes")),
        };
        let wake = Some(event).filter(|event| event["source"] == "aws.states");
        Ok(Self {
            max_tasks,
            always_poll: options.always_poll || wake.is_some(),
            woken_at: wake.and_then(|event| timestamp::epoch_seconds(event["time"].as_str()?)),
            woken_by: wake.and_then(|event| event["detail"]["stateMachineArn"].as_str()),
        })
    }
}

fn options(event: &Value) -> Result<Options, Error> {
    // A limit that is silently ignored would claim tasks that the caller meant to leave.
    let is_misplaced = |key: &&String| {
        let lower = key.trim().to_ascii_lowercase();
        *key != "worker" && ["worker", "max_tasks", "always_poll"].contains(&lower.as_str())
    };
    if let Some(key) = event.as_object().and_then(|fields| fields.keys().find(is_misplaced)) {
        return Err(invalid(&format!("{key:?} is at the top, and options belong under \"worker\"")));
    }
    match &event["worker"] {
        Value::Null => Ok(Options::default()),
        options @ Value::Object(_) => serde_path_to_error::deserialize(options)
            .map_err(|error| invalid(&format!("worker.{}: {}", error.path(), error.inner()))),
        _ => Err(invalid("\"worker\" is not an object")),
    }
}

fn invalid(problem: &str) -> Error {
    let example = r#"{"worker": {"max_tasks": 10, "always_poll": true}}"#;
    Error::new(
        ErrorKind::InvalidEvent,
        format!("the event's options are invalid: {problem}. Write them like {example}"),
    )
}
