//! A handler's limit on its processes, and the samples of the machine that move it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tracing::{Span, info, warn};

#[cfg(feature = "runtimes")]
use super::sample::Followers;
use super::sample::Sample;
use super::sizing::Sizing;
use super::{Groups, system};
use crate::model::Changes;

/// Samples come this often while slots are being added, and ever less often while they are not.
const SAMPLE_INTERVALS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// The most processes that a handler may have.
#[derive(Clone, Copy)]
pub(crate) enum Ceiling {
    #[cfg_attr(not(feature = "runtimes"), expect(dead_code))]
    Fixed(usize),
    /// As it was deployed. An operator may raise it.
    Concurrency(usize),
}

pub(crate) struct Slots {
    ceiling: Ceiling,
    activity: String,
    groups: Arc<Groups>,
    changes: Changes,
    state: Mutex<State>,
}

struct State {
    sizing: Sizing,
    /// Where samples are taken.
    runtime: Option<Handle>,
    sampler: Sampler,
    interval: Duration,
    /// Whether the last caller wanted more slots than there are.
    wants_more: bool,
    /// A task has started or ended since the last sample. Without one, nothing is known of their needs.
    has_worked: bool,
    running: usize,
    last_sample: Option<Sample>,
    /// The samples in a row at which the limit could not grow.
    steady_samples: u32,
    logged: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Sampler {
    Resting {
        until: Instant,
    },
    Scheduled,
    /// This system can't be measured.
    Off,
}

impl Slots {
    pub(crate) fn new(activity: &str, ceiling: Ceiling, groups: Arc<Groups>, changes: Changes) -> Arc<Self> {
        let (Ceiling::Fixed(most) | Ceiling::Concurrency(most)) = ceiling;
        let mut state = State {
            sizing: Sizing::new(most),
            runtime: None,
            sampler: Sampler::Resting { until: Instant::now() },
            interval: SAMPLE_INTERVALS[0],
            wants_more: false,
            has_worked: false,
            running: 0,
            last_sample: None,
            steady_samples: 0,
            logged: None,
        };
        if !system::CAN_BE_SAMPLED {
            state.sampler = Sampler::Off;
        }
        Arc::new(Self { ceiling, activity: activity.to_owned(), groups, changes, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Counts a task as running until the result is dropped.
    pub(crate) fn occupy(self: &Arc<Self>) -> impl Drop + Send + use<> {
        struct Occupied(Arc<Slots>);
        impl Drop for Occupied {
            fn drop(&mut self) {
                let mut state = self.0.state();
                state.running -= 1;
                state.has_worked = true;
            }
        }
        let mut state = self.state();
        state.running += 1;
        state.runtime = Some(Handle::current());
        self.schedule_sample(state);
        Occupied(self.clone())
    }

    #[cfg(any(test, feature = "runtimes"))]
    pub(crate) fn limit(&self) -> usize {
        self.state().sizing.limit
    }

    /// The limit, for a caller that would like one slot more than it has `claimed`.
    pub(crate) fn limit_for(self: &Arc<Self>, claimed: usize) -> usize {
        let mut state = self.state();
        // The concurrency is asked first, so it must have been raised.
        if matches!(self.ceiling, Ceiling::Concurrency(_)) && claimed >= state.sizing.ceiling {
            state.sizing.ceiling = claimed * 2;
        }
        if matches!(state.sampler, Sampler::Off) {
            state.sizing.limit = state.sizing.ceiling;
        }
        let limit = state.sizing.limit;
        state.wants_more = claimed >= limit;
        self.schedule_sample(state);
        limit
    }

    /// Each sample announces a change, so a caller that waits for a slot asks again, and thereby for the next sample.
    fn schedule_sample(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let Sampler::Resting { until } = state.sampler else { return };
        if !state.has_worked && state.running == 0 {
            return;
        }
        let Some(runtime) = state.runtime.clone() else { return };
        state.sampler = Sampler::Scheduled;
        drop(state);
        let slots = self.clone();
        let span = Span::current();
        runtime.spawn(async move {
            tokio::time::sleep(until.saturating_duration_since(Instant::now())).await;
            // It reads a file for each process, which no thread with tasks on it has time for.
            tokio::task::spawn_blocking(move || {
                span.in_scope(|| slots.sample());
                slots.changes.announce();
            });
        });
    }

    /// What the last sample says of a group, and each group's share of the memory.
    #[cfg(feature = "runtimes")]
    pub(super) fn sampled(&self, leader: i32) -> Option<(Followers, u64)> {
        let state = self.state();
        let sample = state.last_sample.as_ref()?;
        Some((*sample.groups.get(&leader)?, sample.share))
    }

    fn sample(&self) {
        self.state().has_worked = false;
        let sample = system::sample(&self.groups.leaders());
        self.state().take(sample, &self.activity);
    }
}

impl State {
    fn take(&mut self, sample: Option<Sample>, activity: &str) {
        let [shortest, longest] = SAMPLE_INTERVALS;
        let Some(sample) = sample else {
            self.sampler = Sampler::Resting { until: Instant::now() + longest };
            if self.is_due_a_line() {
                warn!(
                    activity,
                    "/proc can't be read, so the worker can't tell how much memory is in use and starts no more \
                     processes"
                );
            }
            return;
        };
        let usage = sample.usage;
        self.last_sample = Some(sample);
        let scarce = self.sizing.adjust(usage, self.wants_more);
        let can_grow = scarce.is_none() && self.sizing.limit < self.sizing.ceiling;
        self.steady_samples = if can_grow { 0 } else { self.steady_samples + 1 };
        // The first few samples of a process that is starting say little.
        let has_settled = self.steady_samples > 3;
        self.interval = if has_settled { (self.interval * 2).min(longest) } else { shortest };
        self.sampler = Sampler::Resting { until: Instant::now() + self.interval };
        if has_settled && scarce.is_some() && self.is_due_a_line() {
            let Sizing { limit, ceiling, slot_bytes, .. } = self.sizing;
            info!(
                activity,
                slots = limit,
                concurrency = ceiling,
                held_back_by = scarce,
                slot_mib = slot_bytes >> 20,
                used_mib = usage.used >> 20,
                memory_mib = usage.memory >> 20,
                "this host has no room for another process"
            );
        }
    }

    fn is_due_a_line(&mut self) -> bool {
        let is_due = self.logged.is_none_or(|at| at.elapsed() > LOG_INTERVAL);
        if is_due {
            self.logged = Some(Instant::now());
        }
        is_due
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_sample_that_fails_adds_no_slot_and_the_next_is_still_taken() {
        let slots = Slots::new("test", Ceiling::Concurrency(64), Groups::new(), Changes::default());
        assert_eq!(slots.limit_for(1), 1);
        slots.state().take(None, "test");
        assert_eq!(slots.limit(), 1);
        assert!(matches!(slots.state().sampler, Sampler::Resting { .. }));
    }
}
