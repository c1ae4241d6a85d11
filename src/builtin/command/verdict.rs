//! What a command's exit and output mean for its task.

use std::io;
use std::path::Path;
use std::process::ExitStatus;

use rustix::io::Errno;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::output::Stdout;
use crate::handler::{Answer, Failure, Reply, names};
use crate::model::Fields;

const FAILED: &str = "Command.Failed";
const KILLED: &str = "Command.Killed";
const NOT_FOUND: &str = "Command.NotFound";

/// `EX_TEMPFAIL` in sysexits.h, and the first code after that file's last.
const EXIT_RETRY: i32 = 75;
const EXIT_DEFER: i32 = 79;

/// Whether the verdict depends on standard output.
pub(super) fn reads_output(status: ExitStatus) -> bool {
    status.code().is_some_and(|code| code != EXIT_DEFER)
}

pub(super) fn of(status: ExitStatus, stdout: Stdout, stderr_end: &str) -> Answer {
    let cause = || if stderr_end.is_empty() { status.to_string() } else { format!("{status}: {stderr_end}") };
    let code = match status.code() {
        Some(0) => return json(stdout).map(Reply::Now),
        Some(EXIT_DEFER) => return Ok(Reply::Deferred),
        Some(code) => code,
        None => return Err(Failure::new(KILLED, cause())),
    };
    let printed = String::from_utf8_lossy(&stdout.kept);
    let fields = Fields::of(printed.trim_start_matches('\u{feff}'));
    let error = fields.text("error").or_else(|| fields.text("Error"));
    let as_text = |name| fields.text(name).or_else(|| compact(fields.get(name)?));
    let cause = as_text("cause").or_else(|| as_text("Cause")).unwrap_or_else(cause);
    let wait = as_text("retry_after");
    Err(match (code, wait) {
        (EXIT_RETRY, Some(wait)) => Failure::retry_after_header(&wait, cause),
        (EXIT_RETRY, None) => Failure::retryable(cause),
        _ => Failure::new(error.as_deref().unwrap_or(FAILED), cause),
    })
}

fn compact(json: &str) -> Option<String> {
    (json != "null").then(|| serde_json::from_str::<Value>(json).map_or_else(|_| json.to_owned(), |it| it.to_string()))
}

pub(super) fn not_started(program: &Path, error: &io::Error) -> Failure {
    let cause = format!("{program:?} could not be started: {error}");
    match Errno::from_io_error(error) {
        Some(Errno::AGAIN | Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
            Failure::retryable(format!("{cause}; lower WORKER_CONCURRENCY if this host stays short of resources"))
        }
        _ => Failure::new(NOT_FOUND, cause),
    }
}

fn json(stdout: Stdout) -> Result<String, Failure> {
    let invalid = |problem: String| {
        let fix = "print one JSON value there, and write logs to standard error";
        Failure::new(names::INVALID_OUTPUT, format!("the command's standard output is {problem}; {fix}"))
    };
    if stdout.dropped > 0 {
        return Err(stdout.too_large());
    }
    if !stdout.is_whole() {
        let fix = "wait for that child, or redirect its output";
        return Err(Failure::new(
            names::INVALID_OUTPUT,
            format!(
                "the command exited before its output was complete, and a child process still held standard output \
                 open; {fix}"
            ),
        ));
    }
    let text = str::from_utf8(&stdout.kept).map_err(|error| invalid(format!("not UTF-8 ({error})")))?;
    let text = Some(text.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty()).unwrap_or("{}");
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| invalid(format!("not JSON ({error})")))?;
    Ok(text.to_owned())
}
