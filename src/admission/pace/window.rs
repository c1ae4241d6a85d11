//! An API that counts in long windows accepts a burst, and then nothing for a while. Its rate shows only when it
//! accepts calls again: those of the burst, over the time from the burst's start until then.
//!
//! An API with recurring outages looks the same at first. The difference is that a slower pace doesn't help.

use std::ops::Range;

use crate::lease::{Burst, Millis, Pace, PauseKind, ScopeState};

/// Probes that have been throttled until their pause is this long are no run of bad luck.
pub(super) const NO_BAD_LUCK: Millis = 4_000;
/// An API that accepts no call for this long has reached the end of a window. Any longer is a quota or an outage.
const REST_OF_WINDOW: Range<Millis> = 3_000..120_000;
/// An API that counts by the second may ask for such a wait too.
const SHORT_WAIT: Millis = 4_000;
const FEWEST_CALLS: usize = 10;
/// A burst is over after this long without a call.
const QUIET_SPELL: Millis = 60_000;
/// The window opened again somewhat before the call that shows it.
const ROOM_ABOVE: f64 = 1.03;

/// A window accepts about the same rate each time. An outage leaves this share of the last, or less.
const WORN_DOWN: f64 = 0.92;
/// Once a slower pace has not helped, this many refusals are taken for outages. Then it is tried again, in case the
/// API does have a window, and had only lowered its limit.
const OUTAGES_BEFORE_ANOTHER_TRY: u32 = 8;

/// Counts the calls that were accepted since the last throttle.
#[derive(Default)]
pub(super) struct Bursts {
    current: Option<Burst>,
    has_seen_throttle: bool,
}

impl Bursts {
    /// The API has accepted a call that `began` then.
    pub(super) fn accepted(&mut self, state: &mut ScopeState, began: Millis) {
        if let Some(burst) = state.pacing.burst.take_if(|burst| burst.ended < began) {
            self.has_seen_throttle = true;
            learn(state, &burst, began);
        }
        // A call that started before a burst's throttle is part of that burst.
        if let Some(burst) = &mut state.pacing.burst {
            burst.calls += 1;
            return;
        }
        let was_quiet = self.current.take_if(|burst| burst.ended + QUIET_SPELL < began).is_some();
        let may_be_inherited = state.pacing.pace.is_some() && !self.has_seen_throttle && !was_quiet;
        let is_partial = may_be_inherited || state.pacing.background.is_some();
        let burst = self.current.get_or_insert(Burst { began, ended: began, calls: 0, is_partial });
        burst.ended = burst.ended.max(began);
        burst.calls += 1;
    }

    pub(super) fn throttled(&mut self, state: &mut ScopeState, now: Millis) {
        self.has_seen_throttle = true;
        // The calls of a first burst may all be running still.
        let burst = self.current.take().filter(|burst| now <= burst.ended + QUIET_SPELL);
        let burst = burst.unwrap_or(Burst { began: now, ended: now, calls: 0, is_partial: false });
        state.pacing.burst.get_or_insert(Burst { ended: now, ..burst });
    }
}

/// The API has accepted calls again, from `resumed` on.
fn learn(state: &mut ScopeState, burst: &Burst, resumed: Millis) {
    let has_refused_probes = state.backoff.pause_length(PauseKind::Api).is_some_and(|wait| wait >= NO_BAD_LUCK);
    let Some(pace) = &mut state.pacing.pace else { return };
    // Nothing is known of the time in which nobody asked. Between probes, that is at most as long again.
    let refused_for = pace.throttled_at.saturating_sub(burst.ended);
    let rest = (resumed - burst.ended).min(if has_refused_probes { 3 * refused_for } else { refused_for });
    if burst.calls < FEWEST_CALLS || !REST_OF_WINDOW.contains(&rest) {
        return;
    }
    // A long wait may be a mere penalty. A window accepts no more calls at a slower pace than it accepted before.
    let earlier = std::mem::replace(&mut pace.last_burst, burst.calls);
    let took_as_many = !burst.is_partial && rest > SHORT_WAIT && burst.calls.abs_diff(earlier) <= earlier / 10;
    if !(has_refused_probes || took_as_many || pace.has_long_window) {
        return;
    }
    if pace.expected_outages > 0 {
        pace.expected_outages -= 1;
        return;
    }
    let rate = burst.calls as f64 * 1_000.0 / (burst.ended.saturating_sub(burst.began) + rest) as f64;
    let is_worn_down = pace.has_long_window && pace.ceiling.is_some_and(|ceiling| rate < WORN_DOWN * ceiling);
    // A window that accepted as many calls as the last has only been measured better.
    let has_not_helped = is_worn_down && !took_as_many;
    // The end of a burst makes the API look slower than it is.
    if burst.is_partial && !has_not_helped {
        return;
    }
    pace.throttled_at = resumed;
    *pace = match has_not_helped {
        true => Pace { expected_outages: OUTAGES_BEFORE_ANOTHER_TRY, ..pace.afresh(pace.per_second) },
        false => Pace { ceiling: Some(rate * ROOM_ABOVE), has_long_window: true, ..pace.afresh(rate) },
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lease::BackgroundThrottles;

    /// The API takes 40 calls in 10 s, and then none for 30 s. Returns the pace, which was 4 a second.
    fn pace_after_refusal(mut bursts: Bursts, background: Option<BackgroundThrottles>) -> f64 {
        let pace = Pace { per_second: 4.0, throttled_at: 40_000, ..Pace::default() };
        let mut state = ScopeState::default();
        state.pacing.pace = Some(pace);
        state.pacing.background = background;
        (0..40).for_each(|call| bursts.accepted(&mut state, call * 250));
        bursts.throttled(&mut state, 10_000);
        state.backoff.begin_with(PauseKind::Api, NO_BAD_LUCK);
        bursts.accepted(&mut state, 40_000);
        state.pacing.pace.unwrap().per_second
    }

    #[test]
    fn only_a_whole_burst_measures_a_window() {
        let after_throttle = || Bursts { current: None, has_seen_throttle: true };
        assert_eq!(pace_after_refusal(after_throttle(), None), 1.0);
        assert_eq!(pace_after_refusal(Bursts::default(), None), 4.0, "for a new holder");
        assert_eq!(
            pace_after_refusal(after_throttle(), Some(BackgroundThrottles::default())),
            4.0,
            "among throttles by background"
        );
    }
}
