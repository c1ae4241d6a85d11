//! `demo`: drains some tasks from the embedded stand-in, through the real SDK over loopback.

use std::path::PathBuf;
use std::time::Duration;

use super::error::CliResult;
use super::invoke::invoke_for_demo;
use super::local_run::{JOB_SECONDS, LocalRun, stop_reason};
use super::output::print;
use crate::model::{Error, Stopped, Summary};
use crate::telemetry::init_quiet_logging;
use crate::worker::Builder;

#[derive(clap::Args)]
pub(super) struct Options {
    /// A file of your own tasks, with one JSON input on each line (- reads standard input). The default is
    /// ./tasks.jsonl if that exists, or else some sample tasks
    #[arg(value_name = "TASKS.jsonl", conflicts_with_all = ["vendor", "groups"])]
    tasks: Option<PathBuf>,
    /// The activity that gets the tasks, if your Rust program has several. The default is the first
    #[arg(long, value_name = "NAME")]
    activity: Option<String>,
    /// Watch the worker find the rate limit of an API, which answers with this HTTP status when it gets too many calls.
    /// The worker knows 429, and has to work out what 503 means. This takes about a minute and a half
    #[arg(long, value_name = "STATUS", num_args = 0..=1, default_missing_value = "429", conflicts_with = "groups")]
    vendor: Option<super::demo_vendor::Status>,
    /// Watch a small tenant's tasks overtake a large tenant's backlog
    #[arg(long)]
    groups: bool,
}

pub(super) async fn run(builder: Builder, options: Options) -> CliResult {
    init_quiet_logging();
    if let Some(status) = options.vendor {
        return super::demo_vendor::run(status).await;
    }
    if options.groups {
        return super::demo_groups::run().await;
    }
    let local_run = LocalRun::new(builder, options.tasks.as_deref(), options.activity.as_deref()).await?;
    print(local_run.introduction())?;
    let result = local_run.with_progress(invoke_until_done(&local_run)).await;
    print(local_run.report(stop_reason(&result)))?;
    Ok(result.map(drop)?)
}

async fn invoke_until_done(local_run: &LocalRun) -> Result<Summary, Error> {
    let mut result = invoke_for_demo(&local_run.worker).await;
    // Jobs outlast an invocation, so more invocations follow, as they would on a schedule.
    while local_run.starts_jobs
        && result.as_ref().is_ok_and(|summary| summary.stopped != Stopped::Shutdown)
        && local_run.unanswered_tasks() > 0
    {
        tokio::time::sleep(Duration::from_secs(JOB_SECONDS.into())).await;
        result = invoke_for_demo(&local_run.worker).await;
    }
    result
}
