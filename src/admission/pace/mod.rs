//! Learning how much the API can take, from the calls that it rejects. docs/internals/pacing.md has the whole story.
//!
//! An API limits either its calls a second or its calls at once, so two things are learned:
//!
//! - The *pace* is a rate. It goes through four phases (`phases`), and a rejection cuts it (`cut`).
//! - The *window* is a concurrency (`window`).
//!
//! A rejection goes to the window first, and to the pace if the window doesn't explain it. Two kinds of rejection say
//! little about either: those that come at random (`background`), and those of an API that accepts nothing (`cycles`).

mod attempt;
mod background;
mod cut;
mod cycles;
mod phases;
mod ramp;
mod starts;
#[cfg(test)]
mod tests;
mod window;

use std::time::Duration;

use tokio::time::Instant;

use crate::lease::{Cycle, FORGOTTEN_AFTER, Millis, Now, Pacing, Phase};
pub(super) use attempt::{Attempt, History, ROUND, Rejection};
use cut::Cut;
pub(super) use ramp::Ramp;
use starts::Starts;
pub(super) use window::Running;
use window::WindowFinder;

/// The part of the learning that lasts for one drain. What outlasts it is in `Pacing`.
#[derive(Default)]
pub(super) struct Pacer {
    starts: Starts,
    last_cut: Option<Cut>,
    window: WindowFinder,
    /// The successes from before there was a pace.
    first_cycle: Option<Cycle>,
}

/// What a rejection has led to.
#[derive(Debug, PartialEq)]
pub(super) enum Reaction {
    None,
    Cut,
    /// A slower pace has not helped, so the scope should pause.
    AllRejected,
}

pub(super) fn forget_if_stale(pacing: &mut Pacing, now: Now) {
    let is_stale = |at: Millis| now.wall > at.saturating_add(FORGOTTEN_AFTER);
    if pacing.pace.take_if(|pace| is_stale(pace.throttled_at)).is_some() {
        (pacing.background, pacing.before_retries) = (None, None);
    }
    pacing.window.take_if(|window| is_stale(window.rejected_at));
}

/// Slowing down has not made the retries succeed. So their inputs are bad, and the pace was not too fast.
fn restore_pace(pacing: &mut Pacing) {
    let Some((before, pace)) = pacing.before_retries.take().zip(pacing.pace.as_mut()) else { return };
    if before > pace.per_second {
        (pace.per_second, pace.phase) = (before, Phase::Cruise { calls_left: cut::SHORTEST_CRUISE });
    }
}

impl Pacer {
    /// Returns the call with its place among the others. `beside` is how many are running.
    pub(super) fn started(&mut self, pacing: &mut Pacing, call: Attempt, beside: usize, is_probe: bool) -> Attempt {
        let call = self.starts.add(Attempt { beside, successes_before: self.window.successes(), ..call });
        if call.history == History::Blamed {
            restore_pace(pacing);
        }
        if is_probe || call.history == History::Blamed || self.is_in_last_round(call) {
            return call;
        }
        pacing.background.iter_mut().for_each(background::count_call);
        // A run of rejections may be an outage. It must neither raise the pace nor use up a phase.
        if !self.starts.follows_rejection(call) {
            phases::advance(pacing, call);
        }
        call
    }

    /// The call has succeeded, while `others` are running. If the API had been accepting nothing, it was back by
    /// `end_of_refusal`.
    pub(super) fn succeeded(
        &mut self,
        pacing: &mut Pacing,
        call: Attempt,
        others: Running,
        end_of_refusal: Option<Millis>,
        now: Now,
    ) {
        self.window.succeeded(&mut pacing.window, call, others, now.instant);
        self.last_cut.iter_mut().filter(|cut| call.started > cut.at).for_each(Cut::confirm);
        let started = now.reading_at(call.started);
        match &mut pacing.pace {
            // Random rejections make the size of a burst a matter of luck.
            Some(pace) if pacing.background.is_some() => (pace.cycle, pace.last_burst) = (None, 0),
            Some(pace) => cycles::count_success(pace, started, end_of_refusal),
            None => cycles::add_to(&mut self.first_cycle, started),
        }
    }

    /// The API has refused a call even after a pause, so it was not the pace that the last cut should have blamed.
    pub(super) fn probe_failed(&mut self, pacing: &mut Pacing) {
        self.last_cut.iter_mut().for_each(|cut| cut.undo(pacing));
    }

    /// The call has failed for a reason that is not known. If that turns out to be overload, it must not look accepted.
    pub(super) fn failed(&mut self, pacing: &mut Pacing, call: Attempt) {
        self.starts.subtract(call, 1.0);
        self.correct_last_cut(pacing, call);
    }

    /// One task of the call was rejected for a reason that has nothing to do with this scope.
    pub(super) fn disregard(&mut self, call: Attempt) {
        self.starts.disregard(call, 1.0 / call.tasks as f64);
    }

    /// A cut took the calls that were under way to be accepted, and this one was not.
    fn correct_last_cut(&self, pacing: &mut Pacing, call: Attempt) {
        if let Some(cut) = self.last_cut.as_ref().filter(|cut| call.started <= cut.at && pacing.pace.is_some()) {
            cut.apply(pacing, &self.starts);
        }
    }

    pub(super) fn rejected(
        &mut self,
        pacing: &mut Pacing,
        rejection: Rejection,
        others: Running,
        now: Now,
    ) -> Reaction {
        let Rejection { call, wait, .. } = rejection;
        let share = 1.0 / call.tasks as f64;
        let is_explained = self.window.explains(pacing, rejection, others, now);
        if !rejection.tests_pace {
            self.disregard(call);
            return Reaction::None;
        }
        self.starts.subtract(call, share);
        let begins_run = self.starts.mark_rejected(call);
        if self.starts.is_followed(call) && !self.is_in_last_round(call) {
            background::discount(pacing, share);
        }
        if is_explained {
            return Reaction::None;
        }
        if rejection.is_in_backoff {
            // A quota may last for a day, and the pace must still be there afterwards.
            pacing.pace.iter_mut().for_each(|pace| pace.throttled_at = now.wall + wait);
            return Reaction::AllRejected;
        }
        let run = self.starts.rejected_in_a_row(call);
        let is_refusal = call.started - run.began > ROUND && run.calls >= background::improbable_run(pacing);
        let are_all_rejected = is_refusal && pacing.pace.is_some();
        if !are_all_rejected {
            self.correct_last_cut(pacing, call);
        }
        // Until the API has accepted a call at the new pace, nothing shows that a slower one would do better.
        // But an operator's `resume` makes it start afresh.
        let is_cut_untested =
            pacing.pace.is_some() && self.last_cut.as_ref().is_some_and(|cut| run.began <= cut.at + ROUND);
        let cuts = !is_cut_untested
            && match are_all_rejected {
                // Until the share of random rejections is known, a short run may be luck.
                true => pacing.background.is_some(),
                false => background::is_one_too_many(pacing, share, begins_run),
            };
        if cuts {
            self.cut(pacing, rejection, now);
        }
        match (are_all_rejected, cuts) {
            (true, _) => Reaction::AllRejected,
            (false, true) => Reaction::Cut,
            (false, false) => Reaction::None,
        }
    }

    fn cut(&mut self, pacing: &mut Pacing, rejection: Rejection, now: Now) {
        pacing.before_retries = match rejection.call.history {
            History::Retry => pacing.before_retries.or(pacing.pace.as_ref().map(|pace| pace.per_second)),
            History::Clean | History::Blamed => None,
        };
        let cut = Cut::new(pacing, rejection, self.last_cut.as_ref(), now);
        cut.apply(pacing, &self.starts);
        self.last_cut = Some(cut);
        pacing.pace.iter_mut().for_each(|pace| pace.cycle = pace.cycle.or(self.first_cycle.take()));
    }

    /// The API accepted only `accepted` tasks of a batch. That happens to a batch of any size as the pace reaches the
    /// limit, so the size is blamed only if the pace was not being raised.
    pub(super) fn partly_accepted(&self, pacing: &mut Pacing, call: Attempt, accepted: usize) {
        let Some(cut) = self.last_cut.as_ref().filter(|cut| cut.call.started == call.started) else { return };
        let Some(pace) = &mut pacing.pace else { return };
        let was_rising = cut.call.is_pace_limited
            && matches!(cut.phase_before(), Some(Phase::SlowStart { .. } | Phase::ProbeUp { .. }));
        if pace.batch_size.is_none() || !was_rising {
            pace.batch_size = Some(accepted.max(call.tasks / 2));
        }
    }

    /// Whether it started too soon after the last cut to show what that has done.
    pub(super) fn is_in_last_round(&self, call: Attempt) -> bool {
        self.last_cut.as_ref().is_some_and(|cut| call.started <= cut.at + ROUND)
    }

    /// Whether a call that `started` then was under way before the last cut.
    pub(super) fn predates_cut(&self, started: Instant) -> bool {
        self.last_cut.as_ref().is_some_and(|cut| started < cut.at)
    }

    /// The mean time of the latest calls that succeeded.
    pub(super) fn time_to_succeed(&self) -> Option<Duration> {
        self.window.time_to_succeed()
    }

    pub(super) fn looks_like_timeout(&self, took: Duration) -> bool {
        self.window.looks_like_timeout(took)
    }
}
