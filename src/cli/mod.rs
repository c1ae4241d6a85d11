//! The command line, of our own binary and of a user's.

mod adopt;
mod check;
mod check_settings;
mod demo;
mod demo_groups;
mod demo_vendor;
#[cfg_attr(not(feature = "functions"), path = "deployed_without_sdk.rs")]
mod deployed;
mod error;
mod failures;
mod files;
mod fleet;
#[cfg(feature = "cli")]
mod init;
mod invoke;
mod isolation;
mod limit;
pub(crate) mod local;
mod local_run;
mod output;
mod parse;
mod pause;
mod progress;
mod redrive;
mod search;
mod source;
pub(crate) mod status;
mod transaction;
mod worker_folder;
mod worker_function;

use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use futures_util::future::LocalBoxFuture;

use crate::telemetry::inside_lambda;
use crate::worker::Builder;
use error::CliResult;
use output::{print, print_error};
use parse::seconds;

/// Runs the tasks of AWS Step Functions activities, no faster than the API that they call allows.
///
/// To see it work without an AWS account, start with `demo`. Inside Lambda it takes no command, and serves invocations.
#[derive(Parser)]
#[command(version, after_help = "Settings are environment variables, listed in docs/reference/settings.md.")]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Run some tasks against a built-in stand-in for Step Functions, and show their results. Needs no AWS account
    Demo(demo::Options),
    /// Create a project: a handler with its test, a state machine and a SAM template
    #[cfg(feature = "cli")]
    Init(init::Options),
    /// Put a queue in front of the Lambda functions that a state machine calls, and add the worker to its template
    Adopt(adopt::Options),
    /// Invoke the worker once with an event, as Lambda would. This uses your AWS account, unless you pass --local
    Invoke(invoke::Options),
    /// Serve the stand-in on 127.0.0.1 for other tools, and print the settings that they need
    Local(local::Options),
    /// Run the worker outside Lambda, until it gets SIGTERM or Ctrl-C
    Run,
    /// Check state machines for timeouts and Retry rules that could lose a task
    Check(check::Options),
    /// Show whether each queue is healthy, when it will be done, and which executions are stuck
    Status(status::Options),
    /// Stop taking tasks from the queue, on all workers. Running tasks finish
    Pause {
        #[command(flatten)]
        activities: pause::Activities,
        /// End the pause after this many seconds
        #[arg(long, value_name = "N", value_parser = seconds)]
        seconds: Option<Duration>,
    },
    /// End any pause, close the circuit breaker, and forget the rate that the worker has learned
    Resume {
        #[command(flatten)]
        activities: pause::Activities,
        /// Also free the lease and its slots. Use this if the worker that held them has died
        #[arg(long)]
        force: bool,
    },
    /// Change a limit on all workers, without a deploy
    Limit(limit::Options),
    /// List failed executions by error and, if you agree, run them again from the state that failed
    Redrive(redrive::Options),
    /// Serve Lambda invocations with a runtime client as the handler. Only the layer's wrapper script needs this
    #[cfg(feature = "cli")]
    Wrap {
        /// The command line of the function's runtime
        #[arg(value_name = "COMMAND", required = true, last = true)]
        command: Vec<String>,
    },
}

impl Builder {
    /// Gives your program the command line of `sfn-activity-worker`, with this builder's handlers and settings:
    /// `demo`, `invoke`, `check`, `status` and the other commands. Inside Lambda, it serves invocations instead.
    ///
    /// It needs the `main` feature. The option `--worker` also needs `functions`, and `--stack` needs `stacks`.
    ///
    /// `invoke --local` starts your program a second time, with your AWS settings hidden. So any code that comes
    /// before this call runs twice.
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

/// An `async fn` is compiled in each crate that awaits it. Boxing the future keeps a user's build from compiling all
/// the commands again.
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
        Some(Command::Invoke(options)) => invoke::invoke(builder, options).await,
        Some(Command::Local(options)) => local::run(builder, options).await,
        Some(Command::Run) => invoke::run(builder).await,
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
        return Err(format!("{RUNTIME} is set, but `wrap` already names the runtime. Unset the variable").into());
    }
    serve_lambda(builder.runtime(shlex::try_join(command.iter().map(String::as_str))?)).await
}

async fn serve_lambda(builder: Builder) -> CliResult {
    Ok(builder.build()?.serve_lambda().await?)
}
