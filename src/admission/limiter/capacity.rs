//! How many more tasks a limiter will let start by some time. It is an estimate, and no limit depends on it.

use std::time::Duration;

use tokio::time::Instant;

use super::Limiter;
use crate::admission::blocked::Scope;
use crate::lease::Now;

/// A rate counts calls. Slots and units count tasks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::admission) struct Capacity {
    pub(in crate::admission) calls: usize,
    pub(in crate::admission) tasks: usize,
}

/// What an activity's calls are like.
#[derive(Clone, Copy)]
pub(in crate::admission) struct Workload {
    /// For a limiter that has seen no call end.
    pub(in crate::admission) call_time: Option<Duration>,
    pub(in crate::admission) units_per_task: Option<f64>,
}

impl Capacity {
    pub(in crate::admission) const UNLIMITED: Self = Self { calls: usize::MAX, tasks: usize::MAX };

    pub(in crate::admission) fn min(self, other: Self) -> Self {
        Self { calls: self.calls.min(other.calls), tasks: self.tasks.min(other.tasks) }
    }
}

impl Limiter {
    pub(in crate::admission) fn workload(&self) -> Workload {
        Workload { call_time: self.mean_call_time, units_per_task: self.state.units.mean() }
    }

    /// A float that is too large for a count becomes `usize::MAX`, so a gap or a time of zero means no limit.
    pub(in crate::admission) fn capacity_until(&self, end: Instant, workload: Workload, now: Now) -> Capacity {
        let pause_end = self.state.pause_at(now.wall).map(|pause| now.moment_of(pause.end()));
        let first_start = self.next_start().max(pause_end.unwrap_or(now.instant));
        if first_start >= end {
            return Capacity { calls: 0, tasks: 0 };
        }
        let time = end - first_start;
        let by_rate = 1.0 + time.div_duration_f64(self.gap());

        // Nobody knows when a job will end, so its slot doesn't count.
        let slots = self.limits().concurrency.map(|slots| slots.saturating_sub(self.open_jobs.len()));
        let uses_of_a_slot = time.div_duration_f64(self.expected_call_time(workload, now)).max(1.0);
        let by_slots = slots.map_or(usize::MAX, |slots| slots.saturating_mul(uses_of_a_slot as usize));

        let units = self.units().zip(workload.units_per_task);
        let by_units = units.map_or(f64::INFINITY, |(units, per_task)| 1.0 + units.allowed_in(time) / per_task);

        let by_window = self.state.learned_concurrency().map_or(f64::INFINITY, |calls| calls as f64 * uses_of_a_slot);

        let capacity = Capacity { calls: by_rate.min(by_window) as usize, tasks: by_units as usize };
        match self.scope {
            Scope::NamedLimit => capacity.min(Capacity { calls: by_slots, ..Capacity::UNLIMITED }),
            Scope::Activity | Scope::Group => capacity.min(Capacity { tasks: by_slots, ..Capacity::UNLIMITED }),
        }
    }

    /// While every slot is in use, a call takes at least as long as the newest has been running. That is all there is
    /// to go by until the first call ends.
    fn expected_call_time(&self, workload: Workload, now: Now) -> Duration {
        let is_full = self.open_jobs.len() + self.slots_taken >= self.slots();
        let newest = self.running.values().next_back().filter(|_| is_full);
        let at_least = newest.map_or(Duration::ZERO, |call| now.instant - call.attempt.started);
        self.mean_call_time.or(workload.call_time).unwrap_or_default().max(at_least)
    }
}
