//! The rate limit: when handlers start, and when a poll may open. Pure: the caller brings the time.
//!
//! Starts are spaced evenly and nothing is saved up, so a quiet spell earns no burst. A start is
//! booked when its task arrives, which a general rate limiter can't do: the budget has to know the
//! longest wait before the poll opens.

use std::time::Duration;

use tokio::time::Instant;

use crate::model::before;

#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub(super) interval: Duration,
    /// Open polls plus waiting tasks stay within a second's worth, and at least one.
    max_ahead: u32,
}

impl Rate {
    pub(super) fn new(tasks_per_second: Option<f64>) -> Self {
        tasks_per_second.map_or(Self { interval: Duration::ZERO, max_ahead: u32::MAX }, |rate| Self {
            interval: Duration::from_nanos((1e9 / rate).ceil() as u64),
            max_ahead: (rate as u32).max(1),
        })
    }

    /// From a task's arrival to its handler's start.
    pub(super) fn longest_wait(self) -> Duration {
        self.interval * (self.max_ahead - 1)
    }
}

pub(super) struct RateLimiter {
    rate: Rate,
    next_start: Instant,
}

impl RateLimiter {
    pub(super) fn new(rate: Rate, now: Instant) -> Self {
        Self { rate, next_start: now }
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
        let room = (self.rate.max_ahead - 1).checked_sub(u32::try_from(open).ok()?)?;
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
