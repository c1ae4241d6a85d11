//! A state machine's definition, from a file or from Step Functions.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use crate::model::{Arn, Resource};
use crate::service::aws::Aws;
use crate::service::{Sdk, retry};

type Read<T> = Result<T, Box<dyn std::error::Error>>;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Machine {
    pub(crate) definition: Value,
    /// A file has none.
    pub(crate) arn: Option<Arn>,
    pub(crate) is_express: bool,
}

pub(crate) async fn load(
    source: &str,
    text: impl Fn(&Path) -> Read<String>,
    values: &[(String, String)],
) -> Read<Machine> {
    let machine = if source.starts_with("arn:") {
        describe(source).await?
    } else {
        read(Path::new(source), text(Path::new(source))?, values)?
    };
    if !machine.definition["States"].is_object() {
        return Err("it has no \"States\" object at the top, so it is no state machine's definition".into());
    }
    Ok(machine)
}

async fn describe(source: &str) -> Read<Machine> {
    let form = Resource::StateMachine.pattern();
    let arn =
        Arn::parse(source, Resource::StateMachine).ok_or(format!("it is not {form}, with no version or alias"))?;
    let service = Aws::new(Sdk::load(arn.region()).await);
    let (action, end) = ("states:DescribeStateMachine", Instant::now() + TIMEOUT);
    let described = retry(action, || Some(end), || service.describe(&arn)).await;
    let (definition, is_express) =
        described.map_err(|gave_up| format!("{action} failed: {}. {}", gave_up.error, gave_up.error.advice(action)))?;
    Ok(Machine { definition: serde_json::from_str(&definition)?, arn: Some(arn), is_express })
}

fn read(path: &Path, text: String, values: &[(String, String)]) -> Read<Machine> {
    let substitute = |text: String, (name, value): &(String, String)| text.replace(&format!("${{{name}}}"), value);
    let text = values.iter().fold(text, substitute);
    let definition =
        if path.extension().is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml")) {
            yaml_serde::from_str(&text).map_err(|error| format!("it is not plain YAML: {error}"))?
        } else {
            serde_json::from_str(&quote_substitutions(&text))
                .map_err(|error| format!("it is not JSON: {error}. A YAML file's name must end in .yaml or .yml"))?
        };
    Ok(Machine { definition, arn: None, is_express: false })
}

/// Makes a string of each `${…}` that stands for a number or another bare value.
fn quote_substitutions(mut text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    while let Some(next) = text.chars().next() {
        let mut taken = next.len_utf8();
        if !in_string && text.starts_with("${") {
            taken = text.find('}').map_or(text.len(), |end| end + 1);
            json.push_str(&Value::from(&text[..taken]).to_string());
        } else {
            in_string ^= next == '"' && !escaped;
            escaped = next == '\\' && !escaped;
            json.push(next);
        }
        text = &text[taken..];
    }
    json
}
