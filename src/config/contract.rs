//! What the states that use an activity say about it. This is stored data.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Not;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::states::{
    self, Placed, REQUEUED, TIMEOUT, error_names, is_catch_all, items, number, retries, retries_by_name,
};

/// An error name that no rule lists, so only a catch-all rule retries it.
const ANY_OTHER_ERROR: &str = "any other error";
/// The timeout that the worker assumes when a state computes it from a path or an expression, which it can't evaluate.
pub(super) const COMPUTED_SECONDS: u32 = 6;

/// Keyed by the activity's ARN. An activity that no state uses has no entry.
pub(crate) type Contracts = BTreeMap<String, Contract>;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Contract {
    /// Every state retries `Worker.Requeued` by name.
    pub(crate) requeues: bool,
    /// Every state has a catch-all rule that retries any other error.
    pub(crate) retries_any_error: bool,
    /// The errors that every state retries. This matters only if `retries_any_error` is false.
    pub(crate) retried_errors: BTreeSet<String>,
    /// The errors that some state catches or refuses to retry. They are blamed on the input.
    pub(crate) input_errors: BTreeSet<String>,
    /// Some state is in a Map that continues after any error. A circuit breaker would hold back the bad items, which
    /// would then use up the Map's concurrency.
    pub(crate) passes_over_bad_rows: bool,
    /// The shortest `HeartbeatSeconds` of any state. The next field is the shortest `TimeoutSeconds`.
    pub(crate) heartbeat_seconds: Option<u32>,
    pub(crate) timeout_seconds: Option<u32>,
    /// The longest `TimeoutSeconds`, if every state gives a number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) longest_timeout_seconds: Option<u32>,
    /// Some state computes its timeout from each input.
    #[serde(skip_serializing_if = "Not::not")]
    pub(crate) has_computed_timeout: bool,
    /// Every state retries a task that has timed out.
    #[serde(skip_serializing_if = "Not::not")]
    pub(crate) retries_timeouts: bool,
}

impl Contract {
    /// Adds what a definition says about these activities.
    pub(crate) fn add_all(contracts: &mut Contracts, definition: &Value, is_served: impl Fn(&str) -> bool) {
        for task in states::all(definition) {
            if is_served(task.resource) && !states::is_release(task.state) {
                Self::of(&task).add_to(contracts, task.resource);
            }
        }
    }

    pub(crate) fn add_to(self, contracts: &mut Contracts, activity: &str) {
        let both = match contracts.remove(activity) {
            Some(others) => others.and(self),
            None => self,
        };
        contracts.insert(activity.to_owned(), both);
    }

    fn of(task: &Placed) -> Self {
        let state = task.state;
        let rules = items(&state["Retry"]).chain(items(&state["Catch"]));
        let named = rules.flat_map(error_names).filter(|name| !name.starts_with("States.")).map(str::to_owned);
        // A rule that catches all is there for bad releases, and doesn't outweigh a `Catch` that names the error.
        let (retried_errors, input_errors) = named.partition(|name| retries_by_name(state, name));
        let seconds = |field: &str| number(&state[field]).map(|seconds| seconds as u32).filter(|seconds| *seconds > 0);
        let is_computed = |field: &str| {
            state.get(format!("{field}Path")).is_some() || (state[field].is_string() && seconds(field).is_none())
        };
        Self {
            requeues: retries_by_name(state, REQUEUED),
            retries_any_error: retries(state, &[ANY_OTHER_ERROR]),
            retried_errors,
            input_errors,
            passes_over_bad_rows: passes_over_bad_rows(task),
            heartbeat_seconds: seconds("HeartbeatSeconds")
                .or(is_computed("HeartbeatSeconds").then_some(COMPUTED_SECONDS)),
            timeout_seconds: seconds("TimeoutSeconds"),
            longest_timeout_seconds: seconds("TimeoutSeconds"),
            has_computed_timeout: is_computed("TimeoutSeconds"),
            retries_timeouts: retries(state, &[TIMEOUT]),
        }
    }

    fn and(self, other: Self) -> Self {
        let both_retry = |name: &&String| self.retries(name) && other.retries(name);
        let shorter = |one: Option<u32>, another| one.into_iter().chain(another).min();
        Self {
            requeues: self.requeues && other.requeues,
            retries_any_error: self.retries_any_error && other.retries_any_error,
            retried_errors: self.retried_errors.union(&other.retried_errors).filter(both_retry).cloned().collect(),
            input_errors: &self.input_errors | &other.input_errors,
            passes_over_bad_rows: self.passes_over_bad_rows || other.passes_over_bad_rows,
            heartbeat_seconds: shorter(self.heartbeat_seconds, other.heartbeat_seconds),
            timeout_seconds: shorter(self.timeout_seconds, other.timeout_seconds),
            longest_timeout_seconds: self
                .longest_timeout_seconds
                .zip(other.longest_timeout_seconds)
                .map(|(one, another)| one.max(another)),
            has_computed_timeout: self.has_computed_timeout || other.has_computed_timeout,
            retries_timeouts: self.retries_timeouts && other.retries_timeouts,
        }
    }

    pub(crate) fn retries(&self, error: &str) -> bool {
        self.retries_any_error || self.retried_errors.contains(error)
    }
}

/// Whether a Map continues after this task fails, because it has a catch-all `Catch` inside or tolerates failed items.
fn passes_over_bad_rows(task: &Placed) -> bool {
    let Some(outermost) = task.holders.iter().position(|holder| holder["Type"] == "Map") else { return false };
    let catches_all = |state: &&Value| items(&state["Catch"]).flat_map(error_names).any(is_catch_all);
    let tolerates = |holder: &&Value| {
        let mut fields = holder.as_object().into_iter().flatten();
        fields.any(|(name, value)| name.starts_with("ToleratedFailure") && number(value) != Some(0.0))
    };
    task.holders[outermost + 1..].iter().chain([&task.state]).any(catches_all) || task.holders.iter().any(tolerates)
}
