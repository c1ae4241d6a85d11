//! What an invocation's event asks for. Any JSON starts a drain.
//!
//! The event is read as text, a level at a time. Parsing it as a whole would refuse JSON that is
//! none of the worker's business, such as a huge number, a lone surrogate or deep nesting.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::model::{Error, ErrorKind, Fields};

/// Deep enough for options inside an envelope such as SNS's within SQS's.
const SEARCH_DEPTH: u32 = 10;

#[derive(Debug, PartialEq)]
pub(crate) struct Event {
    pub(crate) max_tasks: u64,
    pub(crate) always_poll: bool,
    pub(crate) is_wake_up: bool,
    /// For an event from Step Functions: the machine that it is about.
    pub(crate) woken_by: Option<String>,
    /// For the same: its execution's name.
    pub(crate) execution: Option<String>,
    /// For an event from a state that is about to schedule a task: its activity.
    pub(crate) woken_for: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    max_tasks: Value,
    always_poll: bool,
}

impl Event {
    pub(crate) fn read(event: &str) -> Result<Self, Error> {
        let fields = Fields::of(event);
        let is_wake_up =
            fields.text("source").is_some_and(|source| source == "aws.states" || source == "sfn-activity-worker");
        // A wake-up can carry an execution's input, in which anything may stand.
        refuse_misplaced_options(event, &fields, !is_wake_up)?;
        let options = match fields.get("worker") {
            None | Some("null") => Options::default(),
            Some(text) if text.starts_with('{') => {
                serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))
                    .map_err(|error| invalid(&format!("worker.{}: {}", error.path(), error.inner())))?
            }
            Some(_) => return Err(invalid("\"worker\" is not an object")),
        };
        let max_tasks = match options.max_tasks.as_f64() {
            None if options.max_tasks.is_null() => u64::MAX,
            Some(count) if count >= 1.0 && count.fract() == 0.0 => count as u64,
            _ => return Err(invalid("worker.max_tasks must be a whole number of 1 or more, without quotes")),
        };
        let wake_up = is_wake_up.then_some(&fields);
        let detail = |name| Fields::of(wake_up?.get("detail")?).text(name);
        Ok(Self {
            max_tasks,
            always_poll: options.always_poll,
            is_wake_up,
            woken_by: detail("stateMachineArn"),
            execution: detail("name"),
            woken_for: detail("activity"),
        })
    }
}

/// A limit that is silently ignored would claim tasks that the caller meant to leave.
fn refuse_misplaced_options(event: &str, fields: &Fields, search: bool) -> Result<(), Error> {
    let misplaced =
        |place: &str| Err(invalid(&format!("{place}, but options belong under a top-level \"worker\" key")));
    if fields.0.iter().filter(|(key, _)| key == "worker").count() > 1 {
        return Err(invalid("\"worker\" is given twice"));
    }
    for (key, value) in fields.0.iter().filter(|(key, _)| key != "worker") {
        if is_option(key) || is_worker(key) {
            return misplaced(&format!("{key:?} is at the top level"));
        }
        if search && holds_options(value, key == "detail", SEARCH_DEPTH) {
            return misplaced(&format!("there are options inside {key:?}"));
        }
    }
    if fields.0.is_empty() && holds_options(event, true, SEARCH_DEPTH) {
        return misplaced("the event is a string or a list with options inside");
    }
    Ok(())
}

/// Whether `json` has an option under a "worker" key, or, if it `is_meant_for_us`, directly.
fn holds_options(json: &str, is_meant_for_us: bool, depth: u32) -> bool {
    let Some(depth) = depth.checked_sub(1) else { return false };
    match json.trim_start().as_bytes().first() {
        Some(b'{') => Fields::of(json)
            .0
            .iter()
            .any(|(key, value)| (is_meant_for_us && is_option(key)) || holds_options(value, is_worker(key), depth)),
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
            items.iter().any(|item| holds_options(item.get(), is_meant_for_us, depth))
        }
        Some(b'"') => {
            serde_json::from_str::<String>(json).is_ok_and(|text| holds_options(&text, is_meant_for_us, depth))
        }
        _ => false,
    }
}

fn is_option(key: &str) -> bool {
    matches!(
        key.to_ascii_lowercase().replace(['_', '-', '.', ' '], "").trim_start_matches("worker"),
        "maxtasks" | "alwayspoll"
    )
}

fn is_worker(key: &str) -> bool {
    key.trim().eq_ignore_ascii_case("worker")
}

fn invalid(problem: &str) -> Error {
    let example = r#"{"worker": {"max_tasks": 10, "always_poll": true}}"#;
    Error::new(
        ErrorKind::InvalidEvent,
        format!("the event's options are invalid: {problem}. Write them like {example}"),
    )
}
