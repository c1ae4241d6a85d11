//! Turns states that call functions into states that use activities. The handler gets the same input, and the next
//! state the same result. What can't be kept the same is refused.
//!
//! Each state is converted as a value. Then `text` makes the file read as that value, with the fewest changes.

mod data;
mod definitions;
mod embedding;
mod function_arn;
mod project;
mod references;
mod retry;
mod target;
#[cfg(test)]
mod tests;
mod text;
mod timeout;
mod worker;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::check::Reader;
use crate::model::states::{self, Placed};
use data::Unwrapped;
use project::{Found, Project, ReadFile};
use references::References;
use target::Target;
use text::{child, value_at_mut};
use worker::Template;
pub(crate) use worker::WORKERS_TEMPLATE;

const PLACEHOLDER: &str = "${ActivityArn}";

#[derive(Default)]
pub(crate) struct Wanted<'a> {
    pub(crate) states: &'a [String],
    /// The state machine that has them, if the file has several.
    pub(crate) machine: Option<&'a str>,
    pub(crate) activity: Option<&'a str>,
    /// What placeholders stand for.
    pub(crate) values: &'a [(String, String)],
    pub(crate) retries_any_error: bool,
    /// The user confirms that the states which already use the activity called the same function as these.
    pub(crate) is_same_function: bool,
    /// Each function gets an activity, and a template gets the worker. A state that has an activity is passed over.
    pub(crate) is_whole_project: bool,
}

#[derive(Default)]
pub(crate) struct Adopted {
    /// Each file that changes, with its new text.
    pub(crate) files: Vec<(PathBuf, String)>,
    /// What was added and what is left to do, each with the states that it is about.
    pub(crate) notes: Vec<(Vec<String>, String)>,
    /// The template nests the worker's.
    pub(crate) has_worker: bool,
}

/// Changes no file itself. The error is a sentence for the user.
pub(crate) fn adopt(path: &Path, read_file: ReadFile, wanted: &Wanted) -> Result<Adopted, String> {
    let (project, reader) = (Project::read(path, read_file)?, Reader::new(read_file, wanted.values));
    let adds_worker = wanted.is_whole_project && wanted.activity.is_none() && !project.template().is_null();
    let mut adoption = Adoption { project, wanted, reader: &reader, adds_worker, activities: Vec::new() };
    let mut adopted = Adopted::default();
    for state in wanted.states {
        let found = adoption.project.find(state, wanted.machine).map_err(|why| format!("{path:?}: {why}"))?;
        let name = found.state.clone();
        let notes =
            adoption.convert(found).map_err(|why| format!("{path:?}: {name:?} can't be converted, because {why}"))?;
        for note in notes {
            match adopted.notes.iter_mut().find(|(_, earlier)| *earlier == note) {
                Some((states, _)) => states.push(name.clone()),
                None => adopted.notes.push((vec![name.clone()], note)),
            }
        }
    }
    adopted.files =
        adoption.project.files.iter().filter_map(|it| Some((it.path.clone(), it.changed_text()?))).collect();
    adopted.has_worker = adds_worker && !adopted.files.is_empty();
    Ok(adopted)
}

struct Adoption<'a> {
    project: Project,
    wanted: &'a Wanted<'a>,
    reader: &'a Reader<'a>,
    adds_worker: bool,
    /// Where no worker is added: each function so far, with the activity that it was given.
    activities: Vec<(String, String)>,
}

impl Adoption<'_> {
    /// Returns the notes. The error completes "it can't be converted, because".
    fn convert(&mut self, found: Found) -> Result<Vec<String>, String> {
        let (template, definition) = (self.project.template(), &found.definition);
        let all = states::all(&definition.value);
        let placed = all.iter().find(|it| it.name == found.state).expect("the definition was found by this state");
        let references =
            References { reader: self.reader, template: &template, placeholders: &definition.setting.placeholders };
        let target = target::of(placed.state, &references)?;
        match target {
            Target::Activity if self.wanted.is_whole_project => {
                return Ok(vec!["Already on an activity, so left unchanged.".to_owned()]);
            }
            Target::Activity => return Err("it uses an activity already".to_owned()),
            _ if definition.setting.is_express => {
                return Err(
                    "its state machine is or may be an Express one, which can't run activities. Make it a Standard one"
                        .to_owned(),
                );
            }
            _ => {}
        }

        let mut notes = Vec::new();
        let mut new = data::convert(&definition.value, placed, target, &mut notes)?;
        retry::add_rules(&mut new.state, &references, self.wanted.retries_any_error, &mut notes)?;
        let timeout = timeout::for_machine(&definition.value, &mut notes);
        let parts = Vec::from_iter([&new.function].into_iter().chain(&new.qualifier));
        let function =
            parts.iter().map(|part| references.expand(part)).collect::<Option<Vec<_>>>().map(|it| it.join(":"));
        let shown = function.clone().unwrap_or_else(|| new.function.to_string());
        if target == Target::PresumedFunction {
            notes.push(format!("The files don't say what {shown} is, so it was taken for a Lambda function."));
        }

        if !self.adds_worker {
            let activity = self.activity_for(&found.state, &shown)?;
            self.write(&found, placed, new, &activity, timeout)?;
            let to_do = "and add this state machine to the ones that the worker watches";
            notes.insert(0, format!("It now uses {activity}. Set the worker's function for that to {shown}, {to_do}."));
            return Ok(notes);
        }
        let function = function.ok_or(
            "its function comes from an intrinsic function that Fn::Sub can't hold. Make the function's ARN a parameter \
             of the template, with a name that ends in Arn",
        )?;
        if self.project.is_shared(found.file) {
            return Err("several state machines use its definition's file. Give each a file of its own".to_owned());
        }
        let function = function_arn::of(&function, target != Target::Invoke, &references)?;
        let queue = self.template().queue_for(&found.state, function, &definition.setting)?;
        self.write(&found, placed, new, &format!("${{{}}}", queue.id), timeout)?;
        self.template().connect(&queue, &definition.setting)?;
        notes.insert(0, format!("It now waits in {}, and the worker calls {}.", queue.id, queue.function));
        Ok(notes)
    }

    fn template(&mut self) -> Template<'_> {
        Template { file: &mut self.project.files[0].document, reader: self.reader }
    }

    /// The ARN or the placeholder that a state with this function gets, where the user adds the worker.
    fn activity_for(&mut self, state: &str, function: &str) -> Result<String, String> {
        if let Some((_, activity)) = self.activities.iter().find(|(known, _)| known == function) {
            return Ok(activity.clone());
        }
        let activity = match self.wanted.activity {
            Some(given) => given.to_owned(),
            None if self.wanted.states.len() == 1 => PLACEHOLDER.to_owned(),
            None => format!("${{{}ActivityArn}}", state.replace(|letter: char| !letter.is_ascii_alphanumeric(), "")),
        };
        let definitions = self.project.definitions()?.all;
        let mut all = definitions.iter().flat_map(|(_, definition)| states::all(&definition.value));
        let uses_it = |placed: &Placed| {
            let resource = &placed.state["Resource"];
            crate::check::cloudformation::intrinsic(resource).map_or(resource, |(_, text)| text) == activity.as_str()
        };
        if let Some(other) = all.find(uses_it).filter(|_| !self.wanted.is_same_function) {
            return Err(format!(
                "{:?} already uses {activity}. An activity has only one handler, so its tasks would go to that state's \
                 function. Give it an activity of its own with --activity, or pass --same-function if both states call \
                 the same function",
                other.name
            ));
        }
        self.activities.push((function.to_owned(), activity.clone()));
        Ok(activity)
    }

    /// Puts the new state in its file, and reads that again to see that it says what it should.
    fn write(
        &mut self,
        found: &Found,
        old: &Placed,
        new: Unwrapped,
        activity: &str,
        timeout: Option<u32>,
    ) -> Result<(), String> {
        let Found { file, definition, state: name } = found;
        let file = &mut self.project.files[*file].document;
        let (mut document, root) = definition.embedding.open(file)?;
        let place = path_to(old.state, &definition.value).expect("a state should lie in its definition");
        if let Some(field) = new.unwrapped_field {
            document.unwrap(&child(&[&root[..], &place].concat(), field), "Payload")?;
        }
        let mut converted = definition.value.clone();
        *value_at_mut(&mut converted, &place) = new.state;
        value_at_mut(&mut converted, &place)["Resource"] = activity.into();
        if let Some(seconds) = timeout {
            converted["TimeoutSeconds"] = seconds.into();
        }
        let mut whole = document.value()?;
        value_at_mut(&mut whole, &root).clone_from(&converted);
        document.change_to(&whole)?;
        definition.embedding.close(file, document)?;
        // The pieces of a join are known by their positions, which have changed.
        let is_joined = matches!(definition.embedding, embedding::Embedding::Joined(_));
        match self.project.find(name, self.wanted.machine) {
            Ok(again) if is_joined || again.definition.value == converted => Ok(()),
            _ => {
                Err("the string that holds its definition can't take the change. Move the definition to a file"
                    .to_owned())
            }
        }
    }
}

fn path_to(target: &Value, json: &Value) -> Option<text::Path> {
    if std::ptr::eq(target, json) {
        return Some(text::Path::new());
    }
    let (key, rest) = text::parts(json).find_map(|(key, part)| Some((key, path_to(target, part)?)))?;
    Some([vec![key], rest].concat())
}
