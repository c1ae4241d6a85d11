//! The recent starts, and how many of them were rejected.
//!
//! A call counts as accepted until it is rejected, because a rejection comes quickly and an answer may take minutes.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::attempt::{Attempt, ROUND};

/// Calls are counted in ticks of this length, so that the memory doesn't grow with the rate.
const TICK: Duration = Duration::from_millis(100);
/// Half a minute of a fast API, over which a burst that it has allowed no longer matters.
const MOST_TICKS: usize = 300;

#[derive(Default)]
pub(super) struct Starts {
    ticks: VecDeque<Tick>,
    calls: u64,
    /// The number of the latest call that was rejected.
    last_rejected: Option<u64>,
}

/// A batch may be rejected in part, so these are not whole numbers.
struct Tick {
    began: Instant,
    calls: f64,
    /// The calls whose answers say something about the pace, and those of them that were rejected.
    tests: f64,
    rejected: f64,
}

/// Calls that were rejected in a row.
pub(super) struct Run {
    pub(super) calls: f64,
    pub(super) began: Instant,
}

impl Starts {
    /// Returns the call with its number.
    pub(super) fn add(&mut self, call: Attempt) -> Attempt {
        match self.ticks.back_mut() {
            Some(tick) if call.started < tick.began + TICK => {
                (tick.calls, tick.tests) = (tick.calls + 1.0, tick.tests + 1.0)
            }
            _ => self.ticks.push_back(Tick { began: call.started, calls: 1.0, tests: 1.0, rejected: 0.0 }),
        }
        if self.ticks.len() > MOST_TICKS {
            self.ticks.pop_front();
        }
        self.calls += 1;
        Attempt { number: self.calls, ..call }
    }

    /// This `share` of the call was not accepted after all.
    pub(super) fn subtract(&mut self, call: Attempt, share: f64) {
        if let Some(tick) = self.tick_of(call) {
            tick.rejected = tick.tests.min(tick.rejected + share);
        }
    }

    /// This `share` of the call was rejected for a reason of its own, so it is taken to have fared like the others.
    pub(super) fn disregard(&mut self, call: Attempt, share: f64) {
        if let Some(tick) = self.tick_of(call) {
            tick.tests = tick.rejected.max(tick.tests - share);
        }
    }

    fn tick_of(&mut self, call: Attempt) -> Option<&mut Tick> {
        self.ticks.iter_mut().rev().find(|tick| tick.began <= call.started)
    }

    /// Says whether the call begins a run of rejections.
    pub(super) fn mark_rejected(&mut self, call: Attempt) -> bool {
        let begins_run = call.number > 0 && !self.follows_rejection(call);
        self.last_rejected = self.last_rejected.max(Some(call.number));
        begins_run
    }

    /// Whether another call has started since this one.
    pub(super) fn is_followed(&self, call: Attempt) -> bool {
        call.number < self.calls
    }

    pub(super) fn follows_rejection(&self, call: Attempt) -> bool {
        self.last_rejected.is_some_and(|last| last + 1 == call.number)
    }

    /// The highest rate that the API has accepted in any span that ends `until` then and begins after `since`. So a
    /// quiet spell before a burst doesn't lower it. Each span counts as a round longer, because most APIs let a caller
    /// be a second's worth of calls ahead of their rate.
    pub(super) fn rate_accepted(&self, since: Option<Instant>, until: Instant) -> f64 {
        let (mut calls, mut tests, mut rejected, mut highest) = (0.0, 0.0, 0.0, 0.0_f64);
        for tick in self.back_from(until).take_while(|tick| Some(tick.began + TICK) > since) {
            (calls, tests, rejected) = (calls + tick.calls, tests + tick.tests, rejected + tick.rejected);
            let accepted = if tests > 0.0 { calls * (1.0 - rejected / tests) } else { 0.0 };
            highest = highest.max(accepted / (until - tick.began + ROUND).as_secs_f64());
        }
        highest
    }

    /// The run that ends with this call.
    pub(super) fn rejected_in_a_row(&self, call: Attempt) -> Run {
        let ticks = self.back_from(call.started).take_while(|tick| tick.tests - tick.rejected < 1e-6);
        let empty = Run { calls: 0.0, began: call.started };
        ticks.fold(empty, |run, tick| Run { calls: run.calls + tick.rejected, began: tick.began })
    }

    fn back_from(&self, at: Instant) -> impl Iterator<Item = &Tick> {
        self.ticks.iter().rev().skip_while(move |tick| tick.began > at)
    }
}
