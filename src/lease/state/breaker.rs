//! The circuit breaker's count of failures in a row. While the breaker is open, `backoff` has its pauses and probes.
//!
//! "In a row" goes by the order in which calls started. Results come in another order, since a failure is often
//! quicker than a success. So a call that is still running separates the failures before it from those after it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::merge::take_if_unchanged;
use crate::lease::clock::Millis;

/// Past this the oldest streaks are forgotten, which can only make the breaker open later.
const MOST_STREAKS: usize = 64;

/// A call's position in the order of starts, in any process: its start time, with six more digits to break ties.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) struct CallSeq(u64);

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Breaker {
    /// Calls up to this one are old news, because this one succeeded or the breaker has opened since.
    #[serde(rename = "horizon")]
    pub(crate) ignore_through: CallSeq,
    /// The streak that begins right after `ignore_through`.
    pub(super) failures: u32,
    #[serde(rename = "rows")]
    pub(super) later_streaks: Vec<FailureStreak>,
    pub(crate) last_error: Option<String>,
    /// The latest error while the breaker is open, for `status`.
    #[serde(rename = "breaker_error")]
    pub(crate) open_error: Option<String>,
    /// The latest call that the API answered found the account empty.
    pub(crate) has_no_credit: bool,
    /// The jobs whose failures have been counted, for as long as they are in the index of jobs.
    pub(crate) counted_jobs: Vec<CallSeq>,
}

/// Failures in a row, which a running call separates from the failures before them.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct FailureStreak {
    pub(super) first: CallSeq,
    pub(super) failures: u32,
}

impl CallSeq {
    const TIES: u64 = 1_000_000;

    pub(crate) fn new(started: Millis, tie_breaker: u64) -> Self {
        Self(started.saturating_mul(Self::TIES).saturating_add(tie_breaker % Self::TIES))
    }

    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub(crate) fn started(self) -> Millis {
        self.0 / Self::TIES
    }
}

impl Breaker {
    /// Ends the streaks that began before this call.
    pub(crate) fn record_success(&mut self, call: CallSeq) {
        self.ignore_through = call;
        self.failures = 0;
        self.later_streaks.retain(|streak| streak.first > call);
    }

    pub(crate) fn record_failure(&mut self, call: CallSeq, error: &str) {
        self.last_error = Some(error.to_owned());
        let index = self.later_streaks.partition_point(|streak| streak.first < call);
        self.later_streaks.insert(index, FailureStreak { first: call, failures: 1 });
    }

    /// Joins two streaks once no call that started between them is still running.
    pub(crate) fn join_streaks(&mut self, is_any_running: impl Fn(Range<CallSeq>) -> bool) {
        let mut streaks = std::mem::take(&mut self.later_streaks);
        streaks.retain(|streak| streak.first > self.ignore_through);
        for streak in streaks {
            let (start, failures) = match self.later_streaks.last_mut() {
                Some(last) => (last.first, &mut last.failures),
                None => (self.ignore_through, &mut self.failures),
            };
            if is_any_running(start.next().min(streak.first)..streak.first) {
                self.later_streaks.push(streak);
            } else {
                *failures = failures.saturating_add(streak.failures);
            }
        }
        let surplus = self.later_streaks.len().saturating_sub(MOST_STREAKS);
        self.later_streaks.drain(..surplus);
    }

    pub(crate) fn longest_streak(&self) -> usize {
        self.later_streaks.iter().map(|streak| streak.failures).fold(self.failures, u32::max) as usize
    }

    /// Begins the count again, and ignores every call up to `latest`.
    pub(crate) fn restart_after(&mut self, latest: CallSeq) {
        let latest_streak = self.later_streaks.last().map(|streak| streak.first);
        self.ignore_through = latest.max(latest_streak.unwrap_or_default());
        self.clear();
    }

    pub(super) fn clear(&mut self) {
        self.failures = 0;
        self.later_streaks.clear();
        self.open_error = None;
    }

    pub(super) fn merge(&mut self, base: &Self, theirs: &Self) {
        let Self { ignore_through, failures, later_streaks, last_error, open_error, has_no_credit, counted_jobs } =
            self;
        *ignore_through = theirs.ignore_through.max(*ignore_through);
        take_if_unchanged(failures, &base.failures, &theirs.failures);
        take_if_unchanged(later_streaks, &base.later_streaks, &theirs.later_streaks);
        take_if_unchanged(last_error, &base.last_error, &theirs.last_error);
        take_if_unchanged(open_error, &base.open_error, &theirs.open_error);
        take_if_unchanged(has_no_credit, &base.has_no_credit, &theirs.has_no_credit);
        // Only the invocation that finds a job's end changes these, and it does so in the table.
        counted_jobs.clone_from(&theirs.counted_jobs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Against the plain definition, for calls that end in any order.
    #[test]
    fn the_longest_streak_is_that_of_the_failures_after_the_last_success_that_no_running_call_separates() {
        let mut random = fastrand::Rng::with_seed(7);
        let seq = |call: usize| CallSeq::new(1_000 + call as u64, 0);
        for _ in 0..300 {
            let mut breaker = Breaker::default();
            let mut order = Vec::from_iter(0..12);
            random.shuffle(&mut order);
            // `r` is running, `s` a success, `f` a failure, and `n` says nothing.
            let mut calls = ['r'; 12];
            for call in order {
                calls[call] = random.choice(['s', 'f', 'f', 'f', 'f', 'n']).unwrap();
                match calls[call] {
                    _ if seq(call) <= breaker.ignore_through => {}
                    's' => breaker.record_success(seq(call)),
                    'f' => breaker.record_failure(seq(call), "KeyError"),
                    _ => {}
                }
                let since_success = calls.rsplit(|it| *it == 's').next().unwrap();
                let streaks = since_success.split(|it| *it == 'r');
                let lengths = streaks.map(|streak| streak.iter().filter(|it| **it == 'f').count());
                let running = Vec::from_iter((0..12).filter(|call| calls[*call] == 'r').map(seq));
                breaker.join_streaks(|calls| running.iter().any(|it| calls.contains(it)));
                assert_eq!(Some(breaker.longest_streak()), lengths.max(), "{calls:?}");
            }
        }
    }
}
