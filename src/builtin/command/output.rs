//! What a command prints, read in bounded memory.

use std::sync::Arc;

use serde::de::IgnoredAny;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tracing::info;

use crate::builtin::process::answer_too_large;
use crate::config::ActivitySpec;
use crate::handler::Failure;
use crate::telemetry::COMMAND_TARGET;

/// Kept beyond the limit, for the blanks that are trimmed from an output and for a failure's long cause.
const SPARE_BYTES: usize = 768 << 10;
/// Up to this much more, a command runs to its end and its failure gives the exact size. Past it, it is killed.
const FLOOD_BYTES: usize = 16 << 20;
const CHUNK_BYTES: usize = 16 << 10;
const MAX_LOGGED_LINES: usize = 1_000;
const LONGEST_LINE_BYTES: usize = 4_096;
const TAIL_BYTES: usize = 4_096;

pub(super) struct Stdout {
    spec: Arc<ActivitySpec>,
    pub(super) kept: Vec<u8>,
    room: usize,
    pub(super) dropped: usize,
    /// Every process has closed it.
    pub(super) has_ended: bool,
}

impl Stdout {
    pub(super) fn new(spec: Arc<ActivitySpec>) -> Self {
        Self { kept: Vec::new(), room: spec.max_output_bytes() + SPARE_BYTES, dropped: 0, has_ended: false, spec }
    }

    pub(super) async fn read(&mut self, mut pipe: impl AsyncRead + Unpin) -> Result<(), Failure> {
        let mut chunk = vec![0; CHUNK_BYTES];
        while let read @ 1.. = pipe.read(&mut chunk).await? {
            let kept = read.min(self.room - self.kept.len());
            self.kept.extend_from_slice(&chunk[..kept]);
            self.dropped += read - kept;
            if self.dropped > FLOOD_BYTES {
                return Err(answer_too_large(format_args!("more than {FLOOD_BYTES}"), &self.spec));
            }
        }
        self.has_ended = true;
        Ok(())
    }

    pub(super) fn too_large(&self) -> Failure {
        answer_too_large(self.kept.len() + self.dropped, &self.spec)
    }

    pub(super) fn is_blank(&self) -> bool {
        self.kept.trim_ascii().is_empty()
    }

    /// Whether nothing more can belong to the answer. A number could go on, unless something ends it.
    pub(super) fn is_whole(&self) -> bool {
        let is_value = || serde_json::from_slice::<IgnoredAny>(&self.kept).is_ok();
        self.has_ended || (!self.kept.last().is_some_and(u8::is_ascii_digit) && is_value())
    }
}

/// Goes to the log line by line, as text: a command can't forge a line or a metric there.
pub(super) struct Stderr {
    pid: i32,
    line: Vec<u8>,
    logged: usize,
    tail: Vec<u8>,
}

impl Stderr {
    pub(super) fn new(pid: i32) -> Self {
        Self { pid, line: Vec::new(), logged: 0, tail: Vec::new() }
    }

    pub(super) async fn read(&mut self, pipe: impl AsyncRead + Unpin) -> Result<(), Failure> {
        let mut pipe = BufReader::new(pipe);
        while let chunk @ [_, ..] = pipe.fill_buf().await? {
            self.tail.extend_from_slice(chunk);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
            self.log(chunk);
            let read = chunk.len();
            pipe.consume(read);
        }
        Ok(())
    }

    /// The end of what was printed.
    pub(super) fn finish(mut self) -> String {
        self.log(b"\n");
        String::from_utf8_lossy(&self.tail).trim().to_owned()
    }

    fn log(&mut self, chunk: &[u8]) {
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            if self.logged > MAX_LOGGED_LINES {
                return;
            }
            self.line.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.line.len() >= LONGEST_LINE_BYTES {
                let line = std::mem::take(&mut self.line);
                self.log_line(String::from_utf8_lossy(&line).trim_end());
            }
        }
    }

    fn log_line(&mut self, line: &str) {
        if self.logged < MAX_LOGGED_LINES && !line.is_empty() {
            info!(target: COMMAND_TARGET, pid = self.pid, line, "stderr");
        } else if !line.is_empty() {
            info!(
                target: COMMAND_TARGET,
                pid = self.pid,
                "only the first {MAX_LOGGED_LINES} lines of stderr are logged"
            );
        }
        self.logged += usize::from(!line.is_empty());
    }
}
