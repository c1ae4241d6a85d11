//! How many processes fit the machine. It starts with one, and adds more while memory and CPU have room.
//! It is pure: the caller brings the samples.

use crate::model::MAX_CALLS_IN_FLIGHT;

/// The rest is for what a sample misses: a spike, and the kernel's own use.
const USABLE_PERCENT: u64 = 85;
/// What a process is taken to need if none has lived long enough to be measured.
const LEAST_SLOT_BYTES: u64 = 1 << 20;
/// Its pipes, the handle that says when it ends, and a runtime's port, connection and gauge.
const DESCRIPTORS_PER_SLOT: usize = 6;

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

impl Usage {
    pub(super) fn usable_memory(&self) -> u64 {
        self.memory / 100 * USABLE_PERCENT
    }
}

pub(super) struct Sizing {
    pub(super) ceiling: usize,
    pub(super) limit: usize,
    pub(super) slot_bytes: u64,
    /// Runnable processes, smoothed. It starts high, so that one quiet sample proves nothing.
    load: f64,
}

impl Sizing {
    pub(super) fn new(ceiling: usize) -> Self {
        Self { ceiling, limit: 1, slot_bytes: LEAST_SLOT_BYTES, load: 1.0 }
    }

    /// Moves the limit, and says what holds it back if more slots are `wanted` in vain.
    pub(super) fn adjust(&mut self, usage: Usage, wanted: bool) -> Option<&'static str> {
        // A peak is forgotten slowly, so that one odd task doesn't cost slots for ever.
        self.slot_bytes = (self.slot_bytes - self.slot_bytes / 500).max(usage.largest_slot).max(LEAST_SLOT_BYTES);
        self.load = (self.load + usage.runnable as f64) / 2.0;
        let free = usage.usable_memory() as i64 - usage.used as i64;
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
        (wanted && self.limit <= before && self.limit < self.ceiling).then_some(scarce)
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
        assert_eq!(settle(&mut Sizing::new(500), 10_240, 2, 0.0), (145, Some("file descriptors")));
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
