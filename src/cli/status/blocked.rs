//! Why an activity's queue is not being drained, as far as its items show.

use serde::Serialize;

use super::queue::Queue;
use crate::admission::{Reason, too_many_groups};
use crate::config::Limits;
use crate::lease::{BlockedReason, Item, MOST_GROUP_STARTS, Millis, time_of};

/// Programs read this as JSON, so the field names must not change.
#[derive(Serialize)]
pub(super) struct Blocked {
    pub(super) reason: String,
    pub(super) detail: String,
    pub(super) until: Option<String>,
}

fn blocked(reason: Reason, detail: impl Into<String>, until: Option<Millis>) -> Option<Blocked> {
    Some(Blocked { reason: reason.name().to_owned(), detail: detail.into(), until: until.map(time_of) })
}

/// Returns `None` if a worker is taking tasks. A queue that `is_empty` needs no worker, so it may do without one.
pub(super) fn find(queue: &Queue, is_empty: bool) -> Option<Blocked> {
    let Queue { item, now, .. } = queue;
    if !queue.has_item {
        return None;
    }
    if let Some(pause) = queue.pause() {
        return blocked(Reason::of_pause(pause), &pause.cause, pause.until);
    }
    if let Some(claim) = queue.items().find_map(|(_, item)| item.silent_claim(*now)) {
        let detail = format!(
            "{} has stopped renewing its lease. Its calls may still be running, so its slots stay taken. If that \
             worker is dead, `resume --force` frees them",
            claim.owner
        );
        return blocked(Reason::Concurrency, detail, Some(claim.expires));
    }
    let (limits, open_jobs) = (queue.limits(), queue.open_jobs());
    if limits.concurrency.is_some_and(|slots| open_jobs >= slots) {
        return blocked(Reason::Concurrency, format!("{open_jobs} open jobs are using all the slots"), None);
    }
    let as_stored = |BlockedReason { reason, detail }| Some(Blocked { reason, detail, until: None });
    // A holder may have stored these while it was waiting for the lease, or before a pause ended.
    let is_over = |stored: &BlockedReason| {
        [Reason::NotHolder, Reason::Paused, Reason::Breaker].iter().any(|reason| stored.reason == reason.name())
    };
    match item.blocked.clone() {
        stored if queue.has_holder() => as_stored(stored.filter(|stored| !is_over(stored))?),
        Some(stored) if stored.reason == BlockedReason::ERROR => {
            let detail = format!("the last worker that held the lease stopped: {}", stored.detail);
            as_stored(BlockedReason { detail, ..stored })
        }
        _ if has_too_many_groups(queue) => as_stored(too_many_groups()),
        _ if is_empty => None,
        _ if limits.tasks_per_second.is_some() && item.next_start > *now => {
            blocked(Reason::Rate, "the rate limit doesn't allow another task to start yet", Some(item.next_start))
        }
        _ if end_of_debt(item, limits) > *now => {
            let detail = "recent tasks have used up the units that the limit allows so far";
            blocked(Reason::Units, detail, Some(end_of_debt(item, limits)))
        }
        _ if queue.named_limit.as_ref().is_some_and(|limit| {
            let limits = limit.item.back_pressure.scope.operator.overrides.at(*now).or(limit.spec.limits);
            limit.item.next_start.max(end_of_debt(&limit.item, limits)) > *now
        }) =>
        {
            blocked(Reason::NamedLimit, "the named limit doesn't allow another task to start yet", None)
        }
        _ => blocked(
            Reason::NotHolder,
            "no worker holds the lease. The next scheduled invocation or wake-up will take it",
            None,
        ),
    }
}

/// When the limit on units will have allowed all that tasks have used.
fn end_of_debt(item: &Item, limits: Limits) -> Millis {
    let account = item.back_pressure.scope.units.account;
    let minutes = limits.units_per_minute.map(|per_minute| (account.spent - account.paid) / per_minute);
    minutes.map_or(0, |minutes| account.as_of.saturating_add((minutes * 60_000.0) as Millis))
}

/// Whether the last holder has left as many groups waiting for their rates as it could.
fn has_too_many_groups(queue: &Queue) -> bool {
    let gap = queue.spec.group_limits().tasks_per_second.map_or(0.0, |rate| 1_000.0 / rate) as Millis;
    queue.item.group_starts().filter(|(_, started)| started + gap > queue.now).count() >= MOST_GROUP_STARTS
}
