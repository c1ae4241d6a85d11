//! Throttles that come at random, whatever the pace. Only those beyond their normal share are a sign of a limit.
//!
//! The excess is a cumulative sum, as in quality control: each throttle adds one, and each call takes away a little
//! more than the normal share.

use crate::lease::{BackgroundThrottles, ProbeDown};

/// A share that is this much above the normal one still goes unnoticed.
const SLACK: f64 = 0.06;
/// A probe down with a higher share of throttles, and a few more for bad luck, is still above a limit.
const HIGHEST_SHARE: f64 = 0.4;
const BAD_LUCK: f64 = 4.0;
const LOWEST_SHARE: f64 = 0.003;
/// How far the true share may be above the counted one, in standard errors.
const DOUBT: f64 = 1.5;
/// Random throttles alone are to cut the pace about this seldom.
const SECONDS_TO_A_FALSE_ALARM: f64 = 200.0;
/// Older probes count for no more than this many calls, so that a change shows.
const MOST_CALLS: f64 = 750.0;
/// What is rarer than this is not put down to luck.
const IMPROBABLE: f64 = 1e-4;
const SHORTEST_STREAK: f64 = 2.0;

impl BackgroundThrottles {
    pub(super) fn share(self) -> f64 {
        if self.calls > 0.0 { HIGHEST_SHARE.min(self.throttles / self.calls) } else { 0.0 }
    }

    /// A share that few calls have shown may well be higher.
    fn highest_share(self) -> f64 {
        HIGHEST_SHARE.min(self.share() + DOUBT * self.throttles.sqrt() / self.calls)
    }

    pub(super) fn count_call(&mut self) {
        self.excess = (self.excess - self.highest_share() - SLACK).max(0.0);
    }

    /// Counts this `share` of a call as throttled, and says whether there are now too many at this `pace`.
    pub(super) fn is_exceeded_by(&mut self, share: f64, pace: f64) -> bool {
        self.excess += share;
        let variance = self.highest_share() * (1.0 - self.highest_share());
        // Siegmund's approximation of the calls to a false alarm, solved for the threshold.
        let calls = SECONDS_TO_A_FALSE_ALARM * pace.max(1.0);
        self.excess > 1.0 + variance / (2.0 * SLACK) * (calls * 2.0 * SLACK * SLACK / variance).ln()
    }

    /// With what this probe down has counted. Nothing if no throttle comes at random any more.
    pub(super) fn after(earlier: Option<Self>, probe_down: ProbeDown) -> Option<Self> {
        let earlier = earlier.unwrap_or_default();
        let expected = earlier.share() * probe_down.calls;
        let has_changed = (probe_down.throttles - expected).abs() > 2.0 * expected.sqrt();
        let weight = if has_changed { probe_down.calls / 4.0 } else { MOST_CALLS }.min(earlier.calls);
        let background = Self {
            calls: weight + probe_down.calls,
            throttles: weight * earlier.share() + probe_down.throttles,
            excess: 0.0,
        };
        let has_ended = has_changed && probe_down.throttles == 0.0;
        (background.share() >= LOWEST_SHARE && !has_ended).then_some(background)
    }
}

impl ProbeDown {
    /// Whether it has met more throttles than any background rate explains.
    pub(super) fn is_too_fast(self) -> bool {
        self.throttles > HIGHEST_SHARE * self.calls + BAD_LUCK
    }
}

/// How many throttles in a row show that the API accepts no call at all. A probe down is there to find an unknown share.
pub(super) fn improbable_streak(background: Option<BackgroundThrottles>, is_in_probe_down: bool) -> f64 {
    let share = background.map_or(0.0, BackgroundThrottles::highest_share).max(if is_in_probe_down {
        HIGHEST_SHARE / 2.0
    } else {
        0.0
    });
    SHORTEST_STREAK.max(IMPROBABLE.ln() / share.ln())
}
