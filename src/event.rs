//! The options in an invocation's event. Any JSON starts a drain.

use std::num::NonZeroU64;

use serde::Deserialize;
use serde_json::Value;

use crate::{Error, ErrorKind};

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    pub(crate) max_tasks: Option<NonZeroU64>,
    pub(crate) always_poll: bool,
}

impl Options {
    pub(crate) fn from_event(event: &Value) -> Result<Self, Error> {
        let invalid = |problem: String| {
            let example = r#"{"worker": {"max_tasks": 10, "always_poll": true}}"#;
            let message = format!("the event's options are invalid: {problem}. Write them like {example}");
            Error::new(ErrorKind::InvalidEvent, message)
        };
        // A limit that is silently ignored would claim tasks that the caller meant to leave.
        let is_misplaced = |key: &&String| {
            let lower = key.trim().to_ascii_lowercase();
            *key != "worker" && ["worker", "max_tasks", "always_poll"].contains(&lower.as_str())
        };
        if let Some(key) = event.as_object().and_then(|fields| fields.keys().find(is_misplaced)) {
            return Err(invalid(format!("{key:?} is at the top, and options belong under \"worker\"")));
        }
        match &event["worker"] {
            Value::Null => Ok(Self::default()),
            options @ Value::Object(_) => serde_path_to_error::deserialize(options)
                .map_err(|error| invalid(format!("worker.{}: {}", error.path(), error.inner()))),
            _ => Err(invalid("\"worker\" is not an object".to_owned())),
        }
    }
}
