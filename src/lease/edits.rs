//! The changes that a worker makes to the item as it takes, waits for and frees the lease. Pure.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::claim::{CLOCK_MARGIN, Claim, STANDBY_WINDOW, Tenure, Terms};
use super::clock::Millis;
use super::item::Item;
use super::needs::Needs;
use super::recent::HeldTasks;

/// Wake-ups come often, so they wait only briefly.
const WAKE_UP_STANDBY_WINDOW: Millis = 5_000;

/// Takes the lease, which must be free or have lapsed.
pub(super) fn take(item: &mut Item, terms: &Terms, now: Millis) {
    if let Some(holder) = &item.holder {
        item.crashes.note(holder, now);
        // It never said when its last task started, but it starts none once its renewal has lapsed.
        let lapsed = item.renewal.as_ref().map_or(now, |renewal| renewal.lapses);
        keep_slots_of_lapsed_holder(item, now);
        item.assume_every_group_started(lapsed);
        set_next_start(item, now.max(lapsed + terms.start_interval), now);
    } else if wait_for_first_start(item, now) > terms.start_interval + CLOCK_MARGIN {
        // The last holder had a slower rate, which no longer applies.
        set_next_start(item, now + terms.start_interval, now);
    }
    item.standby = None;
}

/// It may be dead, or only cut off from the table with its calls still running. Nobody knows how many
/// those are, so all its slots stay taken until its claim expires. By then it has ended them.
fn keep_slots_of_lapsed_holder(item: &mut Item, now: Millis) {
    let Some(renewal) = item.renewal.clone() else { return };
    if let Some(holder) = item.holder.take().filter(|holder| holder.expires > now) {
        item.finishing.push(Claim {
            last_poll: Some(renewal.lapses),
            slots: Some(renewal.slots),
            running_inputs: BTreeSet::new(),
            ..holder
        });
    }
}

pub(super) fn hold(item: &mut Item, terms: &Terms, renewed: Millis) {
    let (claim, renewal) = terms.as_holder(renewed);
    item.holder = Some(claim);
    item.renewal = Some(renewal);
}

/// Becomes or stays the invocation that takes over. False if the wait is too long, or another waits already.
pub(super) fn stand_by(item: &mut Item, terms: &Terms, now: Millis) -> bool {
    let Tenure::Invocation { last_poll, is_wake_up, .. } = terms.tenure else { return false };
    let window = if is_wake_up { WAKE_UP_STANDBY_WINDOW } else { STANDBY_WINDOW };
    let is_near = item.free_by().is_some_and(|free| free <= now + window && free < last_poll);
    let is_taken = item.standby.as_ref().is_some_and(|other| !terms.owns(other) && other.expires > now);
    if !is_near || is_taken {
        return false;
    }
    let owner = terms.owner.clone();
    item.standby = Some(Claim {
        owner,
        expires: last_poll,
        last_poll: None,
        slots: None,
        groups: None,
        running_inputs: BTreeSet::new(),
    });
    true
}

/// Gives up being the holder or the standby. `needs` says when the next starts are allowed.
pub(super) fn resign(item: &mut Item, terms: &Terms, needs: &Needs, now: Millis) {
    item.standby.take_if(|claim| terms.owns(claim));
    if item.holder.take_if(|claim| terms.owns(claim)).is_none() {
        return;
    }
    item.renewal = None;
    if let Some(starts) = &needs.group_starts {
        item.set_group_starts(starts);
    }
    if let Some(next_start) = needs.next_start.filter(|at| *at > now) {
        set_next_start(item, next_start, now);
    }
}

/// Adds the holder's figures for `status` to a write. They are worth no write of their own.
pub(super) fn set_recent(item: &mut Item, needs: &Needs) {
    if let Some(recent) = &needs.recent {
        item.recent = recent.clone();
    }
    // Once the lease is free, the worker's finishing claim says how many tasks it has.
    let held_tasks = if item.holder.is_some() { needs.held_tasks } else { HeldTasks::default() };
    Arc::make_mut(&mut item.recent).held_tasks = held_tasks;
    // Only a holder counts tasks, so one that frees the lease counts those that it still has.
    if item.holder.is_none() && item.recent.timed_until.is_some() {
        Arc::make_mut(&mut item.recent).add_tasks(needs.slots);
    }
}

/// Says how many slots this worker uses without holding the lease.
pub(super) fn set_finishing(item: &mut Item, terms: &Terms, renewed: Millis, needs: &Needs) {
    let claim = || terms.as_finishing(renewed, needs.slots, needs.group_slots.clone());
    let place = item.finishing.iter().position(|claim| terms.owns(claim));
    match (place, needs.slots) {
        (None, 0) => {}
        (Some(index), 0) => drop(item.finishing.remove(index)),
        (None, _) => item.finishing.push(claim()),
        (Some(index), _) => item.finishing[index] = claim(),
    }
}

/// A worker that lives ends its own claim. One that lost the lease by not renewing has been noted already.
pub(super) fn drop_expired_claims(item: &mut Item, now: Millis) {
    for claim in item.finishing.extract_if(.., |claim| claim.expires <= now) {
        if !claim.has_lapsed() {
            item.crashes.note(&claim, now);
        }
    }
}

fn set_next_start(item: &mut Item, next_start: Millis, now: Millis) {
    item.next_start = next_start;
    item.next_start_in = next_start - now;
}

/// The last holder stored its next start as a time and as a span. The time can be off by the clocks'
/// difference and the span is as old as the write, so take whichever ends first.
pub(super) fn wait_for_first_start(item: &Item, now: Millis) -> Millis {
    (item.next_start + CLOCK_MARGIN).saturating_sub(now).min(item.next_start_in)
}
