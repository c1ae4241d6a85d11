//! What an activity has done in the last minutes, for `status`. This is stored data.
//!
//! The holder keeps it up to date, and it goes along with the writes that the lease needs anyway.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::clock::Millis;
use crate::model::cut;

/// A stretch ends once it has lasted this long and has this many tasks, or else after the longest time.
const STRETCH: Millis = 120_000;
const TASKS_IN_A_STRETCH: u64 = 50;
const LONGEST_STRETCH: Millis = 3_600_000;
/// Fewer tasks than this can't show that the rate has changed.
#[cfg(feature = "main")]
const TASKS_FOR_A_RATE: u64 = 10;
/// After a pause, the worker takes about a quarter of this to speed up.
#[cfg(feature = "main")]
const TIME_TO_SETTLE: Millis = 20_000;
/// A write is billed by the item's size.
const MOST_NAMES: usize = 5;
const MAX_NAME_BYTES: usize = 60;
const OTHER_NAMES: &str = "(others)";
/// Beside the reasons for which nothing is claimed.
pub(crate) const NOT_HELD: &str = "none";

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Recent {
    /// The end of the last task. None while the queue is dry, since that time says nothing of a backlog's pace.
    pub(crate) timed_until: Option<Millis>,
    earlier: Stretch,
    latest: Stretch,
    #[serde(skip_serializing_if = "HeldTasks::is_empty")]
    pub(crate) held_tasks: HeldTasks,
}

/// The tasks that the holder had at its last write. A history shows that a task was taken, but not whether it runs.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct HeldTasks {
    pub(crate) running: usize,
    pub(crate) not_started: usize,
}

impl HeldTasks {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
struct Stretch {
    since: Millis,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    failures: BTreeMap<String, u64>,
    /// The rest counts from when the queue was last dry: the tasks that have left it for good, in how much time.
    tasks: u64,
    time: Millis,
    /// The parts of that time which a holder has seen, by what blocked it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    held: BTreeMap<String, Millis>,
}

impl Recent {
    pub(super) fn is_blank(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn ran_dry(&mut self) {
        self.timed_until = None;
        for stretch in [&mut self.earlier, &mut self.latest] {
            (stretch.tasks, stretch.time) = (0, 0);
            stretch.held.clear();
        }
    }

    /// Counts the time up to now. A task that is requeued adds only that.
    pub(crate) fn advance(&mut self, now: Millis) {
        let age = now.saturating_sub(self.latest.since);
        let is_full = self.latest.tasks >= TASKS_IN_A_STRETCH || self.timed_until.is_none();
        if age >= LONGEST_STRETCH || (age >= STRETCH && is_full) {
            self.earlier = std::mem::replace(&mut self.latest, Stretch { since: now, ..Stretch::default() });
            if age >= LONGEST_STRETCH && self.timed_until.is_none() {
                self.earlier = self.latest.clone();
            }
        }
        self.latest.time += now.saturating_sub(self.timed_until.replace(now).unwrap_or(now));
    }

    pub(crate) fn add_tasks(&mut self, tasks: usize) {
        self.latest.tasks += tasks as u64;
    }

    pub(crate) fn add_failure(&mut self, error: &str) {
        let (failures, name) = (&mut self.latest.failures, cut(error, MAX_NAME_BYTES));
        let name = if failures.len() < MOST_NAMES || failures.contains_key(name) { name } else { OTHER_NAMES };
        *failures.entry(name.to_owned()).or_default() += 1;
    }

    pub(crate) fn add_time_held(&mut self, reason: &str, time: Millis) {
        *self.latest.held.entry(reason.to_owned()).or_default() += time;
    }
}

/// What `status` reads.
#[cfg(feature = "main")]
impl Recent {
    /// Both, since more tasks give a better rate. But if the rate has changed by more than chance, only the latest.
    fn stretches(&self) -> impl Iterator<Item = &Stretch> + Clone {
        let (earlier, latest) = (&self.earlier, &self.latest);
        let is_enough = 2 * latest.time >= STRETCH && latest.tasks >= TASKS_FOR_A_RATE;
        let at_earlier_rate = earlier.tasks as f64 * latest.time as f64 / earlier.time.max(1) as f64;
        let has_changed = is_enough && (latest.tasks as f64 - at_earlier_rate).abs() > 2.0 * at_earlier_rate.sqrt();
        [latest].into_iter().chain((!has_changed).then_some(earlier))
    }

    fn time(&self) -> Millis {
        self.stretches().map(|it| it.time).sum()
    }

    /// How many tasks the rate rests on. None count until the worker has had time to speed up.
    pub(crate) fn tasks_of_settled_rate(&self) -> u64 {
        if self.time() < TIME_TO_SETTLE { 0 } else { self.tasks() }
    }

    fn tasks(&self) -> u64 {
        self.stretches().map(|it| it.tasks).sum()
    }

    /// Tasks a second under the backlog. There is none once a task is long overdue.
    pub(crate) fn rate(&self, now: Millis) -> Option<f64> {
        let tasks = self.tasks();
        let gap = self.time().checked_div(tasks).filter(|_| tasks > 1 && self.time() > 0)?;
        let is_current = now.saturating_sub(self.timed_until?) < STRETCH.max(gap.saturating_mul(TASKS_FOR_A_RATE));
        is_current.then(|| tasks as f64 * 1_000.0 / self.time() as f64)
    }

    /// The reason with the most time, and its share. There is none if most of the time passed with no holder.
    pub(crate) fn main_blocked_reason(&self) -> Option<(&str, f64)> {
        let held = sum(self.stretches().map(|it| &it.held));
        let seen: Millis = held.values().sum();
        let (reason, time) = held.into_iter().max_by_key(|(_, time)| *time)?;
        (seen > self.time() / 2).then(|| (reason, time as f64 / seen as f64))
    }

    /// By name, and since when they are counted.
    pub(crate) fn failures(&self) -> (BTreeMap<&str, u64>, Option<Millis>) {
        let since = Some(self.earlier.since).filter(|since| *since > 0);
        (sum([&self.earlier.failures, &self.latest.failures].into_iter()), since)
    }
}

#[cfg(feature = "main")]
fn sum<'a>(counts: impl Iterator<Item = &'a BTreeMap<String, u64>>) -> BTreeMap<&'a str, u64> {
    let mut sum = BTreeMap::new();
    counts.flatten().for_each(|(name, count)| *sum.entry(name.as_str()).or_default() += count);
    sum
}
