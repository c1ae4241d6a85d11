//! Learning how many calls the API can take at once. No rate fits two kinds of API:
//!
//! - **One with a cap**, such as a database's connections. It rejects a call whenever the same number are running.
//! - **One that only gets slow.** Calls wait in its queue, until they time out.
//!
//! The window shrinks when either shows. It is then held for a number of calls, and after that it grows again.

use std::time::Duration;

use tokio::time::Instant;

use super::starts::Attempt;
use super::{ROUND, Rejection, background};
use crate::lease::{Now, Pacing, Window, WindowCause, millis};

/// Each try of a larger window may waste a call. With a hold of this many calls, that is one in a hundred.
const LONGEST_HOLD: f64 = 100.0;
/// Each try that meets the same cap makes the next hold this many times as long.
const HOLD_GROWTH: f64 = 4.0;
/// A try that is rejected at random proves no cap. This many times their share are put down to luck: 5 tries at a half.
const TRIES_PER_RANDOM_SHARE: f64 = 10.0;
/// A try that costs a wait, or a round of timeouts, is made only after this many times as long.
const HOLD_PER_COSTLY_TRY: f64 = 10.0;
/// The mean time of a success follows about this many of the latest.
const CALLS_IN_MEAN: u32 = 8;

/// When each of the other running calls started, oldest first.
pub(in crate::admission) type Running<'a> = &'a mut dyn ExactSizeIterator<Item = Instant>;

#[derive(Default)]
pub(super) struct WindowFinder {
    successes: u64,
    time_to_succeed: Option<Duration>,
    /// The latest start of a call that has succeeded.
    latest_success: Option<Instant>,
    last_shrunk: Option<Instant>,
    suspected_cap: Option<SuspectedCap>,
}

/// The API rejected a call while this many were running, and has not taken more at once since.
#[derive(Clone, Copy)]
struct SuspectedCap {
    calls: usize,
    since: Instant,
    /// A call that has been running for this long was accepted. It is twice the time that the rejection took.
    accepted_after: Duration,
}

impl WindowFinder {
    pub(super) fn successes(&self) -> u64 {
        self.successes
    }

    pub(super) fn time_to_succeed(&self) -> Option<Duration> {
        self.time_to_succeed
    }

    pub(super) fn succeeded(&mut self, window: &mut Option<Window>, call: Attempt, others: Running, now: Instant) {
        let (took, running) = (now - call.started, others.len() + 1);
        let mean = self.time_to_succeed.unwrap_or(took);
        self.time_to_succeed = Some((mean * (CALLS_IN_MEAN - 1) + took) / CALLS_IN_MEAN);
        self.successes += 1;
        self.latest_success = self.latest_success.max(Some(call.started));
        self.suspected_cap.take_if(|cap| took >= cap.accepted_after && cap.are_accepted(cap.calls, others, now));

        // Only a window that is full can show that it is too small.
        let is_full = |window: &&mut Window| running.max(call.beside + 1) >= window.calls;
        if let Some(window) = window.as_mut().filter(is_full).filter(|_| Some(call.started) >= self.last_shrunk) {
            grow(window, call.beside + 1, took);
        }
    }

    /// Shrinks the window if too many calls at once explain the rejection, and says whether they do.
    pub(super) fn explains(&mut self, pacing: &mut Pacing, rejection: Rejection, others: Running, now: Now) -> bool {
        let call = rejection.call;
        let took = now.instant - call.started;
        let is_timeout = rejection.may_be_timeout && took >= ROUND && Some(took) > self.time_to_succeed;
        if !is_timeout {
            return self.is_at_cap(pacing, rejection, others, now);
        }
        // In a queue, the calls behind it time out too. If one of those has succeeded, this one was only unlucky.
        if self.latest_success <= Some(call.started) && Some(call.started) > self.last_shrunk {
            // The API finished this many while the call waited, so half as many at once take half of the timeout.
            let finished = (self.successes - call.successes_before) as usize;
            let calls = (finished.min(call.beside + 1) / 2).max(1);
            let cause = WindowCause::Timeouts { after: millis(took) };
            pacing.window = Some(Window { calls, hold: calls, cause, rejected_at: now.wall });
            self.last_shrunk = Some(now.instant);
        }
        pacing.window.is_some_and(|window| matches!(window.cause, WindowCause::Timeouts { .. }))
    }

    /// It takes two rejections at the same concurrency, a round apart, with no more accepted at once in between.
    fn is_at_cap(&mut self, pacing: &mut Pacing, rejection: Rejection, others: Running, now: Now) -> bool {
        let (call, running) = (rejection.call, others.len());
        self.suspected_cap.take_if(|cap| cap.calls != running || cap.are_accepted(cap.calls + 1, others, now.instant));
        let this =
            SuspectedCap { calls: running, since: now.instant, accepted_after: 2 * (now.instant - call.started) };
        let Some(earlier) = self.suspected_cap else {
            self.suspected_cap = (running > 0).then_some(this);
            return false;
        };
        let failed_tries = match pacing.window {
            Some(Window { calls, cause: WindowCause::Cap { calls: cap, failed_tries }, .. }) if cap == running => {
                failed_tries + u32::from(calls > cap)
            }
            _ if call.started >= earlier.since + ROUND => 0,
            _ => return false,
        };
        let hold = self.hold_at_cap(running, failed_tries, rejection, background::share(pacing.background));
        let cause = WindowCause::Cap { calls: running, failed_tries };
        pacing.window = Some(Window { calls: running, hold, cause, rejected_at: now.wall });
        self.suspected_cap = Some(this);
        true
    }

    /// A cap may be a coincidence, so the first try of a larger window comes at once.
    fn hold_at_cap(&self, cap: usize, failed_tries: u32, rejection: Rejection, random_share: f64) -> usize {
        let beyond_luck = f64::from(failed_tries) - TRIES_PER_RANDOM_SHARE * random_share;
        if beyond_luck <= 0.0 {
            return 0;
        }
        let call_time = self.time_to_succeed.map_or(1, |time| millis(time).max(1));
        let calls_lost_to_wait = cap as f64 * rejection.wait as f64 / call_time as f64;
        let longest = LONGEST_HOLD.max(HOLD_PER_COSTLY_TRY * calls_lost_to_wait);
        (cap as f64 * HOLD_GROWTH.powf(beyond_luck - 1.0)).min(longest) as usize
    }
}

impl SuspectedCap {
    /// Whether at least this many of the running calls have been accepted.
    fn are_accepted(self, calls: usize, running: Running, now: Instant) -> bool {
        running.nth(calls - 1).is_some_and(|started| started + self.accepted_after <= now)
    }
}

/// A call that was one of `running` has succeeded after this long. One more for each success doubles the window in a round.
fn grow(window: &mut Window, running: usize, took: Duration) {
    let timeout = match window.cause {
        WindowCause::Timeouts { after } => Some(after),
        WindowCause::Cap { .. } => None,
    };
    // A queue's delay grows with the calls in it. So this asks whether one more would take under half of the timeout.
    let has_room =
        timeout.is_some_and(|timeout| 2 * millis(took) * (window.calls as u64 + 1) <= timeout * running as u64);
    if has_room {
        window.calls += 1;
    } else if window.hold > 0 {
        window.hold -= 1;
    } else {
        window.calls += 1;
        // Calls may be slow by their nature, so it grows all the same, but by only one in several rounds.
        window.hold = timeout.map_or(0, |_| HOLD_PER_COSTLY_TRY as usize * window.calls);
    }
}
