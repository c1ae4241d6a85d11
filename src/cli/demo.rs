//! `demo`: one invocation against the embedded stand-in, through the real SDK over loopback.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tracing::level_filters::LevelFilter;

use super::local::{Stack, without_deployment};
use super::{CliResult, files, one_line, print, print_summary};
use crate::config::{ActivitySpec, settings};
use crate::model::{Error, Stopped, Summary, cut};
use crate::stand_in::execution::{Ending, Execution, Stage};
use crate::stand_in::http::Server;
use crate::stand_in::plain_state;
use crate::telemetry::init_logging_at;
use crate::worker::{Activity, Builder, Obey, Worker};

const TIMEOUT: Duration = Duration::from_secs(900);
const JOB_SECONDS: u32 = 1;
const SHOWN_INPUT_BYTES: usize = 100;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Your own tasks, one JSON input a line (- for standard input). A Rust handler gets tasks.jsonl by default
    #[arg(value_name = "TASKS.jsonl", conflicts_with_all = ["vendor", "groups"])]
    tasks: Option<PathBuf>,
    /// Which of the activities in a program's code gets them, if not the first
    #[arg(long, value_name = "NAME")]
    activity: Option<String>,
    /// Watch the worker find the pace of a vendor that throttles, for about a minute
    #[arg(long, conflicts_with = "groups")]
    vendor: bool,
    /// Watch a small tenant pass a large one
    #[arg(long)]
    groups: bool,
}

pub(super) async fn run(builder: Builder, options: Options) -> CliResult {
    // Each result is shown, so a log line for it would only be noise.
    init_logging_at(LevelFilter::ERROR);
    if options.vendor {
        return super::demo_vendor::run().await;
    }
    if options.groups {
        return super::demo_groups::run().await;
    }
    let tasks = match &options.tasks {
        Some(path) => files::tasks(path)?,
        None if builder.has_echo => files::parse_tasks(include_str!("../../events/tasks.jsonl"))?,
        None => files::tasks(Path::new("tasks.jsonl")).map_err(|error| format!("{error}. Give a file of inputs"))?,
    };
    let builder = without_deployment(builder)?.set(settings::ECHO, true);
    let builder = builder.or_set(settings::POLL_SECONDS, 0.3).or_set(settings::HEARTBEAT_SECONDS, 0.5);
    let (stacks, specs) = (Stack::for_each(&builder, plain_state)?, builder.config().0.activities);
    let chosen = choose(&specs, options.activity.as_deref())?;
    let (stack, config) = (&stacks[chosen], &specs[chosen]);
    for machine in specs.iter().filter_map(|spec| spec.job_machine.as_ref()) {
        stack.stand_in.add_job_machine(machine, JOB_SECONDS)?;
        print(format_args!("Here each job of {} takes a second, and gives its input back.", machine.name()))?;
    }
    // No machine is watched here, but those of activities with groups have the rules for requeue.
    let with_groups = specs.iter().filter(|spec| spec.groups.is_some());
    let builder =
        with_groups.map(|spec| Activity::new(spec.arn.as_str()).requeue(true)).fold(builder, Builder::activity);
    let builder =
        if specs.iter().any(ActivitySpec::has_jobs) { builder.or_set(settings::TABLE, "demo") } else { builder };
    let server = Server::start(stack.stand_in.clone(), 0, Duration::ZERO).await?;
    let worker = connect(builder, &stacks, &server).build()?;
    worker.config().warnings.iter().for_each(|warning| super::print_error(format_args!("warning: {warning}")));

    let ids = tasks.into_iter().map(|input| stack.start(input.into())).collect::<Result<Vec<_>, _>>()?;
    print(format_args!(
        "Draining a queue of {} from a stand-in for Step Functions at {}\n",
        ids.len(),
        server.endpoint()
    ))?;
    let began = Instant::now();
    let mut result = invoke(&worker).await;
    let is_unanswered = |id: &usize| {
        stack.stand_in.with(|model, _| matches!(model.executions[*id].stage, Stage::Queued | Stage::Started { .. }))
    };
    // Jobs outlast an invocation, so more follow as ticks would.
    let mut invocations = 1;
    while config.job_machine.is_some()
        && result.as_ref().is_ok_and(|summary| summary.stopped != Stopped::Shutdown)
        && ids.iter().any(is_unanswered)
    {
        tokio::time::sleep(Duration::from_secs(JOB_SECONDS.into())).await;
        result = invoke(&worker).await;
        invocations += 1;
    }
    for id in ids {
        print(stack.stand_in.with(|model, _| show(id + 1, &model.executions[id])))?;
    }
    let seconds = began.elapsed().as_secs_f64();
    match invocations {
        1 => print(format_args!("\nThe invocation took {seconds:.1} s. Its summary:"))?,
        _ => print(format_args!("\n{invocations} invocations took {seconds:.1} s. The last one's summary:"))?,
    }
    print_summary(result)
}

fn choose(activities: &[ActivitySpec], name: Option<&str>) -> Result<usize, String> {
    let Some(name) = name.map(str::trim) else { return Ok(0) };
    let names = Vec::from_iter(activities.iter().map(|spec| spec.name.as_str())).join(", ");
    let found = activities.iter().position(|spec| spec.is_called(name));
    found.ok_or_else(|| format!("the worker has no activity {name:?}. It has {names}"))
}

/// Points a worker at the stand-in.
pub(super) fn connect(builder: Builder, stacks: &[Stack], server: &Server) -> Builder {
    let activities = stacks.iter().map(|it| Activity::new(it.activity.as_str()).release_arn(it.release.as_str()));
    activities.fold(builder, Builder::activity).metrics_namespace("off").sdk_config(server.sdk_config())
}

pub(super) async fn invoke(worker: &Worker) -> Result<Summary, Error> {
    worker.drain_until("{}".to_owned(), Some(TIMEOUT), std::future::pending(), Some(Obey::HangUpToo)).await
}

fn show(number: usize, execution: &Execution) -> String {
    let (verdict, result) = match (execution.ending(), &execution.stage) {
        (Some(Ending::Succeeded { output }), _) => ("succeeded", one_line(output)),
        (Some(Ending::Failed { error, cause }), _) => ("failed", one_line(&format!("{error}: {cause}"))),
        (_, Stage::Started { .. }) => ("open", "the task waits for whoever holds its token".to_owned()),
        (_, Stage::AwaitingRetry) => ("requeued", "its state's Retry brings it back".to_owned()),
        _ => ("not run", "the invocation ended first".to_owned()),
    };
    let shown = cut(&execution.input, SHOWN_INPUT_BYTES);
    let more = if shown.len() < execution.input.len() { "…" } else { "" };
    let heartbeats = match execution.heartbeats {
        0 => String::new(),
        count => format!("  (heartbeats: {count})"),
    };
    format!("{number:>3}  {verdict:<9}  {}{more}{heartbeats}\n{:>15} {result}", one_line(shown), "->")
}
