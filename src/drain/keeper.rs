//! Keeps each limiter's state beyond the drain: in the table under a lease, or else in the process.
//!
//! A named limit holds across the fleet because only the holder of its lease starts calls under it. Its activities
//! ask for their own leases only while that one is held, so that one worker holds them all. For the same reason they
//! stop polling together.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::activity::ActivityDrain;
use super::lease_keeper::LeaseKeeper;
use super::notices::override_changed;
use super::work::TableReply;
use super::{Drain, Phase, TICK, earliest};
use crate::admission::Core;
use crate::config::PollMode;
use crate::lease::{BackPressure, Needs, Now};

/// A drain has one for each limiter, under the same index.
pub(super) enum Keeper {
    Table(Box<LeaseKeeper>),
    /// Drains that overlap in one process share the state. `seen` is what this one last left there.
    Process {
        kept: Arc<Mutex<BackPressure>>,
        seen: Box<BackPressure>,
    },
}

impl Keeper {
    pub(super) fn lease(&self) -> Option<&LeaseKeeper> {
        match self {
            Self::Table(lease) => Some(lease),
            Self::Process { .. } => None,
        }
    }
}

/// The activities that are under a limiter.
fn members(core: &Core, limiter: usize) -> impl Iterator<Item = usize> + Clone {
    (0..core.queues.len()).filter(move |queue| core.queues[*queue].limiters.contains(&limiter))
}

/// Tells each limiter what others have changed and how its lease stands, and each activity when its work must end.
pub(super) fn tell(drain: &mut Drain, activities: &[ActivityDrain]) {
    let Drain { admission, keepers, now, .. } = drain;
    admission.with(|core| {
        activities.iter().for_each(|it| core.follow_policy(it.index, &it.runner.scope.policy.get()));
        // The named limits come last in the list, and their activities' terms depend on theirs.
        for (index, keeper) in keepers.iter_mut().enumerate().rev() {
            match keeper {
                Keeper::Table(lease) => tell_of_lease(core, index, lease, activities, *now),
                Keeper::Process { kept, seen } => {
                    let (mut kept, state) = (kept.lock(), &mut core.limiters[index].state);
                    if *kept != **seen {
                        state.merge(seen, &kept);
                    }
                    if *kept != *state || *kept != **seen {
                        kept.clone_from(state);
                        (**seen).clone_from(state);
                    }
                }
            }
            let limiter = &mut core.limiters[index];
            if let Some(overridden) = limiter.follow(*now) {
                override_changed(&limiter.name, overridden, limiter.deployed);
            }
        }
        for (queue, activity) in core.queues.iter().zip(activities) {
            let ends = queue.limiters.iter().filter_map(|index| keepers[*index].lease()?.work_ends(*now));
            ends.min().inspect(|end| activity.runner.scope.deadlines.set_lease_end(*end));
        }
    });
}

fn tell_of_lease(core: &mut Core, index: usize, lease: &mut LeaseKeeper, activities: &[ActivityDrain], now: Now) {
    core.limiters[index].lease = lease.standing(now);
    let is_shared = index >= activities.len();
    if let Some((crashes, written)) = lease.crashes().filter(|_| !is_shared) {
        core.follow_crashes(index, crashes, written, now);
    }
    if !is_shared && activities[index].spec.groups.is_some() {
        core.follow_lease_of_groups(index, lease.groups_elsewhere(now), now);
    }
    if is_shared {
        let sound = members(core, index).filter(|queue| activities[*queue].errors.fatal().is_none());
        let last_poll = sound.filter_map(|queue| core.queues[queue].last_poll_under_named_limit(TICK)).min();
        for queue in core.queues.iter_mut().filter(|queue| queue.limiters.contains(&index)) {
            queue.budget = queue.budget.with_shared_last_poll(last_poll);
        }
    }
    let sound = members(core, index).filter(|queue| !is_shared || activities[*queue].errors.fatal().is_none());
    let longest = sound.map(|queue| core.queues[queue].budget).max_by_key(|budget| budget.after_receipt());
    longest.inspect(|budget| lease.follow_budget(*budget, now));
}

/// Makes the calls to the table that are due, and says when to look again.
pub(super) fn advance(drain: &mut Drain, activities: &[ActivityDrain], phase: Phase) -> Option<Instant> {
    let mut next = None;
    for index in 0..drain.keepers.len() {
        let Drain { admission, keepers, work, now, options, .. } = drain;
        let (own, later) = keepers[index..].split_first_mut()?;
        let Keeper::Table(lease) = own else { return None };
        // Under one lock, so that no call starts between the look at the needs and a write that frees the lease.
        let next_call = admission.with(|core| {
            let is_named_limit_held = |queue: usize| {
                let named = core.queues[queue].limiters.iter().filter(|named| **named > index);
                named.filter_map(|named| later[named - index - 1].lease()).all(LeaseKeeper::is_holder)
            };
            // No tick can serve an activity while this worker holds its named limit.
            if core.queues.get(index).is_some_and(|queue| queue.limiters.len() > 1) && is_named_limit_held(index) {
                lease.ask_again_each_tick(now.instant);
            }
            let mut needs = core.limiters[index].needs(*now);
            for queue in members(core, index) {
                let activity = &activities[queue];
                needs.wants_polls |= activity.wants_polls(core, phase, *now) && is_named_limit_held(queue);
                add_tasks(&mut needs, core, activity, queue == index, *now);
            }
            lease.advance(work, needs, &mut core.limiters[index], *now)
        });
        if !lease.is_holder() && lease.may_have_claim(*now) {
            options.policies.expect_tasks();
        }
        next = earliest([next, next_call]);
    }
    next
}

/// What an activity's polls and tasks ask of its own lease, or of its named limit's.
fn add_tasks(needs: &mut Needs, core: &Core, activity: &ActivityDrain, is_own_lease: bool, now: Now) {
    let state = core.state(activity.index, now);
    // A poll that can't be released may stay open for a minute, which must not hold up a hand-over of the others.
    let counts_polls = is_own_lease || activity.spec.poll_mode == PollMode::Release || !state.is_spent;
    needs.is_claiming |= state.waiting > 0 || (state.polls > 0 && counts_polls);
    needs.has_last_polls |= state.polls > 0 && !counts_polls;
    if is_own_lease {
        needs.slots = state.polls + state.tasks;
        needs.holdup = activity.holdups.stored().cloned();
        needs.recent = activity.progress.recent();
        core.add_watch(activity.index, needs);
        core.add_groups(activity.index, needs);
    }
}

pub(super) fn table_replied(drain: &mut Drain, activities: &mut [ActivityDrain], index: usize, reply: TableReply) {
    let Drain { admission, keepers, now, busy_until, .. } = drain;
    let Keeper::Table(lease) = &mut keepers[index] else { return };
    let (replied, members) = admission
        .with(|core| (lease.replied(reply, &mut core.limiters[index], *now), Vec::from_iter(members(core, index))));
    for queue in members {
        let activity = &mut activities[queue];
        if queue == index {
            activity.progress.follow_lease(lease.recent(), now.instant);
        }
        match &replied {
            Ok(news) => activity.lease_replied(news.was_woken, (queue == index).then(|| lease.is_holder())),
            Err(fatal) => activity.errors.stop_claiming(fatal.clone()),
        }
    }
    if replied.is_ok_and(|news| news.was_woken) {
        *busy_until = now.instant;
    }
}
