//! How many processes fit the machine. It starts with one, and adds more while memory and CPU have room.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tracing::{Span, info};

use super::{Groups, system};
use crate::config::ActivitySpec;
use crate::model::Changes;
use crate::service::MAX_CALLS_IN_FLIGHT;

/// The rest is for what a sample misses: a spike, and the kernel's own use.
const USABLE_PERCENT: u64 = 85;
/// What a process is taken to need if none has lived long enough to be measured.
const LEAST_SLOT_BYTES: u64 = 1 << 20;
/// Its pipes, the handle that says when it ends, and a runtime's port and connection.
const DESCRIPTORS_PER_SLOT: usize = 5;
/// Samples come this often while slots are being added, and ever less often while they are not.
const SAMPLE_INTERVALS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

/// One look at the machine. Sizes are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) memory: u64,
    /// By the worker and the processes of all its handlers.
    pub(super) used: u64,
    /// This handler's that have a process now, and the most that one of them takes.
    pub(super) slots: usize,
    pub(super) largest_slot: u64,
    pub(super) cores: usize,
    /// Processes that are running or would like to.
    pub(super) runnable: usize,
    pub(super) free_descriptors: usize,
}

/// The decisions. Pure: the caller brings the samples.
struct Sizing {
    ceiling: usize,
    limit: usize,
    slot_bytes: u64,
    /// Runnable processes, smoothed. It starts high, so that one quiet sample proves nothing.
    load: f64,
}

impl Sizing {
    fn new(ceiling: usize) -> Self {
        Self { ceiling, limit: 1, slot_bytes: LEAST_SLOT_BYTES, load: 1.0 }
    }

    /// Moves the limit, and says what holds it back if more slots are `wanted` in vain.
    fn adjust(&mut self, usage: Usage, wanted: bool) -> Option<&'static str> {
        // A peak is forgotten slowly, so that one odd task doesn't cost slots for ever.
        self.slot_bytes = (self.slot_bytes - self.slot_bytes / 500).max(usage.largest_slot).max(LEAST_SLOT_BYTES);
        self.load = (self.load + usage.runnable as f64) / 2.0;
        let free = (usage.memory / 100 * USABLE_PERCENT) as i64 - usage.used as i64;
        // Half of what is free, since another handler may be growing into it too.
        let more = free.div_euclid(self.slot_bytes as i64);
        let by_memory = (usage.slots as i64 + if more > 1 { more / 2 } else { more }).max(1) as usize;
        let by_descriptors =
            usage.slots + usage.free_descriptors.saturating_sub(MAX_CALLS_IN_FLIGHT / 2) / DESCRIPTORS_PER_SLOT;
        let cores = usage.cores as f64;
        let in_proportion = (self.limit as f64 * cores / self.load.max(0.01)) as usize;
        let by_cpu = match self.load {
            load if load < cores - 0.6 => in_proportion.clamp(self.limit + 1, self.limit * 2),
            load if load > 2.0 * cores + 1.0 => in_proportion.max(self.limit / 2).max(usage.cores),
            _ => self.limit,
        };
        let (before, bounds) =
            (self.limit, [(by_memory, "memory"), (by_cpu, "CPU"), (by_descriptors, "file descriptors")]);
        let (fits, scarce) = bounds.into_iter().min_by_key(|(slots, _)| *slots)?;
        self.limit = fits.clamp(1, if wanted { self.ceiling } else { before });
        (wanted && self.limit <= before).then_some(scarce)
    }
}

pub(crate) struct Slots {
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
    /// What held the slots back at each sample in a row, and when that was last logged.
    held_back_samples: u32,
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
    pub(crate) fn new(spec: &ActivitySpec, groups: Arc<Groups>, changes: Changes) -> Arc<Self> {
        let state = State {
            sizing: Sizing::new(spec.concurrency),
            runtime: None,
            sampler: Sampler::Resting { until: Instant::now() },
            interval: SAMPLE_INTERVALS[0],
            wants_more: false,
            has_worked: false,
            running: 0,
            held_back_samples: 0,
            logged: None,
        };
        Arc::new(Self { activity: spec.name.clone(), groups, changes, state: Mutex::new(state) })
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

    pub(crate) fn limit(&self) -> usize {
        self.state().sizing.limit
    }

    /// The limit, for a caller that would like one slot more than it has `claimed`.
    pub(crate) fn limit_for(self: &Arc<Self>, claimed: usize) -> usize {
        let mut state = self.state();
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

    fn sample(&self) {
        self.state().has_worked = false;
        let usage = system::usage(&self.groups.leaders());
        let state = &mut *self.state();
        let Some(usage) = usage else {
            state.sizing.limit = state.sizing.ceiling;
            state.sampler = Sampler::Off;
            return;
        };
        let scarce = state.sizing.adjust(usage, state.wants_more);
        state.held_back_samples = if scarce.is_some() { state.held_back_samples + 1 } else { 0 };
        // The first few samples of a process that is starting say little.
        let has_settled = state.held_back_samples > 3;
        let [shortest, longest] = SAMPLE_INTERVALS;
        state.interval = if has_settled { (state.interval * 2).min(longest) } else { shortest };
        state.sampler = Sampler::Resting { until: Instant::now() + state.interval };
        if has_settled && state.logged.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
            state.logged = Some(Instant::now());
            let Sizing { limit, ceiling, slot_bytes, .. } = state.sizing;
            info!(
                activity = self.activity,
                slots = limit,
                concurrency = ceiling,
                held_back_by = scarce,
                slot_mib = slot_bytes >> 20,
                used_mib = usage.used >> 20,
                memory_mib = usage.memory >> 20,
                "the machine has no room for another process"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where the limit settles, and why, if each slot takes this much memory and this share of a core.
    fn settle(sizing: &mut Sizing, megabytes: u64, slot_mib: u64, share: f64) -> (usize, Option<&'static str>) {
        let mut scarce = None;
        for _ in 0..30 {
            let (slots, largest_slot) = (sizing.limit, slot_mib << 20);
            let (used, runnable) = ((15 << 20) + largest_slot * slots as u64, (slots as f64 * share) as usize);
            let free_descriptors = 1_000 - slots * DESCRIPTORS_PER_SLOT;
            let usage =
                Usage { memory: megabytes << 20, used, slots, largest_slot, cores: 1, runnable, free_descriptors };
            scarce = sizing.adjust(usage, slots < sizing.ceiling);
        }
        (sizing.limit, scarce)
    }

    #[test]
    fn slots_are_added_until_something_is_scarce() {
        assert_eq!(settle(&mut Sizing::new(64), 2_048, 2, 0.0), (64, None));
        assert_eq!(settle(&mut Sizing::new(64), 128, 53, 0.0), (1, Some("memory")));
        assert_eq!(settle(&mut Sizing::new(64), 128, 4, 0.0), (23, Some("memory")));
        assert_eq!(settle(&mut Sizing::new(64), 2_048, 2, 1.0), (1, Some("CPU")));
        assert_eq!(settle(&mut Sizing::new(500), 10_240, 2, 0.0), (174, Some("file descriptors")));
    }

    #[test]
    fn slots_are_given_up_when_tasks_grow_heavier() {
        for (slot_mib, share, most) in [(200, 0.0, 8), (2, 1.0, 3)] {
            let mut sizing = Sizing::new(64);
            settle(&mut sizing, 2_048, 2, 0.0);
            assert!(settle(&mut sizing, 2_048, slot_mib, share).0 <= most);
        }
    }
}
