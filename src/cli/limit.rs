//! `limit`: changes the limits of running workers, without a deploy.

use std::time::Duration;

use super::error::CliResult;
use super::fleet::{self, Fleet, Target, Unnamed};
use super::output::print;
use super::parse::seconds;
use super::pause::Activities;
use crate::config::Limits;
use crate::config::settings::UNITS_KEY;
use crate::lease::{Clock, Item, Overrides, ScopeState, millis, time_of};
use crate::worker::Builder;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct Options {
    #[command(flatten)]
    activities: Activities,
    /// The most tasks that may be in progress at once
    #[arg(long, value_name = "N")]
    concurrency: Option<String>,
    /// The most times per second that the handler may start
    #[arg(long, value_name = "N")]
    tasks_per_second: Option<String>,
    /// The most units, such as tokens, that tasks may use per minute
    #[arg(long, value_name = "N")]
    units_per_minute: Option<String>,
    /// Undo this change after this many seconds, and go back to the deployed values
    #[arg(long, value_name = "N", value_parser = seconds)]
    seconds: Option<Duration>,
    /// Go back to the deployed limits now
    #[arg(long, conflicts_with_all = ["concurrency", "tasks_per_second", "units_per_minute", "seconds"])]
    reset: bool,
}

pub(super) async fn run(builder: Builder, options: &Options) -> CliResult {
    let wanted = wanted(options)?;
    let fleets = Fleet::find(builder, &options.activities.source).await?;
    let unnamed = if options.reset { Unnamed::ActivitiesAndLimits } else { Unnamed::Activities };
    let chosen =
        fleet::choose(&fleets, options.activities.name.as_deref(), options.activities.group.as_deref(), unnamed)?;
    for (fleet, targets) in &chosen {
        require_usable(wanted, targets, fleet).map_err(|fix| format!("{fix}. Nothing was changed"))?;
    }
    for (fleet, target) in
        chosen.into_iter().flat_map(|(fleet, targets)| targets.into_iter().map(move |it| (fleet, it)))
    {
        let change = |state: &mut ScopeState| {
            if options.reset { reset(state) } else { set(state, wanted, options.seconds, target) }
        };
        let edit = |item: &mut Item| {
            item.forget_rate();
            target.edit(item, change)
        };
        print(format_args!("{target}: {}", fleet.edit(target, edit).await?))?;
    }
    Ok(())
}

fn wanted(options: &Options) -> CliResult<Limits> {
    let mut limits = Limits::default();
    for (key, text) in [
        ("concurrency", &options.concurrency),
        ("tasks_per_second", &options.tasks_per_second),
        ("units_per_minute", &options.units_per_minute),
    ] {
        if let Some(text) = text {
            limits.set(key, text).map_err(|fix| format!("--{} is {text:?}: {fix}", key.replace('_', "-")))?;
        }
    }
    if limits.units_per_minute.is_some() && options.activities.group.is_some() {
        return Err("a group can't have a limit on units. Give --concurrency or --tasks-per-second instead".into());
    }
    if limits == Limits::default() && !options.reset {
        return Err("give --concurrency, --tasks-per-second or --units-per-minute, or else --reset".into());
    }
    Ok(limits)
}

/// Refuses what the worker would refuse as a setting.
fn require_usable(wanted: Limits, targets: &[Target], fleet: &Fleet) -> Result<(), String> {
    let config = &fleet.config;
    let mut changed = config.clone();
    for activity in &mut changed.activities {
        let name = &activity.name;
        let is_own = targets.iter().any(|target| matches!(target, Target::Activity(it) if it.arn == activity.arn));
        let is_shared = targets.iter().any(|target| matches!(target, Target::Limit(it) if it.covers(activity)));
        if (is_own || is_shared) && wanted.units_per_minute.is_some() && !fleet.may_count_units(activity) {
            return Err(format!("{name} doesn't count units. Deploy it with {UNITS_KEY} first"));
        }
        if is_own && let Some(concurrency) = wanted.concurrency {
            let batch_size = activity.tasks_per_call();
            if concurrency < batch_size && !fleet.is_in_other_code(activity) {
                return Err(format!(
                    "concurrency counts tasks, and one batch of {name} has {batch_size} tasks. Give a concurrency of \
                     at least {batch_size}"
                ));
            }
            activity.concurrency = concurrency;
        }
    }
    for shared in &mut changed.limits {
        if targets.iter().any(|target| matches!(target, Target::Limit(it) if it.name == shared.name)) {
            shared.limits = wanted.or(shared.limits);
        }
    }
    changed.require_countable_jobs()?;
    // If the deployed settings don't fit in Lambda either, the worker must run elsewhere, so this check doesn't apply.
    match (config.require_fit_in_lambda(), changed.require_fit_in_lambda()) {
        (Ok(()), Err(problem)) => Err(problem),
        _ => Ok(()),
    }
}

fn set(state: &mut ScopeState, wanted: Limits, time: Option<Duration>, target: Target) -> String {
    let now = Clock::System.now();
    let overrides = &mut state.operator.overrides;
    overrides.set(wanted, time.map(|time| now.saturating_add(millis(time))), now);
    format!(
        "{}. Workers apply this within 10 s, and don't cancel any running task",
        describe(overrides, target.deployed())
    )
}

/// Shows each override beside its deployed value. Adjacent overrides that expire together share one `until`.
pub(super) fn describe(overrides: &Overrides, deployed: Limits) -> String {
    let values = overrides.at(Clock::System.now()).each_beside(deployed).into_iter().zip(overrides.ends());
    let values = Vec::from_iter(values.filter_map(|(text, end)| Some((text?, end))));
    let groups = values.chunk_by(|(_, one), (_, next)| one == next).map(|group| {
        let texts = Vec::from_iter(group.iter().map(|(text, _)| text.as_str()));
        format!("{}, until {}", texts.join(", "), group[0].1.map_or("`limit --reset`".to_owned(), time_of))
    });
    Vec::from_iter(groups).join("; ")
}

fn reset(state: &mut ScopeState) -> String {
    let was_set = std::mem::take(&mut state.operator.overrides).at(Clock::System.now()) != Limits::default();
    if was_set { "the deployed limits apply again within 10 s" } else { "the deployed limits were already in force" }
        .to_owned()
}
