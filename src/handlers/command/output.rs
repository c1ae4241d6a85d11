//! What a command prints, read in bounded memory.

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tracing::info;

use crate::handler::{Failure, too_large};
use crate::model::MAX_PAYLOAD_BYTES;
use crate::telemetry::COMMAND_TARGET;

/// The limit, and room for the line ends and blanks that are trimmed from an output.
const KEPT_OUTPUT_BYTES: u64 = MAX_PAYLOAD_BYTES as u64 + 1_024;
/// Up to here a command runs to its end, and its failure gives the exact size. Past here it is killed.
const FLOOD_BYTES: u64 = 16 << 20;
const MAX_LOGGED_LINES: usize = 1_000;
const LONGEST_LINE_BYTES: usize = 4_096;
const TAIL_BYTES: usize = 4_096;

#[derive(Default)]
pub(super) struct Stdout {
    kept: Vec<u8>,
    dropped: u64,
}

impl Stdout {
    pub(super) async fn read(&mut self, mut pipe: impl AsyncRead + Unpin) -> Result<(), Failure> {
        let mut start = (&mut pipe).take(KEPT_OUTPUT_BYTES);
        while start.read_buf(&mut self.kept).await? > 0 {}
        let mut pipe = BufReader::new(pipe);
        while let read @ 1.. = pipe.fill_buf().await?.len() {
            pipe.consume(read);
            self.dropped += read as u64;
            if self.dropped > FLOOD_BYTES {
                return Err(too_large(format_args!("more than {FLOOD_BYTES}")));
            }
        }
        Ok(())
    }

    pub(super) fn into_bytes(self) -> Result<Vec<u8>, Failure> {
        if self.dropped > 0 { Err(too_large(KEPT_OUTPUT_BYTES + self.dropped)) } else { Ok(self.kept) }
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
            info!(target: COMMAND_TARGET, pid = self.pid, "stderr past {MAX_LOGGED_LINES} lines is not logged");
        }
        self.logged += usize::from(!line.is_empty());
    }
}
