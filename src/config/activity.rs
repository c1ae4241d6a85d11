//! One activity's settings.

use std::collections::BTreeMap;
use std::time::Duration;

use super::PollMode;
use super::entries::Entry;
use super::names::*;
use super::reader::Reader;
use crate::model::{Arn, Bucket};

/// Step Functions allows this many open polls on one activity.
const MAX_OPEN_POLLS: usize = 1_000;
const MAX_SLOTS: usize = 100_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ActivitySpec {
    pub(crate) arn: Arn,
    /// What handlers, logs and the summary call it. No two activities share one.
    pub(crate) name: String,
    /// Always there in release mode.
    pub(crate) release_machine: Option<Arn>,
    pub(crate) poll_mode: PollMode,
    pub(crate) poll_time: Duration,
    pub(crate) concurrency: usize,
    pub(crate) min_pollers: usize,
    pub(crate) max_pollers: usize,
    pub(crate) tasks_per_second: Option<f64>,
    pub(crate) task_time: Duration,
    /// If not, a function's timeout takes its place.
    pub(crate) is_task_time_set: bool,
    pub(crate) heartbeat: Option<Duration>,
    pub(crate) log_key: Option<String>,
    pub(crate) breaker_failures: Option<u32>,
    pub(crate) breaker_ignore: Vec<String>,
    pub(crate) passes_token: bool,
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) batch: Option<Batch>,
    pub(crate) payload_bucket: Option<Bucket>,
    pub(crate) trace_key: Option<String>,
    pub(crate) program: Option<Program>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Batch {
    pub(crate) size: usize,
    /// From a batch's first task to its call, unless it is full sooner.
    pub(crate) wait: Duration,
}

/// A handler that a setting names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Program {
    pub(crate) variable: &'static str,
    pub(crate) value: String,
    /// Whether it was given for this activity alone.
    pub(crate) is_own: bool,
    /// Where it was set and to what, for messages.
    pub(crate) origin: String,
}

impl ActivitySpec {
    pub(super) fn read(reader: &mut Reader, entry: Entry) -> Self {
        let (arn, name) = (entry.arn.clone(), entry.name.clone());
        reader.with_entry(entry, |reader| {
            let release_machine = reader.arn(RELEASE_ARN, "give each activity one machine, as its own \"release_arn\"");
            let spec = Self { arn, name, release_machine, ..Self::from_variables(reader) };
            if spec.poll_mode == PollMode::Release && reader.text(RELEASE_ARN).is_none() {
                let fix = format!(
                    "release mode needs a release machine for each activity; give one, or set {POLL_MODE}=wait"
                );
                reader.reject(RELEASE_ARN, fix);
            }
            spec
        })
    }

    /// Everything but the ARNs and the name.
    pub(super) fn from_variables(reader: &mut Reader) -> Self {
        let min_pollers = reader.count(MIN_POLLERS, MAX_OPEN_POLLS).unwrap_or(1);
        let max_pollers = reader.count(MAX_POLLERS, MAX_OPEN_POLLS).unwrap_or(min_pollers.max(16));
        if max_pollers < min_pollers {
            reader.reject(MAX_POLLERS, format!("raise it to {MIN_POLLERS} ({min_pollers}), or unset it"));
        }
        let concurrency = reader.count(CONCURRENCY, MAX_SLOTS).unwrap_or(64);
        Self {
            arn: Arn::default(),
            name: String::new(),
            release_machine: None,
            poll_mode: poll_mode(reader),
            poll_time: reader.seconds(POLL_SECONDS, 0.01).unwrap_or(Duration::from_secs(5)),
            concurrency,
            min_pollers,
            max_pollers,
            tasks_per_second: reader.number(TASKS_PER_SECOND, "no value for no limit, or a number", 0.0001..=100_000.0),
            task_time: reader.seconds(TASK_SECONDS, 0.01).unwrap_or(Duration::from_secs(30)),
            is_task_time_set: reader.text(TASK_SECONDS).is_some(),
            heartbeat: heartbeat(reader),
            log_key: pointer(reader, LOG_KEY),
            breaker_failures: reader
                .number(BREAKER_FAILURES, "a whole number (0 is off)", 0..=1_000_000)
                .filter(|n| *n > 0),
            breaker_ignore: error_names(reader),
            passes_token: reader.flag(PASS_TOKEN).unwrap_or(false),
            environment: environment(reader),
            batch: batch(reader, concurrency),
            payload_bucket: bucket(reader),
            trace_key: pointer(reader, TRACE_KEY),
            program: program(reader),
        }
    }

    /// The most that a process may answer.
    #[cfg(feature = "commands")]
    pub(crate) fn max_output_bytes(&self) -> usize {
        match (&self.payload_bucket, self.batch) {
            (Some(_), _) => crate::model::MAX_STORED_BYTES,
            (None, Some(_)) => crate::model::MAX_BATCH_BYTES,
            (None, None) => crate::model::MAX_PAYLOAD_BYTES,
        }
    }

    /// Whether a task waits for its batch or its payload before the rate can give it a start.
    pub(crate) fn books_late(&self) -> bool {
        self.batch.is_some() || self.payload_bucket.is_some()
    }

    pub(crate) fn is_called(&self, name_or_arn: &str) -> bool {
        self.name == name_or_arn || self.arn.is_called(name_or_arn)
    }
}

fn poll_mode(reader: &mut Reader) -> PollMode {
    match reader.text(POLL_MODE).as_deref().map(PollMode::parse) {
        None if reader.text(RELEASE_ARN).is_some() => PollMode::Release,
        None => PollMode::Wait,
        Some(mode) => mode.unwrap_or_else(|| {
            reader.reject(POLL_MODE, "use release, wait or hang-up");
            PollMode::Wait
        }),
    }
}

fn heartbeat(reader: &mut Reader) -> Option<Duration> {
    let off = reader.text(HEARTBEAT_SECONDS).is_some_and(|text| text.parse() == Ok(0.0));
    (!off).then(|| reader.seconds(HEARTBEAT_SECONDS, 0.01).unwrap_or(Duration::from_secs(10)))
}

/// An error's name may hold spaces, so only commas and line ends part these.
fn error_names(reader: &mut Reader) -> Vec<String> {
    let list = reader.text(BREAKER_IGNORE).unwrap_or_default();
    list.split([',', '\n']).map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

/// A template's parameter can't hold a map, so it passes a handler's variables as JSON.
fn environment(reader: &mut Reader) -> BTreeMap<String, String> {
    let is_usable =
        |(name, value): (&String, &String)| !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
    let Some(text) = reader.text(ENVIRONMENT) else { return BTreeMap::new() };
    let variables = serde_json::from_str::<BTreeMap<_, _>>(&text).ok().filter(|all| all.iter().all(is_usable));
    if variables.is_none() {
        // The value may hold a secret, so it is not quoted.
        reader.report(format!(
            r#"{ENVIRONMENT} can't be read: write a JSON object of strings, like {{"TABLE": "orders"}}"#
        ));
    }
    variables.unwrap_or_default()
}

/// A size of 0 turns a batch off for one activity.
fn batch(reader: &mut Reader, concurrency: usize) -> Option<Batch> {
    let wait = reader.seconds(BATCH_SECONDS, 0.0).unwrap_or(Duration::from_secs(1));
    let size = reader.number(BATCH_SIZE, "a whole number (0 is off)", 0..=10_000).filter(|size| *size > 0)?;
    if size > concurrency {
        reader.reject(
            BATCH_SIZE,
            format!("concurrency counts tasks, and is {concurrency}; raise {CONCURRENCY} to {size} or more"),
        );
    }
    if reader.flag(PASS_TOKEN) == Some(true) {
        reader.reject(PASS_TOKEN, format!("a batch has no single token; unset it, or unset {BATCH_SIZE}"));
    }
    Some(Batch { size, wait })
}

fn bucket(reader: &mut Reader) -> Option<Bucket> {
    let bucket = Bucket::parse(&reader.text(PAYLOAD_BUCKET)?);
    if bucket.is_none() {
        reader.reject(PAYLOAD_BUCKET, Bucket::FORM);
    }
    bucket
}

fn pointer(reader: &mut Reader, variable: &'static str) -> Option<String> {
    let pointer = reader.text(variable)?;
    if !pointer.starts_with('/') {
        reader.reject(variable, "write a JSON pointer, which starts with a slash, like /order/id");
    }
    Some(pointer)
}

/// An entry that names a handler takes no other from the variables.
fn program(reader: &mut Reader) -> Option<Program> {
    const VARIABLES: [&str; 3] = [COMMAND, FUNCTION, RUNTIME];
    let is_own = VARIABLES.iter().any(|variable| reader.is_own(variable));
    let mut set = VARIABLES.to_vec();
    set.retain(|variable| reader.is_own(variable) == is_own && reader.text(variable).is_some());
    if let [first, second, ..] = set[..] {
        let other = reader.origin(first);
        reader.reject(second, format!("an activity has one handler, and {other}; unset one of them"));
    }
    let variable = *set.first()?;
    Some(Program { variable, value: reader.text(variable)?, is_own, origin: reader.origin(variable) })
}
