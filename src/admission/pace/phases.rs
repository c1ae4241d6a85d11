//! What each call does to the pace, in each of its phases. Only a rejection ends `SlowStart` and `ProbeUp` (see `cut`).
//!
//! ```text
//! SlowStart ──cut──> Cruise ──> ProbeUp ──cut──> Cruise ──> ...
//!     ^                │
//!     └── ProbeDown <──┘ cut
//! ```

use super::attempt::Attempt;
use super::background;
use crate::lease::{Pace, Pacing, Phase};

/// Growth is given as a share of the pace in each round. A round's calls compound, so this one doubles the pace.
const DOUBLING: f64 = 0.7;
/// Among random rejections, it takes about ten calls to notice a limit. By then the pace has not quite tripled.
const GROWTH_PER_CALL_IN_BACKGROUND: f64 = 0.1;
/// `ProbeUp` begins just below a limit, and each rejection wastes a call. At this growth, one comes every 25 rounds or so.
const FIRST_GROWTH: f64 = 0.0025;
/// The further the pace gets without a rejection, the likelier it is that the limit has risen. So this share of the
/// distance is added to the growth, which finds a doubled limit within a minute.
const GROWTH_WITH_DISTANCE: f64 = 0.05;
/// Far above any real rate. It keeps the stored number finite.
const FASTEST: f64 = 100_000.0;

/// For a call that has started, and that will show whether the API takes this pace.
pub(super) fn advance(pacing: &mut Pacing, call: Attempt) {
    let Some(pace) = &mut pacing.pace else { return };
    match &mut pace.phase {
        Phase::SlowStart { .. } if pacing.background.is_some() => {
            grow(pace, call, DOUBLING.min(GROWTH_PER_CALL_IN_BACKGROUND * pace.per_second));
        }
        Phase::SlowStart { .. } => grow(pace, call, DOUBLING),
        Phase::Cruise { calls_left } if *calls_left > 1.0 => *calls_left -= 1.0,
        Phase::Cruise { .. } => pace.phase = Phase::ProbeUp { from: pace.per_second },
        Phase::ProbeUp { from } => {
            let distance = pace.per_second / *from - 1.0;
            let growth = DOUBLING.min(FIRST_GROWTH + GROWTH_WITH_DISTANCE * distance);
            // The longer a rejection makes the queue wait, the less often one is worth the risk.
            grow(pace, call, growth / pace.seconds_lost_to_rejection().max(1.0));
        }
        Phase::ProbeDown(probe) if probe.calls + 1.0 < probe.length => probe.calls += 1.0,
        Phase::ProbeDown(probe) => {
            let (probe, knew_of_background) = (*probe, pacing.background.is_some());
            pacing.background = background::after(pacing.background, probe);
            // Outages among random rejections can pass for a long window, which would keep the pace from growing back.
            let had_long_window = pacing.background.is_some() && std::mem::take(&mut pace.has_long_window);
            (pace.per_second, pace.phase) = match pacing.background {
                Some(_) if knew_of_background && !had_long_window => {
                    (probe.back_to, Phase::ProbeUp { from: probe.back_to })
                }
                // The rejections have been random all along, so nothing is known of a limit.
                Some(_) => (probe.back_to, Phase::SlowStart { from: 0.0 }),
                // A long window would let a slow start run far past its limit.
                None if pace.has_long_window => (pace.per_second, Phase::ProbeUp { from: pace.per_second }),
                // The limit has fallen, or the rejection was a rare one. Either way the limit is to be found again.
                None => (pace.per_second, Phase::SlowStart { from: pace.per_second }),
            };
        }
    }
}

/// Adds one call's part of a round's growth. At a slow pace that can be several rounds', up to a limit.
fn grow(pace: &mut Pace, call: Attempt, growth: f64) {
    if call.is_pace_limited {
        pace.per_second = FASTEST.min(pace.per_second * (1.0 + DOUBLING.min(growth / pace.per_second)));
    }
}
