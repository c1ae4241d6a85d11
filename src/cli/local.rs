//! `local`: the stand-in as a server, for `cargo lambda watch` and the AWS CLI.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::error::CliResult;
use super::files;
use super::output::{print, print_error};
use crate::config::settings::{ACTIVITIES, ACTIVITY_ARN, LIMIT, LIMITS, SETTINGS_ARN};
use crate::config::{ActivitySpec, refuse};
use crate::model::{Arn, Resource};
use crate::stand_in::http::Server;
use crate::stand_in::wiring::with_own_activities;
use crate::stand_in::{StandIn, arn};
use crate::worker::{Activity, Builder};

#[derive(clap::Args)]
pub(super) struct Options {
    /// The port to listen on, at 127.0.0.1 (0 picks a free one)
    #[arg(long, default_value_t = 8083)]
    port: u16,
    /// Create an activity of this name, and a state machine that uses it (may be repeated). The default is `sample`, or
    /// the activities of your Rust program. The other options apply to the first activity
    #[arg(long, value_name = "NAME")]
    activity: Vec<String>,
    /// Use this definition for the state machine, such as statemachines/sample.asl.json
    #[arg(long, value_name = "FILE.asl.json")]
    machine: Option<PathBuf>,
    /// Create this state machine for WORKER_STATE_MACHINE. It may have Pass, Wait, Succeed and Fail states
    #[arg(long, value_name = "FILE.asl.json")]
    job: Option<PathBuf>,
    /// Queue the tasks of this file, which has one JSON input on each line
    #[arg(long, value_name = "TASKS.jsonl")]
    tasks: Option<PathBuf>,
    /// Queue those tasks this many times
    #[arg(long, value_name = "N", default_value_t = 1, requires = "tasks")]
    repeat: usize,
    /// Delay every call by this many milliseconds
    #[arg(long, value_name = "MS", default_value_t = 0)]
    latency_ms: u16,
}

const SAMPLE: &str = "sample";
const MAX_QUEUED: usize = 1_000_000;

/// The stand-in with what the template deploys: an activity, a machine that uses it and a release machine.
pub(crate) struct Stack {
    pub(crate) stand_in: StandIn,
    pub(crate) activity: Arn,
    pub(crate) machine: Arn,
    pub(crate) release: Arn,
}

impl Stack {
    /// `state` holds the timeouts and `Retry` of the machine's Task.
    pub(crate) fn new(state: Value) -> CliResult<Self> {
        Self::on(StandIn::new(), arn(Resource::Activity, SAMPLE)?, state)
    }

    fn on(stand_in: StandIn, activity: Arn, state: Value) -> CliResult<Self> {
        let machine = stand_in.add_machine(activity.name(), &activity, state)?;
        let name = match stand_in.with(|model, _| model.activities.len()) {
            1 => "release".to_owned(),
            number => format!("release-{number}"),
        };
        let release = stand_in.add_release_machine(&name, &activity)?;
        Ok(Self { stand_in, activity, machine, release })
    }

    /// One for each of the builder's activities, all on one stand-in.
    pub(super) fn for_each(builder: &Builder, state: impl Fn(&ActivitySpec) -> Value) -> CliResult<Vec<Self>> {
        let (stand_in, (config, problems)) = (StandIn::new(), builder.config());
        if config.activities.is_empty() {
            refuse(&problems)?;
        }
        config.activities.iter().map(|spec| Self::on(stand_in.clone(), spec.arn.clone(), state(spec))).collect()
    }

    pub(crate) fn start(&self, input: Arc<str>) -> CliResult<usize> {
        Ok(self.stand_in.with(|model, now| model.start(now, &self.machine, None, input))?)
    }
}

/// The program's worker with activities of the stand-in's, whatever deployment the environment names.
pub(super) fn without_deployment(mut builder: Builder) -> CliResult<Builder> {
    for setting in [ACTIVITY_ARN, ACTIVITIES, SETTINGS_ARN] {
        builder.variables.remove(setting.variable());
    }
    // The activities that were under a named limit are gone with that list.
    if !builder.is_set(LIMIT) && builder.activities.is_empty() {
        builder.variables.remove(LIMITS.variable());
    }
    Ok(with_own_activities(builder.release_arn("").watch_arns(""), SAMPLE)?)
}

/// The timeouts and `Retry` of the template's sample machine.
pub(super) fn recommended_state() -> CliResult<Value> {
    let sample: Value = serde_json::from_str(include_str!("../../statemachines/sample.asl.json"))?;
    let fields = ["TimeoutSeconds", "HeartbeatSeconds", "Retry"];
    Ok(Value::from_iter(fields.map(|name| (name, sample["States"]["Work"][name].clone()))))
}

/// The same without the rule that retries any error, since someone who tries a handler out wants its error at once.
pub(crate) fn sample_state() -> CliResult<Value> {
    let mut state = recommended_state()?;
    if let Some(rules) = state["Retry"].as_array_mut() {
        rules.retain(|rule| rule["ErrorEquals"] != json!(["States.TaskFailed"]));
    }
    Ok(state)
}

/// The environment in which an AWS SDK calls this endpoint with dummy credentials.
pub(super) fn aws_variables(endpoint: &str) -> [(&'static str, &str); 6] {
    [
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_ACCESS_KEY_ID", "local"),
        ("AWS_SECRET_ACCESS_KEY", "local"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_DEFAULT_REGION", "us-east-1"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ]
}

pub(super) async fn run(mut builder: Builder, options: Options) -> CliResult {
    crate::telemetry::init_logging();
    if !options.activity.is_empty() {
        builder =
            options.activity.iter().map(|name| Activity::new(name.trim())).fold(Builder::default(), Builder::activity);
    }
    let state = sample_state()?;
    let mut stacks = Stack::for_each(&without_deployment(builder)?, |_| state.clone())?;
    let list = |arn: fn(&Stack) -> &Arn| Vec::from_iter(stacks.iter().map(|stack| arn(stack).as_str())).join(",");
    let (activities, releases) = (list(|stack| &stack.activity), list(|stack| &stack.release));
    let mut stack = stacks.swap_remove(0);
    stack.stand_in.with(|model, _| model.jitter = Some(fastrand::Rng::new()));
    if let Some(path) = &options.machine {
        let definition = files::text(path, 1)?.replace("${ActivityArn}", stack.activity.as_str());
        stack.stand_in.with(|model, _| model.machines.remove(&stack.machine));
        stack.machine = stack
            .stand_in
            .add_definition(stack.activity.name(), &definition)
            .map_err(|error| format!("{path:?}: {error}"))?;
    }
    let mut for_jobs = String::new();
    if let Some(path) = &options.job {
        let added = stack.stand_in.add_definition("job", &files::text(path, 1)?);
        let job = added.map_err(|error| format!("{path:?}: {error}"))?;
        for_jobs = format!("WORKER_STATE_MACHINE={job}\n");
    }
    let tasks = options.tasks.as_deref().map(files::tasks).transpose()?.unwrap_or_default();
    let tasks: Vec<Arc<str>> = tasks.into_iter().map(Arc::from).collect();
    let queued = tasks.len().saturating_mul(options.repeat);
    if queued > MAX_QUEUED {
        return Err(format!("that is {queued} tasks, and the limit is {MAX_QUEUED}. Lower --repeat").into());
    }
    for input in tasks.iter().cycle().take(queued) {
        stack.start(input.clone())?;
    }
    let (port, latency) = (options.port, Duration::from_millis(options.latency_ms.into()));
    let server = Server::start(stack.stand_in.clone(), port, latency).await;
    let server = server.map_err(|error| format!("can't listen on 127.0.0.1:{port}: {error}. Choose another --port"))?;
    let (machine, endpoint) = (&stack.machine, server.endpoint());
    let for_aws = String::from_iter(aws_variables(&endpoint).map(|(name, value)| format!("{name}={value}\n")));
    // `pause` and `limit` need a table, but a program that was built without DynamoDB would refuse one.
    let table = if cfg!(feature = "dynamodb") || options.job.is_some() { "WORKER_TABLE=local\n" } else { "" };
    print(format_args!(
        "{for_aws}WORKER_ACTIVITY_ARN={activities}\n\
         WORKER_RELEASE_ARN={releases}\nWORKER_ECHO=true\n{table}{for_jobs}STATE_MACHINE_ARN={machine}"
    ))?;
    print_error(format_args!(
        "The stand-in serves {endpoint} with {queued} in its queue. Press Ctrl-C to stop it. It saves nothing."
    ));
    std::future::pending().await
}
