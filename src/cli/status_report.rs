//! The data that `status` reports, either as JSON or through `status_text`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::blocked::Blocked;
use super::forecast::Forecast;
use super::in_force::InForce;
use crate::config::Limits;
use crate::lease::Overrides;

/// One activity's status. Programs read its JSON, so the field names must not change.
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
    /// The latest error that keeps the circuit breaker open.
    pub(super) breaker_error: Option<String>,
    /// The learned rate, in calls a second.
    pub(super) pace: Option<f64>,
    pub(super) window: Option<WindowStatus>,
    /// What the worker has concluded about errors that it doesn't know by name.
    pub(super) conclusions: Vec<String>,
    /// How many inputs are set aside because the API throttled them.
    pub(super) throttled_inputs: usize,
    /// How many inputs will run alone, because a worker died while it was running them.
    pub(super) suspect_inputs: usize,
    #[serde(flatten)]
    pub(super) limits: LimitValues,
    pub(super) in_force: InForce,
    /// The named limit that it is under.
    pub(super) limit: Option<&'a str>,
    /// Why no task is claimed. Unknown without a table.
    pub(super) blocked: Option<Blocked>,
    /// Whether any state machine is watched or was found. Without one, the waiting tasks can't be counted.
    #[serde(skip)]
    pub(super) has_machines: bool,
    #[serde(flatten)]
    pub(super) forecast: Forecast,
    /// Its handler is in a Rust program, whose code may override what is shown as deployed.
    pub(super) settings_may_differ: bool,
    /// The state machines that use the activity but are missing from `WORKER_WATCH_ARNS`.
    pub(super) unwatched: Vec<String>,
    /// The groups that are paused or limited, if the activity has groups.
    pub(super) groups: Option<Vec<GroupStatus>>,
    /// The open jobs, oldest first, if the activity has jobs.
    pub(super) jobs: Option<Vec<Job>>,
}

#[derive(Serialize)]
pub(super) struct LimitStatus<'a> {
    pub(super) name: &'a str,
    #[serde(flatten)]
    pub(super) limits: LimitValues,
    pub(super) pause: Option<Until>,
    pub(super) pace: Option<f64>,
    pub(super) window: Option<WindowStatus>,
}

#[derive(Serialize)]
pub(super) struct GroupStatus {
    /// The value at the group key, truncated if it is long.
    pub(super) value: String,
    #[serde(flatten)]
    pub(super) limits: LimitValues,
    pub(super) pause: Option<Until>,
    pub(super) breaker_open: bool,
    pub(super) pace: Option<f64>,
    pub(super) window: Option<WindowStatus>,
}

/// The learned concurrency, and the same in words with its reason.
#[derive(Serialize)]
pub(super) struct WindowStatus {
    pub(super) calls: usize,
    pub(super) detail: String,
}

#[derive(Serialize)]
pub(super) struct LimitValues {
    pub(super) deployed: Limits,
    /// The values that the `limit` command has set.
    pub(super) overridden: Option<Limits>,
    /// When the last override expires. The next field gives the time for each override that expires.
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
    /// The execution's ARN. A deferred task has no execution.
    pub(super) execution: Option<String>,
    pub(super) seconds: u64,
}
