//! The files that commands read.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::IgnoredAny;

use super::error::CliResult;
use crate::model::MAX_PAYLOAD_BYTES;

/// Lambda's limit on an event.
const MAX_EVENT_MIB: u64 = 6;
const MAX_TASKS_MIB: u64 = 64;
const MAX_TASKS: usize = 100_000;

pub(super) fn event(path: &Path) -> CliResult<String> {
    let event = text(path, MAX_EVENT_MIB)?;
    serde_json::from_str::<IgnoredAny>(&event)
        .map_err(|error| format!("{path:?} is not JSON: {error}. An event is one JSON value, such as {{}}"))?;
    Ok(event)
}

pub(super) fn tasks(path: &Path) -> CliResult<Vec<String>> {
    Ok(parse_tasks(&text(path, MAX_TASKS_MIB)?).map_err(|problem| format!("{path:?} {problem}"))?)
}

pub(super) fn parse_tasks(text: &str) -> Result<Vec<String>, String> {
    let fix = "Write one JSON input on each line";
    let mut tasks = Vec::new();
    for (line, number) in text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty()) {
        if line.len() > MAX_PAYLOAD_BYTES {
            let size = line.len();
            return Err(format!("line {number} has {size} bytes. Keep each input within {MAX_PAYLOAD_BYTES}"));
        }
        if let Err(error) = serde_json::from_str::<IgnoredAny>(line) {
            let problem = error.to_string().replace(" at line 1 column", " at column");
            let line_ends = if line.contains('\r') { ", and end lines with LF or CRLF, not CR alone" } else { "" };
            return Err(format!("line {number} is not JSON: {problem}. {fix}{line_ends}"));
        }
        if tasks.len() == MAX_TASKS {
            return Err(format!("has more than {MAX_TASKS} tasks. Split it"));
        }
        tasks.push(line.to_owned());
    }
    if tasks.is_empty() {
        return Err(format!("has no tasks. {fix}"));
    }
    Ok(tasks)
}

/// `-` is standard input.
pub(super) fn text(path: &Path, most_mib: u64) -> CliResult<String> {
    let unreadable = |error| format!("can't read {path:?}: {error}");
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path).map_err(unreadable)?) };
    let (mut bytes, limit) = (Vec::new(), most_mib << 20);
    if source.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > limit {
        return Err(format!("{path:?} is over the limit of {most_mib} MiB. Use a smaller file").into());
    }
    let text = str::from_utf8(&bytes).map_err(|error| format!("{path:?} is not UTF-8 ({error}). Save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
