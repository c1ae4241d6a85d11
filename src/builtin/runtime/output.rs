//! A runtime's standard output and error, forwarded to the log line by line.

use std::future::pending;

use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tracing::{debug, error, info, trace, warn};

use crate::telemetry::{COMMAND_TARGET, write_metrics};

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

/// A JSON line keeps its fields and its level, and an embedded metric stays one.
pub(super) fn forward(line: &str) {
    let Ok(fields) = serde_json::from_str::<Map<_, _>>(line) else {
        return if !line.is_empty() {
            info!(target: COMMAND_TARGET, line, "output")
        };
    };
    if fields.contains_key("_aws") {
        return write_metrics(fields);
    }
    let level = fields.get("level").and_then(Value::as_str).unwrap_or_default().to_ascii_uppercase();
    let fields = Value::Object(fields);
    match level.as_str() {
        "TRACE" => trace!(target: COMMAND_TARGET, %fields),
        "DEBUG" => debug!(target: COMMAND_TARGET, %fields),
        "WARN" | "WARNING" => warn!(target: COMMAND_TARGET, %fields),
        "ERROR" | "CRITICAL" | "FATAL" => error!(target: COMMAND_TARGET, %fields),
        _ => info!(target: COMMAND_TARGET, %fields),
    }
}
