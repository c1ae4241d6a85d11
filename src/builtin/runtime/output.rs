//! A runtime's standard output and error, forwarded to the log line by line.

use std::future::pending;

use serde::de::IgnoredAny;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tracing::{debug, error, info, trace, warn};

use crate::model::Fields;
use crate::telemetry::{COMMAND_TARGET, is_read_by_people, write_metrics};

/// CloudWatch's limit on an event. A longer line is split.
const MAX_LINE_BYTES: usize = 256 << 10;

pub(super) struct Lines<R> {
    pipe: Option<BufReader<R>>,
    line: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub(super) fn new(pipe: Option<R>) -> Self {
        Self { pipe: pipe.map(BufReader::new), line: Vec::new() }
    }

    /// Never completes after the last line. It is safe to drop, since a partial line is kept.
    pub(super) async fn next(&mut self) -> String {
        let Some(pipe) = &mut self.pipe else { return pending().await };
        let room = MAX_LINE_BYTES.saturating_sub(self.line.len()).max(1);
        if !matches!(pipe.take(room as u64).read_until(b'\n', &mut self.line).await, Ok(1..)) {
            self.pipe = None;
        }
        String::from_utf8_lossy(&std::mem::take(&mut self.line)).trim_end().to_owned()
    }
}

/// A line keeps its level, a JSON line its fields too, and an embedded metric stays one.
pub(super) fn forward(line: &str) {
    if line.is_empty() {
        return;
    }
    // The level of an event has to be known at compile time.
    macro_rules! at_level {
        ($level:expr, $($fields:tt)+) => {
            match $level.to_ascii_uppercase().as_str() {
                "TRACE" => trace!(target: COMMAND_TARGET, $($fields)+),
                "DEBUG" => debug!(target: COMMAND_TARGET, $($fields)+),
                "WARN" | "WARNING" => warn!(target: COMMAND_TARGET, $($fields)+),
                "ERROR" | "CRITICAL" | "FATAL" => error!(target: COMMAND_TARGET, $($fields)+),
                _ => info!(target: COMMAND_TARGET, $($fields)+),
            }
        };
    }
    if !line.trim_start().starts_with('{') || serde_json::from_str::<IgnoredAny>(line).is_err() {
        if is_read_by_people() {
            return lines_of_event(line).for_each(|part| at_level!(level_of_text(line), "{part}"));
        }
        return at_level!(level_of_text(line), line, "output");
    }
    let fields = Fields::of(line);
    if fields.get("_aws").is_some()
        && let Ok(metrics) = serde_json::from_str(line)
    {
        return write_metrics(metrics);
    }
    // In valid JSON a carriage return is only white space, and in a log it would start a line.
    let json = line.replace('\r', " ");
    at_level!(fields.text("level").unwrap_or_default(), fields = %json);
}

/// Lambda's clients keep a traceback in one log event by ending its lines with carriage returns. Python's also indents
/// them with no-break spaces.
fn lines_of_event(event: &str) -> impl Iterator<Item = String> {
    let lines = event.split('\r').filter(|line| !line.trim().is_empty());
    lines.map(|line| line.replace(|it: char| it.is_control() || it == '\u{a0}', " "))
}

/// Python's client starts a line with `[LEVEL]`. Node's has the time, the request id and the level, with tabs.
fn level_of_text(line: &str) -> &str {
    match line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((level, _)) => level,
        None => line.split('\t').nth(2).unwrap_or_default(),
    }
}
