//! Learning how many calls the API can take at once. No rate fits two kinds of API:
//!
//! - **One with a cap**, such as a database's connections. It rejects a call whenever the same number are running.
//! - **One that only gets slow.** Calls wait in its queue, until they time out.
//!
//! The window shrinks when either shows. It is then held for a number of calls, and after that it grows again.

use std::time::Duration;

use tokio::time::Instant;

use super::attempt::{Attempt, History, ROUND, Rejection};
use super::background;
use crate::lease::{Cap, Now, Pacing, Window, WindowCause, millis};

/// Each try of a larger window may waste a call. With a hold of this many calls, that is one in a hundred.
const LONGEST_HOLD: f64 = 100.0;
/// Each try that meets the same cap makes the next hold this many times as long.
const HOLD_GROWTH: f64 = 4.0;
/// A try that is rejected at random proves no cap. This many times their share are put down to luck: 5 tries at a half.
const TRIES_PER_RANDOM_SHARE: f64 = 10.0;
/// A try that costs a wait, or a round of timeouts, is made only after this many times as long.
const HOLD_PER_COSTLY_TRY: f64 = 10.0;
/// At this many times the rate that fills a window, the pace seldom keeps a call waiting.
const PACE_ABOVE_CAP: f64 = 2.0;
/// The mean time of a success follows about this many of the latest.
const CALLS_IN_MEAN: u32 = 8;

/// When each of the other running calls started, oldest first. Nothing while another worker has calls running too.
pub(in crate::admission) type Running<'a> = Option<&'a mut dyn ExactSizeIterator<Item = Instant>>;

#[derive(Default)]
pub(super) struct WindowFinder {
    successes: u64,
    time_to_succeed: Option<Duration>,
    /// The latest start of a call that has succeeded.
    latest_success: Option<Instant>,
    last_shrunk: Option<Instant>,
    suspected_cap: Option<SuspectedCap>,
}

/// The API has rejected a call at this concurrency once.
#[derive(Clone, Copy)]
struct SuspectedCap {
    cap: Cap,
    since: Instant,
}

impl WindowFinder {
    pub(super) fn successes(&self) -> u64 {
        self.successes
    }

    pub(super) fn time_to_succeed(&self) -> Option<Duration> {
        self.time_to_succeed
    }

    /// For a call that has failed after this long. A refusal comes sooner than a success does.
    pub(super) fn looks_like_timeout(&self, took: Duration) -> bool {
        took >= ROUND && Some(took) > self.time_to_succeed
    }

    pub(super) fn succeeded(&mut self, window: &mut Option<Window>, call: Attempt, others: Running, now: Instant) {
        let took = now - call.started;
        let mean = self.time_to_succeed.unwrap_or(took);
        self.time_to_succeed = Some((mean * (CALLS_IN_MEAN - 1) + took) / CALLS_IN_MEAN);
        self.successes += 1;
        self.latest_success = self.latest_success.max(Some(call.started));
        let Some(others) = others else { return };
        let running = others.len() + 1;
        self.forget_disproved_caps(window, &mut std::iter::once(call.started).chain(others), now);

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
        let is_timeout = rejection.may_be_timeout && self.looks_like_timeout(took);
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
        let Some(others) = others else {
            return pacing.window.is_some_and(|window| matches!(window.cause, WindowCause::Cap(_)));
        };
        let (call, running) = (rejection.call, others.len());
        let rejected_after = millis(now.instant - call.started);
        if let Some(Window { cause: WindowCause::Cap(known), .. }) = &mut pacing.window {
            known.rejected_after = known.rejected_after.max(rejected_after);
        }
        self.forget_disproved_caps(&mut pacing.window, others, now.instant);
        let mut cap = Cap { calls: running, rejected_after, failed_tries: 0 };
        match (pacing.window, self.suspected_cap) {
            // Other calls start and end while a rejection is on its way, so the count may be a little off.
            (Some(Window { calls, cause: WindowCause::Cap(known), .. }), _)
                if known.calls <= running.max(call.beside) =>
            {
                cap = Cap { failed_tries: known.failed_tries + u32::from(calls > known.calls), ..known };
            }
            // These are rejected at any concurrency.
            _ if call.history == History::Blamed || rejection.is_in_backoff => return false,
            (_, Some(suspected)) if suspected.cap.calls == running => {
                if call.started < suspected.since + ROUND {
                    return false;
                }
            }
            _ => {
                self.suspected_cap = (running > 0).then_some(SuspectedCap { cap, since: now.instant });
                return false;
            }
        }
        let hold = self.hold_at_cap(cap, rejection, background::share(pacing.background));
        pacing.window = Some(Window { calls: cap.calls, hold, cause: WindowCause::Cap(cap), rejected_at: now.wall });
        self.suspected_cap = None;

        // A rate can look like a cap by coincidence. If finding that out would cost a wait, the pace is cut as well.
        if cap.failed_tries > 0 {
            self.keep_pace_near_cap(pacing, cap.calls);
        }
        cap.failed_tries > 0 || rejection.wait == 0
    }

    /// If the pace lets calls start in a bunch, a limit on the rate rejects the try of a larger window, and looks like a cap.
    fn keep_pace_near_cap(&self, pacing: &mut Pacing, cap: usize) {
        let Some((pace, call_time)) = pacing.pace.as_mut().zip(self.time_to_succeed) else { return };
        pace.slow_down_to(PACE_ABOVE_CAP * (cap + 1) as f64 / call_time.as_secs_f64());
    }

    /// There is no cap where the API has accepted more calls at once. `running` are the starts of those in progress.
    fn forget_disproved_caps(
        &mut self,
        window: &mut Option<Window>,
        running: &mut dyn Iterator<Item = Instant>,
        now: Instant,
    ) {
        let known = window.and_then(|window| if let WindowCause::Cap(cap) = window.cause { Some(cap) } else { None });
        let caps = known.into_iter().chain(self.suspected_cap.map(|it| it.cap));
        let Some(time_to_reject) = caps.map(|cap| Duration::from_millis(cap.rejected_after)).max() else { return };
        // A call that has been running for twice as long as a rejection takes was accepted.
        let accepted = running.filter(|started| *started + 2 * time_to_reject < now).count();
        self.suspected_cap.take_if(|suspected| accepted > suspected.cap.calls);
        window.take_if(|_| known.is_some_and(|cap| accepted > cap.calls));
    }

    /// A cap may be a coincidence, so the first try of a larger window comes at once.
    fn hold_at_cap(&self, cap: Cap, rejection: Rejection, random_share: f64) -> usize {
        let beyond_luck = f64::from(cap.failed_tries) - TRIES_PER_RANDOM_SHARE * random_share;
        if beyond_luck <= 0.0 {
            return 0;
        }
        let call_time = self.time_to_succeed.map_or(1, |time| millis(time).max(1));
        let calls_lost_to_wait = cap.calls as f64 * rejection.wait as f64 / call_time as f64;
        let longest = LONGEST_HOLD.max(HOLD_PER_COSTLY_TRY * calls_lost_to_wait);
        (cap.calls as f64 * HOLD_GROWTH.powf(beyond_luck - 1.0)).min(longest) as usize
    }
}

/// A call that was one of `running` has succeeded after this long. One more for each success doubles the window in a round.
fn grow(window: &mut Window, running: usize, took: Duration) {
    let timeout = match window.cause {
        WindowCause::Timeouts { after } => Some(after),
        WindowCause::Cap(_) => None,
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
