//! The data that `status` reports, either as JSON or as text.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::blocked::{self, Blocked};
use super::count::{Count, Waiting, WaitingExecution};
use super::flow::Flow;
use super::in_force::InForce;
use super::queue::Queue;
use super::state::State;
use crate::config::{ActivitySpec, LimitSpec, Limits};
use crate::jobs::Index;
use crate::lease::{Item, Millis, Overrides, Pause, ScopeState, time_of};
use crate::service::backlog::Backlog;

/// Programs read this as JSON, so no field name in this file may change. A value that is not known is null.
#[derive(Default, Serialize)]
pub(super) struct Report<'a> {
    pub(super) activities: Vec<Status<'a>>,
    pub(super) limits: Vec<LimitStatus<'a>>,
    /// What could not be read, and whether the command should fail for that.
    pub(super) unread: Vec<String>,
    #[serde(skip)]
    pub(super) is_incomplete: bool,
    /// Until AWS's quotas allow the next report.
    #[serde(skip)]
    pub(super) rest: Duration,
}

#[derive(Serialize)]
pub(super) struct Status<'a> {
    pub(super) name: &'a str,
    pub(super) arn: &'a str,
    /// Its name, or its activity's if another worker has a queue of the same name.
    #[serde(skip)]
    pub(super) label: &'a str,
    pub(super) state: State,
    pub(super) waiting: Option<Waiting>,
    pub(super) oldest: Vec<WaitingExecution>,
    pub(super) running: Option<u64>,
    /// The concurrency in force.
    #[serde(skip)]
    pub(super) slots: usize,
    pub(super) arrivals_per_second: Option<f64>,
    pub(super) departures_per_second: Option<f64>,
    /// The worker's own recent rate, measured while there was a backlog.
    pub(super) tasks_per_second: Option<f64>,
    pub(super) seconds_left: Option<u64>,
    pub(super) limited_by: Option<LimitedBy>,
    pub(super) failures: BTreeMap<String, u64>,
    pub(super) failures_since: Option<String>,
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
pub(super) struct LimitedBy {
    reason: String,
    /// The fraction of the time for which this was the limit, from 0 to 1.
    share: f64,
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

impl<'a> Status<'a> {
    /// The count of the `backlog` began at `counted_at`.
    pub(super) fn new(queue: Queue<'a>, backlog: Option<&Backlog>, counted_at: Millis) -> Self {
        let Queue { spec, fleet, ref item, now, .. } = queue;
        let measured = backlog.map(|backlog| {
            let own = Vec::from_iter(backlog.tasks.iter().filter(|task| task.record.activity == spec.arn.as_str()));
            (Count::new(&queue, backlog, &own, counted_at), Flow::new(&queue, backlog, &own, counted_at))
        });
        let (count, flow) = measured.as_ref().map(|(count, flow)| (count, flow)).unzip();
        let blocked = blocked::find(&queue, count.is_some_and(|it| it.waiting.tasks == 0 && !it.waiting.at_least));
        let state = State::of(&queue, blocked.as_ref(), count.zip(flow));
        let (scope, tasks_per_second) = (queue.scope(), item.recent.rate(now));
        let limited_by = item.recent.main_blocked_reason().filter(|_| tasks_per_second.is_some());
        let (failures, failures_since) = item.recent.failures();
        let holder = item.live_holder(now);
        Self {
            name: &spec.name,
            arn: spec.arn.as_str(),
            label: queue.name,
            seconds_left: state.seconds_left,
            state,
            waiting: count.map(|count| count.waiting),
            oldest: count.map(|count| count.oldest.clone()).unwrap_or_default(),
            running: count.map(|count| count.running).or(queue.has_item.then(|| queue.held_tasks().running as u64)),
            slots: queue.limits().concurrency.unwrap_or(spec.concurrency),
            arrivals_per_second: flow.map(|flow| flow.arrivals),
            departures_per_second: flow.map(|flow| flow.departures),
            tasks_per_second,
            limited_by: limited_by.map(|(reason, share)| LimitedBy { reason: reason.to_owned(), share }),
            failures: failures.into_iter().map(|(name, count)| (name.to_owned(), count)).collect(),
            failures_since: failures_since.map(time_of),
            has_table: fleet.config.table.is_some(),
            has_item: queue.has_item,
            holder: holder.map(|it| Until {
                name: Some(it.owner.clone()),
                cause: None,
                until: Some(time_of(it.expires)),
            }),
            pause: queue.pause().map(Until::of),
            breaker_open: scope.is_breaker_open(),
            breaker_error: scope.breaker.open_error.clone(),
            pace: scope.learned_rate(),
            window: window_of(scope),
            conclusions: item.back_pressure.evidence.conclusions(now).collect(),
            throttled_inputs: item.back_pressure.inputs.set_aside(now),
            suspect_inputs: if item.crashes.watch_until > now { item.crashes.suspects.len() } else { 0 },
            limits: limit_values(spec.limits(), scope, now),
            limit: spec.limit.as_deref(),
            blocked,
            settings_may_differ: fleet.is_in_other_code(spec),
            unwatched: queue.unwatched.iter().map(ToString::to_string).collect(),
            groups: spec.groups.as_ref().map(|groups| held_back_groups(groups.limits, item, now)),
            jobs: queue.jobs.map(|index| jobs_of(spec, index, now)),
            in_force: queue.in_force,
        }
    }
}

impl<'a> LimitStatus<'a> {
    pub(super) fn new(spec: &'a LimitSpec, item: &Item, now: Millis) -> Self {
        let scope = &item.back_pressure.scope;
        Self {
            name: &spec.name,
            limits: limit_values(spec.limits, scope, now),
            pause: scope.pause_at(now).map(Until::of),
            pace: scope.learned_rate(),
            window: window_of(scope),
        }
    }
}

impl Until {
    fn of(pause: &Pause) -> Self {
        Self { name: None, cause: Some(pause.cause.clone()), until: pause.until.map(time_of) }
    }
}

/// Paused ones first.
fn held_back_groups(deployed: Limits, item: &Item, now: Millis) -> Vec<GroupStatus> {
    let held_back = item.back_pressure.groups.each.values().filter(|group| group.is_held_back(now));
    let mut groups = Vec::from_iter(held_back.map(|held| {
        let state = &held.state;
        GroupStatus {
            value: held.name.to_string(),
            limits: limit_values(deployed, state, now),
            pause: state.pause_at(now).map(Until::of),
            breaker_open: state.is_breaker_open(),
            pace: state.learned_rate(),
            window: window_of(state),
        }
    }));
    groups.sort_by_key(|it| (it.pause.is_none() && !it.breaker_open, it.value.clone()));
    groups
}

fn limit_values(deployed: Limits, state: &ScopeState, now: Millis) -> LimitValues {
    let overrides = &state.operator.overrides;
    let current = overrides.at(now);
    let ends = current.by_key().into_iter().zip(overrides.ends());
    LimitValues {
        deployed,
        overridden: (current != Limits::default()).then_some(current),
        overridden_until: overrides.until(now).map(time_of),
        overridden_ends: ends.filter_map(|((key, value), end)| Some((key, time_of(value.and(end)?)))).collect(),
        overrides: overrides.clone(),
    }
}

fn window_of(state: &ScopeState) -> Option<WindowStatus> {
    state.pacing.window.map(|window| WindowStatus { calls: window.calls, detail: window.explain() })
}

fn jobs_of(spec: &ActivitySpec, index: Index, now: Millis) -> Vec<Job> {
    let mut jobs = Vec::from_iter(index.jobs.into_iter().map(|(name, since)| Job {
        execution: spec.job_machine.as_ref().map(|machine| machine.execution(&name)),
        seconds: now.saturating_sub(since) / 1_000,
        name,
    }));
    jobs.sort_by_key(|job| std::cmp::Reverse(job.seconds));
    jobs
}
