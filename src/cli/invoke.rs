//! `invoke` and `run`: the worker on this host, with its summary on standard output.

use std::future::pending;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::error::CliResult;
use super::local_run::{LocalRun, stop_reason};
use super::output::{print, print_error};
use super::parse::seconds;
use super::{files, isolation};
use crate::model::{Error, Summary};
use crate::telemetry::{init_logging, init_quiet_logging};
use crate::worker::signals::Signals;
use crate::worker::{Builder, Obey, Worker};

/// Lambda's longest timeout.
const DEMO_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(clap::Args)]
pub(super) struct Options {
    /// The event to invoke the worker with, such as events/schedule.json (- reads standard input)
    #[arg(value_name = "EVENT.json")]
    event: PathBuf,
    /// Use a built-in stand-in for Step Functions, with some tasks in its queue. Your AWS credentials and settings are
    /// hidden from the worker and from your handler
    #[arg(long)]
    local: bool,
    /// With --local: a file of your own tasks, with one JSON input on each line. The default is ./tasks.jsonl if
    /// that exists, or else some sample tasks
    #[arg(long, value_name = "TASKS.jsonl", requires = "local")]
    tasks: Option<PathBuf>,
    /// With --local: the activity that gets the tasks, if your Rust program has several. The default is the first
    #[arg(long, value_name = "NAME", requires = "local")]
    activity: Option<String>,
    /// The program has started itself again, with AWS hidden
    #[arg(long, hide = true, requires = "local")]
    isolated: bool,
    /// The timeout of the Lambda function that this stands for
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    timeout: Duration,
}

pub(super) async fn invoke(mut builder: Builder, options: Options) -> CliResult {
    builder.has_lambdas_limits = true;
    if options.local {
        return invoke_locally(builder, options).await;
    }
    let event = files::event(&options.event)?;
    init_logging();
    let names_activity = !builder.config().0.activities.is_empty();
    let advice = if names_activity { "" } else { "\nTo try the worker without AWS, add --local." };
    let worker = builder.build().map_err(|error| format!("{error}{advice}"))?;
    let result = drain(&worker, event, Some(options.timeout)).await;
    print_summary(result).await
}

pub(super) async fn run(mut builder: Builder) -> CliResult {
    builder.has_lambdas_limits = false;
    init_logging();
    let result = drain(&builder.build()?, "null".to_owned(), None).await;
    print_summary(result).await
}

/// Standard output has only the summary, as without `--local`. What is meant for people goes to standard error.
async fn invoke_locally(builder: Builder, options: Options) -> CliResult {
    if !options.isolated {
        return isolation::start_again_without_aws();
    }
    if options.event == Path::new("-") && options.tasks.as_ref() == Some(&options.event) {
        return Err("the event and the tasks can't both come from standard input. Put one of them in a file".into());
    }
    let event = files::event(&options.event)?;
    init_quiet_logging();
    let local_run = LocalRun::new(builder, options.tasks.as_deref(), options.activity.as_deref()).await?;
    print_error(local_run.introduction());
    let result = local_run.with_progress(drain(&local_run.worker, event, Some(options.timeout))).await;
    print_error(local_run.report(stop_reason(&result)));
    print_summary(result).await
}

async fn drain(worker: &Worker, event: String, timeout: Option<Duration>) -> Result<Summary, Error> {
    worker.drain_until(event, timeout, pending(), Some(Obey::HangUpToo)).await
}

/// Runs one invocation with an empty event, as each of the demos does.
pub(super) async fn invoke_for_demo(worker: &Worker) -> Result<Summary, Error> {
    drain(worker, "{}".to_owned(), Some(DEMO_TIMEOUT)).await
}

/// An invocation that failed may have a summary too, and then both are shown.
async fn print_summary(result: Result<Summary, Error>) -> CliResult {
    if let Some(summary) = result.as_ref().map_or_else(Error::summary, Some) {
        let line = serde_json::to_string(summary)?;
        // Standard output may be a pipe that nobody reads, and a signal must still end the process.
        let mut signals = Signals::listen(Obey::HangUpToo)?;
        let printing = tokio::task::spawn_blocking(|| print(line).map_err(|error| error.to_string()));
        tokio::select! {
            biased;
            printed = printing => printed??,
            _ = signals.next() => std::process::exit(130),
        }
    }
    Ok(result.map(drop)?)
}
