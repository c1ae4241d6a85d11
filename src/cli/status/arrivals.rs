//! The tasks that have reached a queue lately, as a guide to those that will.

use std::ops::RangeInclusive;

use super::count::total;
use crate::lease::Millis;
use crate::service::backlog::SampledTask;

const MINUTE: Millis = 60_000;
/// A burst whose tasks came close together has paused once none has come for this long.
const LULL: Millis = 5_000;
/// Fewer gaps between arrivals could be alike by chance.
const FEWEST_GAPS: usize = 5;

pub(super) struct Arrivals {
    /// It is 0 if they stopped over a minute ago. In a long window, a burst would look like a steady stream otherwise.
    pub(super) tasks: f64,
    /// How far that may be from the next window's number, by chance alone.
    pub(super) noise: f64,
    pub(super) have_paused: bool,
}

impl Arrivals {
    /// The `window` ends now.
    pub(super) fn within(window: &RangeInclusive<Millis>, all: &[&SampledTask]) -> Self {
        let arrived = || all.iter().copied().filter(|task| window.contains(&task.record.arrived));
        let mut times = Vec::from_iter(arrived().map(|task| task.record.arrived));
        times.sort_unstable();
        let gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        let have_stopped_for = |time: Millis| {
            let longest_gap = gaps.iter().max();
            longest_gap.zip(times.last()).is_some_and(|(gap, last)| window.end() - last > time.max(3 * gap))
        };
        let tasks = if have_stopped_for(MINUTE) { 0.0 } else { total(arrived()) };
        // Their number varies by its square root, times how irregular they are. Twice that is rare.
        let noise = 2.0 * tasks.sqrt() * irregularity(&gaps) + unseen_arrivals(all);
        Self { tasks, noise, have_paused: have_stopped_for(LULL) }
    }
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
