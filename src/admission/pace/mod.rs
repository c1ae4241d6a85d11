//! Finding the vendor's pace from its throttles.
//!
//! A throttle cuts the pace to the rate that the vendor has been taking. Each call that the pace held back and the
//! vendor took raises it again: see `climb`. A throttle below a rate that the vendor has taken before is early. After
//! a few of those the pace dips, and if the throttles go on even there, they come by `chance` and the cuts are undone.
//!
//! The constants here were tuned against the vendors of `tests::vendors` and `tests::throttles`, which print the figures.

mod chance;
mod climb;
mod cut;
mod starts;
mod window;

use std::time::Duration;

use tokio::time::Instant;

use crate::lease::{BackPressure, Chance, Millis, Now, Pace, millis};
use cut::Cut;
use starts::Starts;
use window::Bursts;

const SLOWEST: f64 = 0.02;
const FASTEST: f64 = 100_000.0;
/// After a throttle on a quiet queue, which gives nothing to go by.
const FIRST_GUESS: f64 = 0.5;
/// Vendors count by the second, so a cut needs that long to show.
const ROUND: Duration = Duration::from_secs(1);
/// Probes that have been throttled until their pause is this long are no run of bad luck.
const NO_BAD_LUCK: Millis = 4_000;
/// A pace that has met no throttle for this long says nothing any more.
const FORGOTTEN_AFTER: Millis = 3_600_000;

#[derive(Default)]
pub(super) struct Pacer {
    starts: Starts,
    bursts: Bursts,
    last_cut: Option<Cut>,
    calls_since_cut: f64,
}

/// A call, as far as the pace goes.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub(super) started: Instant,
    pub(super) tasks: usize,
    /// It was the pace that kept it from starting sooner. Only such a call tests the pace.
    pub(super) was_held_back: bool,
    /// Its inputs have all been throttled before, so a throttle of it will not be heard.
    pub(super) is_repeat: bool,
}

impl Attempt {
    pub(super) fn of_one(started: Instant) -> Self {
        Self { started, tasks: 1, was_held_back: false, is_repeat: false }
    }
}

/// What a throttle says.
#[derive(PartialEq)]
pub(super) enum Lesson {
    /// It has been answered already, or chance explains it.
    Nothing,
    Slower,
    /// There is no rate to go by, and a slower pace may not help at all.
    NoCallIsTaken,
}

pub(super) fn forget_if_stale(state: &mut BackPressure, now: Now) {
    if state.pace.as_ref().is_some_and(|pace| now.wall > pace.throttled_at.saturating_add(FORGOTTEN_AFTER)) {
        state.pace = None;
        state.chance = None;
    }
}

impl Pacer {
    pub(super) fn started(&mut self, state: &mut BackPressure, call: Attempt) {
        self.starts.add(call.started);
        if self.is_in_last_round(call) || state.throttle_wait.is_some() {
            return;
        }
        if !call.is_repeat {
            self.calls_since_cut += 1.0;
            state.chance.iter_mut().for_each(Chance::count_call);
        }
        let Some(pace) = &mut state.pace else { return };
        if let Some(dip) = pace.dip.take_if(|dip| dip.calls >= dip.length) {
            cut::end_dip(pace, dip, state.chance.is_some());
            state.chance = Chance::after(state.chance, dip);
        }
        match &mut pace.dip {
            // It adds nothing to the count, but a queue of repeats must not stay in a dip.
            Some(dip) if call.is_repeat => dip.length -= 1.0,
            Some(dip) => dip.calls += 1.0,
            None => {}
        }
    }

    /// The vendor did not throttle the call, whatever else became of it. Says whether that is news since the last cut.
    pub(super) fn taken(&mut self, state: &mut BackPressure, call: Attempt, now: Now) -> bool {
        self.bursts.taken(state, now.wall.saturating_sub(millis(now.instant - call.started)));
        let chance = state.chance.map_or(0.0, Chance::share);
        let Some(pace) = &mut state.pace else { return true };
        let is_news = self.last_cut.as_ref().is_none_or(|cut| call.started >= cut.at);
        // Repeats can't show a limit, so they don't take the pace past a known one.
        let is_blind = call.is_repeat
            && pace.ceiling.or(pace.floor).is_some_and(|it| pace.per_second >= climb::NEAR_CEILING.start * it);
        if is_news && call.was_held_back && !is_blind && pace.dip.is_none() {
            pace.per_second = FASTEST.min(pace.per_second + climb::step(pace, chance) / (1.0 - chance));
        }
        is_news
    }

    /// One task of the call was throttled.
    pub(super) fn throttled(&mut self, state: &mut BackPressure, call: Attempt, wait: Millis, now: Now) -> Lesson {
        let share = 1.0 / call.tasks as f64;
        self.starts.throttle(call.started, share);
        self.bursts.throttled(state, now.wall);
        if state.throttle_wait.is_some() {
            start_over(state, now.wall + wait);
            return Lesson::NoCallIsTaken;
        }
        if self.is_no_call_taken(state, call) {
            return Lesson::NoCallIsTaken;
        }
        let chance = state.chance.map_or(0.0, Chance::share);
        if let Some(cut) = self.last_cut.as_ref().filter(|_| self.is_in_last_round(call)) {
            if let Some(pace) = state.pace.as_mut().filter(|_| call.started <= cut.at) {
                let Pace { throttled_at, batch_size, .. } = *pace;
                *pace = Pace { throttled_at, batch_size, ..cut.pace(&self.starts, chance) };
            }
            return Lesson::Nothing;
        }
        if !is_one_too_many(state, share) {
            return Lesson::Nothing;
        }
        let since = std::mem::take(&mut self.calls_since_cut);
        let calls = [since, self.last_cut.as_ref().map_or(since, |cut| cut.calls[0])];
        let cut = Cut { at: now.instant, call, wait, before: state.pace.take(), calls };
        // A long wait is part of the throttle, so the pace must not be forgotten during it.
        state.pace = Some(Pace { throttled_at: now.wall + wait, ..cut.pace(&self.starts, chance) });
        state.chance.iter_mut().for_each(|chance| chance.excess = 0.0);
        self.last_cut = Some(cut);
        Lesson::Slower
    }

    /// One task of the call was throttled for its input's own sake.
    pub(super) fn throttled_again(&mut self, call: Attempt) {
        self.starts.throttle(call.started, 1.0 / call.tasks as f64);
    }

    fn is_no_call_taken(&self, state: &BackPressure, call: Attempt) -> bool {
        let Some(pace) = &state.pace else { return false };
        let (row, span) = self.starts.throttled_in_a_row(call.started);
        let is_end_of_window = pace.has_long_window && state.chance.is_none() && row >= 2.0;
        is_end_of_window || (span > ROUND && row >= chance::improbable_row(state.chance, pace.dip.is_some()))
    }

    /// The vendor took only `taken` tasks of a batch. Near a known limit that happens to a batch of any size.
    pub(super) fn partly_taken(&self, state: &mut BackPressure, call: Attempt, taken: usize) {
        let Some(cut) = self.last_cut.as_ref().filter(|cut| cut.call.started == call.started) else { return };
        let Some(pace) = &mut state.pace else { return };
        if pace.batch_size.is_none() || pace.early_cuts > 0 || !cut.call.was_held_back {
            pace.batch_size = Some(taken.max(call.tasks / 2));
        }
    }

    /// Whether it started too soon after the last cut to show what that has done.
    pub(super) fn is_in_last_round(&self, call: Attempt) -> bool {
        self.last_cut.as_ref().is_some_and(|cut| call.started <= cut.at + ROUND)
    }
}

/// Counts this `share` of a call as throttled, and says whether that calls for a cut.
fn is_one_too_many(state: &mut BackPressure, share: f64) -> bool {
    match (&mut state.pace, &mut state.chance) {
        (Some(Pace { dip: Some(dip), .. }), _) => {
            dip.throttles += share;
            dip.is_too_fast()
        }
        (Some(pace), Some(chance)) => chance.is_exceeded_by(share, pace.per_second),
        _ => true,
    }
}

/// The vendor takes no call, and the cuts on the way here say nothing about the time after that.
fn start_over(state: &mut BackPressure, throttled_at: Millis) {
    let has_lasted = state.throttle_wait >= Some(NO_BAD_LUCK);
    let pace = state.pace.get_or_insert(Pace { per_second: FIRST_GUESS, ..Pace::default() });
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
        let mut state = BackPressure { pace: Some(pace), throttle_wait: Some(NO_BAD_LUCK), ..BackPressure::default() };
        start_over(&mut state, 7);
        assert_eq!(state.pace, Some(Pace { throttled_at: 7, ..kept }));
    }
}
