//! A serverless.yml with the serverless-step-functions plugin, and the files that it includes.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::Reader;
use super::cloudformation::{Names, activity_arn, entries, other_arn};

/// Stops the recursion if a file includes itself.
const MAX_FILE_DEPTH: usize = 5;

pub(super) struct Service<'a> {
    /// Its resources, as one CloudFormation template.
    pub(super) template: Value,
    pub(super) names: Names<'a>,
    /// The plugin's state machines, by name.
    pub(super) machines: Map<String, Value>,
}

pub(super) fn read<'a>(file: &Value, folder: &Path, reader: &'a Reader<'a>) -> Result<Service<'a>, String> {
    let plugin = included(&file["stepFunctions"], folder, reader)?;
    let templates = parts(&file["resources"], folder, reader)?;
    let section = |name| merged(templates.iter().map(|template| &template[name]), folder, reader);
    let template = json!({"Parameters": section("Parameters")?, "Resources": section("Resources")?});
    let mut names = Names::of(reader, &template, BTreeMap::new());
    for (name, _) in entries(&file["functions"]) {
        names.values.extend([name.clone(), logical_id(name, "LambdaFunction")].map(|id| (id, other_arn(name))));
    }
    for name in plugin["activities"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        names.values.insert(logical_id(name, "StepFunctionsActivity"), activity_arn(name));
    }
    Ok(Service { template, names, machines: merged([&plugin["stateMachines"]], folder, reader)? })
}

/// A section may be a list of parts, each written in place or included from a file.
fn parts(section: &Value, folder: &Path, reader: &Reader) -> Result<Vec<Value>, String> {
    match included(section, folder, reader)? {
        Value::Array(parts) => parts.iter().map(|part| included(part, folder, reader)).collect(),
        whole => Ok(vec![whole]),
    }
}

/// The entries of all these sections' parts. Each entry may be included from a file too.
fn merged<'a>(
    sections: impl IntoIterator<Item = &'a Value>,
    folder: &Path,
    reader: &Reader,
) -> Result<Map<String, Value>, String> {
    let mut all = Map::new();
    for section in sections {
        for (name, entry) in parts(section, folder, reader)?.iter().flat_map(entries) {
            all.insert(name.clone(), included(entry, folder, reader)?);
        }
    }
    Ok(all)
}

/// The value, or what it includes with `${file(PATH)}` or `${file(PATH):KEY}`.
pub(super) fn included(value: &Value, folder: &Path, reader: &Reader) -> Result<Value, String> {
    let Some(text) = value.as_str() else { return Ok(value.clone()) };
    let parts = text.strip_prefix("${file(").and_then(|rest| rest.strip_suffix('}')?.split_once(')'));
    let (path, keys) = parts.ok_or_else(|| {
        format!("only the Serverless Framework can resolve {text:?}. Check the output of `serverless print` instead")
    })?;
    let file = reader.read(&folder.join(path.trim_matches(['\'', '"'])), &|_| Ok(None))?;
    Ok(keys.split([':', '.']).filter(|key| !key.is_empty()).fold(&file, |value, key| &value[key]).clone())
}

/// A definition with its included files filled in at any depth. What only Serverless can resolve stays as it is.
pub(super) fn with_files(mut definition: Value, folder: &Path, reader: &Reader) -> Value {
    include_files(&mut definition, folder, reader, MAX_FILE_DEPTH);
    definition
}

fn include_files(value: &mut Value, folder: &Path, reader: &Reader, files_left: usize) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|inner| include_files(inner, folder, reader, files_left)),
        Value::Array(items) => items.iter_mut().for_each(|inner| include_files(inner, folder, reader, files_left)),
        Value::String(text) if files_left > 0 && text.starts_with("${file(") => {
            if let Ok(content) = included(value, folder, reader) {
                *value = content;
                include_files(value, folder, reader, files_left - 1);
            }
        }
        _ => {}
    }
}

fn logical_id(name: &str, suffix: &str) -> String {
    let mut letters = name.chars();
    let capital = letters.next().unwrap_or_default().to_ascii_uppercase();
    format!("{capital}{}{suffix}", letters.as_str().replace('-', "Dash").replace('_', "Underscore"))
}
