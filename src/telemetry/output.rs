//! Where log lines go. A thread of their own writes them, so a reader that stalls holds up no task.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::environment::inside_lambda;

const MAX_QUEUED_BYTES: usize = 4 << 20;
/// A line that takes this long to write has no reader, and nothing waits for it any more.
const STALL: Duration = Duration::from_secs(1);

struct Queue {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    dropped: u64,
    writing_since: Option<Instant>,
    /// While there is none, each line is waited for, since the program may be about to exit.
    drains: usize,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { lines: VecDeque::new(), bytes: 0, dropped: 0, writing_since: None, drains: 0 });
static QUEUED: Condvar = Condvar::new();
static WRITTEN: Condvar = Condvar::new();
static WRITER: LazyLock<ThreadId> = LazyLock::new(|| {
    let writer = thread::Builder::new().name("sfn-worker-log".to_owned()).spawn(write_lines);
    writer.expect("the log's thread should start").thread().id()
});

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock()
}

/// Takes one whole line with each write.
pub(super) struct Output;

impl Write for Output {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let is_writer = *WRITER == thread::current().id();
        let mut queue = queue();
        if queue.bytes > MAX_QUEUED_BYTES && !is_writer {
            queue.dropped += 1;
            return Ok(line.len());
        }
        queue.bytes += line.len();
        queue.lines.push_back(line.to_vec());
        QUEUED.notify_one();
        if queue.drains == 0 && !is_writer {
            drop(queue);
            flush_logs(Duration::MAX);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a line beside the logs, whatever the subscriber and its format.
pub(crate) fn write_line(line: &str) {
    // Queueing can't fail.
    let _ = Output.write([line, "\n"].concat().as_bytes());
}

/// Waits until every line is written, the reader has stalled, or `timeout` has passed.
pub(crate) fn flush_logs(timeout: Duration) {
    let began = Instant::now();
    let mut queue = queue();
    while queue.writing_since.is_some() || !queue.lines.is_empty() {
        let until_stall = STALL.saturating_sub(queue.writing_since.map_or(Duration::ZERO, |since| since.elapsed()));
        let wait = until_stall.min(timeout.saturating_sub(began.elapsed()));
        if wait.is_zero() {
            return;
        }
        WRITTEN.wait_for(&mut queue, wait);
    }
}

/// While one lives, logging never waits.
pub(crate) struct NonBlockingLogs(());

impl NonBlockingLogs {
    pub(crate) fn begin() -> Self {
        queue().drains += 1;
        Self(())
    }
}

impl Drop for NonBlockingLogs {
    fn drop(&mut self) {
        queue().drains -= 1;
    }
}

fn write_lines() {
    // Outside Lambda, standard output belongs to the command's result.
    let mut output: Box<dyn Write> = if inside_lambda() { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
    loop {
        let mut waiting = queue();
        waiting.writing_since = None;
        let Some(line) = waiting.lines.pop_front() else {
            WRITTEN.notify_all();
            QUEUED.wait(&mut waiting);
            continue;
        };
        waiting.bytes -= line.len();
        waiting.writing_since = Some(Instant::now());
        let dropped = if waiting.lines.is_empty() { std::mem::take(&mut waiting.dropped) } else { 0 };
        drop(waiting);
        // A log that can't be written has nowhere to say so.
        let _ = output.write_all(&line);
        if dropped > 0 {
            tracing::warn!(dropped, "log lines were dropped, because the log was not read fast enough");
        }
    }
}
