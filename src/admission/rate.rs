//! The rate limit: when handlers start, and when a poll may open.
//!
//! Starts are spaced evenly and nothing is saved up, so a quiet spell earns no burst. A start is
//! booked when its task arrives, which a general rate limiter can't do: the budget has to know the
//! longest wait before the poll opens.

use std::time::Duration;

use tokio::time::Instant;

use super::{Blocked, InUse, Reason};
use crate::config::{ActivitySpec, Batch};
use crate::model::{MAX_BATCH_BYTES, MAX_PAYLOAD_BYTES, before};

/// A batch with fewer bytes has room for any further input.
const FULL_BATCH_BYTES: u64 = (MAX_BATCH_BYTES - MAX_PAYLOAD_BYTES) as u64;

#[derive(Clone, Copy)]
pub(crate) struct Rate {
    /// Between two calls of the handler.
    pub(crate) interval: Duration,
    /// Open polls plus waiting tasks stay within a second's worth of calls, and at least one.
    max_calls_ahead: u32,
    batch: Batch,
    pub(super) next_start: Instant,
    last_start: Option<Instant>,
}

impl Rate {
    pub(crate) fn of(spec: &ActivitySpec) -> Self {
        Self::new(spec.tasks_per_second, spec.batch, Instant::now())
    }

    pub(super) fn new(calls_per_second: Option<f64>, batch: Option<Batch>, next_start: Instant) -> Self {
        let batch = batch.unwrap_or(Batch { size: 1, wait: Duration::ZERO });
        match calls_per_second {
            None => Self { interval: Duration::ZERO, max_calls_ahead: u32::MAX, batch, next_start, last_start: None },
            Some(rate) => {
                let interval = Duration::from_nanos((1e9 / rate).ceil() as u64);
                Self { interval, max_calls_ahead: (rate as u32).max(1), batch, next_start, last_start: None }
            }
        }
    }

    /// From a task's arrival to its handler's start.
    pub(super) fn longest_wait(self) -> Duration {
        // A batch that leaves before it is full uses a start that open polls had counted on.
        let displaced = u32::from(self.batch.size > 1);
        self.batch.wait + self.interval * (self.max_calls_ahead - 1).saturating_add(displaced)
    }

    /// The share of a call that an input of this size takes, times `whole_call`. A batch is full by its
    /// count or by its bytes, whichever comes first.
    pub(super) fn share_of_call(self, bytes: usize) -> u64 {
        (bytes as u64 * self.batch.size as u64).max(FULL_BATCH_BYTES)
    }

    fn whole_call(self) -> u64 {
        FULL_BATCH_BYTES * self.batch.size as u64
    }

    /// A poll may open if no task would wait too long, even if all open polls brought one at once.
    pub(super) fn check(self, in_use: &InUse, now: Instant) -> Result<(), Blocked> {
        let shares = in_use.unbooked_shares + in_use.polls as u64 * self.share_of_call(MAX_PAYLOAD_BYTES);
        let calls_ahead = (shares / self.whole_call()) as u32;
        if calls_ahead >= self.max_calls_ahead {
            return Err(Blocked::by(Reason::Rate));
        }
        let spare_calls = self.max_calls_ahead - 1 - calls_ahead;
        let opens = before(self.next_start, self.interval * spare_calls);
        if opens > now {
            return Err(Blocked::until(Reason::Rate, opens));
        }
        Ok(())
    }

    /// For a call that can't book ahead.
    pub(super) fn check_start(self, now: Instant) -> Result<(), Blocked> {
        if self.next_start > now { Err(Blocked::until(Reason::Rate, self.next_start)) } else { Ok(()) }
    }

    /// The gap after the last start is that of the new rate too.
    pub(super) fn change_to(&mut self, calls_per_second: Option<f64>, now: Instant) {
        let mut changed = Self::new(calls_per_second, Some(self.batch), self.next_start);
        changed.last_start = self.last_start;
        changed.next_start = match self.last_start {
            Some(last_start) => last_start + changed.interval,
            None => self.next_start.min(now + changed.interval),
        };
        *self = changed;
    }

    /// Books the start of a call that is ready now.
    pub(super) fn book(&mut self, now: Instant) -> Instant {
        let start = self.next_start.max(now);
        self.last_start = Some(start);
        self.next_start = start + self.interval;
        start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn four_a_second() -> Rate {
        Rate::new(Some(4.0), None, Instant::now())
    }

    #[test]
    fn starts_are_spaced_evenly_and_a_quiet_spell_saves_nothing_up() {
        let mut rate = four_a_second();
        let start = Instant::now();
        let arrivals = [0, 0, 100, 9_000, 9_000].map(|milliseconds| start + Duration::from_millis(milliseconds));
        assert_eq!(arrivals.map(|at| (rate.book(at) - start).as_millis()), [0, 250, 500, 9_000, 9_250]);
    }

    #[test]
    fn polls_and_waiting_tasks_stay_within_a_seconds_worth() {
        let mut rate = four_a_second();
        let now = Instant::now();
        assert_eq!(rate.check(&InUse { polls: 3, ..InUse::default() }, now), Ok(()));
        assert_eq!(rate.check(&InUse { polls: 4, ..InUse::default() }, now), Err(Blocked::by(Reason::Rate)));
        rate.book(now);
        let blocked = rate.check(&InUse { polls: 3, ..InUse::default() }, now).unwrap_err();
        assert_eq!(blocked.until, Some(now + Duration::from_millis(250)));
        assert_eq!([4.0, 0.5].map(|rate| Rate::new(Some(rate), None, now).longest_wait().as_millis()), [750, 0]);
    }
}
