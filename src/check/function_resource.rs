//! Reads a Lambda function's timeout and `WORKER_*` variables from its resource in a template.

use std::time::Duration;

use serde_json::Value;

use super::cloudformation::{Names, entries, intrinsic};
use super::functions::Function;
use crate::config::{self, Settings};

pub(super) const FUNCTION_TYPES: [&str; 2] = ["AWS::Lambda::Function", "AWS::Serverless::Function"];

/// `globals` is what SAM gives every function of the template.
pub(super) fn read(name: &str, properties: &Value, globals: &Value, names: &Names) -> Result<Function, String> {
    let timeout = properties.get("Timeout").or(globals.get("Timeout"));
    // Lambda's default is 3 seconds.
    let timeout = timeout.map_or(Ok("3".to_owned()), |timeout| names.text(timeout))?;
    let written = [globals, properties].into_iter().flat_map(|it| entries(&it["Environment"]["Variables"]));
    let written = Vec::from_iter(written.filter(|(name, _)| name.starts_with("WORKER_")));
    let mut variables = Settings::new();
    for (name, value) in &written {
        // Give a placeholder ARN a real region and account, so that it parses as a setting.
        let text = variable(value, names)?.map(|text| text.replace(":REGION:ACCOUNT:", ":us-east-1:123456789012:"));
        variables.extend(text.map(|text| ((*name).clone(), text)));
    }
    Ok(Function {
        name: name.to_owned(),
        timeout: timeout.trim().parse().ok().map(Duration::from_secs),
        variables: config::is_of_a_worker(written.iter().map(|(name, _)| *name)).then_some(variables),
    })
}

/// A variable's value, if it is known. Conditions are not evaluated, because our own template uses them only to leave
/// out a parameter that was not given.
fn variable(value: &Value, names: &Names) -> Result<Option<String>, String> {
    let text = match intrinsic(value) {
        Some(("If", _)) => given_in(value, names).filter(|text| text != "auto"),
        _ => Some(names.text(value)?),
    };
    // A list of activities is worth reading though an ARN in it is not known.
    Ok(text.filter(|text| !text.contains("${") || text.trim_start().starts_with('[')))
}

fn given_in(value: &Value, names: &Names) -> Option<String> {
    match (intrinsic(value), value) {
        (Some(("Ref", name)), _) => names.given(name.as_str()?),
        (Some((_, argument)), _) => given_in(argument, names),
        (None, Value::Array(items)) => items.iter().find_map(|item| given_in(item, names)),
        _ => None,
    }
}
