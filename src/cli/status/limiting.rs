//! Names the limit that sets the speed of a queue with a backlog.

use super::blocked::Blocked;
use super::count::Count;
use super::queue::Queue;
use crate::admission::Reason;
use crate::config::Limits;
use crate::lease::NOT_HELD;

/// A queue that uses this much of a limit is taken to be held back by it.
const NEARLY_ALL: f64 = 0.85;

pub(super) struct Limiting {
    /// None, if no limit is known to be at work.
    pub(super) text: Option<String>,
    /// What would make the queue faster.
    pub(super) next: String,
}

pub(super) fn find(queue: &Queue, blocked: Option<&Blocked>, count: &Count) -> Limiting {
    let recent = &queue.item.recent;
    let lately = recent.rate(queue.now).and(recent.main_blocked_reason()).map(|(reason, _)| reason);
    let reason = lately.filter(|reason| *reason != NOT_HELD).or(blocked.map(|blocked| blocked.reason.as_str()));
    let (limits, scope) = (queue.limits(), queue.scope());
    // Under a high rate, each task waits too briefly for the worker to store a reason.
    let rate_in_force = limits.tasks_per_second.into_iter().chain(scope.learned_rate()).reduce(f64::min);
    let is_at_rate = rate_in_force.zip(recent.rate(queue.now)).is_some_and(|(limit, rate)| rate >= NEARLY_ALL * limit);
    let reason = reason.or(is_at_rate.then_some(Reason::Rate.name()));
    let is = |wanted: Reason| reason == Some(wanted.name());
    let slots = limits.concurrency.unwrap_or(usize::MAX);

    let is_rate_learned = scope.learned_rate().is_some_and(|it| limits.tasks_per_second.is_none_or(|set| it < set));
    let is_concurrency_learned = scope.learned_concurrency().is_some_and(|learned| learned < slots);
    let is_share_learned = queue.named_limit.as_ref().is_some_and(|it| it.item.back_pressure.scope.has_learned_limit());
    if (is(Reason::Rate) && is_rate_learned)
        || (is(Reason::Concurrency) && is_concurrency_learned)
        || (is(Reason::NamedLimit) && is_share_learned)
        || (is(Reason::Paused) && (scope.has_learned_limit() || queue.pause().is_some()))
    {
        return limiting("at the API's pace", "Start fewer executions, or have the API's own limit raised.");
    }

    let raise = |name: &str, option: &str| {
        format!("If the API allows more, raise the limit with {}.", queue.command(&["limit", name, option, "N"]))
    };
    let own = |value: String, unit: &str, option: &str, is_overridden: bool| {
        let whose = if is_overridden { "an operator's" } else { "its" };
        limiting(format!("at {whose} limit of {value} {unit}"), raise(queue.name, option))
    };
    let overridden = scope.operator.overrides.at(queue.now);
    match (limits.tasks_per_second, limits.units_per_minute, &queue.named_limit) {
        (Some(rate), ..) if is(Reason::Rate) => {
            own(rate.to_string(), "a second", "--tasks-per-second", overridden.tasks_per_second.is_some())
        }
        (_, Some(units), _) if is(Reason::Units) => {
            own(units.to_string(), "units a minute", "--units-per-minute", overridden.units_per_minute.is_some())
        }
        (.., Some(limit)) if is(Reason::NamedLimit) => {
            let option = match limit.spec.limits {
                Limits { tasks_per_second: Some(_), .. } => "--tasks-per-second",
                Limits { units_per_minute: Some(_), .. } => "--units-per-minute",
                _ => "--concurrency",
            };
            limiting(format!("at its share of the limit {}", limit.spec.name), raise(&limit.spec.name, option))
        }
        _ if is(Reason::Concurrency) || count.running >= slots as u64 => {
            own(slots.to_string(), "at once", "--concurrency", overridden.concurrency.is_some())
        }
        _ if is(Reason::NoRoom) || is(Reason::HandlerStarting) => {
            let detail = blocked.map_or("it is busy", |blocked| &blocked.detail);
            limiting("waiting for the handler", format!("See why it takes no more tasks: {detail}."))
        }
        _ if is(Reason::Group) || is_held_by_groups(queue, count) => {
            let command = queue.command(&["limit", queue.name, "--group", "VALUE"]);
            limiting(
                "at a tenant's limit",
                format!("If the API allows more, raise that tenant's limit with {command}."),
            )
        }
        _ if is(Reason::NotHolder) => {
            limiting("no worker is running just now", "The next scheduled invocation should start one within a minute.")
        }
        _ => Limiting {
            text: None,
            next: "No limit is holding it back. See whether the worker needs more memory, which buys CPU.".into(),
        },
    }
}

/// The worker sets aside or requeues a group's tasks without blocking the queue, so it stores no reason for that.
fn is_held_by_groups(queue: &Queue, count: &Count) -> bool {
    let mut groups = queue.item.back_pressure.groups.each.values();
    let has_limit = queue.spec.group_limits() != Limits::default() || groups.any(|it| it.is_held_back(queue.now));
    has_limit && (queue.held_tasks().not_started > 0 || count.retrying > 0)
}

fn limiting(text: impl Into<String>, next: impl Into<String>) -> Limiting {
    Limiting { text: Some(text.into()), next: next.into() }
}
