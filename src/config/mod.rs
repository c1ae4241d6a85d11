//! The worker's settings, checked together.

mod activity;
mod entries;
pub(crate) mod names;
mod reader;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::model::{Arn, Error, ErrorKind, Resource};
pub(crate) use activity::{ActivitySpec, Batch, Program};
pub(crate) use entries::Override;
use names::*;
use reader::Reader;

/// Each costs a ListExecutions a minute, of the account's 120 in the smaller regions.
const MAX_WATCHED: usize = 30;

/// Settings as they were written, by variable name. The builder and the environment both fill it.
pub(crate) type Settings = BTreeMap<String, String>;

/// How the polls that are still open end when a drain stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PollMode {
    /// Each poll is sent a no-op task through the release machine. Short, and strands no task.
    Release,
    /// Each poll is left to the service, which ends it within 60 seconds. Strands no task.
    Wait,
    /// The worker closes the connection. The service may still give that poll a task, which is
    /// then **stranded** until its state times out.
    HangUp,
}

impl PollMode {
    fn parse(text: &str) -> Option<Self> {
        match text.to_lowercase().replace(['-', '_', ' '], "").as_str() {
            "release" => Some(Self::Release),
            "wait" => Some(Self::Wait),
            "hangup" => Some(Self::HangUp),
            _ => None,
        }
    }
}

impl fmt::Display for PollMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Release => "release",
            Self::Wait => "wait",
            Self::HangUp => "hang-up",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub(crate) activities: Vec<ActivitySpec>,
    pub(crate) reserve: Duration,
    pub(crate) name: Option<String>,
    /// Whether the binary may answer with `echo`. Unset, it may, and warns.
    pub(crate) echo: Option<bool>,
    pub(crate) table: Option<String>,
    pub(crate) watched: Vec<Arn>,
    pub(crate) wake_gate: Option<Arn>,
    pub(crate) metrics_namespace: Option<String>,
    pub(crate) warnings: Vec<String>,
}

impl Config {
    /// Reads every setting, and returns what is wrong with them beside the result. It lists no
    /// activity if the settings name none.
    pub(crate) fn read(settings: &Settings, overrides: &[Override]) -> (Self, Vec<String>) {
        let mut reader = Reader::new(settings);
        let entries = entries::read(&mut reader, overrides);
        let mut config = Self {
            activities: entries.into_iter().map(|entry| ActivitySpec::read(&mut reader, entry)).collect(),
            reserve: reader.seconds(RESERVE_SECONDS, 1.0).unwrap_or(Duration::from_secs(5)),
            name: reader.text(NAME),
            echo: reader.flag(ECHO),
            table: table(&mut reader),
            watched: reader.arns(WATCH_ARNS, Resource::StateMachine),
            wake_gate: reader.arn(WAKE_GATE_ARN, "give one machine; it serves all activities"),
            metrics_namespace: metrics_namespace(&mut reader),
            warnings: Vec::new(),
        };
        if config.activities.is_empty() {
            // So that one run shows every problem.
            ActivitySpec::from_variables(&mut reader);
        }
        if config.watched.len() > MAX_WATCHED {
            let fix = format!(
                "list at most {MAX_WATCHED}, as ListExecutions has a small quota, or unset it to poll at every tick"
            );
            reader.reject(WATCH_ARNS, fix);
        }
        if let Some(own) = config.own_machines().find(|own| config.watched.contains(own)) {
            reader.reject(WATCH_ARNS, format!("remove {own}: the worker starts that machine itself"));
        }
        config.warnings = reader.unknown_names();
        if config.activities.iter().any(|activity| activity.poll_mode == PollMode::HangUp) {
            config.warnings.push(format!(
                "{POLL_MODE}=hang-up can strand tasks: Step Functions may give one to a poll that \
                 the worker has closed. Use release or wait to lose none"
            ));
        }
        (config, reader.into_problems())
    }

    /// The machines that the worker starts.
    pub(crate) fn own_machines(&self) -> impl Iterator<Item = &Arn> {
        self.activities.iter().filter_map(|activity| activity.release_machine.as_ref()).chain(&self.wake_gate)
    }
}

/// What an activity gets that has no entry of its own.
#[cfg(feature = "stand-in")]
pub(crate) fn default_activity(settings: &Settings) -> ActivitySpec {
    ActivitySpec::from_variables(&mut Reader::new(settings))
}

/// The problem of settings that name no activity.
pub(crate) fn no_activity() -> String {
    format!("{ACTIVITY_ARN} is not set: set it to {}, or set {ACTIVITIES}", Resource::Activity.pattern())
}

pub(crate) fn from_env() -> Settings {
    std::env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
        .filter(|(name, _)| name.to_ascii_uppercase().starts_with("WORKER_"))
        .collect()
}

pub(crate) fn refuse(problems: &[String]) -> Result<(), Error> {
    if problems.is_empty() {
        return Ok(());
    }
    let message = format!("invalid settings:\n  - {}", problems.join("\n  - "));
    Err(Error::new(ErrorKind::InvalidSettings, message))
}

fn table(reader: &mut Reader) -> Option<String> {
    let table = reader.text(TABLE)?;
    let name = table.strip_prefix("arn:").and_then(|arn| arn.split_once(":table/")).map_or(&*table, |(_, name)| name);
    if !(3..=255).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)) {
        reader.reject(TABLE, "give a DynamoDB table's name (3 to 255 letters, digits and _.-) or its ARN");
    }
    Some(table)
}

fn metrics_namespace(reader: &mut Reader) -> Option<String> {
    let name = reader.text(METRICS_NAMESPACE).unwrap_or_else(|| "SfnActivityWorker".to_owned());
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-_/#: ".contains(c);
    if name.len() > 255 || name.starts_with("AWS/") || !name.chars().all(is_allowed) {
        let fix = "use off, or up to 255 letters, digits, spaces and .-_/#: that don't start with AWS/";
        reader.reject(METRICS_NAMESPACE, fix);
    }
    (!name.eq_ignore_ascii_case("off")).then_some(name)
}
