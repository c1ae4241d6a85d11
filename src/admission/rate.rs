//! A rate of calls. Starts are spaced evenly and nothing is saved up, so a quiet spell earns no burst.
//!
//! Timers are always somewhat late, and on a small function very late. If each gap counted from the real start, that
//! would add up and waste much of the rate. So gaps count from when a start was due, and the next ones catch up.
//! `RecentStarts` sees to it that catching up never puts more starts into one second than the rate allows.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::{Blocked, Reason};
use crate::config::Batch;
use crate::model::before;

/// The most lateness that is caught up. Two starts can be this much closer than the rate's gap, as the manual says.
pub(super) const MOST_LATENESS: Duration = Duration::from_millis(50);

/// Calls a second, if there is a limit.
#[derive(Clone, Copy)]
pub(super) struct Rate(pub(super) Option<f64>);

impl Rate {
    pub(super) fn interval(self) -> Duration {
        self.0.map_or(Duration::ZERO, |rate| Duration::from_nanos((1e9 / rate).ceil() as u64))
    }

    /// Rounded up. Without a limit there is nothing to count.
    fn calls_in_a_second(self) -> usize {
        self.0.map_or(0, |rate| rate.ceil() as usize)
    }

    /// Open polls and waiting tasks stay within a second's worth of calls, and at least one.
    fn most_calls_ahead(self) -> u32 {
        self.0.map_or(u32::MAX, |rate| (rate as u32).max(1))
    }

    /// From a task's arrival to its handler's start. The budget relies on this bound.
    pub(super) fn longest_wait(self, batch: Option<Batch>) -> Duration {
        // A batch that leaves before it is full uses a start that open polls had counted on.
        let displaced = u32::from(batch.is_some_and(|batch| batch.size > 1));
        let filling = batch.map_or(Duration::ZERO, |batch| batch.wait);
        filling + self.interval() * (self.most_calls_ahead() - 1).saturating_add(displaced)
    }

    /// How far ahead of its start a task may be given a slot: a second's worth of calls, less its own.
    pub(super) fn lead(self) -> Duration {
        self.interval() * (self.most_calls_ahead() - 1)
    }

    /// Whether a call that comes behind this many others would start within `lead` from now.
    pub(super) fn check(
        self,
        calls_ahead: u32,
        lead: Duration,
        next_start: Instant,
        now: Instant,
    ) -> Result<(), Blocked> {
        let spare_time = lead.checked_sub(self.interval() * calls_ahead).ok_or(Blocked::by(Reason::Rate))?;
        Blocked::before(Reason::Rate, before(next_start, spare_time), now)
    }
}

/// When the calls of the last second really started, oldest first. Most APIs count by the second.
#[derive(Default)]
pub(super) struct RecentStarts(VecDeque<Instant>);

impl RecentStarts {
    pub(super) fn add(&mut self, rate: Rate, now: Instant) {
        self.0.push_back(now);
        let surplus = self.0.len().saturating_sub(rate.calls_in_a_second());
        self.0.drain(..surplus);
    }

    /// When there is room for another start, if the second is full.
    pub(super) fn full_until(&self, rate: Rate) -> Option<Instant> {
        let calls = rate.calls_in_a_second();
        let oldest = self.0.get(self.0.len().checked_sub(calls)?)?;
        Some(*oldest + rate.interval() * calls as u32)
    }
}
