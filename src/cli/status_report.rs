//! The data that `status` reports, either as JSON or through `status_text`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::holdup::Blocked;
use super::in_force::InForce;
use super::outlook::Outlook;
use crate::config::Limits;
use crate::lease::Overrides;

/// Programs read this, so no field ever changes.
#[derive(Serialize)]
pub(super) struct Status<'a> {
    pub(super) name: &'a str,
    pub(super) arn: &'a str,
    #[serde(rename = "shared_limits")]
    pub(super) has_table: bool,
    #[serde(skip)]
    pub(super) has_item: bool,
    pub(super) holder: Option<Until>,
    pub(super) pause: Option<Until>,
    pub(super) breaker_open: bool,
    /// The latest error that keeps it open.
    pub(super) breaker_error: Option<String>,
    /// The calls a second that the vendor's throttles have taught the worker.
    pub(super) pace: Option<f64>,
    /// The inputs that wait by themselves after a throttle.
    pub(super) throttled_inputs: usize,
    /// The inputs that are to run alone, since a worker died with them in hand.
    pub(super) suspect_inputs: usize,
    #[serde(flatten)]
    pub(super) limits: LimitValues,
    pub(super) in_force: InForce,
    /// The named limit that it is under.
    pub(super) limit: Option<&'a str>,
    /// Why no task is claimed. Unknown without a table.
    pub(super) blocked: Option<Blocked>,
    /// Whether any machine is known whose executions could wait.
    #[serde(skip)]
    pub(super) has_machines: bool,
    #[serde(flatten)]
    pub(super) outlook: Outlook,
    /// Its handler is in a Rust program, whose code may override what is shown as deployed.
    pub(super) settings_may_differ: bool,
    /// The machines that use it and are missing from the worker's list.
    pub(super) unwatched: Vec<String>,
    /// Those that are held back, if it has groups.
    pub(super) groups: Option<Vec<GroupStatus>>,
    /// Oldest first, if it has jobs.
    pub(super) jobs: Option<Vec<Job>>,
}

#[derive(Serialize)]
pub(super) struct LimitStatus<'a> {
    pub(super) name: &'a str,
    #[serde(flatten)]
    pub(super) limits: LimitValues,
    pub(super) pause: Option<Until>,
    pub(super) pace: Option<f64>,
}

#[derive(Serialize)]
pub(super) struct GroupStatus {
    /// A long one is cut.
    pub(super) value: String,
    #[serde(flatten)]
    pub(super) limits: LimitValues,
    pub(super) pause: Option<Until>,
    pub(super) breaker_open: bool,
    pub(super) pace: Option<f64>,
}

#[derive(Serialize)]
pub(super) struct LimitValues {
    pub(super) deployed: Limits,
    /// What `limit` has set.
    pub(super) overridden: Option<Limits>,
    /// When the last of those values ends, and when each does that has an end.
    pub(super) overridden_until: Option<String>,
    pub(super) overridden_ends: BTreeMap<&'static str, String>,
    #[serde(skip)]
    pub(super) overrides: Overrides,
}

#[derive(Serialize)]
pub(super) struct Until {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cause: Option<String>,
    pub(super) until: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Job {
    pub(super) name: String,
    /// A deferred task has none.
    pub(super) execution: Option<String>,
    pub(super) seconds: u64,
}
