//! The pace after a rejection. It goes to just below the rate that the API has been accepting.

use tokio::time::Instant;

use super::attempt::{Attempt, History, Rejection};
use super::background;
use super::starts::Starts;
use crate::lease::{Millis, Now, Pace, Pacing, Phase, ProbeDown};

/// After a rejection on a quiet queue, which gives nothing to go by. It is slow for most APIs, and doubles quickly.
const FIRST_GUESS: f64 = 0.5;
/// One call in 50 seconds. Below that, the pauses of a backoff do the waiting.
const SLOWEST: f64 = 0.02;
/// Calls don't arrive evenly, so the pace stays this far below a rate that the API has accepted.
const HEADROOM: f64 = 0.98;
/// A pace that has grown by less than this since `ProbeUp` began was growing slowly, so the limit is just below it.
const SLOW_GROWTH: f64 = 1.5;
/// Such a pace is cut by at most a tenth. The accepted rate is a mean over the climb, and would be too low.
const NEAR_LIMIT: f64 = 0.9;
/// Any other pace after `SlowStart` is at most halved, since a few calls give a poor measure.
const DEEPEST: f64 = 0.5;

/// Enough calls for random rejections to show, if they are common enough to matter.
pub(super) const SHORTEST_CRUISE: f64 = 20.0;
/// A cruise lasts this many times as long as the API made the queue wait, so waits take under a tenth of the time.
const CRUISE_PER_WAIT: f64 = 10.0;
/// With this many calls, the share of random rejections is known to within about `background::SLACK`.
const CALLS_TO_PROBE_DOWN: f64 = 50.0;
/// But it lasts for at least the first of these, so that an API's saved-up allowance can't hide a limit, and for at most
/// the second, because it is slow.
const SECONDS_TO_PROBE_DOWN: [f64; 2] = [5.0, 30.0];

/// It is applied again as the rejections of the calls that were under way come in.
pub(super) struct Cut {
    pub(super) at: Instant,
    /// The first that was rejected.
    pub(super) call: Attempt,
    /// The cut before it. What the API accepted before that is out of date.
    since: Option<Instant>,
    calls_since: u64,
    wait: Millis,
    /// A long wait is part of the throttle, so the pace must not be forgotten during it.
    end_of_wait: Millis,
    slowest: f64,
    before: Option<Pace>,
    is_final: bool,
}

impl Cut {
    pub(super) fn new(
        pacing: &Pacing,
        Rejection { call, wait, has_groups, may_be_timeout, .. }: Rejection,
        last: Option<&Cut>,
        now: Now,
    ) -> Self {
        let (since, calls_since) =
            (last.map(|cut| cut.at), call.number.saturating_sub(last.map_or(0, |cut| cut.call.number)));
        // Broken tenants and bad inputs are rejected at any pace, and must not bring the queue to a crawl.
        let current = pacing.pace.as_ref().map_or(FIRST_GUESS, |pace| pace.per_second);
        let may_be_bad_input = call.history == History::Retry || (may_be_timeout && call.successes_before == 0);
        let slowest = if has_groups || may_be_bad_input { FIRST_GUESS.min(current) } else { SLOWEST };
        Self {
            at: now.instant,
            call,
            since,
            calls_since,
            wait,
            end_of_wait: now.wall + wait,
            slowest,
            before: pacing.pace.clone(),
            is_final: false,
        }
    }

    pub(super) fn phase_before(&self) -> Option<Phase> {
        self.before.as_ref().map(|pace| pace.phase)
    }

    /// The API has accepted a call at the new pace, so a later outage is no reason to undo it.
    pub(super) fn confirm(&mut self) {
        self.is_final = true;
    }

    /// A pace in `SlowStart` may be far too fast in any case, so its cut stands.
    pub(super) fn undo(&mut self, pacing: &mut Pacing) {
        let before = self.before.as_ref().filter(|before| !matches!(before.phase, Phase::SlowStart { .. }));
        if let (Some(before), Some(pace), false) =
            (before, &mut pacing.pace, std::mem::replace(&mut self.is_final, true))
        {
            (pace.per_second, pace.phase) = (before.per_second, before.phase);
        }
    }

    pub(super) fn apply(&self, pacing: &mut Pacing, starts: &Starts) {
        // A rejection may be slow to come, and the time until then says nothing about the rate.
        let accepted =
            starts.rate_accepted(self.since, self.at).max(starts.rate_accepted(self.since, self.call.started));
        let random_share = background::share(pacing.background);
        let pace = pacing.pace.get_or_insert_default();
        pace.wait = self.wait;
        pace.throttled_at = self.end_of_wait;
        // On a queue that is nearly idle, a rejection shows no limit.
        let is_idle = !self.call.is_pace_limited && self.call.number > 1 && accepted < FIRST_GUESS;
        let Some(before) = self.before.as_ref().filter(|before| !is_idle || before.per_second < FIRST_GUESS) else {
            pace.per_second = accepted.max(FIRST_GUESS);
            pace.phase = Phase::SlowStart { from: accepted };
            return;
        };

        // A call that the pace did not hold back came at a lower rate. But before a drain's first, no rate was measured.
        let rejected_at = match self.call.is_pace_limited || self.call.number == 1 {
            true => before.per_second,
            false => before.per_second.min(accepted.max(FIRST_GUESS)),
        };
        let least = self.least(before, rejected_at, random_share > 0.0);
        pace.per_second = (HEADROOM * accepted.min(rejected_at)).max(least).max(self.slowest);
        pace.phase = if pace.per_second == self.slowest {
            // No limit has been found.
            Phase::SlowStart { from: 0.0 }
        } else if matches!(before.phase, Phase::Cruise { .. }) {
            // No limit explains a rejection at a pace that the API has just accepted, unless that limit has fallen.
            probe_down(pace.per_second, rejected_at)
        } else if random_share > 0.0 {
            // Their share may have changed.
            probe_down(pace.per_second, HEADROOM * rejected_at.min(accepted / (1.0 - random_share)))
        } else {
            let seconds = CRUISE_PER_WAIT * pace.seconds_lost_to_rejection();
            Phase::Cruise { calls_left: SHORTEST_CRUISE.max(seconds * pace.per_second) }
        };
    }

    /// Among random rejections a limit is noticed late, so where the pace has been proves nothing.
    fn least(&self, before: &Pace, rejected_at: f64, has_background: bool) -> f64 {
        match (before.phase, has_background) {
            (Phase::SlowStart { from }, _) => {
                let proven = if has_background { 0.0 } else { HEADROOM * from.min(before.per_second) };
                proven.max(FIRST_GUESS.min(DEEPEST * rejected_at))
            }
            (Phase::ProbeUp { from }, false) => {
                let share = if rejected_at < SLOW_GROWTH * from { NEAR_LIMIT } else { DEEPEST };
                (HEADROOM * from).max(share * rejected_at)
            }
            // The probe down that follows has to be below the limit, and these calls are enough to show where that is.
            (Phase::ProbeUp { .. }, true) if self.calls_since as f64 >= CALLS_TO_PROBE_DOWN => 0.0,
            _ => DEEPEST * rejected_at,
        }
    }
}

fn probe_down(per_second: f64, back_to: f64) -> Phase {
    let [shortest, longest] = SECONDS_TO_PROBE_DOWN.map(|seconds| seconds * per_second.max(FIRST_GUESS));
    let length = CALLS_TO_PROBE_DOWN.clamp(shortest, longest);
    Phase::ProbeDown(ProbeDown { length, back_to: back_to.max(per_second), ..ProbeDown::default() })
}
