//! What each call does to the pace, in each of its phases. Only a rejection ends `SlowStart` and `ProbeUp` (see `cut`).
//!
//! ```text
//! SlowStart ──cut──> Cruise ──> ProbeUp ──cut──> Cruise ──> ...
//!                      │           ^
//!                      └──cut──> ProbeDown
//! ```

use super::background;
use super::starts::Attempt;
use crate::lease::{Pace, Pacing, Phase};

/// Growth is given as a share of the pace in each round. A round's calls compound, so this one doubles the pace.
const DOUBLING: f64 = 0.7;
/// `ProbeUp` begins just below a limit, and each rejection wastes a call. At this growth, one comes every 20 rounds or so.
const FIRST_GROWTH: f64 = 0.005;
/// The further the pace gets without a rejection, the likelier it is that the limit has risen. So this share of the
/// distance is added to the growth, which finds a doubled limit within a minute.
const GROWTH_WITH_DISTANCE: f64 = 0.05;
/// Far above any real rate. It keeps the stored number finite.
const FASTEST: f64 = 100_000.0;

/// For a call that has started, and that will show whether the API takes this pace.
pub(super) fn advance(pacing: &mut Pacing, call: Attempt) {
    let random_share = background::share(pacing.background);
    let Some(pace) = &mut pacing.pace else { return };
    match &mut pace.phase {
        Phase::SlowStart { .. } => grow(pace, call, DOUBLING),
        Phase::Cruise { calls_left } if *calls_left > 1.0 => *calls_left -= 1.0,
        Phase::Cruise { .. } => pace.phase = Phase::ProbeUp { from: pace.per_second },
        Phase::ProbeUp { from } => {
            let distance = pace.per_second / *from - 1.0;
            let growth = (FIRST_GROWTH + GROWTH_WITH_DISTANCE * distance).min(DOUBLING);
            // The longer a rejection makes the queue wait, the less often one is worth the risk. And the calls that
            // follow a random rejection add nothing, so the others make up for them.
            grow(pace, call, growth / pace.seconds_lost_to_rejection().max(1.0) / (1.0 - random_share));
        }
        Phase::ProbeDown(probe) if probe.calls + 1.0 < probe.length => probe.calls += 1.0,
        Phase::ProbeDown(probe) => {
            let knew_of_background = pacing.background.is_some();
            pacing.background = background::after(pacing.background, *probe);
            if pacing.background.is_some() {
                pace.per_second = probe.back_to;
            }
            // If the rejections have been random all along, nothing is known of a limit.
            pace.phase = match pacing.background.is_some() && !knew_of_background {
                true => Phase::SlowStart { from: 0.0 },
                false => Phase::ProbeUp { from: pace.per_second },
            };
        }
    }
}

/// Adds one call's part of a round's growth. Below one call a second, each call is a round.
fn grow(pace: &mut Pace, call: Attempt, growth: f64) {
    if call.is_pace_limited {
        pace.per_second = FASTEST.min(pace.per_second * (1.0 + growth / pace.per_second.max(1.0)));
    }
}
