//! How the States Language matches error names.

pub(crate) const TIMEOUT: &str = "States.Timeout";

/// Whether a name in `ErrorEquals` covers `error`.
pub(crate) fn name_matches(name: &str, error: &str) -> bool {
    name == error || name == "States.ALL" || (name == "States.TaskFailed" && error != TIMEOUT)
}
