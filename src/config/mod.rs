//! The worker's settings, checked together.

mod activity;
mod contract;
mod descriptors;
#[cfg(feature = "main")]
pub(crate) mod dispute;
mod echo;
mod entries;
mod entry;
mod kinds;
mod limits;
mod live;
mod named_limits;
mod near_miss;
mod policy;
mod poll_mode;
mod reader;
pub(crate) mod settings;

use std::time::Duration;

use crate::model::{Arn, Error, ErrorKind, Resource};
pub(crate) use activity::{ActivitySpec, Batch, Program, ProgramKind};
pub(crate) use contract::{Contract, Contracts};
pub(crate) use echo::Echo;
pub(crate) use entries::Override;
#[cfg(feature = "main")]
pub(crate) use kinds::BreakerSetting;
pub(crate) use limits::{LONGEST_WAIT_FOR_TURN, Limits};
pub(crate) use live::{LivePolicies, LivePolicy, Policies};
pub(crate) use named_limits::LimitSpec;
pub(crate) use near_miss::nearest;
pub(crate) use policy::{Policy, USUAL_BREAKER_FAILURES};
pub use poll_mode::PollMode;
use reader::Reader;
pub(crate) use settings::Settings;
use settings::*;

/// Each watched state machine costs one ListExecutions call a minute, and the smaller regions allow an account 120.
const MAX_WATCHED: usize = 30;
/// The most open jobs that one activity may have. Their index then takes about 45 KB, and each scheduled invocation
/// makes two calls for each job.
const MAX_OPEN_JOBS: usize = 1_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub(crate) activities: Vec<ActivitySpec>,
    /// The named limits that at least one activity uses.
    pub(crate) limits: Vec<LimitSpec>,
    pub(crate) reserve: Duration,
    pub(crate) name: Option<String>,
    pub(crate) echo: Echo,
    pub(crate) table: Option<String>,
    /// The user accepts that each invocation keeps the limits by itself.
    is_table_off: bool,
    pub(crate) watched: Vec<Arn>,
    /// The state machines whose definitions are read. These are the watched ones, except in the test kit, whose
    /// scheduled invocations always poll.
    pub(crate) read_machines: Vec<Arn>,
    pub(crate) metrics_namespace: Option<String>,
    pub(crate) warnings: Vec<String>,
    /// Limits that would limit nothing. A worker refuses these. An operator's command doesn't, since it may not see
    /// what a Rust program sets in its code.
    pub(crate) idle_limits: Vec<String>,
}

impl Config {
    /// Reads every setting, and returns what is wrong with them beside the result. It lists no
    /// activity if the settings name none.
    pub(crate) fn read(settings: &Settings, overrides: &[Override]) -> (Self, Vec<String>) {
        let mut reader = Reader::new(settings);
        let entries = entries::read(&mut reader, overrides);
        let watched = reader.arns(&WATCH_ARNS, Resource::StateMachine);
        let mut config = Self {
            activities: entries.into_iter().map(|entry| ActivitySpec::read(&mut reader, entry)).collect(),
            limits: named_limits::read(&mut reader),
            reserve: reader.value(&RESERVE_SECONDS),
            name: reader.optional(&NAME),
            echo: reader.value(&ECHO),
            table: reader.optional(&TABLE).flatten(),
            is_table_off: reader.optional(&TABLE) == Some(None),
            read_machines: watched.clone(),
            watched,
            metrics_namespace: reader.value(&METRICS_NAMESPACE),
            warnings: reader.unknown_names(),
            idle_limits: near_miss::mistyped_limits(settings),
        };
        if config.activities.is_empty() {
            // So that one run shows every problem.
            ActivitySpec::from_variables(&mut reader);
        }
        if config.watched.len() > MAX_WATCHED {
            let fix = format!(
                "list at most {MAX_WATCHED}, because ListExecutions has a small quota, or unset it to poll on every \
                 scheduled invocation"
            );
            reader.reject(&WATCH_ARNS, fix);
        }
        if let Some(own) = config.own_machines().find(|own| config.watched.contains(own)) {
            reader.reject(&WATCH_ARNS, format!("remove {own}: the worker starts that state machine itself"));
        }
        for activity in &config.activities {
            named_limits::check_activity(&mut reader, activity, &config.limits);
        }
        if let Err(problem) = config.require_countable_jobs() {
            reader.report(problem);
        }
        let is_unused = |limit: &mut LimitSpec| !config.activities.iter().any(|activity| limit.covers(activity));
        for LimitSpec { name, .. } in config.limits.extract_if(.., is_unused) {
            let fix = format!("set {LIMIT} to {name:?} for its activities, or remove it");
            config.idle_limits.push(format!("{LIMITS} has {name:?}, which no activity uses: {fix}"));
        }
        if config.activities.iter().any(|activity| activity.poll_mode == PollMode::HangUp) {
            config.warnings.push(format!(
                "{POLL_MODE}=hang-up can leave a task unanswered until its timeout, because Step Functions may give \
                 the task to a poll that the worker has closed. Use release or wait to avoid that"
            ));
        }
        (config, reader.into_problems())
    }

    /// The first worker's settings, with the activities and the watched state machines of all of them.
    #[cfg(feature = "main")]
    pub(crate) fn together<'a>(workers: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut workers = workers.into_iter();
        let mut all = workers.next().expect("there should be a worker").clone();
        for worker in workers {
            all.activities.extend_from_slice(&worker.activities);
            all.watched.extend_from_slice(&worker.watched);
        }
        all
    }

    /// Invocations overlap, so in Lambda only a table makes a limit hold.
    pub(crate) fn require_table_for_limits(&self) -> Result<(), String> {
        match self.activities.iter().find(|activity| activity.has_set_limit()) {
            Some(ActivitySpec { name, .. }) if self.table.is_none() && !self.is_table_off => Err(format!(
                "{name} has a limit and {TABLE} is not set, so invocations that overlap would each use the whole \
                 limit: set {TABLE} to a DynamoDB table with the string key `id`, or {TABLE}=off to accept that"
            )),
            _ => Ok(()),
        }
    }

    /// A limit on units needs `WORKER_UNITS_KEY`, because only a Rust handler has another way to report a task's units.
    pub(crate) fn require_units_key(&self, activity: &ActivitySpec) -> Result<(), String> {
        let shared = self.limits.iter().find(|limit| limit.covers(activity)).map(|limit| limit.limits);
        if activity.limits().or(shared.unwrap_or_default()).units_per_minute.is_none() || activity.units_key.is_some() {
            return Ok(());
        }
        let fix = format!(
            "set {UNITS_KEY} to the JSON pointer of the number of units in the handler's output, like \
             /usage/total_tokens"
        );
        Err(format!("{} has a limit on units: {fix}", activity.name))
    }

    /// Refuses a concurrency that would not hold over an activity's open jobs.
    pub(crate) fn require_countable_jobs(&self) -> Result<(), String> {
        for spec in self.activities.iter().filter(|spec| spec.has_jobs()) {
            let ActivitySpec { name, concurrency, .. } = spec;
            if *concurrency > MAX_OPEN_JOBS {
                return Err(format!(
                    "{CONCURRENCY} of {name} is {concurrency}, but an activity can have at most {MAX_OPEN_JOBS} open \
                     jobs: lower it to that or less"
                ));
            }
            if let Some(shared) = self.limits.iter().find(|it| it.covers(spec) && it.limits.concurrency.is_some()) {
                return Err(format!(
                    "the concurrency of the limit {} would not count the open jobs of {name}: give {name} a \
                     {CONCURRENCY} of its own, and share only a rate",
                    shared.name
                ));
            }
        }
        Ok(())
    }

    /// The release state machines, which the worker starts itself to end its polls.
    pub(crate) fn own_machines(&self) -> impl Iterator<Item = &Arn> {
        self.activities.iter().filter_map(|activity| activity.release_machine.as_ref())
    }
}

/// The settings of an activity that has no entry of its own in `WORKER_ACTIVITIES`.
#[cfg(feature = "stand-in")]
pub(crate) fn default_activity(settings: &Settings) -> ActivitySpec {
    ActivitySpec::from_variables(&mut Reader::new(settings))
}

/// Whether a function with these variables is a worker.
#[cfg(feature = "main")]
pub(crate) fn is_of_a_worker<'a>(mut names: impl Iterator<Item = &'a String>) -> bool {
    names.any(|name| [ACTIVITY_ARN, ACTIVITIES, SETTINGS_ARN].iter().any(|setting| setting.variable() == name))
}

/// The message for settings that name no activity.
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
