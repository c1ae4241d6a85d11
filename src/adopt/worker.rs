//! Adding the activities and the worker to a SAM or CloudFormation template.

use serde_json::{Value, json};

use super::definitions::Setting;
use super::embedding::Embedding;
use super::references::resource_in;
use super::text::{Document, Path, Syntax, child, value_at_mut};
use crate::check::cloudformation::{entries, intrinsic};
use crate::check::{Reader, function_resource};
use crate::model::cut;
use crate::model::states::items;

/// Beside the longest call, an invocation needs 65 s for a poll and 5 s for the report. It then has 200 s in which to
/// open polls, as the default timeout has with the default task.
const SECONDS_BESIDE_A_CALL: u64 = 270;
const DEFAULT_TIMEOUT: u64 = 300;
const LONGEST_TIMEOUT: u64 = 900;
/// With a longer one, an invocation would stop polling before the next tick could take over.
const LONGEST_CALL: u64 = 760;
/// An activity's name has 80 characters at most, and begins with the stack's.
const MAX_NAME_BYTES: usize = 30;
/// An entry takes about 250 of the 2,500 characters that the worker's variables leave, and users add limits to them.
const MOST_ACTIVITIES: usize = 8;
/// Where the worker's template goes, beside the user's.
pub(crate) const WORKERS_TEMPLATE: &str = "worker/template.yaml";

const ABOUT_A_QUEUE: &str =
    "Each activity is a queue. It is never deleted with the stack, since executions may be waiting in it.";
const ABOUT_THE_WORKER: &str = "\
The worker takes tasks from each queue and invokes its function. An entry can have limits, like \"concurrency\": 3.
ActivityArns and FunctionArns give it its permissions. worker/template.yaml describes all its parameters.";

/// The template, while it is being changed.
pub(super) struct Template<'a> {
    pub(super) file: &'a mut Document,
    pub(super) reader: &'a Reader<'a>,
}

/// The activity that serves one function.
pub(super) struct Queue {
    /// Its logical id.
    pub(super) id: String,
    name: String,
    /// The function's ARN, as `Fn::Sub` takes it.
    pub(super) function: String,
    /// The worker that serves it or has room for it, if there is one.
    worker: Option<String>,
    is_new: bool,
}

fn path(keys: &[&str]) -> Path {
    keys.iter().map(|key| (*key).to_owned()).collect()
}

/// The text of a string or of a plain `Fn::Sub`.
fn text_of(value: &Value) -> Option<&str> {
    value.as_str().or(intrinsic(value).filter(|(name, _)| *name == "Sub").and_then(|(_, text)| text.as_str()))
}

/// The nested workers that have a list of activities, each with its logical id and its parameters.
fn workers_in(template: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let parameters = entries(&template["Resources"]).map(|(id, it)| (id, &it["Properties"]["Parameters"]));
    parameters.filter(|(_, it)| it.get("Activities").is_some() && it.get("ActivityArns").is_some())
}

fn activities_of(parameters: &Value) -> Value {
    let text = text_of(&parameters["Activities"]).unwrap_or_default().to_owned();
    Document::new(text, Syntax::Json).value().unwrap_or_default()
}

fn has_logical_id(template: &Value, id: &str) -> bool {
    ["Resources", "Parameters"].iter().any(|section| template[section].get(id).is_some())
}

/// `stem`, with a number if that is taken.
fn unused(stem: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (2..).map(|number: u32| format!("{stem}{number}"));
    [stem.to_owned()].into_iter().chain(numbered).find(|name| !is_taken(name)).expect("there are enough numbers")
}

impl Template<'_> {
    /// The queue that serves the function with this ARN, or a new one that is named after the state.
    pub(super) fn queue_for(&self, state: &str, function: String, setting: &Setting) -> Result<Queue, String> {
        let template = self.file.value()?;
        let workers = Vec::from_iter(workers_in(&template).map(|(id, parameters)| (id, activities_of(parameters))));
        // A worker refers to its state machines, so it exists under their condition.
        let condition = |id: &str| &template["Resources"][id]["Condition"];
        let machine = setting.resource().unwrap_or_default();
        let suitable = Vec::from_iter(workers.iter().filter(|(id, _)| condition(id) == condition(machine)));
        for (worker, activities) in &suitable {
            let known = items(activities).find(|entry| entry["function"] == function.as_str());
            if let Some((id, _)) = known.and_then(|entry| resource_in(&template, entry["arn"].as_str()?)) {
                let worker = Some((*worker).clone());
                return Ok(Queue { id: id.to_owned(), name: String::new(), function, worker, is_new: false });
            }
        }
        let with_room = suitable.iter().find(|(_, activities)| items(activities).count() < MOST_ACTIVITIES);
        let worker = with_room.map(|(id, _)| (*id).clone());
        let words = state.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let words = Vec::from_iter(words);
        let stem = String::from_iter(words.iter().map(|word| word[..1].to_uppercase() + &word[1..]));
        let id = unused(&format!("{}Queue", cut(&stem, MAX_NAME_BYTES)), |id| {
            has_logical_id(&template, id) || setting.placeholders.contains_key(id)
        });
        let name = if words.is_empty() { "queue".to_owned() } else { words.join("-").to_lowercase() };
        let name = unused(cut(&name, MAX_NAME_BYTES), |name| {
            workers.iter().flat_map(|(_, activities)| items(activities)).any(|entry| entry["name"] == name)
        });
        Ok(Queue { id, name, function, worker, is_new: true })
    }

    /// Has the worker serve this queue for the state machine with this setting. Errors complete "…, because".
    pub(super) fn connect(&mut self, queue: &Queue, setting: &Setting) -> Result<(), String> {
        let machine = setting.resource().ok_or("its definition belongs to none of the template's resources")?;
        if !setting.is_in_sub {
            let reference = self.file.intrinsic("Ref", &queue.id);
            self.set(&["Resources", machine, "Properties", "DefinitionSubstitutions", &queue.id], reference)?;
        }
        let timeout = self.timeout_for(&queue.function)?;
        if queue.is_new {
            self.add_activity(queue)?;
        }
        let template = self.file.value()?;
        let entry = json!({"name": queue.name, "arn": format!("${{{}}}", queue.id), "function": queue.function});
        let Some((worker, parameters)) = workers_in(&template).find(|(id, _)| Some(*id) == queue.worker.as_ref())
        else {
            return self.add_worker(&template, queue, machine, timeout);
        };
        if queue.is_new {
            self.add_entry(worker, parameters, entry)?;
            self.add_to_list(worker, "ActivityArns", &format!("${{{}}}", queue.id))?;
            self.add_to_list(worker, "FunctionArns", &queue.function)?;
        }
        self.add_to_list(worker, "WatchArns", &format!("${{{machine}}}"))?;
        let given = parameters.get("Timeout").map_or(Some(DEFAULT_TIMEOUT as f64), crate::model::states::number);
        match given.is_some_and(|seconds| seconds < timeout as f64) {
            true => self.set(&["Resources", worker, "Properties", "Parameters", "Timeout"], timeout.into()),
            false => Ok(()),
        }
    }

    /// The worker's timeout that fits this function.
    fn timeout_for(&self, function: &str) -> Result<u64, String> {
        let template = self.file.value()?;
        let timeout = resource_in(&template, function)
            .and_then(|(id, _)| function_resource::timeout_of(&template, id, self.reader));
        match timeout.map(|timeout| timeout.as_secs()) {
            Some(seconds) if seconds > LONGEST_CALL => Err(format!(
                "its function may run for {seconds} s, and the worker, a Lambda function too, must outlast it. Lower \
                 the function's Timeout to {LONGEST_CALL} or less"
            )),
            Some(seconds) => Ok((seconds + SECONDS_BESIDE_A_CALL).clamp(DEFAULT_TIMEOUT, LONGEST_TIMEOUT)),
            // Lambda bills only the time that is used.
            None => Ok(LONGEST_TIMEOUT),
        }
    }

    fn add_activity(&mut self, queue: &Queue) -> Result<(), String> {
        let name = self.file.intrinsic("Sub", &format!("${{AWS::StackName}}-{}", queue.name));
        let activity = json!({
            "Type": "AWS::StepFunctions::Activity",
            "DeletionPolicy": "RetainExceptOnCreate",
            "UpdateReplacePolicy": "Retain",
            "Properties": {"Name": name},
        });
        let worker = queue.worker.as_deref();
        self.file.add_before(&path(&["Resources"]), worker.unwrap_or_default(), &queue.id, &activity)?;
        self.file.set_off(&path(&["Resources", &queue.id]), worker.is_none().then_some(ABOUT_A_QUEUE))
    }

    fn add_worker(&mut self, template: &Value, queue: &Queue, machine: &str, timeout: u64) -> Result<(), String> {
        let Queue { id, name, function, .. } = queue;
        let sub = |text: &str| self.file.intrinsic("Sub", text);
        let entry = format!(r#"{{"name": "{name}", "arn": "${{{id}}}", "function": {}}}"#, json!(function));
        let parameters = json!({
            "Activities": sub(&format!("[\n  {entry}\n]\n")),
            "ActivityArns": sub(&format!("${{{id}}}")),
            "FunctionArns": sub(function),
            "WatchArns": sub(&format!("${{{machine}}}")),
            "Timeout": timeout,
        });
        let (kind, place) = match template["Transform"].to_string().contains("AWS::Serverless") {
            true => ("AWS::Serverless::Application", "Location"),
            false => ("AWS::CloudFormation::Stack", "TemplateURL"),
        };
        let mut worker = json!({"Type": kind, "Properties": {place: WORKERS_TEMPLATE, "Parameters": parameters}});
        if let Some(condition) = template["Resources"][machine].get("Condition") {
            worker["Condition"] = condition.clone();
        }
        let id = unused("Worker", |id| has_logical_id(template, id));
        self.set(&["Resources", &id], worker)?;
        self.file.set_off(&path(&["Resources", &id]), Some(ABOUT_THE_WORKER))
    }

    fn add_entry(&mut self, worker: &str, parameters: &Value, entry: Value) -> Result<(), String> {
        let written = &parameters["Activities"];
        let (Value::Array(mut all), Some((function, Value::String(text)))) =
            (activities_of(parameters), entries(written).next())
        else {
            return Err(format!(
                "the Activities of {worker} are not a JSON list in a plain Fn::Sub. Write them as one"
            ));
        };
        let place = child(&path(&["Resources", worker, "Properties", "Parameters", "Activities"]), function);
        let embedding = Embedding::of_string(self.file, place, text);
        let (mut list, _) = embedding.open(self.file)?;
        all.push(entry);
        list.change_to(&all.into())?;
        embedding.close(self.file, list)
    }

    /// The parameter is a comma-separated list.
    fn add_to_list(&mut self, worker: &str, parameter: &str, item: &str) -> Result<(), String> {
        let place = ["Resources", worker, "Properties", "Parameters", parameter];
        let mut written = value_at_mut(&mut self.file.value()?, &path(&place)).take();
        if let Some(("Ref", Value::String(name))) = intrinsic(&written) {
            written = format!("${{{name}}}").into();
        }
        let Some(list) = text_of(&written).or(written.is_null().then_some("")) else {
            return Err(format!("the {parameter} of {worker} is not a plain Fn::Sub. Write it as one"));
        };
        let mut items = Vec::from_iter(list.split(',').map(str::trim).filter(|item| !item.is_empty()));
        if items.contains(&item) {
            return Ok(());
        }
        items.push(item);
        let list = Value::from(items.join(","));
        // It keeps the form that the user gave it.
        let function = entries(&written).next().map(|(function, _)| function.clone());
        if function.is_none() {
            // Text that is set first lets a reference be replaced as a whole.
            self.set(&place, "".into())?;
        }
        let sub = function.map_or_else(|| self.file.intrinsic("Sub", &items.join(",")), |name| json!({ name: list }));
        self.set(&place, sub)
    }

    fn set(&mut self, keys: &[&str], value: Value) -> Result<(), String> {
        let mut wanted = self.file.value()?;
        let mut place = &mut wanted;
        for key in keys {
            if !place.is_null() && (!place.is_object() || intrinsic(place).is_some()) {
                return Err(format!(
                    "{} can't be added to the template. Write what holds it as a plain mapping",
                    keys.join(".")
                ));
            }
            place = &mut place[key];
        }
        *place = value;
        self.file.change_to(&wanted)
    }
}
