//! How promptly the workers' processes run. A function of 128 MB gets 7% of a core, so it stands still most of the time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use super::random::pick;
use crate::model::freeze::Standstills;

/// A process stands still at the start of each period, for some time between the two bounds. All are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SlowHost {
    period: u64,
    shortest_stall: u64,
    longest_stall: u64,
}

impl SlowHost {
    const LATE_TIMERS: Self = Self { period: 16, shortest_stall: 0, longest_stall: 15 };
    const CPU_QUOTA: Self = Self { period: 100, shortest_stall: 93, longest_stall: 93 };

    pub(super) fn draw(random: &mut Rng) -> Option<Self> {
        let stalls = Self { period: random.u64(250..=500), shortest_stall: 20, longest_stall: pick(random, [40, 200]) };
        pick(random, [None, None, None, Some(Self::LATE_TIMERS), Some(Self::CPU_QUOTA), Some(stalls)])
    }

    /// How late any one timer can be.
    pub(super) fn lateness(self) -> Duration {
        Duration::from_millis(self.longest_stall)
    }

    fn end_of_stall(self, process: u64, age: Duration) -> Option<Duration> {
        let period = age.as_millis() as u64 / self.period;
        let stall = Rng::with_seed(process ^ period).u64(self.shortest_stall..=self.longest_stall);
        Some(Duration::from_millis(period * self.period + stall)).filter(|end| *end > age)
    }
}

/// Of a process that begins now, and may be `frozen` for a long time as well.
pub(super) fn standstills(host: Option<SlowHost>, frozen: Option<Range<Instant>>, process: u64) -> Option<Standstills> {
    if host.is_none() && frozen.is_none() {
        return None;
    }
    let began = Instant::now();
    Some(Arc::new(move |now| match &frozen {
        Some(frozen) if frozen.contains(&now) => Some(frozen.end),
        _ => Some(began + host?.end_of_stall(process, now - began)?),
    }))
}
