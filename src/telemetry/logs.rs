//! Logs that follow Lambda's log level and format.

use std::env;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::json::json_layer;
use super::output::Output;

/// Below WARN these crates log whole requests and events, tokens and payloads included.
const TALKATIVE_CRATES: [&str; 5] = ["aws_", "h2", "hyper", "lambda_runtime", "rustls"];

/// The target of the lines that a command writes to standard error.
pub(crate) const COMMAND_TARGET: &str = "command";

/// Installs a `tracing` subscriber that follows `AWS_LAMBDA_LOG_LEVEL` and `AWS_LAMBDA_LOG_FORMAT`.
///
/// It writes to standard output inside Lambda and to standard error elsewhere, and does nothing if
/// a subscriber is installed already. [`Worker::serve_lambda`](crate::Worker::serve_lambda) calls it.
pub fn init_logging() {
    init_logging_at(LevelFilter::INFO);
}

pub(crate) fn init_logging_at(default: LevelFilter) {
    let level = lambda_level().unwrap_or(default);
    let filter = Targets::new()
        .with_default(level)
        .with_target(COMMAND_TARGET, lambda_level().unwrap_or(LevelFilter::INFO))
        .with_targets(TALKATIVE_CRATES.map(|name| (name, level.min(LevelFilter::WARN))));
    let lines = if variable("AWS_LAMBDA_LOG_FORMAT") == "JSON" {
        json_layer(|| Output).boxed()
    } else {
        tracing_subscriber::fmt::layer().with_target(false).with_writer(|| Output).boxed()
    };
    // The only error is that the program has its own subscriber, which then stays.
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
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

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default().trim().to_ascii_uppercase()
}

pub(crate) fn inside_lambda() -> bool {
    !variable("AWS_LAMBDA_RUNTIME_API").is_empty()
}
