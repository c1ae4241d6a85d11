//! What `check` has to say about a machine or one of its states.

use serde::Serialize;

use crate::config::{Contract, dispute};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Severity {
    Error,
    Warning,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    pub(crate) severity: Severity,
    /// Programs match on it, so it never changes.
    pub(crate) code: &'static str,
    pub(crate) state: Option<String>,
    pub(crate) problem: String,
    pub(crate) fix: String,
}

pub(super) fn error(code: &'static str, problem: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { severity: Severity::Error, code, state: None, problem: problem.into(), fix: fix.into() }
}

pub(super) fn warning(code: &'static str, problem: impl Into<String>, fix: impl Into<String>) -> Finding {
    error(code, problem, fix).only_warning_if(true)
}

impl Finding {
    pub(crate) fn unreadable(cause: &str) -> Self {
        error(
            "unreadable",
            cause,
            "give a state machine definition, a template, a Terraform plan as JSON, or the ARN of a state machine \
             that you have permission to describe",
        )
    }

    pub(crate) fn remote_template(cause: &str) -> Self {
        warning(
            "remote-template",
            cause,
            "check the nested template's own file, or check its deployed state machines by their ARNs",
        )
    }

    pub(crate) fn no_activity() -> Self {
        warning(
            "no-activity",
            "no Task state runs an activity",
            "if a placeholder stands for the activity, give its ARN with --set NAME=ARN",
        )
    }

    pub(crate) fn dispute(contract: &Contract) -> Option<Self> {
        dispute::describe(contract).map(|problem| warning("states-disagree", problem, dispute::FIX))
    }

    pub(crate) fn unused_value(name: &str) -> Self {
        warning(
            "unused-set",
            format!("--set {name:?} matches nothing"),
            "write the name exactly as the file does, including upper and lower case",
        )
    }

    pub(crate) fn repeated_key(place: &str) -> Self {
        warning("repeated-key", format!("{place}. Only the last value is checked"), "remove one of the two keys")
    }

    pub(crate) fn not_searched(what: &str) -> Self {
        error(
            "unreadable",
            format!("can't read {what}"),
            "give your role permission to read them, or name the state machines to check by their ARNs",
        )
    }

    pub(crate) fn no_machine() -> Self {
        let problem = "no state machine in the account and region uses the worker's activities";
        warning("no-activity", problem, "put an activity's ARN in the Resource of a Task state")
    }

    pub(super) fn only_warning_if(self, is_minor: bool) -> Self {
        Self { severity: if is_minor { Severity::Warning } else { self.severity }, ..self }
    }
}
