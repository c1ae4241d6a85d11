//! A vendor with a limit, of each kind that vendors have. Pure: the caller brings the time.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Limit {
    /// It refills at this rate, and holds a second's worth.
    TokenBucket {
        per_second: f64,
    },
    /// The count starts again at the end of each window. With a day's window, this is a daily quota.
    FixedWindow {
        calls: usize,
        window: Duration,
    },
    #[cfg(test)]
    SlidingWindow {
        calls: usize,
        window: Duration,
        counts_rejected: bool,
    },
    Concurrency {
        calls: usize,
    },
}

pub(crate) struct Vendor {
    pub(crate) limit: Limit,
    began: Instant,
    tokens: f64,
    last_call: Instant,
    /// When each call that counts against the current window came.
    counted: VecDeque<Instant>,
    pub(crate) open: usize,
    pub(crate) accepted: u64,
    pub(crate) rejected: u64,
}

impl Vendor {
    pub(crate) fn new(limit: Limit, now: Instant) -> Self {
        let counted = VecDeque::new();
        Self { limit, began: now, tokens: f64::MAX, last_call: now, counted, open: 0, accepted: 0, rejected: 0 }
    }

    /// Takes a call, which must be ended later. The error is its `Retry-After`, which is in whole seconds.
    pub(crate) fn begin_call(&mut self, now: Instant) -> Result<(), Duration> {
        let wait = self.wait_for_call(now);
        self.last_call = now;
        let Some(wait) = wait else {
            self.accepted += 1;
            self.open += 1;
            return Ok(());
        };
        self.rejected += 1;
        Err(Duration::from_secs_f64(wait.as_secs_f64().ceil().max(1.0)))
    }

    pub(crate) fn end_call(&mut self) {
        self.open -= 1;
    }

    /// Counts the call, or says how long it is too early.
    fn wait_for_call(&mut self, now: Instant) -> Option<Duration> {
        match self.limit {
            Limit::TokenBucket { per_second } => {
                let refill = (now - self.last_call).as_secs_f64() * per_second;
                self.tokens = (self.tokens + refill).min(per_second.max(1.0));
                if self.tokens < 1.0 {
                    return Some(Duration::from_secs_f64((1.0 - self.tokens) / per_second));
                }
                self.tokens -= 1.0;
            }
            Limit::FixedWindow { calls, window } => {
                let into_window = Duration::from_nanos(((now - self.began).as_nanos() % window.as_nanos()) as u64);
                self.forget_older_than(into_window + Duration::from_nanos(1), now);
                if self.counted.len() >= calls {
                    return Some(window - into_window);
                }
                self.counted.push_back(now);
            }
            #[cfg(test)]
            Limit::SlidingWindow { calls, window, counts_rejected } => {
                self.forget_older_than(window, now);
                let is_full = self.counted.len() >= calls;
                if !is_full || counts_rejected {
                    self.counted.push_back(now);
                }
                if is_full {
                    let makes_room = self.counted.get(self.counted.len() - calls).map_or(now, |at| *at);
                    return Some(makes_room + window - now);
                }
            }
            Limit::Concurrency { calls } if self.open >= calls => return Some(Duration::ZERO),
            Limit::Concurrency { .. } => {}
        }
        None
    }

    fn forget_older_than(&mut self, age: Duration, now: Instant) {
        while self.counted.front().is_some_and(|at| now - *at >= age) {
            self.counted.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_limit_rejects_what_it_should() {
        let window = Duration::from_secs(1);
        for (limit, expected) in [
            (Limit::TokenBucket { per_second: 2.0 }, "++-+--+"),
            (Limit::FixedWindow { calls: 2, window }, "++-++--"),
            (Limit::SlidingWindow { calls: 2, window, counts_rejected: false }, "++----+"),
            (Limit::SlidingWindow { calls: 2, window, counts_rejected: true }, "++-----"),
            (Limit::Concurrency { calls: 3 }, "+++----"),
        ] {
            let began = Instant::now();
            let mut vendor = Vendor::new(limit, began);
            let call = |at| if vendor.begin_call(began + Duration::from_millis(at)).is_ok() { '+' } else { '-' };
            assert_eq!(String::from_iter([500, 510, 520, 1_100, 1_110, 1_490, 1_600].map(call)), expected, "{limit:?}");
        }
    }
}
