//! An API that accepts a burst of calls, then none for a while, and then a burst again.
//!
//! It may count calls by the minute, and then a slower pace gets as many through with fewer rejections. Or it may have
//! regular outages, and then a slower pace only loses calls. The way to tell is to slow down a little and count again.

use crate::lease::{Cycle, Millis, Pace, Phase};

/// A longer cycle is an outage or a daily quota, and its calls say nothing of a rate.
const LONGEST_CYCLE: Millis = 120_000;
/// A pace of this many times the cycle's mean rate leaves the queue idle for half of the time, and is worth lowering.
const TOO_FAST: f64 = 2.0;
/// It is lowered to this many times that rate. If the cause is outages after all, it soon grows back.
const SLOWER: f64 = 1.5;
/// Two bursts that differ by no more than this share have met the same quota.
const SAME_BURST: f64 = 0.1;

/// The API has accepted a call that `started` then, after a time in which it accepted none.
pub(super) fn begin_next(pace: &mut Pace, started: Millis) {
    let burst_before_slowing = std::mem::take(&mut pace.last_burst) as f64;
    let Some(cycle) = pace.cycle.replace(Cycle { began: started, calls: 0 }) else { return };
    let length = started.saturating_sub(cycle.began);
    if length == 0 || length > LONGEST_CYCLE || cycle.calls == 0 {
        return;
    }
    let calls = cycle.calls as f64;
    let mean_rate = calls * 1_000.0 / length as f64;
    if (calls - burst_before_slowing).abs() <= SAME_BURST * burst_before_slowing {
        pace.has_long_window = true;
        slow_down(pace, mean_rate);
    } else if pace.per_second > TOO_FAST * mean_rate {
        pace.last_burst = cycle.calls;
        slow_down(pace, SLOWER * mean_rate);
    }
}

fn slow_down(pace: &mut Pace, per_second: f64) {
    if per_second < pace.per_second {
        pace.per_second = per_second;
        pace.phase = Phase::ProbeUp { from: per_second };
    }
}
