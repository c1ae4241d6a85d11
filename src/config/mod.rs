//! The worker's settings, checked together.

mod reader;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::model::{Arn, Error, ErrorKind, Resource};
use reader::Reader;

pub(crate) const ACTIVITY_ARN: &str = "WORKER_ACTIVITY_ARN";
pub(crate) const CONCURRENCY: &str = "WORKER_CONCURRENCY";
pub(crate) const MIN_POLLERS: &str = "WORKER_MIN_POLLERS";
pub(crate) const MAX_POLLERS: &str = "WORKER_MAX_POLLERS";
pub(crate) const POLL_MODE: &str = "WORKER_POLL_MODE";
pub(crate) const POLL_SECONDS: &str = "WORKER_POLL_SECONDS";
pub(crate) const RELEASE_ARN: &str = "WORKER_RELEASE_ARN";
pub(crate) const TASK_SECONDS: &str = "WORKER_TASK_SECONDS";
pub(crate) const RESERVE_SECONDS: &str = "WORKER_RESERVE_SECONDS";
pub(crate) const HEARTBEAT_SECONDS: &str = "WORKER_HEARTBEAT_SECONDS";
pub(crate) const NAME: &str = "WORKER_NAME";
pub(crate) const TASKS_PER_SECOND: &str = "WORKER_TASKS_PER_SECOND";
pub(crate) const COMMAND: &str = "WORKER_COMMAND";
pub(crate) const WATCH_ARNS: &str = "WORKER_WATCH_ARNS";
pub(crate) const WAKE_GATE_ARN: &str = "WORKER_WAKE_GATE_ARN";
pub(crate) const METRICS_NAMESPACE: &str = "WORKER_METRICS_NAMESPACE";

/// Step Functions allows this many open polls on one activity.
const MAX_OPEN_POLLS: usize = 1_000;
const MAX_SLOTS: usize = 100_000;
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
    pub(crate) activities: Vec<Arn>,
    /// In release mode, one for each activity.
    pub(crate) release_machines: Vec<Arn>,
    pub(crate) concurrency: usize,
    pub(crate) min_pollers: usize,
    pub(crate) max_pollers: usize,
    pub(crate) poll_mode: PollMode,
    pub(crate) poll_time: Duration,
    pub(crate) task_time: Duration,
    pub(crate) reserve: Duration,
    pub(crate) heartbeat: Option<Duration>,
    pub(crate) name: Option<String>,
    pub(crate) tasks_per_second: Option<f64>,
    pub(crate) command: Option<String>,
    pub(crate) watched: Vec<Arn>,
    pub(crate) wake_gate: Option<Arn>,
    pub(crate) metrics_namespace: Option<String>,
    pub(crate) warnings: Vec<String>,
}

impl Config {
    /// Reads every setting, and returns what is wrong with them beside the result.
    pub(crate) fn read(settings: &Settings) -> (Self, Vec<String>) {
        let mut reader = Reader::new(settings);
        if reader.text(ACTIVITY_ARN).is_none() {
            reader.reject(ACTIVITY_ARN, format!("set it to {}", Resource::Activity.pattern()));
        }
        Self::read_from(reader)
    }

    /// The same, for a use that needs no activity.
    #[cfg(feature = "cli")]
    pub(crate) fn read_partial(settings: &Settings) -> (Self, Vec<String>) {
        Self::read_from(Reader::new(settings))
    }

    fn read_from(mut reader: Reader) -> (Self, Vec<String>) {
        let activities = reader.arns(ACTIVITY_ARN, Resource::Activity);
        let release_machines = reader.arns(RELEASE_ARN, Resource::StateMachine);
        let poll_mode = poll_mode(&mut reader);
        let (wanted, given) = (reader.list(ACTIVITY_ARN).len(), reader.list(RELEASE_ARN).len());
        if poll_mode == PollMode::Release && given != wanted.max(1) {
            let fix = format!(
                "release mode needs one release machine for each activity, in the same order \
                 ({wanted} wanted, {given} given); list them, or set {POLL_MODE}=wait"
            );
            reader.reject(RELEASE_ARN, fix);
        }
        let min_pollers = reader.count(MIN_POLLERS, MAX_OPEN_POLLS).unwrap_or(1);
        let max_pollers = reader.count(MAX_POLLERS, MAX_OPEN_POLLS).unwrap_or(min_pollers.max(16));
        if max_pollers < min_pollers {
            reader.reject(MAX_POLLERS, format!("raise it to {MIN_POLLERS} ({min_pollers}), or unset it"));
        }
        let mut config = Self {
            activities,
            release_machines,
            concurrency: reader.count(CONCURRENCY, MAX_SLOTS).unwrap_or(64),
            min_pollers,
            max_pollers,
            poll_mode,
            poll_time: reader.seconds(POLL_SECONDS, 0.01, 5),
            task_time: reader.seconds(TASK_SECONDS, 0.01, 30),
            reserve: reader.seconds(RESERVE_SECONDS, 1.0, 5),
            heartbeat: heartbeat(&mut reader),
            name: reader.text(NAME).map(str::to_owned),
            tasks_per_second: reader.number(TASKS_PER_SECOND, "no value for no limit, or a number", 0.0001..=100_000.0),
            command: reader.text(COMMAND).map(str::to_owned),
            watched: reader.arns(WATCH_ARNS, Resource::StateMachine),
            wake_gate: wake_gate(&mut reader),
            metrics_namespace: metrics_namespace(&mut reader),
            warnings: Vec::new(),
        };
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
        if poll_mode == PollMode::HangUp {
            config.warnings.push(format!(
                "{POLL_MODE}=hang-up can strand tasks: Step Functions may give one to a poll that \
                 the worker has closed. Use release or wait to lose none"
            ));
        }
        (config, reader.into_problems())
    }

    /// Every region that the worker calls.
    pub(crate) fn regions(&self) -> impl Iterator<Item = &str> {
        self.activities.iter().chain(self.own_machines()).chain(&self.watched).map(Arn::region)
    }

    /// The machines that the worker starts.
    pub(crate) fn own_machines(&self) -> impl Iterator<Item = &Arn> {
        self.release_machines.iter().chain(&self.wake_gate)
    }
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

fn poll_mode(reader: &mut Reader) -> PollMode {
    let written = reader.text(POLL_MODE).map(|mode| mode.to_lowercase().replace(['-', '_', ' '], ""));
    match written.as_deref() {
        None if reader.text(RELEASE_ARN).is_some() => PollMode::Release,
        Some("release") => PollMode::Release,
        None | Some("wait") => PollMode::Wait,
        Some("hangup") => PollMode::HangUp,
        Some(_) => {
            reader.reject(POLL_MODE, "use release, wait or hang-up");
            PollMode::Wait
        }
    }
}

fn heartbeat(reader: &mut Reader) -> Option<Duration> {
    let off = reader.text(HEARTBEAT_SECONDS).is_some_and(|text| text.parse() == Ok(0.0));
    (!off).then(|| reader.seconds(HEARTBEAT_SECONDS, 0.01, 10))
}

fn wake_gate(reader: &mut Reader) -> Option<Arn> {
    let mut machines = reader.arns(WAKE_GATE_ARN, Resource::StateMachine);
    if machines.len() > 1 {
        reader.reject(WAKE_GATE_ARN, "give one machine; it serves all activities");
    }
    machines.pop()
}

fn metrics_namespace(reader: &mut Reader) -> Option<String> {
    let name = reader.text(METRICS_NAMESPACE).unwrap_or("SfnActivityWorker");
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-_/#: ".contains(c);
    if name.len() > 255 || name.starts_with("AWS/") || !name.chars().all(is_allowed) {
        let fix = "use off, or up to 255 letters, digits, spaces and .-_/#: that don't start with AWS/";
        reader.reject(METRICS_NAMESPACE, fix);
    }
    (!name.eq_ignore_ascii_case("off")).then(|| name.to_owned())
}
