//! Says in one sentence what state a queue is in, and what to do next. docs/reference/status.md lists the states.

use serde::Serialize;

use super::blocked::Blocked;
use super::count::Count;
use super::flow::{Flow, Trend};
use super::limiting::{self, Limiting};
use super::queue::Queue;
use super::words::{number, span};
use crate::admission::{Reason, too_many_groups};
use crate::config::settings::{GROUP_TASKS_PER_SECOND, WATCH_ARNS};
use crate::lease::{BlockedReason, Millis, PauseKind, ScopeState, StoredGroup};

/// A task may wait this long for the next scheduled invocation, with nothing wrong.
const USUAL_WAIT: Millis = 60_000;
/// Two scheduled invocations have been due in this time.
const OVERDUE: Millis = 150_000;

/// Programs read this as JSON, so the field names and the codes must not change.
#[derive(Serialize)]
pub(super) struct State {
    pub(super) code: &'static str,
    pub(super) text: String,
    /// What the operator can do about it.
    pub(super) next: Option<String>,
    pub(super) is_problem: bool,
    /// The queue or one of its tenants gets no turn, so what sets its speed doesn't matter for now.
    #[serde(skip)]
    pub(super) is_held: bool,
    #[serde(skip)]
    pub(super) seconds_left: Option<u64>,
}

impl State {
    fn healthy(code: &'static str, text: impl Into<String>) -> Self {
        Self { code, text: text.into(), next: None, is_problem: false, is_held: false, seconds_left: None }
    }

    fn problem(code: &'static str, text: impl Into<String>, next: impl Into<String>) -> Self {
        Self { next: Some(next.into()), is_problem: true, ..Self::healthy(code, text) }
    }

    /// The first state that applies. Whatever holds a backlog comes first, so a held backlog never gets a time left.
    pub(super) fn of(queue: &Queue, blocked: Option<&Blocked>, measured: Option<(&Count, &Flow)>) -> Self {
        let held = stopped_by_error(queue, blocked)
            .or_else(|| queue.items().find_map(|(name, item)| paused(queue, name, &item.back_pressure.scope)))
            .or_else(|| dead_worker(queue))
            .or_else(|| stopped_tenants(queue))
            .or_else(|| held_by_the_worker(blocked?))
            .map(|state| State { is_held: true, ..state });
        let Some((count, flow)) = measured else { return held.unwrap_or_else(|| not_counted(queue)) };
        let state = held.or_else(|| failing(queue, flow)).or_else(|| no_worker(queue, blocked, count, flow));
        let mut state = state.unwrap_or_else(|| moving(queue, blocked, count, flow));
        let waiting = count.waiting;
        if waiting.tasks == 0 && !waiting.at_least && !waiting.estimate {
            state.seconds_left = Some(0);
        }
        if state.is_problem { state } else { with_warnings(queue, state) }
    }
}

fn stopped_by_error(queue: &Queue, blocked: Option<&Blocked>) -> Option<State> {
    blocked.filter(|blocked| blocked.reason == BlockedReason::ERROR)?;
    let error = &queue.item.blocked.as_ref()?.detail;
    let next = format!("Fix this, and the next invocation will try again: {error}");
    Some(State::problem("error", "the worker has stopped with an error", next))
}

/// `name` is that of the queue or of its named limit, whichever has this `scope`.
fn paused(queue: &Queue, name: &str, scope: &ScopeState) -> Option<State> {
    let (code, why, next) = why_stopped(queue, scope, &queue.command(&["resume", name]))?;
    let whose = if name == queue.name { String::new() } else { format!("its limit {name} is ") };
    Some(State::problem(code, format!("{whose}paused{why}"), next))
}

/// The state's code, the words that follow "paused", and the next step. `resume` is the command that ends the pause.
fn why_stopped(queue: &Queue, scope: &ScopeState, resume: &str) -> Option<(&'static str, String, String)> {
    if !queue.is_stopped(scope) {
        return None;
    }
    let pause = scope.pause_at(queue.now);
    let kind = pause.map(|pause| pause.kind).or(scope.backoff.cause())?;
    let time_left = pause.and_then(|pause| pause.until).map(|until| span((until - queue.now).div_ceil(1_000)));
    let more = time_left.map(|time| format!(" for {time} more")).unwrap_or_default();
    let by_itself = format!("The worker tries again within 5 minutes, or at once if you run {resume}.");
    Some(match kind {
        PauseKind::Operator => {
            ("paused", format!(" by an operator{more}"), format!("When the work may go on, run {resume}."))
        }
        PauseKind::Breaker if scope.breaker.has_no_credit => {
            ("no_credit", ": the API says that there is no credit left".to_owned(), format!("Pay. {by_itself}"))
        }
        PauseKind::Breaker => {
            let error = scope.breaker.open_error.as_deref().unwrap_or("errors");
            ("breaker", format!(": its calls keep failing with {error}"), format!("Fix the cause. {by_itself}"))
        }
        PauseKind::Handler => {
            let cause = scope.backoff.pause.as_ref().map_or("", |pause| &pause.cause);
            ("no_handler", ": the handler can't be called".to_owned(), format!("Fix this: {cause}. {by_itself}"))
        }
        PauseKind::Api if scope.backoff.is_on(PauseKind::Api) => {
            let next = format!("See whether a quota at the API is used up. {by_itself}");
            ("throttled", ": the API is throttling every call".to_owned(), next)
        }
        PauseKind::Api => {
            let next = format!("Nothing, unless the wait was meant for only one request. Then run {resume}.");
            ("throttled", format!("{more}: the API asked for a wait"), next)
        }
    })
}

fn dead_worker(queue: &Queue) -> Option<State> {
    let (name, claim) = queue.items().find_map(|(name, item)| Some((name, item.silent_claim(queue.now)?)))?;
    let time_left = span((claim.expires - queue.now).div_ceil(1_000));
    let text = format!("a worker has gone silent, and its slots stay taken for {time_left} more");
    let next = format!("If that worker is dead, {} frees them now.", queue.command(&["resume", name, "--force"]));
    Some(State::problem("dead_worker", text, next))
}

fn stopped_tenants(queue: &Queue) -> Option<State> {
    let stopped = queue.stopped_groups();
    let StoredGroup { name, state, .. } = stopped.first()?;
    // The table has only the start of a long value, and an invisible character could not be copied.
    let can_be_typed = !name.ends_with('…') && name.chars().all(|it| it.escape_debug().len() <= 2 && !it.is_control());
    let value = if can_be_typed { name } else { "VALUE" };
    let (_, why, next) = why_stopped(queue, state, &queue.command(&["resume", queue.name, "--group", value]))?;
    let next = if can_be_typed { next } else { format!("{next} For VALUE, put the tenant's whole key.") };
    let text = match stopped.len() {
        1 => format!("tenant {name:?} is paused{why}"),
        count => format!("{count} tenants are paused, such as {name:?}{why}"),
    };
    Some(State::problem("tenant_paused", text, next))
}

fn held_by_the_worker(blocked: &Blocked) -> Option<State> {
    if blocked.reason == Reason::Crash.name() {
        let text = "one task is running alone, because it may have crashed a worker";
        return Some(State::problem("crash", text, "Nothing. If it crashes the worker again, only that task fails."));
    }
    let next = format!("Raise {GROUP_TASKS_PER_SECOND}, or spread the tenants over more activities.");
    let state = State::problem("too_many_tenants", "too many tenants are waiting for their rates", next);
    (blocked.reason == too_many_groups().reason).then_some(state)
}

fn not_counted(queue: &Queue) -> State {
    let next = match queue.has_machines {
        true => "Fix what could not be read, which is named below.".to_owned(),
        false => format!("Set {WATCH_ARNS} to the state machines that use it, or pass --stack or --worker."),
    };
    State::problem("not_counted", "the waiting tasks can't be counted", next)
}

fn failing(queue: &Queue, flow: &Flow) -> Option<State> {
    let error = flow.failing_with.as_ref()?;
    let [pause, redrive] = [queue.command(&["pause", queue.name]), queue.command(&["redrive", "--error", error])];
    let next = format!("If that is unexpected, run {pause} and fix the cause. Then resume, and run {redrive}.");
    Some(State::problem("failing", format!("most tasks are failing, with {error}"), next))
}

fn no_worker(queue: &Queue, blocked: Option<&Blocked>, count: &Count, flow: &Flow) -> Option<State> {
    let has_worker = match blocked {
        Some(blocked) => blocked.reason != Reason::NotHolder.name(),
        None => queue.has_item,
    };
    let is_at_work = count.running > 0 || flow.departures > 0.0;
    if has_worker || is_at_work || count.longest_in_queue < OVERDUE {
        return None;
    }
    let next = "See that the worker's schedule is enabled, and that its log shows no error.";
    Some(State::problem("no_worker", "no worker is taking tasks", next))
}

/// The state of a queue that nothing holds, except for its limits.
fn moving(queue: &Queue, blocked: Option<&Blocked>, count: &Count, flow: &Flow) -> State {
    let waiting = count.waiting;
    if waiting.tasks == 0 {
        return match waiting.at_least {
            true => not_counted(queue),
            false => State::healthy("ok", "ok"),
        };
    }
    let Limiting { text: limit, next } = limiting::find(queue, blocked, count);
    let and = |what: &str| limit.as_ref().map_or(what.to_owned(), |limit| format!("{limit}; {what}"));
    let is_overdue = waiting.longest_seconds * 1_000 > USUAL_WAIT;
    if let Some(seconds) = flow.seconds_left(count) {
        let about = if waiting.at_least { "at least" } else { "about" };
        let state = State::healthy("draining", and(&format!("done in {about} {}", span(seconds))));
        return State { seconds_left: Some(seconds), ..state };
    }
    if 2 * count.retrying > waiting.tasks && !matches!(flow.trend, Trend::Grows | Trend::Burst) {
        let error = count.oldest.iter().find_map(|execution| execution.last_error.as_ref());
        let after = error.map(|error| format!(", after {error}")).unwrap_or_default();
        let tasks =
            if count.retrying == 1 { "1 task is".to_owned() } else { format!("{} tasks are", number(count.retrying)) };
        let text = format!("{tasks} waiting for a retry{after}");
        let next = "Step Functions will bring them back. If they keep failing, open one to see why.";
        return if is_overdue { State::problem("retrying", text, next) } else { State::healthy("retrying", text) };
    }
    match flow.trend {
        Trend::Burst if !is_overdue => {
            State::healthy("burst", and("a burst has just come, so it is too early for a time"))
        }
        Trend::Grows | Trend::Burst => State::problem("growing", and("the backlog is growing"), next),
        _ if !is_overdue => State::healthy("ok", "ok"),
        Trend::Level => State::problem("level", and("tasks come about as fast as they leave"), next),
        Trend::Shrinks { .. } => State::healthy("shrinking", and("the backlog is shrinking, but its end is uncertain")),
        Trend::Unknown => {
            State::problem("no_estimate", and("there is no rate yet to tell how long"), "Run this again in a minute.")
        }
    }
}

/// A queue that is healthy now may be set up in a way that will hurt later.
fn with_warnings(queue: &Queue, state: State) -> State {
    let (code, but, next) = match (queue.unwatched.first(), &queue.in_force.warning) {
        (Some(machine), _) => (
            "unwatched",
            format!("the state machine {} is not watched", machine.name()),
            format!("Add it to {WATCH_ARNS} and deploy. Its tasks can wait an hour, and they turn requeues off."),
        ),
        (None, Some(warning)) => ("warning", "its set-up has a problem".to_owned(), format!("Fix this: {warning}")),
        (None, None) => return state,
    };
    State { seconds_left: state.seconds_left, ..State::problem(code, format!("{}, but {but}", state.text), next) }
}
