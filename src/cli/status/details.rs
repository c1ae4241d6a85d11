//! The lines that follow the table, for one queue or one named limit.

use std::cmp::Reverse;

use super::blocked::Blocked;
use super::count::WaitingExecution;
use super::in_force::{InForce, Source};
use super::report::{GroupStatus, Job, LimitStatus, LimitValues, Status, Until, WindowStatus};
use super::words::span;
use crate::cli::limit::describe;
use crate::cli::output::one_line;

/// More of a list than this would push the table off the screen.
const SHORT_LIST: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    /// What helps with the queue's problem.
    Problem,
    Everything,
}

/// Every text passes through `one_line` here, since errors, tenants and executions are named by users.
struct Lines {
    lines: Vec<String>,
    depth: Depth,
}

impl Lines {
    fn add(&mut self, label: &str, text: impl AsRef<str>) {
        let label = if label.is_empty() { String::new() } else { format!("{label}:") };
        self.lines.push(format!("  {label:<8} {}", one_line(text.as_ref())));
    }

    /// Each entry may have several lines.
    fn add_list<T>(&mut self, label: &str, entries: &[T], lines_of: impl Fn(&T) -> Vec<String>) {
        let shown = if self.depth == Depth::Everything { entries.len() } else { entries.len().min(SHORT_LIST) };
        for (index, line) in entries[..shown].iter().flat_map(lines_of).enumerate() {
            self.add(if index == 0 { label } else { "" }, line);
        }
        if shown < entries.len() {
            self.add("", format!("--details shows {} more", entries.len() - shown));
        }
    }

    fn add_limits(&mut self, values: &LimitValues, pace: Option<f64>, window: Option<&WindowStatus>) {
        if values.overridden.is_some() {
            self.add("limit", describe(&values.overrides, values.deployed));
        }
        pace.inspect(|pace| self.add("pace", learned_rate(*pace)));
        window.inspect(|window| self.add("window", &window.detail));
    }
}

pub(super) fn of_queue(status: &Status, depth: Depth) -> Vec<String> {
    let mut lines = Lines { lines: vec![one_line(&format!("{}: {}", status.label, status.state.text))], depth };
    status.state.next.as_ref().inspect(|next| lines.add("next", next));
    lines.add_list("oldest", &status.oldest, execution);
    if let Some(since) = status.failures_since.as_ref().filter(|_| !status.failures.is_empty()) {
        let mut failures = Vec::from_iter(&status.failures);
        failures.sort_by_key(|(_, count)| Reverse(**count));
        let each = Vec::from_iter(failures.iter().map(|(name, count)| format!("{count} with {name}")));
        lines.add("failed", format!("{} since {since}, counting each try but no requeue", each.join(", ")));
    }
    if depth == Depth::Everything || !status.state.is_held {
        lines.add_list("errors", &status.conclusions, |conclusion| vec![conclusion.clone()]);
        lines.add_limits(&status.limits, status.pace, status.window.as_ref());
    }
    if status.throttled_inputs > 0 {
        lines.add("inputs", format!("{} set aside, because the API throttles them", status.throttled_inputs));
    }
    if status.suspect_inputs > 0 {
        let count = status.suspect_inputs;
        lines.add("inputs", format!("{count} will run alone, because a worker died while it was running them"));
    }
    lines.add_list("missing", &status.unwatched, |machine| vec![format!("{machine} is not watched")]);
    lines.add_list("tenants", status.groups.as_deref().unwrap_or_default(), |it| vec![group(it)]);
    lines.add_list("jobs", status.jobs.as_deref().unwrap_or_default(), |Job { name, execution, seconds }| {
        vec![format!("{}, for {}", execution.as_ref().unwrap_or(name), span(*seconds))]
    });
    if depth == Depth::Everything {
        add_lease(&mut lines, status);
        add_in_force(&mut lines, &status.in_force);
    }
    lines.lines
}

pub(super) fn of_limit(LimitStatus { name, limits, pace, window, .. }: &LimitStatus) -> Vec<String> {
    let mut lines = Lines { lines: vec![one_line(&format!("{name}, a named limit"))], depth: Depth::Everything };
    let values = limits.deployed.by_key().into_iter().filter_map(|(key, value)| Some(format!("{key} {}", value?)));
    lines.add("shares", Vec::from_iter(values).join(", "));
    lines.add_limits(limits, *pace, window.as_ref());
    lines.lines
}

fn execution(WaitingExecution { execution, seconds, last_error, console_url }: &WaitingExecution) -> Vec<String> {
    let name = execution.rsplit(':').next().unwrap_or_default();
    let error = last_error.as_ref().map(|error| format!(", and last failed with {error}")).unwrap_or_default();
    vec![format!("{name} has waited {}{error}", span(*seconds)), console_url.as_ref().unwrap_or(execution).clone()]
}

fn group(GroupStatus { value, limits, pause, breaker_open, pace, window }: &GroupStatus) -> String {
    let paused = pause.as_ref().map(|Until { cause, until, .. }| {
        format!("paused until {}: {}", until.as_deref().unwrap_or("`resume`"), cause.as_deref().unwrap_or_default())
    });
    let reasons = [
        paused.or(breaker_open.then(|| "its circuit breaker is open, so its next task is a probe".to_owned())),
        limits.overridden.map(|_| describe(&limits.overrides, limits.deployed)),
        pace.map(learned_rate),
        window.as_ref().map(|window| window.detail.clone()),
    ];
    format!("{value:?}: {}", Vec::from_iter(reasons.into_iter().flatten()).join("; "))
}

fn learned_rate(per_second: f64) -> String {
    format!("{per_second:.2} calls a second, learned from the calls that failed")
}

fn add_lease(lines: &mut Lines, status: &Status) {
    if let Some(Blocked { reason, detail, until }) = &status.blocked {
        let until = until.as_ref().map(|until| format!(", until {until}")).unwrap_or_default();
        lines.add("blocked", format!("{reason}{until}: {detail}"));
    }
    let lease = match &status.holder {
        Some(Until { name: Some(name), until: Some(until), .. }) => {
            format!("held by {name}, until {until} unless it is renewed")
        }
        _ if status.has_item => "free".to_owned(),
        _ if status.has_table => "not known".to_owned(),
        _ => "not known without WORKER_TABLE".to_owned(),
    };
    lines.add("lease", lease);
}

fn add_in_force(lines: &mut Lines, in_force: &InForce) {
    let InForce { requeue, breaker_failures, heartbeat_seconds, input_errors, note, .. } = in_force;
    let from = |source| match source {
        Source::Setting => "from a setting",
        Source::Machines => "from the watched state machines",
        Source::Default => "by default",
    };
    let or_off = |is_on: bool, value: String| if is_on { value } else { "off".to_owned() };
    let failures = or_off(breaker_failures.value > 0, format!("after {} failures", breaker_failures.value));
    let heartbeats = or_off(heartbeat_seconds.value > 0.0, format!("every {:.1} s", heartbeat_seconds.value));
    lines.add("requeue", format!("{}, {}", or_off(requeue.value, "on".to_owned()), from(requeue.source)));
    lines.add("breaker", format!("{failures}, {}", from(breaker_failures.source)));
    for source in [Source::Setting, Source::Machines] {
        let names = Vec::from_iter(input_errors.iter().filter(|it| it.source == source).map(|it| it.value.as_str()));
        if !names.is_empty() {
            lines.add("ignores", format!("{}, {}", names.join(", "), from(source)));
        }
    }
    lines.add("heartbeats", format!("{heartbeats}, {}", from(heartbeat_seconds.source)));
    note.as_ref().inspect(|note| lines.add("note", note));
}
