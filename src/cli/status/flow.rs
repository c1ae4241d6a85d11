//! How fast tasks reach a queue and leave it, and what that means for its backlog.

use std::collections::BTreeMap;

use super::arrivals::Arrivals;
use super::count::{Count, total};
use super::queue::Queue;
use crate::lease::Millis;
use crate::service::backlog::{Backlog, SampledTask};
use crate::service::task_history::Stage;

const MINUTE: Millis = 60_000;
const HOUR: Millis = 3_600_000;
/// With this many tasks in the window, one more or less changes a rate by only 3%.
const TASKS_IN_WINDOW: f64 = 30.0;
/// Rates that differ by a smaller part than this count as the same.
const SMALLEST_DIFFERENCE: f64 = 0.1;
/// It was a burst if tasks now come this many times more slowly than they did on average.
const BURST_FACTOR: f64 = 4.0;
/// Fewer failures than this could be a few bad inputs.
const FAILURES_OF_A_PROBLEM: f64 = 3.0;

/// The rates are in tasks a second, over the window.
pub(super) struct Flow {
    pub(super) arrivals: f64,
    /// The tasks that have succeeded, or have failed for good.
    pub(super) departures: f64,
    pub(super) trend: Trend,
    /// If most of the departures were failures, their commonest error.
    pub(super) failing_with: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trend {
    Shrinks {
        /// If it is known well enough to give a time.
        per_second: Option<f64>,
    },
    Grows,
    /// Many tasks came at once, too lately to tell whether more will follow.
    Burst,
    /// The difference is too small to tell from chance.
    Level,
    /// Too few tasks have left.
    Unknown,
}

/// How fast tasks can leave, and how many tasks that was measured on.
#[derive(Clone, Copy)]
struct Capacity {
    per_second: f64,
    tasks: f64,
}

impl Trend {
    fn of(arrivals: &Arrivals, departures: f64, capacity: Option<Capacity>) -> Self {
        let can_leave = capacity.map_or(departures, |capacity| capacity.per_second);
        let margin = arrivals.noise.max(SMALLEST_DIFFERENCE * can_leave);
        let most_that_leave = can_leave.max(departures);
        if arrivals.per_second > most_that_leave + margin {
            let has_eased = arrivals.latest_per_second <= most_that_leave.max(arrivals.per_second / BURST_FACTOR);
            return if has_eased { Self::Burst } else { Self::Grows };
        }
        let Some(capacity) = capacity else { return Self::Unknown };
        let difference = can_leave - arrivals.per_second;
        // A rate over n tasks is off by about half of 1/√n. The time left is within a quarter only if the difference is
        // four times that.
        let is_known_well = difference > 2.0 * can_leave / capacity.tasks.sqrt();
        if difference > margin {
            Self::Shrinks { per_second: is_known_well.then_some(difference) }
        } else {
            Self::Level
        }
    }
}

/// How far back the rates are measured: a minute, or longer for a queue whose tasks leave it slowly.
pub(super) fn window(queue: &Queue) -> Millis {
    let for_enough_tasks = queue.item.recent.rate(queue.now).map(|rate| (TASKS_IN_WINDOW / rate * 1_000.0) as Millis);
    for_enough_tasks.unwrap_or(MINUTE).clamp(MINUTE, HOUR)
}

impl Flow {
    /// `tasks` are those of the backlog that are this queue's.
    pub(super) fn new(queue: &Queue, backlog: &Backlog, tasks: &[&SampledTask], now: Millis) -> Self {
        let window = window(queue);
        let (seconds, times) = (window as f64 / 1_000.0, now.saturating_sub(window)..=now);
        let arrivals = Arrivals::within(&times, tasks);
        let has_left = |task: &&SampledTask| matches!(task.record.stage, Stage::Succeeded | Stage::Failed);
        let left = Vec::from_iter(tasks.iter().copied().filter(has_left).filter(|it| times.contains(&it.record.since)));
        let departures = total(left.iter().copied()) / seconds;

        // The worker measures its rate over more tasks, but only while they are queued. Tasks in `Retry` waits are not.
        let is_measured_by_worker = queue.has_item && tasks.iter().any(|task| task.record.stage == Stage::Queued);
        let has_left_all_along = left.iter().any(|task| task.record.since + window / 2 < now);
        let capacity = match queue.item.recent.rate(queue.now) {
            Some(per_second) => Some(Capacity { per_second, tasks: queue.item.recent.tasks_of_settled_rate() as f64 }),
            None if has_left_all_along && !is_measured_by_worker => {
                Some(Capacity { per_second: departures, tasks: departures * seconds })
            }
            None => None,
        };
        // A sample can miss the tasks that have left.
        let is_moving = departures > 0.0 || backlog.is_estimate;
        let capacity = capacity.filter(|_| is_moving && !backlog.lacks_ended);
        let trend = Trend::of(&arrivals, departures, capacity);
        Self { arrivals: arrivals.per_second, departures, trend, failing_with: failing_with(&left) }
    }

    /// If the backlog shrinks. A task in a `Retry` wait can't be taken sooner, so the very last one adds about a whole
    /// wait. Once the wait is the longer part, we can't tell.
    pub(super) fn seconds_left(&self, count: &Count) -> Option<u64> {
        let Trend::Shrinks { per_second: Some(per_second) } = self.trend else { return None };
        let (for_tasks, retry_wait) = (count.waiting.tasks as f64 / per_second, count.longest_retry_wait as f64 / 1e3);
        (for_tasks >= retry_wait).then(|| (for_tasks + retry_wait).ceil() as u64)
    }
}

fn failing_with(left: &[&SampledTask]) -> Option<String> {
    let mut failures = BTreeMap::<&str, f64>::new();
    for task in left.iter().filter(|task| task.record.stage == Stage::Failed) {
        *failures.entry(task.record.last_error.as_deref().unwrap_or("no error name")).or_default() += task.tasks();
    }
    let failed: f64 = failures.values().sum();
    let (commonest, _) = failures.into_iter().max_by(|one, other| one.1.total_cmp(&other.1))?;
    (failed >= FAILURES_OF_A_PROBLEM && 2.0 * failed > total(left.iter().copied())).then(|| commonest.to_owned())
}
