//! Turns a state that calls a function into one that uses an activity. The handler gets the same input, and the next
//! state the same result. What can't be kept the same is refused.

mod change;
mod data;
mod json_text;
mod rendering;
mod retry;
mod yaml_text;

use std::path::Path;

use serde_json::Value;

use crate::check::document;
use crate::model::states::{self, Placed};
use change::Change;

const WEEK: u32 = 604_800;
/// No execution lasts longer anyway.
const YEAR: u32 = 31_536_000;

pub(crate) struct Wanted<'a> {
    pub(crate) state: &'a str,
    pub(crate) activity: &'a str,
    pub(crate) retries_any_error: bool,
    /// The user confirms that the states which already use the activity called the same function as this one.
    pub(crate) is_same_function: bool,
}

pub(crate) struct Adopted {
    /// The file with only the changed fields written anew.
    pub(crate) text: String,
    /// What was added, and what is left to do.
    pub(crate) notes: Vec<String>,
}

/// The error is a sentence about the file.
pub(crate) fn adopt(path: &Path, text: &str, wanted: &Wanted) -> Result<Adopted, String> {
    if text.trim().is_empty() {
        return Err("it is empty. If you redirected the output to this same file, the shell has emptied it".to_owned());
    }
    let is_yaml = document::is_yaml(path, text);
    let document = if is_yaml { document::plain_yaml(text)? } else { document::json(text)? };
    let (definition, placed) = find(&document, wanted.state)?;
    let name = placed.name;

    let mut notes = Vec::new();
    let mut new_state = data::convert(definition, &placed, wanted.activity, &mut notes)
        .map_err(|why| format!("{name:?} can't be converted, because {why}"))?;
    if let Some(other) = state_on(&document, wanted.activity).filter(|_| !wanted.is_same_function) {
        return Err(format!(
            "{other:?} already uses {}. An activity has only one handler, so the tasks of {name:?} would go to that \
             state's function. Give it an activity of its own with --activity, or pass --same-function if both \
             states call the same function",
            wanted.activity
        ));
    }
    retry::add_rules(&mut new_state, wanted.retries_any_error, &mut notes)
        .map_err(|why| format!("{name:?} can't be converted, since {why}"))?;
    let timeout =
        definition.get("TimeoutSeconds").is_none().then(|| if may_wait_long(definition) { YEAR } else { WEEK });
    notes.extend(timeout.map(|seconds| {
        format!(
            "Gave the state machine a TimeoutSeconds of {seconds}, which limits how long a task can wait in the \
             queue."
        )
    }));

    let pointer = |part| pointer_to(part, &document).expect("it should lie in its document");
    let change = Change {
        document: &document,
        definition: pointer(definition),
        state: pointer(placed.state),
        name,
        new_state,
        timeout,
    };
    let text = if is_yaml { yaml_text::edit(text, &change)? } else { json_text::edit(text, &change)? };
    Ok(Adopted { text, notes })
}

fn find<'a>(document: &'a Value, name: &str) -> Result<(&'a Value, Placed<'a>), String> {
    let definitions = definitions(document);
    if definitions.is_empty() {
        return Err("it contains no state machine definition with a \"States\" object. Give the file that contains \
                    the definition itself"
            .to_owned());
    }
    let all = definitions.into_iter().flat_map(|it| states::all(it).into_iter().map(move |placed| (it, placed)));
    let (mut named, others): (Vec<_>, Vec<_>) = all.partition(|(_, it)| it.name == name || it.name == name.trim());
    match named.pop() {
        Some(only) if named.is_empty() => Ok(only),
        Some(_) => Err(format!("it has several states named {name:?}. Rename the others first")),
        None => {
            let tasks = others.iter().filter(|(_, it)| it.state["Type"] == "Task");
            let tasks = Vec::from_iter(tasks.map(|(_, it)| format!("{:?}", it.name))).join(", ");
            Err(format!("it has no state {name:?}. Its Tasks are {}", if tasks.is_empty() { "none" } else { &tasks }))
        }
    }
}

/// The name of a state that uses this activity, in any of the file's definitions.
fn state_on<'a>(document: &'a Value, activity: &str) -> Option<&'a str> {
    let mut all = definitions(document).into_iter().flat_map(states::all);
    all.find(|placed| data::resource_text(placed) == activity).map(|placed| placed.name)
}

/// The state machine definitions in a document, not counting those nested inside another.
fn definitions(json: &Value) -> Vec<&Value> {
    if json["States"].is_object() { vec![json] } else { parts(json).flat_map(|(_, part)| definitions(part)).collect() }
}

/// An object's values or a list's items, each with its step in a JSON pointer.
fn parts(json: &Value) -> impl Iterator<Item = (String, &Value)> {
    let fields =
        json.as_object().into_iter().flatten().map(|(key, it)| (key.replace('~', "~0").replace('/', "~1"), it));
    fields.chain(states::items(json).enumerate().map(|(index, it)| (index.to_string(), it)))
}

fn pointer_to(target: &Value, json: &Value) -> Option<String> {
    if std::ptr::eq(target, json) {
        return Some(String::new());
    }
    parts(json).find_map(|(step, part)| Some(format!("/{step}{}", pointer_to(target, part)?)))
}

/// Whether a timeout of a week might stop an execution that succeeds today.
fn may_wait_long(definition: &Value) -> bool {
    let waits = |it: &Placed| {
        it.state["Type"] == "Wait"
            || [".waitForTaskToken", ".sync", ":activity:"].iter().any(|part| it.resource.contains(part))
    };
    states::all(definition).iter().any(waits)
}
