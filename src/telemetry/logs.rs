//! Logs that follow Lambda's log level and format.

use std::env;
use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;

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
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer());
    let lines = if variable("AWS_LAMBDA_LOG_FORMAT") == "JSON" {
        lines.json().flatten_event(true).with_span_list(false).boxed()
    } else {
        lines.boxed()
    };
    // The only error is that the program has its own subscriber, which then stays.
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
}

/// A level that Lambda's filter lets through, for a line that must not be dropped.
pub(crate) fn least_level_kept() -> &'static str {
    let level = variable("AWS_LAMBDA_LOG_LEVEL");
    ["WARN", "ERROR", "FATAL"].into_iter().find(|name| *name == level).unwrap_or("INFO")
}

/// Writes a line beside the logs, whatever the subscriber and its format.
pub(crate) fn write_line(line: &str) {
    // One write keeps the line whole. A log that can't be written has nowhere to say so.
    let _ = writer().make_writer().write_all([line, "\n"].concat().as_bytes());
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

/// Outside Lambda, standard output belongs to the command's result.
fn writer() -> BoxMakeWriter {
    if inside_lambda() { BoxMakeWriter::new(io::stdout) } else { BoxMakeWriter::new(io::stderr) }
}
