//! What a command's exit and output mean for its task.

use std::io;
use std::path::Path;
use std::process::ExitStatus;

use rustix::io::Errno;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::output::Stdout;
use crate::handler::{Answer, Failure, Reply, names};

const FAILED: &str = "Command.Failed";
const KILLED: &str = "Command.Killed";
const NOT_FOUND: &str = "Command.NotFound";

/// `EX_TEMPFAIL` in sysexits.h, and the first code after that file's last.
const EXIT_RETRY: i32 = 75;
const EXIT_DEFER: i32 = 79;

#[derive(Deserialize)]
struct OwnFailure {
    #[serde(alias = "Error")]
    error: String,
    #[serde(alias = "Cause")]
    cause: Option<Value>,
}

pub(super) fn of(status: ExitStatus, stdout: Stdout, stderr_end: &str) -> Answer {
    let output = stdout.into_bytes().and_then(json);
    let cause = || if stderr_end.is_empty() { status.to_string() } else { format!("{status}: {stderr_end}") };
    let code = match status.code() {
        Some(0) => return output.map(Reply::Now),
        Some(EXIT_DEFER) => return Ok(Reply::Deferred),
        Some(code) => code,
        None => return Err(Failure::new(KILLED, cause())),
    };
    let delay = output.as_ref().ok().and_then(|text| serde_json::from_str::<Value>(text).ok()?["retry_after"].as_f64());
    let delay = delay.and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
    let own = output.ok().filter(|text| text.starts_with('{')).and_then(|text| serde_json::from_str(&text).ok());
    let (error, cause) = match own {
        Some(OwnFailure { error, cause: Some(Value::String(cause)) }) => (error, cause),
        Some(OwnFailure { error, cause: own }) => (error, own.map_or_else(cause, |json| json.to_string())),
        None => (FAILED.to_owned(), cause()),
    };
    Err(match (code, delay) {
        (EXIT_RETRY, Some(delay)) => Failure::retry_after(delay, cause),
        (EXIT_RETRY, None) => Failure::retryable(cause),
        _ => Failure::new(error, cause),
    })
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

fn json(bytes: Vec<u8>) -> Result<String, Failure> {
    let invalid = |problem: String| {
        let fix = "print one JSON value there, and logs on standard error";
        Failure::new(names::INVALID_OUTPUT, format!("the command's standard output is {problem}; {fix}"))
    };
    let text = str::from_utf8(&bytes).map_err(|error| invalid(format!("not UTF-8 ({error})")))?;
    let text = Some(text.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty()).unwrap_or("{}");
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| invalid(format!("not JSON ({error})")))?;
    Ok(text.to_owned())
}
