//! The command line, of our own binary and of a user's.

mod adopt;
mod check;
mod check_settings;
mod demo;
mod demo_groups;
mod demo_vendor;
#[cfg_attr(not(feature = "functions"), path = "deployed_without_sdk.rs")]
mod deployed;
mod files;
mod fleet;
mod holdup;
mod in_force;
#[cfg(feature = "cli")]
mod init;
mod limit;
pub(crate) mod local;
mod outlook;
mod pause;
mod redrive;
mod search;
mod source;
mod status;
mod status_text;

use std::future::pending;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use futures_util::future::LocalBoxFuture;

use crate::model::{Error, Summary};
use crate::telemetry::{inside_lambda, write_line};
use crate::worker::signals::Signals;
use crate::worker::{Builder, Obey};

type CliResult<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Runs AWS Step Functions activities, and strands no task.
///
/// Inside Lambda, with no command, it serves invocations.
#[derive(Parser)]
#[command(version, after_help = "Settings are WORKER_* environment variables: see docs/settings.md.")]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Write a small project: a handler with its test, a state machine and a SAM template
    #[cfg(feature = "cli")]
    Init(init::Options),
    /// Print a definition in which a state that calls a function uses the activity instead
    Adopt(adopt::Options),
    /// Drain sample tasks from an embedded stand-in for Step Functions. Needs no AWS account
    Demo(demo::Options),
    /// Run one invocation here, against the configured endpoint, and print its summary
    Invoke {
        /// The invocation's event (- for standard input)
        #[arg(value_name = "EVENT.json")]
        event: PathBuf,
        /// The function's timeout
        #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
        timeout: Duration,
    },
    /// Serve the stand-in on 127.0.0.1, and print the settings that reach it
    Local(local::Options),
    /// Work until SIGTERM or Ctrl-C, on EC2, ECS or a laptop, and then print the summary
    Run,
    /// Check state machines for settings that could lose a task
    Check(check::Options),
    /// Show how many tasks wait, when they will be done, and what holds them up
    Status(status::Options),
    /// Stop every worker that shares the table from claiming tasks
    Pause {
        #[command(flatten)]
        activities: pause::Activities,
        /// Resume by itself after this long
        #[arg(long, value_name = "N", value_parser = seconds)]
        seconds: Option<Duration>,
    },
    /// End a pause of any cause, close the breaker, and forget the vendor's pace
    Resume {
        #[command(flatten)]
        activities: pause::Activities,
        /// Also free the lease and its slots, as after a holder has died
        #[arg(long)]
        force: bool,
    },
    /// Change a limit of every worker that shares the table, without a deploy
    Limit(limit::Options),
    /// List the failed executions of the worker's machines by error, ask, and run them again from where they failed
    Redrive(redrive::Options),
    /// Serve Lambda invocations with this runtime client as the handler. The layer's wrapper script calls it
    #[cfg(feature = "cli")]
    Wrap {
        /// The managed runtime's own command line
        #[arg(value_name = "COMMAND", required = true, last = true)]
        command: Vec<String>,
    },
}

impl Builder {
    /// Runs the command that the process's arguments name, with this builder's handlers and settings: `demo`, `local`,
    /// `invoke`, `run`, `check`, `status`, `limit` and the rest. Inside Lambda, with no command, it serves invocations.
    ///
    /// It needs the `main` feature. A command's `--worker` needs `functions` too, and `--stack` needs `stacks`.
    ///
    /// ```no_run
    /// use std::process::ExitCode;
    /// use sfn_activity_worker::Worker;
    ///
    /// #[tokio::main]
    /// async fn main() -> ExitCode {
    ///     Worker::from_env().handler(async |items: u32, _| Ok(items * 250)).main().await
    /// }
    /// ```
    pub async fn main(self) -> ExitCode {
        match run_arguments(self).await {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                print_error(format_args!("error: {error}"));
                ExitCode::FAILURE
            }
        }
    }
}

/// The `main` of `sfn-activity-worker` itself, whose handlers all come from settings.
#[cfg(feature = "cli")]
pub async fn own_binary() -> ExitCode {
    #[cfg(unix)]
    crate::builtin::process::adopt_orphans();
    let mut builder = crate::worker::Worker::from_env();
    builder.has_echo = true;
    builder.main().await
}

/// An `async fn` is compiled in each crate that awaits it. The box spares users' own builds all the commands.
fn run_arguments(builder: Builder) -> LocalBoxFuture<'static, CliResult> {
    Box::pin(run(Arguments::parse().command, builder))
}

async fn run(command: Option<Command>, builder: Builder) -> CliResult {
    match command {
        None if inside_lambda() => serve_lambda(builder).await,
        None => print(Arguments::command().render_long_help()),
        #[cfg(feature = "cli")]
        Some(Command::Wrap { command }) => wrap(builder, &command).await,
        #[cfg(feature = "cli")]
        Some(Command::Init(options)) => init::run(&options),
        Some(Command::Adopt(options)) => adopt::run(&options),
        Some(Command::Demo(options)) => demo::run(builder, options).await,
        Some(Command::Invoke { event, timeout }) => drain(builder, files::event(&event)?, Some(timeout)).await,
        Some(Command::Local(options)) => local::run(builder, options).await,
        Some(Command::Run) => drain(builder, "null".to_owned(), None).await,
        Some(Command::Check(options)) => check::run(builder, options).await,
        Some(Command::Status(options)) => status::run(builder, options).await,
        Some(Command::Pause { activities, seconds }) => pause::pause(builder, &activities, seconds).await,
        Some(Command::Resume { activities, force }) => pause::resume(builder, &activities, force).await,
        Some(Command::Limit(options)) => limit::run(builder, &options).await,
        Some(Command::Redrive(options)) => redrive::run(builder, &options).await,
    }
}

#[cfg(feature = "cli")]
async fn wrap(builder: Builder, command: &[String]) -> CliResult {
    use crate::config::settings::RUNTIME;

    if builder.is_set(RUNTIME) {
        return Err(format!("{RUNTIME} is set, and `wrap` gives the runtime too. Unset it").into());
    }
    serve_lambda(builder.runtime(shlex::try_join(command.iter().map(String::as_str))?)).await
}

async fn serve_lambda(builder: Builder) -> CliResult {
    Ok(builder.build()?.serve_lambda().await?)
}

async fn drain(mut builder: Builder, event: String, timeout: Option<Duration>) -> CliResult {
    crate::telemetry::init_logging();
    builder.has_lambdas_limits = timeout.is_some();
    let result = builder.build()?.drain_until(event, timeout, pending(), Some(Obey::HangUpToo)).await;
    // Standard output may be a pipe that nobody reads, and a signal must still end the process.
    let mut signals = Signals::listen(Obey::HangUpToo)?;
    let printing = tokio::task::spawn_blocking(|| print_summary(result).map_err(|error| error.to_string()));
    tokio::select! {
        biased;
        printed = printing => Ok(printed??),
        _ = signals.next() => std::process::exit(130),
    }
}

/// A drain that failed has a summary too, and both are shown.
fn print_summary(result: Result<Summary, Error>) -> CliResult {
    if let Some(summary) = result.as_ref().map_or_else(Error::summary, Some) {
        print(serde_json::to_string(summary)?)?;
    }
    Ok(result.map(drop)?)
}

/// A reader that has left, such as `head`, is no error.
fn print(line: impl std::fmt::Display) -> CliResult {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Writes to standard error, which may be closed or stalled.
fn print_error(line: impl std::fmt::Display) {
    if inside_lambda() {
        let _ = writeln!(io::stderr(), "{line}");
    } else {
        write_line(&line.to_string());
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| "use a number of seconds, like 300 or 2.5".to_owned())
}

/// Keeps a user's line ends and control characters away from the terminal.
fn one_line(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}
