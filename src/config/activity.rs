//! One activity's settings.

use std::collections::BTreeMap;
use std::time::Duration;

use super::entry::Entry;
use super::kinds::{BreakerSetting, Text};
use super::reader::Reader;
use super::settings::*;
use super::{Limits, PollMode};
use crate::model::{Arn, Bucket, is_same_error};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ActivitySpec {
    pub(crate) arn: Arn,
    /// What handlers, logs and the summary call it. No two activities share one.
    pub(crate) name: String,
    /// Always set in release mode.
    pub(crate) release_machine: Option<Arn>,
    pub(crate) poll_mode: PollMode,
    pub(crate) poll_time: Duration,
    /// If it is set, the worker doesn't stay longer than that for running executions.
    pub(crate) is_poll_time_set: bool,
    pub(crate) concurrency: usize,
    pub(crate) min_pollers: usize,
    pub(crate) max_pollers: usize,
    pub(crate) tasks_per_second: Option<f64>,
    pub(crate) units_per_minute: Option<f64>,
    /// The numbers at these pointers add up to what a task has cost.
    pub(crate) units_key: Option<Vec<String>>,
    /// The named limit that it shares with others, and its weight there.
    pub(crate) limit: Option<String>,
    pub(crate) weight: usize,
    pub(crate) groups: Option<Grouping>,
    pub(crate) task_time: Duration,
    /// If it is not set and the handler is a Lambda function, that function's timeout is used as the task time.
    pub(crate) is_task_time_set: bool,
    pub(crate) task_timeout: Option<Duration>,
    pub(crate) log_key: Option<String>,
    /// The settings from which its `Policy` is built.
    pub(crate) given: Given,
    throttle_errors: Vec<String>,
    /// Whether the worker recognises the errors of common client libraries, without their names being listed.
    pub(crate) knows_clients: bool,
    pub(crate) passes_token: bool,
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) batch: Option<Batch>,
    pub(crate) payload_bucket: Option<Bucket>,
    pub(crate) trace_key: Option<String>,
    pub(crate) program: Option<Program>,
    /// The most runtime processes.
    pub(crate) processes: usize,
    /// The state machine that is its handler, if one is.
    pub(crate) job_machine: Option<Arn>,
    pub(super) counts_deferred: bool,
    /// Whether these two are the defaults, which may be lowered to fit Lambda.
    pub(super) has_default_concurrency: bool,
    pub(super) has_default_max_pollers: bool,
}

/// The settings that the worker can otherwise derive from the states that use the activity. `None` means unset, and
/// `Some(None)` means turned off.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Given {
    pub(crate) requeues: Option<bool>,
    pub(crate) breaker_failures: Option<BreakerSetting>,
    pub(crate) heartbeat: Option<Option<Duration>>,
    pub(crate) breaker_ignore: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Batch {
    pub(crate) size: usize,
    /// How long a batch that is not full waits for more tasks, counted from its first task.
    pub(crate) wait: Duration,
}

/// How an activity's tasks fall into groups.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Grouping {
    /// A JSON pointer.
    pub(crate) key: String,
    /// The limits that apply to each group.
    pub(crate) limits: Limits,
}

/// A handler that a setting names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Program {
    pub(crate) kind: ProgramKind,
    pub(crate) value: String,
    /// Whether it was given for this activity alone.
    pub(crate) is_own: bool,
    /// Where it was set and to what, for messages.
    pub(crate) origin: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ProgramKind {
    Command,
    Function,
    Runtime,
    StateMachine,
}

impl ProgramKind {
    const ALL: [Self; 4] = [Self::Command, Self::Function, Self::Runtime, Self::StateMachine];

    fn setting(self) -> &'static Setting<Text> {
        match self {
            Self::Command => &COMMAND,
            Self::Function => &FUNCTION,
            Self::Runtime => &RUNTIME,
            Self::StateMachine => &STATE_MACHINE,
        }
    }
}

impl ActivitySpec {
    pub(super) fn read(reader: &mut Reader, entry: Entry) -> Self {
        let arn = entry.arn.clone();
        let name = entry.name.clone();
        reader.with_entry(entry, |reader| {
            let fix = "give each activity one release state machine, as its own \"release_arn\"";
            let release_machine = reader.machine(&RELEASE_ARN, fix);
            let spec = Self { arn, name, release_machine, ..Self::from_variables(reader) };
            if spec.poll_mode == PollMode::Release && !reader.is_set(&RELEASE_ARN) {
                let fix = format!(
                    "release mode needs a release state machine for each activity; give one, or set {POLL_MODE}=wait"
                );
                reader.reject(&RELEASE_ARN, fix);
            }
            if spec.task_timeout.is_some() && spec.function().is_some() {
                let fix = format!(
                    "{} has a function as its handler, which has a timeout of its own; unset this, or set it only \
                     in the entries of other activities",
                    spec.name
                );
                reader.reject(&TASK_TIMEOUT_SECONDS, fix);
            }
            check_jobs(reader, &spec);
            spec
        })
    }

    /// Everything but the ARNs and the name.
    pub(super) fn from_variables(reader: &mut Reader) -> Self {
        let min_pollers = reader.value(&MIN_POLLERS);
        let concurrency = reader.value(&CONCURRENCY);
        let task_timeout = reader.optional(&TASK_TIMEOUT_SECONDS);
        let task_time = reader.optional(&TASK_SECONDS).or(task_timeout);
        let program = program(reader);
        let job_machine = match program.as_ref().map(|program| program.kind) {
            Some(ProgramKind::StateMachine) => reader.machine(&STATE_MACHINE, "give only one state machine"),
            _ => None,
        };
        // An execution's input has the same size limit as a task's, so a pointer to S3 is passed on to it unresolved.
        let payload_bucket = if job_machine.is_some() { None } else { reader.optional(&PAYLOAD_BUCKET) };
        let groups = groups(reader);
        let listed = reader.optional(&THROTTLE_ERRORS).unwrap_or_default();
        let (off, throttle_errors): (Vec<_>, _) = listed.into_iter().partition(|name| name.eq_ignore_ascii_case("off"));
        Self {
            arn: Arn::default(),
            name: String::new(),
            release_machine: None,
            poll_mode: poll_mode(reader),
            poll_time: reader.value(&POLL_SECONDS),
            is_poll_time_set: reader.is_set(&POLL_SECONDS),
            concurrency,
            min_pollers,
            max_pollers: max_pollers(reader, min_pollers),
            tasks_per_second: reader.optional(&TASKS_PER_SECOND),
            units_per_minute: reader.optional(&UNITS_PER_MINUTE),
            units_key: reader.optional(&UNITS_KEY),
            limit: reader.optional(&LIMIT).map(|name| name.to_ascii_lowercase()),
            weight: reader.value(&WEIGHT),
            task_time: task_time.unwrap_or_else(|| reader.value(&TASK_SECONDS)),
            is_task_time_set: reader.is_set(&TASK_SECONDS),
            task_timeout,
            log_key: reader.optional(&LOG_KEY),
            given: Given {
                requeues: reader.optional(&REQUEUE),
                breaker_failures: reader.optional(&BREAKER_FAILURES),
                heartbeat: reader.optional(&HEARTBEAT_SECONDS),
                breaker_ignore: reader.optional(&BREAKER_IGNORE).unwrap_or_default(),
            },
            throttle_errors,
            knows_clients: off.is_empty(),
            groups,
            passes_token: reader.value(&PASS_TOKEN),
            environment: environment(reader),
            batch: batch(reader, concurrency),
            payload_bucket,
            trace_key: reader.optional(&TRACE_KEY),
            program,
            processes: reader.value(&PROCESSES),
            job_machine,
            counts_deferred: reader.value(&COUNT_DEFERRED),
            has_default_concurrency: !reader.is_set(&CONCURRENCY),
            has_default_max_pollers: !reader.is_set(&MAX_POLLERS),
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

    /// The activity's own limits as deployed, without an operator's overrides.
    pub(crate) fn limits(&self) -> Limits {
        Limits {
            concurrency: Some(self.concurrency),
            tasks_per_second: self.tasks_per_second,
            units_per_minute: self.units_per_minute,
        }
    }

    /// Whether its tasks can keep their slots beyond an invocation.
    pub(crate) fn has_jobs(&self) -> bool {
        self.job_machine.is_some() || self.counts_deferred
    }

    /// The most tasks in one call of its handler.
    pub(crate) fn tasks_per_call(&self) -> usize {
        self.batch.map_or(1, |batch| batch.size)
    }

    /// Whether a task can start as it arrives, with no turn, batch, payload or job's slot to wait for.
    pub(crate) fn starts_on_arrival(&self) -> bool {
        self.groups.is_none() && self.batch.is_none() && self.payload_bucket.is_none() && !self.has_jobs()
    }

    /// The Lambda function that is its handler, if one is.
    pub(crate) fn function(&self) -> Option<&str> {
        let program = self.program.as_ref()?;
        (program.kind == ProgramKind::Function).then_some(&program.value)
    }

    /// Whether a setting gives it a limit, as opposed to a default.
    pub(super) fn has_set_limit(&self) -> bool {
        let has_rate =
            self.tasks_per_second.or(self.units_per_minute).or(self.group_limits().tasks_per_second).is_some();
        has_rate || self.limits_calls_at_once()
    }

    /// Whether a setting may limit its concurrency: its own, its groups' or its named limit.
    pub(crate) fn limits_calls_at_once(&self) -> bool {
        !self.has_default_concurrency || self.limit.is_some() || self.group_limits().concurrency.is_some()
    }

    /// The limits of each group as deployed, without an operator's overrides.
    pub(crate) fn group_limits(&self) -> Limits {
        self.groups.as_ref().map(|groups| groups.limits).unwrap_or_default()
    }

    /// The function whose timeout is the task time, because none is set.
    pub(crate) fn timing_function(&self) -> Option<&str> {
        if self.is_task_time_set { None } else { self.function() }
    }

    /// Whether `WORKER_THROTTLE_ERRORS` lists this error name as a throttle.
    pub(crate) fn is_throttle(&self, error: &str) -> bool {
        self.throttle_errors.iter().any(|listed| is_same_error(listed, error))
    }

    pub(crate) fn is_called(&self, name_or_arn: &str) -> bool {
        self.name == name_or_arn || self.arn.is_called(name_or_arn)
    }
}

/// Rejects the settings that an activity with jobs can't have, and requires the table that counts those jobs.
fn check_jobs(reader: &mut Reader, spec: &ActivitySpec) {
    let name = &spec.name;
    if spec.has_jobs() && reader.optional(&TABLE).flatten().is_none() {
        let fix = format!("open jobs are kept in the DynamoDB table; set {TABLE} to its name");
        match spec.job_machine {
            Some(_) => reader.reject(&STATE_MACHINE, fix),
            None => reader.reject(&COUNT_DEFERRED, fix),
        }
    }
    if spec.job_machine.is_none() {
        return;
    }
    let fix = |why: &str| format!("{name} has a state machine as its handler, and {why}; unset this for that activity");
    if spec.batch.is_some() {
        reader.reject(&BATCH_SIZE, fix("each task starts an execution of its own"));
    }
    if spec.task_timeout.is_some() {
        reader.reject(&TASK_TIMEOUT_SECONDS, fix("a state machine has a TimeoutSeconds of its own"));
    }
    if spec.units_key.is_some() {
        reader.reject(&UNITS_KEY, fix("a job's units are not counted"));
    }
}

fn unless_zero(count: usize) -> Option<usize> {
    (count > 0).then_some(count)
}

fn poll_mode(reader: &mut Reader) -> PollMode {
    match reader.optional(&POLL_MODE) {
        Some(mode) => mode,
        None if reader.is_set(&RELEASE_ARN) => PollMode::Release,
        None => PollMode::Wait,
    }
}

fn max_pollers(reader: &mut Reader, min_pollers: usize) -> usize {
    let Some(max_pollers) = reader.optional(&MAX_POLLERS) else {
        return reader.value(&MAX_POLLERS).max(min_pollers);
    };
    if max_pollers < min_pollers {
        reader.reject(&MAX_POLLERS, format!("raise it to {MIN_POLLERS} ({min_pollers}), or unset it"));
    }
    max_pollers
}

/// A template's parameter can't hold a map, so it passes a handler's variables as JSON.
fn environment(reader: &mut Reader) -> BTreeMap<String, String> {
    let Some(text) = reader.optional(&ENVIRONMENT) else { return BTreeMap::new() };
    let is_usable =
        |(name, value): (&String, &String)| !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
    match serde_json::from_str::<BTreeMap<_, _>>(&text) {
        Ok(variables) if variables.iter().all(is_usable) => variables,
        _ => {
            // The value may hold a secret, so it is not quoted.
            let example = r#"{"TABLE": "orders"}"#;
            reader.report(format!("{ENVIRONMENT} can't be read: write a JSON object of strings, like {example}"));
            BTreeMap::new()
        }
    }
}

fn groups(reader: &mut Reader) -> Option<Grouping> {
    let limits = Limits {
        concurrency: reader.optional(&GROUP_CONCURRENCY),
        tasks_per_second: reader.optional(&GROUP_TASKS_PER_SECOND),
        units_per_minute: None,
    };
    if !reader.is_set(&GROUP_KEY) && limits != Limits::default() {
        reader.reject(
            &GROUP_KEY,
            "a limit for each group needs this setting; set it to the JSON pointer of the input field that names the \
             group, like /customer_id",
        );
    }
    let key = reader.optional(&GROUP_KEY)?;
    Some(Grouping { key, limits })
}

fn batch(reader: &mut Reader, concurrency: usize) -> Option<Batch> {
    let wait = reader.value(&BATCH_SECONDS);
    let size = unless_zero(reader.value(&BATCH_SIZE))?;
    if size > concurrency {
        let fix = format!(
            "each task in a batch counts towards the concurrency, which is only {concurrency}; raise {CONCURRENCY} to \
             {size} or more"
        );
        reader.reject(&BATCH_SIZE, fix);
    }
    if reader.value(&PASS_TOKEN) {
        reader.reject(
            &PASS_TOKEN,
            format!(
                "a batch has several tasks, so there is no single token to pass; unset this, or unset {BATCH_SIZE}"
            ),
        );
    }
    Some(Batch { size, wait })
}

/// Reads which handler is set. If the activity's entry names one, those in the worker's variables are ignored.
fn program(reader: &mut Reader) -> Option<Program> {
    let is_own = ProgramKind::ALL.iter().any(|kind| reader.is_own(kind.setting()));
    let mut given = ProgramKind::ALL.to_vec();
    given.retain(|kind| reader.is_set(kind.setting()) && reader.is_own(kind.setting()) == is_own);
    if let [first, second, ..] = given[..] {
        let other = reader.origin(first.setting());
        reader.reject(second.setting(), format!("an activity has one handler, and {other}; unset one of them"));
    }
    let kind = *given.first()?;
    let value = reader.optional(kind.setting())?;
    Some(Program { kind, value, is_own, origin: reader.origin(kind.setting()) })
}
