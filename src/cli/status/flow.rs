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
        let departures = total(left.iter().copied());

        // The worker's own rate is over more tasks. It has none unless it has had a backlog to take them from.
        let has_left_all_along = left.iter().any(|task| task.record.since + window / 2 < now);
        let rate = queue.item.recent.rate(queue.now).or(has_left_all_along.then_some(departures / seconds));
        let can_leave = rate.map_or(departures, |rate| rate * seconds);
        let margin = arrivals.noise.max(SMALLEST_DIFFERENCE * can_leave);
        // A rate over n tasks is off by about half of 1/√n. The time left is within a quarter only if the difference is
        // four times that.
        let margin_for_a_time = 2.0 * can_leave / departures.max(queue.item.recent.tasks() as f64).sqrt();
        let trend = match can_leave - arrivals.tasks {
            difference if difference < -margin && arrivals.have_paused => Trend::Burst,
            difference if difference < -margin => Trend::Grows,
            _ if rate.is_none() || backlog.lacks_ended => Trend::Unknown,
            difference if difference > margin => {
                Trend::Shrinks { per_second: (difference > margin_for_a_time).then_some(difference / seconds) }
            }
            _ => Trend::Level,
        };
        Self {
            arrivals: arrivals.tasks / seconds,
            departures: departures / seconds,
            trend,
            failing_with: failing_with(&left),
        }
    }

    /// If the backlog shrinks. A task in a `Retry` wait can't be taken sooner, so the last ones add half of that wait
    /// on average. Once the wait is the longer part, we can't tell.
    pub(super) fn seconds_left(&self, count: &Count) -> Option<u64> {
        let Trend::Shrinks { per_second: Some(per_second) } = self.trend else { return None };
        let (for_tasks, retry_wait) = (count.waiting.tasks as f64 / per_second, count.longest_retry_wait as f64 / 1e3);
        (for_tasks >= retry_wait).then(|| (for_tasks + retry_wait / 2.0).ceil() as u64)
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
