//! Why an activity's queue is not being drained, as far as its item shows.

use serde::Serialize;

use crate::admission::{Reason, too_many_groups};
use crate::config::ActivitySpec;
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

/// Returns `None` if a worker is taking tasks. `shared` is the item of the activity's named limit.
pub(super) fn find(
    spec: &ActivitySpec,
    item: &Item,
    shared: Option<&Item>,
    open_jobs: usize,
    now: Millis,
) -> Option<Blocked> {
    let both = || std::iter::once(item).chain(shared);
    if let Some(pause) = both().find_map(|item| item.back_pressure.scope.pause_at(now)) {
        return blocked(Reason::of_pause(pause), &pause.cause, pause.until);
    }
    if let Some(claim) = both().find_map(|item| item.silent_claim(now)) {
        let detail = format!(
            "{} has stopped renewing its lease. Its calls may still be running, so its slots stay taken. If that \
             worker is dead, `resume --force` frees them",
            claim.owner
        );
        return blocked(Reason::Concurrency, detail, Some(claim.expires));
    }
    let limits = item.back_pressure.scope.operator.overrides.at(now).or(spec.limits());
    if limits.concurrency.is_some_and(|slots| open_jobs >= slots) {
        return blocked(Reason::Concurrency, format!("{open_jobs} open jobs are using all the slots"), None);
    }
    let has_rate = limits.tasks_per_second.is_some();
    let is_held = item.live_holder(now).is_some();
    match &item.blocked {
        Some(BlockedReason { reason, detail }) if is_held => {
            Some(Blocked { reason: reason.clone(), detail: detail.clone(), until: None })
        }
        _ if is_held => None,
        Some(BlockedReason { reason, detail }) if reason == BlockedReason::ERROR => Some(Blocked {
            reason: reason.clone(),
            detail: format!("the last worker that held the lease stopped: {detail}"),
            until: None,
        }),
        _ if has_too_many_groups(spec, item, now) => {
            let BlockedReason { reason, detail } = too_many_groups();
            Some(Blocked { reason, detail, until: None })
        }
        _ if has_rate && item.next_start > now => {
            blocked(Reason::Rate, "the rate limit doesn't allow another task to start yet", Some(item.next_start))
        }
        _ => blocked(
            Reason::NotHolder,
            "no worker holds the lease. The next scheduled invocation or wake-up will take it",
            None,
        ),
    }
}

/// Whether the last holder has left as many groups waiting for their rates as it could.
fn has_too_many_groups(spec: &ActivitySpec, item: &Item, now: Millis) -> bool {
    let gap = spec.group_limits().tasks_per_second.map_or(0.0, |rate| 1_000.0 / rate) as Millis;
    item.group_starts().filter(|(_, started)| started + gap > now).count() >= MOST_GROUP_STARTS
}
