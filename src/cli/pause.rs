//! `pause` and `resume`.

use std::time::Duration;

use super::fleet::{Fleet, Target, Unnamed};
use super::source::Source;
use super::{CliResult, deployed, print};
use crate::lease::{BackPressure, Clock, Item, Millis, Pause, millis, time_of};
use crate::worker::Builder;

#[derive(clap::Args)]
pub(super) struct Activities {
    /// An activity's name or ARN, or a named limit. Without one, every activity
    #[arg(value_name = "NAME")]
    pub(super) name: Option<String>,
    /// Only the group that has this value at WORKER_GROUP_KEY
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    pub(super) group: Option<String>,
    #[command(flatten)]
    pub(super) source: Source,
}

pub(super) async fn pause(builder: Builder, activities: &Activities, time: Option<Duration>) -> CliResult {
    let fleet = Fleet::find(builder, &activities.source).await?;
    let until = time.map(|time| Clock::System.now().saturating_add(millis(time)));
    let length = time.map_or("until `resume`".to_owned(), |time| format!("for {} s", time.as_secs_f64()));
    let (stop, caveat) = match activities.group {
        Some(_) => ("requeue its tasks", ". If requeue is off, the whole queue waits instead"),
        None => ("stop claiming", ""),
    };
    change(&fleet, activities, Unnamed::Activities, |item, target| {
        target.edit(item, |state| {
            state.operator_pause = Some(Pause::by_operator(until));
            format!("paused {length}. Workers {stop} within 10 s, and finish the tasks in hand{caveat}")
        })
    })
    .await
}

/// Ends a pause of any cause, and closes the breaker. With `force`, it also frees the lease.
pub(super) async fn resume(builder: Builder, activities: &Activities, force: bool) -> CliResult {
    let fleet = Fleet::find(builder, &activities.source).await?;
    change(&fleet, activities, Unnamed::ActivitiesAndLimits, |item, target| {
        let now = Clock::System.now();
        let resumed = target.edit(item, |state| end_back_pressure(state, now));
        // Nobody knows an input's group, and the one that paused this group must not wait on.
        item.back_pressure.throttled_inputs.end_waits(now);
        item.crashes.suspects.clear();
        let lease = if force { Some(free_lease(item, now)) } else { describe_lease(item, now) };
        format!("{resumed}{}", lease.map(|lease| format!(". {lease}")).unwrap_or_default())
    })
    .await?;
    let Some(function) = &fleet.function else { return print("The next tick or wake-up drains the queue.") };
    match deployed::wake(function).await {
        Ok(()) => print("Woke the worker."),
        Err(error) => print(format_args!("The next tick drains the queue, since the worker can't be woken: {error}")),
    }
}

fn end_back_pressure(state: &mut BackPressure, now: Millis) -> String {
    let mut changes = Vec::new();
    if state.pause_at(now).is_some() {
        changes.push("ended the pause");
    }
    if state.breaker_pause.is_some() {
        changes.push("closed the breaker");
    }
    if state.pace.is_some() {
        changes.push("forgot the vendor's pace");
    }
    if state.throttled_inputs.each.values().any(|input| input.until() > now) {
        changes.push("ended the waits of throttled inputs");
    }
    if !state.groups.held.is_empty() {
        changes.push("resumed its groups");
    }
    if state.units.spent > state.units.paid {
        changes.push("cleared the debt of units");
    }
    if state.missing_units.is_some() {
        changes.push("forgot the outputs that had no units");
    }
    state.resume(now);
    if changes.is_empty() {
        return "it was not paused and its breaker was closed".to_owned();
    }
    format!("resumed: {}", changes.join(", "))
}

fn free_lease(item: &mut Item, now: Millis) -> String {
    let was_taken = item.holder.iter().chain(&item.finishing).any(|claim| claim.expires > now);
    item.free_by_force(now);
    if !was_taken {
        return "The lease was free already".to_owned();
    }
    "Freed the lease and its slots. A holder that is still alive may pass the limit for a moment, until its tasks \
     in hand have ended"
        .to_owned()
}

/// Nothing, if it is free.
fn describe_lease(item: &Item, now: Millis) -> Option<String> {
    if let Some(claim) = item.silent_claim(now) {
        return Some(format!(
            "The lease stands in the way: {:?} has stopped renewing it, and its slots stay taken until {}. If it \
             is dead, `resume --force` frees them",
            claim.owner,
            time_of(claim.expires)
        ));
    }
    let holder = item.live_holder(now)?;
    Some(format!(
        "{:?} holds the lease, and no other worker polls until that ends, by {}. If it is dead, \
         `resume --force` frees the lease",
        holder.owner,
        time_of(holder.expires)
    ))
}

/// `edit` says what it has done.
async fn change(
    fleet: &Fleet,
    activities: &Activities,
    unnamed: Unnamed,
    edit: impl Fn(&mut Item, Target) -> String,
) -> CliResult {
    for target in fleet.choose(activities.name.as_deref(), activities.group.as_deref(), unnamed)? {
        let done = fleet.edit(target, |item| edit(item, target)).await?;
        print(format_args!("{target}: {done}"))?;
    }
    Ok(())
}
