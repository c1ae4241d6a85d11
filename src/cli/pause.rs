//! `pause` and `resume`.

use std::time::Duration;

use super::deployed;
use super::error::CliResult;
use super::fleet::{self, Fleet, Target, Unnamed};
use super::output::print;
use super::source::Source;
use crate::lease::{BackPressure, Clock, Digest, Item, Millis, Pause, ScopeState, millis, time_of};
use crate::worker::Builder;

#[derive(clap::Args)]
pub(super) struct Activities {
    /// An activity's name or ARN, or a named limit. If you leave it out, the command applies to every activity
    #[arg(value_name = "NAME")]
    pub(super) name: Option<String>,
    /// Apply the command to one group only: the tasks whose input has this value at WORKER_GROUP_KEY
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    pub(super) group: Option<String>,
    #[command(flatten)]
    pub(super) source: Source,
}

pub(super) async fn pause(builder: Builder, activities: &Activities, time: Option<Duration>) -> CliResult {
    let fleets = Fleet::find(builder, &activities.source).await?;
    let until = time.map(|time| Clock::System.now().saturating_add(millis(time)));
    let length = time.map_or("until `resume`".to_owned(), |time| format!("for {} s", time.as_secs_f64()));
    let (stop, caveat) = match activities.group {
        Some(_) => ("requeue its tasks", ". If requeue is off, the whole queue waits instead"),
        None => ("stop taking tasks", ""),
    };
    change(&fleets, activities, Unnamed::Activities, |item, target| {
        target.edit(item, |state| {
            state.operator.pause = Some(Pause::by_operator(until));
            format!("paused {length}. Workers {stop} within 10 s, and finish the tasks that are running{caveat}")
        })
    })
    .await
    .map(drop)
}

/// Ends a pause of any cause, and closes the breaker. With `force`, it also frees the lease.
pub(super) async fn resume(builder: Builder, activities: &Activities, force: bool) -> CliResult {
    let fleets = Fleet::find(builder, &activities.source).await?;
    let changed = change(&fleets, activities, Unnamed::ActivitiesAndLimits, |item, target| {
        let now = Clock::System.now();
        let resumed = what_resume_ends(&item.back_pressure, target.group(), now);
        item.back_pressure.resume(target.group(), now);
        item.crashes.suspects.clear();
        item.forget_rate();
        let lease = if force { Some(free_lease(item, now)) } else { describe_lease(item, now) };
        format!("{resumed}{}", lease.map(|lease| format!(". {lease}")).unwrap_or_default())
    })
    .await?;
    for fleet in changed {
        name_paused_limits(fleet, activities).await?;
        wake(fleet, fleets.len() > 1).await?;
    }
    Ok(())
}

/// Resuming one activity leaves its named limit as it is, since other activities share that.
async fn name_paused_limits(fleet: &Fleet, activities: &Activities) -> CliResult {
    let Some(name) = &activities.name else { return Ok(()) };
    for spec in fleet.config.activities.iter().filter(|spec| spec.is_called(name.trim())) {
        for limit in fleet.config.limits.iter().filter(|limit| limit.covers(spec)) {
            if fleet.item(Target::Limit(limit)).await?.back_pressure.scope.pause_at(Clock::System.now()).is_some() {
                print(format_args!(
                    "{0}: its limit {1} is still paused. `resume {1}` ends that",
                    spec.name, limit.name
                ))?;
            }
        }
    }
    Ok(())
}

async fn wake(fleet: &Fleet, has_others: bool) -> CliResult {
    let Some(function) = &fleet.function else {
        return print(
            "A running worker goes on within 10 s. Otherwise the next scheduled invocation or wake-up will drain the queue.",
        );
    };
    match deployed::wake(function).await {
        Ok(()) if has_others => print(format_args!("Woke the worker of {}.", fleet.config.activities[0].arn.name())),
        Ok(()) => print("Woke the worker."),
        Err(error) => print(format_args!(
            "The next scheduled invocation will drain the queue, because the worker couldn't be woken now: {error}"
        )),
    }
}

fn what_resume_ends(all: &BackPressure, group: Option<&str>, now: Millis) -> String {
    let not_stored = ScopeState::default();
    let state = match group {
        Some(value) => all.groups.each.get(&Digest::of(value)).map_or(&not_stored, |group| &group.state),
        None => &all.scope,
    };
    let has_waiting_inputs = all.inputs.each.values().any(|input| input.until() > now);
    let has_held_groups = all.groups.each.values().any(|group| group.is_held_back(now));
    let changes = [
        (state.pause_at(now).is_some(), "ended the pause"),
        (state.is_breaker_open(), "closed the circuit breaker"),
        (state.learned_rate().is_some(), "reset the learned rate"),
        (state.learned_concurrency().is_some(), "reset the learned concurrency"),
        (group.is_none() && all.evidence.conclusions(now).next().is_some(), "forgot which errors meant overload"),
        (group.is_none() && has_waiting_inputs, "ended the waits of throttled inputs"),
        (group.is_none() && has_held_groups, "resumed its groups"),
        (state.units.account.spent > state.units.account.paid, "cleared the units that were used beyond the limit"),
        (state.units.missing.is_some(), "cleared the record of outputs that reported no units"),
    ];
    let changes = Vec::from_iter(changes.into_iter().filter_map(|(applies, change)| applies.then_some(change)));
    if changes.is_empty() && group.is_some() {
        return "resumed. The table had no pause for it, and a running worker drops any that it has not stored yet"
            .to_owned();
    }
    if changes.is_empty() {
        return "it was not paused, and its circuit breaker was already closed".to_owned();
    }
    let lifted = if group.is_none() { describe_group_pauses(all, now) } else { None };
    format!("resumed: {}{}", changes.join(", "), lifted.unwrap_or_default())
}

/// An operator who resumes the activity may not know that another has paused a group on purpose.
fn describe_group_pauses(all: &BackPressure, now: Millis) -> Option<String> {
    let paused = all.groups.each.values().filter(|group| group.state.operator.has_pause_at(now));
    let names = Vec::from_iter(paused.map(|group| format!("{:?}", group.name)));
    let list = names.join(", ");
    (!names.is_empty()).then(|| format!(". That ended `pause --group` for {list}. Run it again to keep a group paused"))
}

fn free_lease(item: &mut Item, now: Millis) -> String {
    let was_taken = item.holder.iter().chain(&item.finishing).any(|claim| claim.expires > now);
    item.free_by_force(now);
    if !was_taken {
        return "The lease was already free".to_owned();
    }
    "Freed the lease and its slots. If the worker that held it is still alive, the limit may be exceeded until that \
     worker's running tasks have finished"
        .to_owned()
}

/// Says who holds the lease, or returns `None` if it is free.
fn describe_lease(item: &Item, now: Millis) -> Option<String> {
    if let Some(claim) = item.silent_claim(now) {
        return Some(format!(
            "The lease is still blocking the queue: {:?} has stopped renewing it, and its slots stay taken until {}. \
             If that worker is dead, `resume --force` frees them",
            claim.owner,
            time_of(claim.expires)
        ));
    }
    let holder = item.live_holder(now)?;
    Some(format!(
        "{:?} holds the lease until {}, and is renewing it as a healthy worker does. If you know that it has just died, \
         `resume --force` frees the lease",
        holder.owner,
        time_of(holder.expires)
    ))
}

/// Applies `edit` to each chosen target, and prints the text that it returns. Returns the fleets that have changed.
async fn change<'a>(
    fleets: &'a [Fleet],
    activities: &'a Activities,
    unnamed: Unnamed,
    edit: impl Fn(&mut Item, Target) -> String,
) -> CliResult<Vec<&'a Fleet>> {
    let chosen = fleet::choose(fleets, activities.name.as_deref(), activities.group.as_deref(), unnamed)?;
    for (fleet, targets) in &chosen {
        for &target in targets {
            let done = fleet.edit(target, |item| edit(item, target)).await?;
            print(format_args!("{target}: {done}"))?;
        }
    }
    Ok(chosen.into_iter().map(|(fleet, _)| fleet).collect())
}
