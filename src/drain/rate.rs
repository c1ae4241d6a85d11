//! The rate limit: when handlers start, and when a poll may open. The limiter is pure: the caller brings the time.
//!
//! Starts are spaced evenly and nothing is saved up, so a quiet spell earns no burst. A start is
//! booked when its task arrives, which a general rate limiter can't do: the budget has to know the
//! longest wait before the poll opens.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::config::{ActivitySpec, Batch};
use crate::handler::Turn;
use crate::model::{MAX_BATCH_BYTES, MAX_PAYLOAD_BYTES, before};

#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub(super) interval: Duration,
    /// Open polls plus waiting tasks stay within a second's worth of calls, and at least one.
    max_ahead: u32,
    batch: Batch,
}

impl Rate {
    pub(super) fn of(spec: &ActivitySpec) -> Self {
        let rate = Self::new(spec.tasks_per_second);
        Self { batch: spec.batch.unwrap_or(rate.batch), ..rate }
    }

    fn new(calls_per_second: Option<f64>) -> Self {
        let (interval, max_ahead) = calls_per_second.map_or((Duration::ZERO, u32::MAX), |rate| {
            (Duration::from_nanos((1e9 / rate).ceil() as u64), (rate as u32).max(1))
        });
        Self { interval, max_ahead, batch: Batch { size: 1, wait: Duration::ZERO } }
    }

    /// From a task's arrival to its handler's start.
    pub(super) fn longest_wait(self) -> Duration {
        // Large inputs make several calls of one batch.
        let calls_per_batch = self.batch.size.div_ceil(MAX_BATCH_BYTES / MAX_PAYLOAD_BYTES) as u32;
        // A batch that leaves before it is full uses a start that open polls had counted on.
        let displaced = u32::from(self.batch.size > 1);
        self.batch.wait + self.interval * (self.max_ahead.saturating_mul(calls_per_batch) - 1).saturating_add(displaced)
    }
}

pub(super) struct RateLimiter {
    rate: Rate,
    next_start: Instant,
    /// Tasks in hand that wait for their batch or their payload, and have no start yet.
    pub(super) unbooked: usize,
}

/// The limiter, which tasks that book late reach from the handlers' threads.
#[derive(Clone)]
pub(super) struct SharedLimiter(Arc<Mutex<RateLimiter>>);

impl SharedLimiter {
    pub(super) fn new(rate: Rate, now: Instant) -> Self {
        Self(Arc::new(Mutex::new(RateLimiter::new(rate, now))))
    }

    pub(super) fn get(&self) -> MutexGuard<'_, RateLimiter> {
        self.0.lock()
    }

    /// A place for a task that has just arrived, and will book its start when it is ready.
    pub(super) fn turn(&self) -> Turn {
        struct Place(SharedLimiter);
        impl Place {
            fn book(&self) -> Instant {
                self.0.get().book(Instant::now())
            }
        }
        impl Drop for Place {
            fn drop(&mut self) {
                self.0.get().unbooked -= 1;
            }
        }
        self.get().unbooked += 1;
        let place = Place(self.clone());
        Box::new(move || place.book())
    }
}

impl RateLimiter {
    fn new(rate: Rate, now: Instant) -> Self {
        Self { rate, next_start: now, unbooked: 0 }
    }

    pub(super) fn next_start(&self) -> Instant {
        self.next_start
    }

    /// An earlier holder of the lease has booked the starts before this.
    pub(super) fn hold_until(&mut self, next_start: Instant) {
        self.next_start = self.next_start.max(next_start);
    }

    /// When a poll may join the `open` ones, if at all: even if all bring tasks at once, none waits too long.
    pub(super) fn next_poll(&self, open: usize) -> Option<Instant> {
        let room = (self.rate.max_ahead - 1)
            .checked_sub(u32::try_from((open + self.unbooked) / self.rate.batch.size).ok()?)?;
        Some(before(self.next_start, self.rate.interval * room))
    }

    /// Books the start of a task that has just arrived.
    pub(super) fn book(&mut self, now: Instant) -> Instant {
        let start = self.next_start.max(now);
        self.next_start = start + self.rate.interval;
        start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn starts_are_spaced_evenly_and_a_quiet_spell_saves_nothing_up() {
        let start = Instant::now();
        let mut limiter = RateLimiter::new(Rate::new(Some(4.0)), start);
        let arrivals = [0, 0, 100, 9_000, 9_000].map(|milliseconds| start + Duration::from_millis(milliseconds));
        assert_eq!(arrivals.map(|at| (limiter.book(at) - start).as_millis()), [0, 250, 500, 9_000, 9_250]);
    }

    #[test]
    fn polls_and_waiting_tasks_stay_within_a_seconds_worth() {
        let now = Instant::now();
        let mut limiter = RateLimiter::new(Rate::new(Some(4.0)), now);
        assert!(limiter.next_poll(3) <= Some(now) && limiter.next_poll(4).is_none());
        limiter.book(now);
        assert_eq!(limiter.next_poll(3), Some(now + Duration::from_millis(250)));
        assert_eq!([4.0, 0.5].map(|rate| Rate::new(Some(rate)).longest_wait().as_millis()), [750, 0]);
    }
}
