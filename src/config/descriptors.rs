//! Keeping the open polls and function calls within Lambda's file descriptors.

use super::settings::{CONCURRENCY, MAX_POLLERS};
use super::{ActivitySpec, Config};
use crate::model::MAX_CALLS_IN_FLIGHT;

const DESCRIPTORS: usize = 1_024;
const FOR_THE_PROCESS: usize = 64;
/// Commands and runtimes need no share, since they start no process that there are no descriptors for.
const FOR_POLLS_AND_CALLS: usize = DESCRIPTORS - FOR_THE_PROCESS - MAX_CALLS_IN_FLIGHT;
/// The ratio of the default concurrency to the default maximum of pollers.
const SLOTS_PER_POLLER: usize = 4;

impl Config {
    /// Lowers the default concurrency and pollers of all activities alike, as far as that makes them fit.
    pub(crate) fn fit_defaults_in_lambda(&mut self) {
        if fits(&self.activities) {
            return;
        }
        let with_slots = |slots| (slots, Vec::from_iter(self.activities.iter().map(|spec| lowered(spec, slots))));
        let most = self.activities.iter().filter(|it| it.has_default_concurrency).map(|it| it.concurrency).max();
        let mut candidates = (1..=most.unwrap_or(FOR_POLLS_AND_CALLS)).rev().map(with_slots);
        let Some((slots, activities)) = candidates.find(|(_, activities)| fits(activities)) else { return };
        self.activities = activities;
        self.warnings.push(format!(
            "Lambda has too few file descriptors to run this many activities with the usual defaults, so {CONCURRENCY} \
             defaults to {slots} where the handler is a function, and {MAX_POLLERS} to {}",
            slots.div_ceil(SLOTS_PER_POLLER)
        ));
    }

    /// Refuses settings that could run a Lambda function out of file descriptors.
    pub(crate) fn require_fit_in_lambda(&self) -> Result<(), String> {
        if fits(&self.activities) {
            return Ok(());
        }
        let polls = open_polls(&self.activities);
        let calls = open_calls(&self.activities);
        let excess = polls + calls - FOR_POLLS_AND_CALLS;
        let setting = if calls > polls { CONCURRENCY.variable() } else { MAX_POLLERS.variable() };
        Err(format!(
            "the activities may have {polls} polls and {calls} function calls open, which can take {} file \
             descriptors, and Lambda allows {DESCRIPTORS}; lower {setting} by {excess} in total, or serve fewer \
             activities from one function",
            DESCRIPTORS + excess
        ))
    }
}

fn lowered(spec: &ActivitySpec, slots: usize) -> ActivitySpec {
    let mut lowered = spec.clone();
    if spec.has_default_concurrency && spec.function().is_some() {
        lowered.concurrency = spec.concurrency.min(slots).max(spec.tasks_per_call());
    }
    if spec.has_default_max_pollers {
        lowered.max_pollers = spec.max_pollers.min(slots.div_ceil(SLOTS_PER_POLLER)).max(spec.min_pollers);
    }
    lowered
}

fn fits(activities: &[ActivitySpec]) -> bool {
    open_polls(activities) + open_calls(activities) <= FOR_POLLS_AND_CALLS
}

fn open_polls(activities: &[ActivitySpec]) -> usize {
    activities
        .iter()
        .map(|spec| spec.max_pollers.min(if spec.groups.is_some() { usize::MAX } else { spec.concurrency }))
        .sum()
}

fn open_calls(activities: &[ActivitySpec]) -> usize {
    activities.iter().filter(|spec| spec.function().is_some()).map(|spec| spec.concurrency).sum()
}
