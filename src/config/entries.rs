//! Which activities there are, and what is set for each one alone.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::entry::Entry;
use super::reader::Reader;
use super::settings::{ACTIVITIES, ACTIVITY_ARN, POLL_MODE, RELEASE_ARN, per_activity};
use super::{PollMode, Settings};
use crate::model::{Arn, Resource};

/// What a Rust program has set for one activity.
#[derive(Clone, Debug, Default)]
pub(crate) struct Override {
    /// A name or an ARN.
    pub(crate) activity: String,
    /// Adds the activity if the variables don't list it.
    pub(crate) arn: Option<String>,
    pub(crate) settings: Settings,
}

pub(super) fn read(reader: &mut Reader, overrides: &[Override]) -> Vec<Entry> {
    let mut entries = match reader.optional(&ACTIVITIES) {
        None => from_arns(reader),
        Some(_) if reader.is_set(&ACTIVITY_ARN) => {
            reader.reject(
                &ACTIVITY_ARN,
                format!("{ACTIVITIES} is also set, and the two can't be used together; unset one of them"),
            );
            Vec::new()
        }
        Some(list) => from_list(reader, &list),
    };
    for given in overrides {
        apply(reader, given, &mut entries);
    }
    let lack_a_machine = entries.iter().filter(|entry| entry.release_machine().is_none()).count();
    if lack_a_machine > 1 && reader.is_set(&RELEASE_ARN) {
        reader.reject(
            &RELEASE_ARN,
            "a release state machine serves only one activity; give each activity its own \"release_arn\"",
        );
    }
    make_names_unique(reader, &mut entries);
    entries
}

/// `WORKER_ACTIVITY_ARN`, with the release machines in the same order.
fn from_arns(reader: &mut Reader) -> Vec<Entry> {
    let mut entries = Vec::from_iter(reader.arns(&ACTIVITY_ARN, Resource::Activity).into_iter().map(Entry::new));
    let wanted = reader.list(&ACTIVITY_ARN).len();
    let given = reader.list(&RELEASE_ARN).len();
    if wanted == 0 || given == 0 {
        return entries;
    }
    let releases = matches!(reader.optional(&POLL_MODE), None | Some(PollMode::Release));
    if releases && given != wanted {
        let fix = format!(
            "release mode needs one release state machine for each activity, in the same order ({wanted} wanted, \
             {given} given); list them, or set {POLL_MODE}=wait"
        );
        reader.reject(&RELEASE_ARN, fix);
    }
    for (machine, entry) in reader.arns(&RELEASE_ARN, Resource::StateMachine).into_iter().zip(&mut entries) {
        entry.settings.insert(RELEASE_ARN.to_string(), machine.to_string());
    }
    reader.forget(&RELEASE_ARN);
    entries
}

fn from_list(reader: &mut Reader, list: &str) -> Vec<Entry> {
    let example =
        format!(r#"write a JSON list like [{{"arn": "{}", "concurrency": 3}}]"#, Resource::Activity.pattern());
    let items: Vec<Fields> = match serde_json::from_str(list.trim_start_matches('\u{feff}')) {
        Ok(items) => items,
        Err(error) => {
            reader.report(format!("{ACTIVITIES} can't be read ({error}): {example}"));
            return Vec::new();
        }
    };
    if items.is_empty() {
        reader.reject(&ACTIVITIES, format!("it lists no activity; {example}"));
    }
    items.into_iter().zip(1..).filter_map(|(fields, number)| from_fields(reader, fields, number)).collect()
}

fn from_fields(reader: &mut Reader, fields: Fields, number: usize) -> Option<Entry> {
    let written_arn = fields.text("arn");
    let arn = written_arn.as_ref().and_then(|arn| Arn::parse(arn, Resource::Activity));
    let name = fields.text("name").or_else(|| Some(arn.as_ref()?.name().to_owned()));
    let label = match &name {
        Some(name) => format!("{ACTIVITIES} entry {number} ({name:?})"),
        None => format!("{ACTIVITIES} entry {number}"),
    };
    let settings = own_settings(reader, &fields, &label);
    if arn.is_none() {
        let written = written_arn.map_or("not set".to_owned(), |arn| format!("{arn:?}"));
        reader.report(format!("{label}: \"arn\" is {written}: set it to {}", Resource::Activity.pattern()));
    }
    Some(Entry { arn: arn?, name: name?, label, settings })
}

/// An entry's keys, as the variables that they stand for.
fn own_settings(reader: &mut Reader, Fields(fields): &Fields, label: &str) -> Settings {
    let mut settings = Settings::new();
    for (index, (key, value)) in fields.iter().enumerate() {
        if fields[..index].iter().any(|(earlier, _)| earlier == key) {
            reader.report(format!("{label} has {key:?} twice: keep one"));
            continue;
        }
        let setting = per_activity().find(|setting| setting.key() == *key);
        if setting.is_none() && key != "arn" && key != "name" {
            let keys = Vec::from_iter(per_activity().map(|setting| setting.key())).join(", ");
            reader.report(format!("{label} has the unknown key {key:?}: the keys are arn, name, {keys}"));
            continue;
        }
        let Some(text) = as_text(value, setting.is_some_and(|setting| setting.is_list)) else {
            reader.report(format!("{label}: {key:?} is {value}: use text or a number"));
            continue;
        };
        if let Some(setting) = setting
            && !text.is_empty()
        {
            settings.insert(setting.variable.to_owned(), text);
        }
    }
    settings
}

/// A value as its variable would hold it, if one could. Empty text means unset.
pub(super) fn as_text(value: &Value, takes_list: bool) -> Option<String> {
    match value {
        Value::Null => Some(String::new()),
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Array(items) if takes_list => {
            let names: Option<Vec<&str>> = items.iter().map(Value::as_str).collect();
            Some(names?.join(","))
        }
        Value::Array(_) | Value::Object(_) => None,
    }
}

fn apply(reader: &mut Reader, given: &Override, entries: &mut Vec<Entry>) {
    if let Some(text) = &given.arn {
        let Some(arn) = Arn::parse(text.trim(), Resource::Activity) else {
            let form = Resource::Activity.pattern();
            return reader.report(format!("the ARN of activity {:?} is {text:?}: write it as {form}", given.activity));
        };
        let index = entries.iter().position(|entry| entry.arn == arn).unwrap_or_else(|| {
            entries.push(Entry::new(arn.clone()));
            entries.len() - 1
        });
        if !arn.is_called(&given.activity) {
            entries[index].name.clone_from(&given.activity);
        }
    }
    let set = || given.settings.iter().filter(|(_, value)| !value.trim().is_empty());
    for entry in entries.iter_mut().filter(|entry| entry.name == given.activity || entry.arn.is_called(&given.activity))
    {
        entry.settings.extend(set().map(|(name, value)| (name.clone(), value.clone())));
    }
}

/// Activities of two regions may have one name. Those go by their ARNs.
fn make_names_unique(reader: &mut Reader, entries: &mut [Entry]) {
    for later in 1..entries.len() {
        let (earlier, [entry, ..]) = entries.split_at_mut(later) else { return };
        let release = entry.release_machine();
        if earlier.iter().any(|other| other.arn == entry.arn) {
            reader.report(format!("{} repeats {}: list it only once", entry.label, entry.arn));
        } else if release.is_some() && earlier.iter().any(|other| other.release_machine() == release) {
            reader.report(format!(
                "{} repeats a \"release_arn\": give each activity its own release state machine",
                entry.label
            ));
        } else if earlier.iter().any(|other| other.name == entry.name) {
            if entry.name != entry.arn.name() {
                reader.report(format!("{} repeats the name {:?}: give it a different name", entry.label, entry.name));
            }
            entry.name = entry.arn.to_string();
        }
    }
}

/// An object's fields as they were written, since a map would hide a repeated key. Names are in lower case.
pub(super) struct Fields<V = Value>(pub(super) Vec<(String, V)>);

impl Fields {
    fn text(&self, key: &str) -> Option<String> {
        let (_, value) = self.0.iter().find(|(name, _)| name == key)?;
        as_text(value, false).filter(|text| !text.is_empty())
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Fields<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, V: Deserialize<'de>> Visitor<'de> for Fields<V> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<String, V>()? {
            self.0.push((name.trim().to_ascii_lowercase(), value));
        }
        Ok(self)
    }
}
