//! Learning the API's rate from its throttles. The learned rate is called the *pace*.
//!
//! A throttle cuts the pace to the rate that the API has been accepting (`decrease`). Each accepted call that the pace
//! had delayed raises it again (`increase`). A throttle below a rate that the API has accepted before is early. After a
//! few of those the pace probes down. If the throttles go on even there, they come at random (`background`), and the
//! cuts are undone.
//!
//! The constants were tuned against the APIs of `tests::vendors` and `tests::throttles`, which print the figures.

mod background;
mod decrease;
mod increase;
mod starts;
mod window;

use std::time::Duration;

use crate::lease::{BackgroundThrottles, Millis, Now, Pace, PauseKind, ScopeState, millis};
use decrease::{Cut, FIRST_GUESS};
pub(super) use starts::Attempt;
use starts::Starts;
use window::{Bursts, NO_BAD_LUCK};

const FASTEST: f64 = 100_000.0;
/// Vendors count by the second, so a cut needs that long to show.
const ROUND: Duration = Duration::from_secs(1);
/// A pace that has met no throttle for this long says nothing any more.
const FORGOTTEN_AFTER: Millis = 3_600_000;

#[derive(Default)]
pub(super) struct Pacer {
    starts: Starts,
    bursts: Bursts,
    last_cut: Option<Cut>,
    calls_since_cut: f64,
}

/// What a throttle says.
#[derive(PartialEq)]
pub(super) enum RateChange {
    /// It has been answered already, or the background rate explains it.
    None,
    Decrease,
    /// There is no rate to go by, and a slower pace may not help at all.
    AllThrottled,
}

pub(super) fn forget_if_stale(state: &mut ScopeState, now: Now) {
    if state.pacing.pace.as_ref().is_some_and(|pace| now.wall > pace.throttled_at.saturating_add(FORGOTTEN_AFTER)) {
        state.pacing.pace = None;
        state.pacing.background = None;
    }
}

impl Pacer {
    pub(super) fn started(&mut self, state: &mut ScopeState, call: Attempt) {
        self.starts.add(call.started);
        if self.is_in_last_round(call) || state.backoff.is_on(PauseKind::Api) {
            return;
        }
        if !call.is_repeat {
            self.calls_since_cut += 1.0;
            state.pacing.background.iter_mut().for_each(BackgroundThrottles::count_call);
        }
        let Some(pace) = &mut state.pacing.pace else { return };
        if let Some(probe_down) = pace.probe_down.take_if(|probe_down| probe_down.calls >= probe_down.length) {
            decrease::end_probe_down(pace, probe_down, state.pacing.background.is_some());
            state.pacing.background = BackgroundThrottles::after(state.pacing.background, probe_down);
        }
        match &mut pace.probe_down {
            // It adds nothing to the count, but a queue of repeats must not stay in a probe down.
            Some(probe_down) if call.is_repeat => probe_down.length -= 1.0,
            Some(probe_down) => probe_down.calls += 1.0,
            None => {}
        }
    }

    /// The API did not throttle the call, whatever else became of it. Says whether that is news since the last cut.
    pub(super) fn accepted(&mut self, state: &mut ScopeState, call: Attempt, now: Now) -> bool {
        self.bursts.accepted(state, now.wall.saturating_sub(millis(now.instant - call.started)));
        let background = state.pacing.background.map_or(0.0, BackgroundThrottles::share);
        let Some(pace) = &mut state.pacing.pace else { return true };
        let is_news = self.last_cut.as_ref().is_none_or(|cut| call.started >= cut.at);
        // Repeats can't show a limit, so they don't take the pace past a known one.
        let is_blind = call.is_repeat
            && pace.ceiling.or(pace.floor).is_some_and(|it| pace.per_second >= increase::NEAR_CEILING.start * it);
        if is_news && call.is_pace_limited && !is_blind && pace.probe_down.is_none() {
            pace.per_second = FASTEST.min(pace.per_second + increase::step(pace, background) / (1.0 - background));
        }
        is_news
    }

    /// One task of the call was throttled.
    pub(super) fn throttled(&mut self, state: &mut ScopeState, call: Attempt, wait: Millis, now: Now) -> RateChange {
        let share = 1.0 / call.tasks as f64;
        self.starts.throttle(call.started, share);
        self.bursts.throttled(state, now.wall);
        if state.backoff.is_on(PauseKind::Api) {
            start_over(state, now.wall + wait);
            return RateChange::AllThrottled;
        }
        if self.is_every_call_throttled(state, call) {
            return RateChange::AllThrottled;
        }
        let background = state.pacing.background.map_or(0.0, BackgroundThrottles::share);
        if let Some(cut) = self.last_cut.as_ref().filter(|_| self.is_in_last_round(call)) {
            if let Some(pace) = state.pacing.pace.as_mut().filter(|_| call.started <= cut.at) {
                let Pace { throttled_at, batch_size, .. } = *pace;
                *pace = Pace { throttled_at, batch_size, ..cut.pace(&self.starts, background) };
            }
            return RateChange::None;
        }
        if !is_one_too_many(state, share) {
            return RateChange::None;
        }
        let since = std::mem::take(&mut self.calls_since_cut);
        let calls = [since, self.last_cut.as_ref().map_or(since, |cut| cut.calls[0])];
        let cut = Cut { at: now.instant, call, wait, before: state.pacing.pace.take(), calls };
        // A long wait is part of the throttle, so the pace must not be forgotten during it.
        state.pacing.pace = Some(Pace { throttled_at: now.wall + wait, ..cut.pace(&self.starts, background) });
        state.pacing.background.iter_mut().for_each(|background| background.excess = 0.0);
        self.last_cut = Some(cut);
        RateChange::Decrease
    }

    /// One task of the call was throttled for its input's own sake.
    pub(super) fn throttled_again(&mut self, call: Attempt) {
        self.starts.throttle(call.started, 1.0 / call.tasks as f64);
    }

    fn is_every_call_throttled(&self, state: &ScopeState, call: Attempt) -> bool {
        let Some(pace) = &state.pacing.pace else { return false };
        let (streak, span) = self.starts.throttled_in_a_row(call.started);
        let is_end_of_window = pace.has_long_window && state.pacing.background.is_none() && streak >= 2.0;
        is_end_of_window
            || (span > ROUND
                && streak >= background::improbable_streak(state.pacing.background, pace.probe_down.is_some()))
    }

    /// The API accepted only `accepted` tasks of a batch. Near a known limit that happens to a batch of any size.
    pub(super) fn partly_accepted(&self, state: &mut ScopeState, call: Attempt, accepted: usize) {
        let Some(cut) = self.last_cut.as_ref().filter(|cut| cut.call.started == call.started) else { return };
        let Some(pace) = &mut state.pacing.pace else { return };
        if pace.batch_size.is_none() || pace.early_cuts > 0 || !cut.call.is_pace_limited {
            pace.batch_size = Some(accepted.max(call.tasks / 2));
        }
    }

    /// Whether it started too soon after the last cut to show what that has done.
    pub(super) fn is_in_last_round(&self, call: Attempt) -> bool {
        self.last_cut.as_ref().is_some_and(|cut| call.started <= cut.at + ROUND)
    }
}

/// Counts this `share` of a call as throttled, and says whether that calls for a cut.
fn is_one_too_many(state: &mut ScopeState, share: f64) -> bool {
    match (&mut state.pacing.pace, &mut state.pacing.background) {
        (Some(Pace { probe_down: Some(probe_down), .. }), _) => {
            probe_down.throttles += share;
            probe_down.is_too_fast()
        }
        (Some(pace), Some(background)) => background.is_exceeded_by(share, pace.per_second),
        _ => true,
    }
}

/// The API accepts no call, and the cuts on the way here say nothing about the time after that.
fn start_over(state: &mut ScopeState, throttled_at: Millis) {
    let has_lasted = state.backoff.pause_length(PauseKind::Api) >= Some(NO_BAD_LUCK);
    let pace = state.pacing.pace.get_or_insert(Pace { per_second: FIRST_GUESS, ..Pace::default() });
    if has_lasted && !pace.has_long_window {
        *pace = pace.afresh(pace.per_second.max(FIRST_GUESS));
    }
    pace.throttled_at = throttled_at;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_refusal_forgets_the_cuts_and_keeps_the_size_of_a_batch() {
        let kept = Pace { per_second: 50.0, last_burst: 40, batch_size: Some(12), ..Pace::default() };
        let pace = Pace { ceiling: Some(60.0), early_cuts: 2, ..kept };
        let mut state = ScopeState::default();
        state.pacing.pace = Some(pace);
        state.backoff.begin_with(PauseKind::Api, NO_BAD_LUCK);
        start_over(&mut state, 7);
        assert_eq!(state.pacing.pace, Some(Pace { throttled_at: 7, ..kept }));
    }
}
