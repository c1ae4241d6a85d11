//! The tasks that have reached a queue lately, as a guide to those that will.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::count::total;
use crate::lease::Millis;
use crate::service::backlog::SampledTask;

const MINUTE: Millis = 60_000;
/// Long enough to show a stream that can build a backlog within a minute.
const LATEST: Millis = 10_000;
/// Fewer gaps between arrivals could be alike by chance.
const FEWEST_GAPS: usize = 5;
/// A minute was a burst if it had this many tasks, and this share of the window's.
const SMALLEST_BURST: f64 = 10.0;
const SHARE_OF_A_BURST: f64 = 2.0 / 3.0;

/// All three are in tasks a second.
pub(super) struct Arrivals {
    pub(super) per_second: f64,
    /// How far that may be off, by chance alone.
    pub(super) noise: f64,
    /// Over the last few seconds only.
    pub(super) latest_per_second: f64,
}

impl Arrivals {
    /// The `window` ends now. The last minute always counts, but an earlier burst doesn't.
    pub(super) fn within(window: &RangeInclusive<Millis>, all: &[&SampledTask]) -> Self {
        let now = *window.end();
        let since = |start: Millis| all.iter().copied().filter(move |it| (start..=now).contains(&it.record.arrived));
        let start = end_of_burst(since(*window.start()), now).unwrap_or(*window.start());
        let mut times = Vec::from_iter(since(start).map(|task| task.record.arrived));
        times.sort_unstable();
        let gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        let longest_gap = gaps.iter().max();
        let have_stopped = longest_gap.zip(times.last()).is_some_and(|(gap, last)| now - last > MINUTE.max(3 * gap));

        let (tasks, seconds) = (if have_stopped { 0.0 } else { total(since(start)) }, (now - start) as f64 / 1e3);
        Self {
            per_second: tasks / seconds,
            // Their number varies by its square root, times how irregular they are. Twice that is rare.
            noise: (2.0 * tasks.sqrt() * irregularity(&gaps) + unseen_arrivals(all)) / seconds,
            latest_per_second: total(since(now.saturating_sub(LATEST))) / (LATEST as f64 / 1e3),
        }
    }
}

/// If most of these tasks came within one minute, and that was not the last.
fn end_of_burst<'a>(tasks: impl Iterator<Item = &'a SampledTask>, now: Millis) -> Option<Millis> {
    let mut by_minutes_ago = BTreeMap::<u64, f64>::new();
    for task in tasks {
        *by_minutes_ago.entry((now - task.record.arrived) / MINUTE).or_default() += task.tasks();
    }
    let least = SMALLEST_BURST.max(SHARE_OF_A_BURST * by_minutes_ago.values().sum::<f64>());
    let (minutes_ago, _) =
        by_minutes_ago.into_iter().find(|(minutes_ago, tasks)| *minutes_ago > 0 && *tasks >= least)?;
    Some(now - minutes_ago * MINUTE + 1)
}

/// The coefficient of variation of the gaps between arrivals: 0 if they come by the clock, and 1 if by chance.
fn irregularity(gaps: &[Millis]) -> f64 {
    let mean = gaps.iter().sum::<Millis>() as f64 / gaps.len() as f64;
    if gaps.len() < FEWEST_GAPS || mean == 0.0 {
        return 1.0;
    }
    let variance = gaps.iter().map(|gap| (*gap as f64 - mean).powi(2)).sum::<f64>() / gaps.len() as f64;
    (variance.sqrt() / mean).min(1.0)
}

/// How many arrivals a sample could miss. It has enough of the newest executions, but a later step of a workflow gets
/// its tasks from older ones, of which each stands for many.
fn unseen_arrivals(tasks: &[&SampledTask]) -> f64 {
    let is_later_step =
        |task: &&&SampledTask| task.execution_started > 0 && task.record.arrived > task.execution_started + MINUTE;
    tasks.iter().filter(is_later_step).map(|task| task.weight - 1.0).fold(0.0, f64::max)
}
