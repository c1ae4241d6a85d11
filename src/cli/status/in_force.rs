//! What `status` says of an activity's policy: each value in force, and where it comes from.

use serde::Serialize;

use crate::config::settings::THROTTLE_ERRORS;
use crate::config::{ActivitySpec, BreakerSetting, Config, Contract, Policy, dispute};
use crate::invocation::{Mark, Reading};
use crate::lease::Millis;

/// Programs read this as JSON, so the field names must not change.
#[derive(Serialize)]
pub(super) struct InForce {
    pub(super) requeue: Sourced<bool>,
    /// Here and in `heartbeat_seconds`, 0 means off.
    pub(super) breaker_failures: Sourced<usize>,
    pub(super) heartbeat_seconds: Sourced<f64>,
    pub(super) input_errors: Vec<Sourced<String>>,
    /// Why the state machines' definitions were not used, or did not turn a feature on.
    pub(super) note: Option<String>,
    /// The part of the note that calls for a change.
    #[serde(skip)]
    pub(super) warning: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Sourced<T> {
    pub(super) value: T,
    pub(super) source: Source,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Source {
    Setting,
    Machines,
    Default,
}

/// `stored` is what the table has, if that could be read.
pub(super) fn find(spec: &ActivitySpec, config: &Config, stored: Option<&(Reading, Mark)>, now: Millis) -> InForce {
    let (contract, note) = contract_of(spec, config, stored, now);
    let [policy, without] = [contract, None].map(|contract| Policy::new(spec, contract));
    let source = |is_set, differs| match (is_set, differs) {
        (true, _) => Source::Setting,
        (false, true) => Source::Machines,
        (false, false) => Source::Default,
    };
    let given = &spec.given;
    let input_error =
        |name: &String| Sourced { value: name.clone(), source: source(given.breaker_ignore.contains(name), true) };
    // The worker reads the definitions when its first task arrives. Before that, a note on groups could be wrong.
    let is_known = contract.is_some() || config.watched.is_empty();
    let for_groups = policy.why_groups_are_held_back().filter(|_| spec.groups.is_some() && is_known);
    let disagreement =
        contract.and_then(dispute::describe).map(|what| format!("{what}. To avoid that, {}", dispute::FIX));
    let own_loops = contract.into_iter().flat_map(|contract| contract.own_loops.keys());
    let own_loops = own_loops.filter(|error| !spec.is_throttle(error)).map(|error| {
        format!(
            "{error} is retried so often that it counts as the state's own loop. If it means overload, list it in \
             {THROTTLE_ERRORS}"
        )
    });
    let join = |one: String, other: String| format!("{one}; {other}");
    let warning = for_groups.map(str::to_owned).into_iter().chain(disagreement).reduce(join);
    let note = note.into_iter().chain(warning.clone()).chain(own_loops).reduce(join);
    // The states can turn off a circuit breaker that is only set to `on`.
    let is_breaker_set = given.breaker_failures.is_some() && policy.breaker_failures == without.breaker_failures;
    InForce {
        requeue: Sourced { value: policy.requeues, source: source(given.requeues.is_some(), contract.is_some()) },
        breaker_failures: Sourced {
            value: policy.breaker_failures.unwrap_or(0),
            source: source(is_breaker_set, contract.is_some()),
        },
        heartbeat_seconds: Sourced {
            value: policy.heartbeat.unwrap_or_default().as_secs_f64(),
            source: source(given.heartbeat.is_some(), policy.heartbeat != without.heartbeat),
        },
        input_errors: policy.input_errors.iter().map(input_error).collect(),
        note,
        warning,
    }
}

const IN_A_TOLERANT_MAP: &str = "the circuit breaker is off because every state is inside a Map that continues after \
                                 any error, where bad items would keep the circuit breaker open";

fn contract_of<'a>(
    spec: &ActivitySpec,
    config: &Config,
    stored: Option<&'a (Reading, Mark)>,
    now: Millis,
) -> (Option<&'a Contract>, Option<String>) {
    let without = |why: &str| (None, Some(why.to_owned()));
    if config.watched.is_empty() {
        return without("no state machine is watched, so the worker reads no definitions");
    }
    let Some((reading, mark)) = stored else {
        return without(
            "without the worker's DynamoDB table, this command can't tell what the worker found in the definitions",
        );
    };
    if mark.activities(config, now).contains(&spec.name) {
        return without(
            "a state machine that is not watched uses the activity, so the worker ignores all the definitions",
        );
    }
    let unread = reading
        .problem
        .as_ref()
        .map(|problem| format!("the worker can't read the state machine definitions: {problem}"));
    let Some(contracts) = &reading.contracts else {
        return without(
            unread.as_deref().unwrap_or("the worker will read the state machine definitions when the first task comes"),
        );
    };
    let Some(contract) = contracts.get(spec.arn.as_str()) else {
        return without("no watched state machine uses the activity");
    };
    let why_less = match contract {
        Contract { passes_over_bad_rows: true, .. } if spec.given.breaker_failures == Some(BreakerSetting::On) => {
            Some(IN_A_TOLERANT_MAP)
        }
        _ if spec.given.requeues.is_some() => None,
        _ if reading.held_back.contains(spec.arn.as_str()) => Some(
            "requeue stays off until the worker knows that every running execution has the Retry rule for \
             Worker.Requeued",
        ),
        Contract { requeues: false, .. } => {
            Some("a state that uses the activity has no Retry rule for Worker.Requeued")
        }
        _ if spec.given.breaker_failures.is_some() => None,
        Contract { retries_any_error: false, .. } => {
            Some("the circuit breaker needs a Retry rule for States.TaskFailed in every state that uses the activity")
        }
        Contract { passes_over_bad_rows: true, .. } => Some(IN_A_TOLERANT_MAP),
        _ => None,
    };
    (Some(contract), unread.or(why_less.map(str::to_owned)))
}
