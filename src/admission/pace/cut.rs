//! The pace after a throttle.

use tokio::time::Instant;

use super::climb::{FAR_ABOVE, NEAR_CEILING};
use super::starts::Starts;
use super::{Attempt, FIRST_GUESS, SLOWEST};
use crate::lease::{Dip, Millis, Pace};

/// Near a limit, one cut leaves at least this share of the pace.
const DEEPEST_CUT: f64 = 0.89;
/// A pace that is this far past what the vendor took has raced there, and says little about where the limit is.
const RACED: f64 = 1.55;
const AFTER_A_RACE: f64 = 0.2;
/// A pace that climbs quickly is somewhat past the limit by the time that a throttle says so.
const AFTER_A_CLIMB: f64 = 0.96;
/// Among throttles that come by chance, it may be far past. The limit is put this far from the rate taken toward it.
const AMONG_CHANCE: f64 = 0.35;
/// A cut within this many calls of the last is early, and one after that many makes up for an early one.
const FEW_CALLS: f64 = 7.0;
const MANY_CALLS: f64 = 55.0;
pub(super) const EARLY_CUTS_TO_A_DIP: u32 = 3;

/// A dip goes to this share of what the vendor has lately taken, which is surely below its limit.
const DIP_TO: f64 = 0.95;
const DEEPEST_DIP: f64 = 0.5;
const SHALLOWEST_DIP: f64 = 0.82;
/// It is long enough to meet a throttle if they come as often as before, and to count their share if that is high.
const GAPS_IN_A_DIP: f64 = 2.5;
const SHORTEST_DIP_CALLS: f64 = 60.0;
const SHORTEST_DIP_SECONDS: f64 = 4.5;
const LONGEST_DIP_SECONDS: f64 = 40.0;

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
    /// `chance` is the share of calls that are throttled whatever the pace.
    pub(super) fn pace(&self, starts: &Starts, chance: f64) -> Pace {
        let taken = starts.rate_taken(self.at, chance);
        let mut pace = self.before.clone().unwrap_or_default();
        // An operator may have resumed the queue since the call started.
        let was_held_back = self.call.was_held_back && self.before.is_some();
        let throttled_at = if was_held_back { pace.per_second } else { taken.max(FIRST_GUESS) };
        pace.wait = self.wait;
        pace.early_cuts = self.early_cuts();
        pace.dip = None;

        let is_far_from_known = pace.ceiling.is_none_or(|ceiling| throttled_at > FAR_ABOVE * ceiling);
        let has_raced = pace.floor.is_none() || (chance == 0.0 && throttled_at > RACED * taken);
        if !was_held_back {
            start_from(&mut pace, throttled_at);
        } else if is_far_from_known && has_raced {
            start_from(&mut pace, taken.max(AFTER_A_RACE * throttled_at).max(FIRST_GUESS).min(throttled_at));
        } else {
            cut_near_limit(&mut pace, taken, chance);
        }
        if pace.early_cuts >= EARLY_CUTS_TO_A_DIP || chance > 0.0 {
            let back_to = pace.per_second;
            let below_limit = DIP_TO * starts.rate_taken_lately(self.at);
            pace.per_second = below_limit.max(DEEPEST_DIP * back_to).min(SHALLOWEST_DIP * throttled_at).max(SLOWEST);
            pace.dip = Some(Dip { length: self.dip_length(pace.per_second, chance), back_to, ..Dip::default() });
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

    fn dip_length(&self, per_second: f64, chance: f64) -> f64 {
        let gap = if chance > 0.0 { 0.0 } else { self.calls.iter().sum::<f64>() / 2.0 };
        let calls = (GAPS_IN_A_DIP * gap).max(SHORTEST_DIP_CALLS).max(SHORTEST_DIP_SECONDS * per_second);
        calls.min(LONGEST_DIP_SECONDS * per_second.max(FIRST_GUESS / 2.0))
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

fn cut_near_limit(pace: &mut Pace, taken: f64, chance: f64) {
    let throttled_at = pace.per_second;
    let taken_below = taken.min(throttled_at);
    let limit = match pace.ceiling {
        _ if chance > 0.0 => taken_below + AMONG_CHANCE * (throttled_at - taken_below),
        Some(ceiling) if throttled_at <= NEAR_CEILING.end * ceiling => throttled_at,
        _ => taken_below.max(AFTER_A_CLIMB * throttled_at),
    };
    // An early throttle is no sign of a lower limit yet, or chance would wear the ceiling down.
    if (pace.ceiling.is_none() && chance == 0.0) || pace.has_long_window || !is_below_floor(pace) {
        pace.ceiling = Some(limit.max(SLOWEST));
    }
    pace.per_second = taken.clamp(DEEPEST_CUT * limit, NEAR_CEILING.start * limit).max(SLOWEST);
    pace.floor = Some(pace.floor.unwrap_or(SLOWEST).max(taken));
}

/// Sets the pace after a dip.
pub(super) fn end_dip(pace: &mut Pace, dip: Dip, knew_of_chance: bool) {
    if pace.early_cuts < EARLY_CUTS_TO_A_DIP {
        pace.per_second = dip.back_to;
    } else if dip.throttles > 0.0 && knew_of_chance {
        // It climbs back to the ceiling, unless a cut on the way shows a lower one.
        *pace = Pace { per_second: dip.back_to, floor: Some(pace.per_second), early_cuts: 0, ..pace.clone() };
    } else if dip.throttles > 0.0 {
        // The cuts have not helped, so nothing is known of a limit.
        *pace = Pace { per_second: dip.back_to, throttled_at: pace.throttled_at, ..Pace::default() };
    } else {
        // The limit has fallen.
        *pace = Pace { floor: Some(pace.per_second), ceiling: None, early_cuts: 0, ..pace.clone() };
    }
}
