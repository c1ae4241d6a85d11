//! Settings that are too long for a function's 4 KB of variables.
//!
//! They lie in the definition of a state machine that never runs: the `Result` of its state `Settings` is an object
//! of variables. Any deployment tool can write one with references filled in, and it needs no further service.

use std::sync::Arc;
use std::time::Duration;

use aws_config::SdkConfig;
use serde_json::Value;

use crate::config::settings::SETTINGS_ARN;
use crate::config::{Settings, refuse};
use crate::model::{Arn, Error, Lifetime, Resource};
use crate::service::aws::Aws;
use crate::service::{Executions, GaveUp, Sdk, retry};
use crate::telemetry::inside_lambda;

const PATIENCE: Duration = Duration::from_secs(10);
/// A burst of wake-ups starts many processes at once, and the quota lets 200 read and then 20 a second. Lambda runs
/// an init that outlasts its 10 s again, within the invocation's timeout.
const PATIENCE_IN_LAMBDA: Duration = Duration::from_secs(120);

/// The settings with the machine's variables, if they name one. A variable that is set already stays.
pub(crate) async fn load(mut settings: Settings, sdk: Option<SdkConfig>) -> Result<Settings, Error> {
    let Some(written) = named_in(&settings) else { return Ok(settings) };
    match read(&written, sdk.map(Sdk::given)).await {
        Ok(stored) => {
            settings.retain(|_, value| !value.trim().is_empty());
            for (name, value) in stored {
                settings.entry(name).or_insert(value);
            }
        }
        Err(fix) => refuse(&[format!("{SETTINGS_ARN} is {written:?}: {fix}")])?,
    }
    Ok(settings)
}

/// The same, for a caller that can't await. It may be on a runtime, so this takes a thread of its own.
pub(super) fn load_blocking(settings: Settings, sdk: Option<SdkConfig>) -> Result<Settings, Error> {
    if named_in(&settings).is_none() {
        return Ok(settings);
    }
    let loading = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(|error| Error::host("Tokio could not be started", error))?.block_on(load(settings, sdk))
    };
    std::thread::scope(|scope| scope.spawn(loading).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

fn named_in(settings: &Settings) -> Option<String> {
    let written = settings.get(SETTINGS_ARN.variable())?.trim();
    (!written.is_empty()).then(|| written.to_owned())
}

async fn read(written: &str, sdk: Option<Arc<Sdk>>) -> Result<Settings, String> {
    let machine = Arn::parse(written, Resource::StateMachine);
    let machine = machine.ok_or_else(|| format!("write it as {}", Resource::StateMachine.pattern()))?;
    let service = Aws::new(match sdk {
        Some(sdk) => sdk,
        None => Sdk::load(machine.region()).await,
    });
    let action = "states:DescribeStateMachine";
    let lifetime = Lifetime::from_now(Some(if inside_lambda() { PATIENCE_IN_LAMBDA } else { PATIENCE }));
    let described = retry(action, lifetime, || lifetime.deadline(), || service.describe_machine(&machine)).await;
    let described =
        described.map_err(|GaveUp { error, .. }| format!("{action} failed: {error}. {}", error.advice(action)))?;
    let definition: Value = serde_json::from_str(&described.definition).unwrap_or_default();
    let variables = definition["States"]["Settings"]["Result"].as_object();
    let variables =
        variables.ok_or("give that state machine a Pass state named Settings, with the variables as its Result")?;
    let as_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Ok(variables.iter().map(|(name, value)| (name.clone(), as_text(value))).collect())
}
