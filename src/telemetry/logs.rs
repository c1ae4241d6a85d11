//! Logs that follow Lambda's log level and format, and `RUST_LOG`.

use std::env;
#[cfg(any(feature = "main", feature = "runtimes"))]
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::environment::variable;
use super::json::json_layer;
use super::output::Output;

/// Below WARN these crates log whole requests and events, tokens and payloads included.
const TALKATIVE_CRATES: [&str; 5] = ["aws_", "h2", "hyper", "lambda_runtime", "rustls"];

/// The target of the lines that a command writes to standard error.
#[cfg(feature = "commands")]
pub(crate) const COMMAND_TARGET: &str = "command";

/// The target of the lines that answer Ctrl-C. Even a quiet command shows them, or it would seem to hang.
pub(crate) const SIGNALS_TARGET: &str = "signals";

#[cfg(any(feature = "main", feature = "runtimes"))]
static IS_READ_BY_PEOPLE: AtomicBool = AtomicBool::new(false);

/// Installs a `tracing` subscriber that follows `AWS_LAMBDA_LOG_LEVEL`, `RUST_LOG` and `AWS_LAMBDA_LOG_FORMAT`.
///
/// It writes to standard output inside Lambda and to standard error elsewhere, and does nothing if
/// a subscriber is installed already. [`Worker::serve_lambda`](crate::Worker::serve_lambda) calls it.
pub fn init_logging() {
    init_logging_at(LevelFilter::INFO);
}

/// For commands that show each task's result themselves. By default only the handler's lines and errors are logged.
#[cfg(feature = "main")]
pub(crate) fn init_quiet_logging() {
    IS_READ_BY_PEOPLE.store(!is_json(), Ordering::Relaxed);
    init_logging_at(LevelFilter::ERROR);
}

/// Whether a handler's lines are shown as it wrote them, and not as fields that a program can search.
#[cfg(feature = "runtimes")]
pub(crate) fn is_read_by_people() -> bool {
    IS_READ_BY_PEOPLE.load(Ordering::Relaxed)
}

fn is_json() -> bool {
    variable("AWS_LAMBDA_LOG_FORMAT") == "JSON"
}

/// `default` is the level of the worker's own lines and its dependencies', unless the environment chooses one.
fn init_logging_at(default: LevelFilter) {
    let rust_log = env::var("RUST_LOG").unwrap_or_default();
    let directives = Vec::from_iter(rust_log.split(',').map(str::trim).filter(|it| !it.is_empty()));
    let wanted = if directives.is_empty() { Ok(Targets::new()) } else { directives.join(",").parse() };
    let filter = filter(wanted.as_ref().unwrap_or(&Targets::new()), default);
    let lines = if is_json() {
        json_layer(|| Output).boxed()
    } else {
        tracing_subscriber::fmt::layer().with_target(false).with_writer(|| Output).boxed()
    };
    // The only error is that the program has its own subscriber, which then stays.
    let is_installed = tracing_subscriber::registry().with(lines).with(filter).try_init().is_ok();
    if is_installed && let Err(error) = wanted {
        tracing::error!("RUST_LOG is ignored: {error}. Write it like info,my_crate=debug");
    }
}

/// Lambda's level comes before one in `RUST_LOG`, as it does for lambda_runtime.
fn filter(rust_log: &Targets, default: LevelFilter) -> Targets {
    let chosen = lambda_level().or(rust_log.default_level());
    let level = chosen.unwrap_or(default);
    let talkative = TALKATIVE_CRATES.map(|name| (name, level));
    let capped = talkative.into_iter().chain(rust_log.iter()).map(|(target, level)| {
        let is_talkative = TALKATIVE_CRATES.iter().any(|name| target.starts_with(name));
        (target.to_owned(), if is_talkative { level.min(LevelFilter::WARN) } else { level })
    });
    let for_handlers = chosen.unwrap_or(LevelFilter::INFO);
    Targets::new()
        .with_default(for_handlers)
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_target(SIGNALS_TARGET, for_handlers)
        .with_targets(capped)
}

/// A level that Lambda's filter lets through, for a line that must not be dropped.
pub(crate) fn least_level_kept() -> &'static str {
    let level = variable("AWS_LAMBDA_LOG_LEVEL");
    ["WARN", "ERROR", "FATAL"].into_iter().find(|name| *name == level).unwrap_or("INFO")
}

fn lambda_level() -> Option<LevelFilter> {
    match variable("AWS_LAMBDA_LOG_LEVEL").as_str() {
        "" => None,
        "FATAL" => Some(LevelFilter::ERROR),
        name => name.parse().ok(),
    }
}
