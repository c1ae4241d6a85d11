//! The pace after a throttle.

use tokio::time::Instant;

use super::increase::{FAR_ABOVE, NEAR_CEILING};
use super::starts::{Attempt, Starts};
use crate::lease::{Millis, Pace, ProbeDown};

pub(super) const SLOWEST: f64 = 0.02;
/// After a throttle on a quiet queue, which gives nothing to go by.
pub(super) const FIRST_GUESS: f64 = 0.5;
/// Near a limit, one cut leaves at least this share of the pace.
const DEEPEST_CUT: f64 = 0.89;
/// A pace that is this far past what the API accepted has overshot in slow start, and says little about where the limit is.
const SLOW_START_OVERSHOOT: f64 = 1.55;
const AFTER_SLOW_START: f64 = 0.2;
/// A pace that grows quickly is somewhat past the limit by the time that a throttle says so.
const AFTER_AN_INCREASE: f64 = 0.96;
/// Among throttles that come at random, it may be far past. The limit is put this far from the rate accepted toward it.
const AMONG_BACKGROUND: f64 = 0.35;
/// A cut within this many calls of the last is early, and one after that many makes up for an early one.
const FEW_CALLS: f64 = 7.0;
const MANY_CALLS: f64 = 55.0;
pub(super) const EARLY_CUTS_TO_A_PROBE_DOWN: u32 = 3;

/// A probe down goes to this share of what the API has lately accepted, which is surely below its limit.
const PROBE_DOWN_TO: f64 = 0.95;
const DEEPEST_PROBE_DOWN: f64 = 0.5;
const SHALLOWEST_PROBE_DOWN: f64 = 0.82;
/// It is long enough to meet a throttle if they come as often as before, and to count their share if that is high.
const GAPS_IN_A_PROBE_DOWN: f64 = 2.5;
const SHORTEST_PROBE_DOWN_CALLS: f64 = 60.0;
const SHORTEST_PROBE_DOWN_SECONDS: f64 = 4.5;
const LONGEST_PROBE_DOWN_SECONDS: f64 = 40.0;

/// It is worked out again as the throttles of the calls that were under way come in.
pub(super) struct Cut {
    pub(super) at: Instant,
    /// The first that was throttled.
    pub(super) call: Attempt,
    pub(super) wait: Millis,
    pub(super) before: Option<Pace>,
    /// The calls since the cut before it, and that cut's count.
    pub(super) calls: [f64; 2],
}

impl Cut {
    /// `background` is the share of calls that are throttled whatever the pace.
    pub(super) fn pace(&self, starts: &Starts, background: f64) -> Pace {
        let accepted = starts.rate_accepted(self.at, background);
        let mut pace = self.before.clone().unwrap_or_default();
        // An operator may have resumed the queue since the call started.
        let is_pace_limited = self.call.is_pace_limited && self.before.is_some();
        let throttled_at = if is_pace_limited { pace.per_second } else { accepted.max(FIRST_GUESS) };
        pace.wait = self.wait;
        pace.early_cuts = self.early_cuts();
        pace.probe_down = None;

        let is_far_from_known = pace.ceiling.is_none_or(|ceiling| throttled_at > FAR_ABOVE * ceiling);
        let has_overshot =
            pace.floor.is_none() || (background == 0.0 && throttled_at > SLOW_START_OVERSHOOT * accepted);
        if !is_pace_limited {
            start_from(&mut pace, throttled_at);
        } else if is_far_from_known && has_overshot {
            start_from(&mut pace, accepted.max(AFTER_SLOW_START * throttled_at).max(FIRST_GUESS).min(throttled_at));
        } else {
            cut_near_limit(&mut pace, accepted, background);
        }
        if pace.early_cuts >= EARLY_CUTS_TO_A_PROBE_DOWN || background > 0.0 {
            let back_to = pace.per_second;
            let below_limit = PROBE_DOWN_TO * starts.rate_accepted_lately(self.at);
            pace.per_second =
                below_limit.max(DEEPEST_PROBE_DOWN * back_to).min(SHALLOWEST_PROBE_DOWN * throttled_at).max(SLOWEST);
            pace.probe_down = Some(ProbeDown {
                length: self.probe_down_length(pace.per_second, background),
                back_to,
                ..ProbeDown::default()
            });
        }
        pace
    }

    fn early_cuts(&self) -> u32 {
        let Some(before) = &self.before else { return 0 };
        match self.calls[0] {
            calls if calls < FEW_CALLS || is_below_floor(before) => before.early_cuts + 1,
            calls if calls < MANY_CALLS => before.early_cuts,
            _ => before.early_cuts.saturating_sub(1),
        }
    }

    fn probe_down_length(&self, per_second: f64, background: f64) -> f64 {
        let gap = if background > 0.0 { 0.0 } else { self.calls.iter().sum::<f64>() / 2.0 };
        let calls =
            (GAPS_IN_A_PROBE_DOWN * gap).max(SHORTEST_PROBE_DOWN_CALLS).max(SHORTEST_PROBE_DOWN_SECONDS * per_second);
        calls.min(LONGEST_PROBE_DOWN_SECONDS * per_second.max(FIRST_GUESS / 2.0))
    }
}

fn is_below_floor(pace: &Pace) -> bool {
    pace.floor.is_some_and(|floor| pace.per_second <= floor)
}

/// The limit is somewhere above this rate.
fn start_from(pace: &mut Pace, per_second: f64) {
    pace.per_second = per_second;
    pace.floor = (per_second > FIRST_GUESS).then_some(per_second);
    pace.ceiling = None;
}

fn cut_near_limit(pace: &mut Pace, accepted: f64, background: f64) {
    let throttled_at = pace.per_second;
    let accepted_below = accepted.min(throttled_at);
    let limit = match pace.ceiling {
        _ if background > 0.0 => accepted_below + AMONG_BACKGROUND * (throttled_at - accepted_below),
        Some(ceiling) if throttled_at <= NEAR_CEILING.end * ceiling => throttled_at,
        _ => accepted_below.max(AFTER_AN_INCREASE * throttled_at),
    };
    // An early throttle is no sign of a lower limit yet, or random throttles would wear the ceiling down.
    if (pace.ceiling.is_none() && background == 0.0) || pace.has_long_window || !is_below_floor(pace) {
        pace.ceiling = Some(limit.max(SLOWEST));
    }
    pace.per_second = accepted.clamp(DEEPEST_CUT * limit, NEAR_CEILING.start * limit).max(SLOWEST);
    pace.floor = Some(pace.floor.unwrap_or(SLOWEST).max(accepted));
}

/// Sets the pace after a probe down.
pub(super) fn end_probe_down(pace: &mut Pace, probe_down: ProbeDown, knew_of_background: bool) {
    if pace.early_cuts < EARLY_CUTS_TO_A_PROBE_DOWN {
        pace.per_second = probe_down.back_to;
    } else if probe_down.throttles > 0.0 && knew_of_background {
        // It grows back to the ceiling, unless a cut on the way shows a lower one.
        *pace = Pace { per_second: probe_down.back_to, floor: Some(pace.per_second), early_cuts: 0, ..pace.clone() };
    } else if probe_down.throttles > 0.0 {
        // The cuts have not helped, so nothing is known of a limit.
        *pace = Pace { per_second: probe_down.back_to, throttled_at: pace.throttled_at, ..Pace::default() };
    } else {
        // The limit has fallen.
        *pace = Pace { floor: Some(pace.per_second), ceiling: None, early_cuts: 0, ..pace.clone() };
    }
}
