//! An API that accepts a burst of calls, then none for a while, and then a burst again.
//!
//! It may count calls by the minute, and then a slower pace gets as many through with fewer rejections. Or it may have
//! regular outages, and then a slower pace only loses calls. The way to tell is to slow down a little and count again.

use crate::lease::{Cycle, Millis, Pace, Phase};

/// A longer cycle is an outage or a daily quota, and its calls say nothing of a rate.
const LONGEST_CYCLE: Millis = 120_000;
/// Fewer calls in a cycle are too few to count.
const FEWEST_CALLS: usize = 5;
/// A queue that is refused for over half of a cycle is slowed to this many times the cycle's mean rate. That is a quarter
/// slower or more, so outages will let clearly fewer calls through.
const SLOWER: f64 = 1.5;
/// Two bursts that differ by no more than this share have met the same quota.
const SAME_BURST: f64 = 0.1;

/// For a call that `started` then. If the API had been accepting nothing, it was back by `end_of_refusal`.
pub(super) fn count_success(pace: &mut Pace, started: Millis, end_of_refusal: Option<Millis>) {
    if let Some(end) = end_of_refusal {
        let ended = pace.cycle.take();
        if let Some(cycle) =
            ended.filter(|it| it.calls >= FEWEST_CALLS && (it.began + 1..it.began + LONGEST_CYCLE).contains(&end))
        {
            learn(pace, cycle, end);
        }
    }
    add_to(&mut pace.cycle, started);
}

/// A cycle begins with its first success.
pub(super) fn add_to(cycle: &mut Option<Cycle>, started: Millis) {
    let cycle = cycle.get_or_insert(Cycle { began: started, last_success: started, calls: 0 });
    cycle.last_success = cycle.last_success.max(started);
    cycle.calls += 1;
}

fn learn(pace: &mut Pace, cycle: Cycle, end: Millis) {
    let (calls, length) = (cycle.calls as f64, end - cycle.began);
    let mean_rate = calls * 1_000.0 / length as f64;
    if pace.last_burst == 0 {
        let was_mostly_refused = cycle.last_success.saturating_sub(cycle.began) < length / 2;
        if was_mostly_refused && pace.per_second > SLOWER * mean_rate {
            pace.last_burst = cycle.calls;
            pace.slow_down_to(SLOWER * mean_rate);
        }
        return;
    }
    let change = calls / pace.last_burst as f64 - 1.0;
    // Near the right pace, a burst may span several windows.
    let spans_windows = pace.has_long_window && change > 0.0 && mean_rate >= (1.0 - SAME_BURST) * pace.per_second;
    pace.has_long_window = change.abs() <= SAME_BURST || spans_windows;
    if pace.has_long_window {
        pace.slow_down_to(mean_rate);
    } else {
        // Slowing down has only lost calls.
        pace.last_burst = 0;
        pace.phase = Phase::SlowStart { from: 0.0 };
    }
}
