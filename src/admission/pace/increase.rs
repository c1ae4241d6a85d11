//! How quickly the pace grows.

use std::ops::Range;

use crate::lease::Pace;

// What a call that is accepted adds to the calls a second. So these are also the shares by which it grows in a second.
const DOUBLING: f64 = 0.7;
const QUICK: f64 = 0.025;
const LINGERING: f64 = 0.00065;
/// A long window hides for a long time that the pace is too fast.
const IN_A_LONG_WINDOW: f64 = 0.0017;
/// Among throttles that come at random, it takes many calls to notice a limit. This is a share of the pace.
const PAST_CEILING_WITH_BACKGROUND: f64 = 0.001;

/// Where it lingers, as shares of the ceiling. That is probably the limit, and each throttle costs a call.
pub(super) const NEAR_CEILING: Range<f64> = 0.94..1.01;
/// From this far above what is known, and this far below, it goes faster with the distance.
pub(super) const FAR_ABOVE: f64 = 1.25;
const FAR_BELOW: f64 = 0.85;
const FASTER_WITH_DISTANCE: f64 = 0.5;

/// What one call adds to the pace. `background` is the share of calls that are throttled whatever the pace.
pub(super) fn step(pace: &Pace, background: f64) -> f64 {
    let doubling = DOUBLING.min(pace.per_second);
    let Some(known) = pace.ceiling.or(pace.floor) else { return doubling };
    let share = pace.per_second / known;
    let mut near = match pace.ceiling {
        Some(_) if share < NEAR_CEILING.start => QUICK,
        Some(_) if share < NEAR_CEILING.end => LINGERING,
        _ if pace.has_long_window => IN_A_LONG_WINDOW,
        _ if background > 0.0 => QUICK.min(PAST_CEILING_WITH_BACKGROUND * pace.per_second),
        _ => QUICK,
    };
    // The longer a throttle makes the queue wait, the less often one is worth the risk.
    if share >= NEAR_CEILING.start && !pace.has_long_window {
        near /= (pace.wait as f64 / 1_000.0).clamp(1.0, 10.0);
    }
    let distance = (share - FAR_ABOVE).max(FAR_BELOW - share).max(0.0);
    doubling.min(near + FASTER_WITH_DISTANCE * distance * (near / QUICK).max(distance).min(1.0))
}
