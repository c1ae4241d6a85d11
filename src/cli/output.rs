//! Writes the commands' text to standard output and standard error.

use std::io::{self, Write};

use super::error::CliResult;
use crate::telemetry::{inside_lambda, write_line};

/// Writes to standard output. A broken pipe is not an error, because a reader such as `head` may exit early.
pub(super) fn print(line: impl std::fmt::Display) -> CliResult {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Writes to standard error, which may be closed or stalled.
pub(super) fn print_error(line: impl std::fmt::Display) {
    if inside_lambda() {
        let _ = writeln!(io::stderr(), "{line}");
    } else {
        write_line(&line.to_string());
    }
}

/// Replaces line ends and other control characters with spaces, so that a user's text can't garble the terminal. That
/// includes the marks that would show the rest of the line from right to left.
pub(super) fn one_line(text: &str) -> String {
    let sets_direction = |it: char| matches!(it, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.trim().replace(|it: char| it.is_control() || sets_direction(it), " ")
}
