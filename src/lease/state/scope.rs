//! The parts that every scope has, whether it is an activity, a named limit or a group.

use serde::{Deserialize, Serialize};

use super::backoff::Backoff;
use super::breaker::Breaker;
use super::merge::is_default;
use super::overrides::Overrides;
use super::pace::Pacing;
use super::pause::{Pause, PauseKind};
use super::units::Units;
use crate::lease::clock::Millis;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ScopeState {
    #[serde(flatten)]
    pub(crate) operator: Operator,
    #[serde(flatten)]
    pub(crate) breaker: Breaker,
    #[serde(flatten)]
    pub(crate) backoff: Backoff,
    #[serde(flatten)]
    pub(crate) pacing: Pacing,
    #[serde(flatten)]
    pub(crate) units: Units,
}

/// What an operator's commands have set. A worker only ever copies it, so a command always wins.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Operator {
    #[serde(rename = "operator_pause")]
    pub(crate) pause: Option<Pause>,
    #[serde(flatten)]
    pub(crate) overrides: Overrides,
    /// When `resume` last ran. That can clear only what is stored, so this tells a running worker to drop the rest.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) resumed_at: Millis,
}

impl Operator {
    pub(crate) fn has_pause_at(&self, now: Millis) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.end() > now)
    }
}

impl ScopeState {
    /// The pause in force that ends last.
    pub(crate) fn pause_at(&self, now: Millis) -> Option<&Pause> {
        let pauses = self.backoff.pause.iter().chain(&self.operator.pause);
        pauses.filter(|pause| pause.end() > now).max_by_key(|pause| pause.end())
    }

    /// When the latest pause that is over ended, or 0.
    pub(crate) fn end_of_last_pause(&self, now: Millis) -> Millis {
        let ends = self.backoff.pause.iter().chain(&self.operator.pause).map(Pause::end);
        ends.filter(|end| *end <= now).fold(self.operator.resumed_at, Millis::max)
    }

    /// The calls at once that the API's rejections have taught.
    pub(crate) fn learned_concurrency(&self) -> Option<usize> {
        self.pacing.window.map(|window| window.calls)
    }

    pub(crate) fn has_learned_limit(&self) -> bool {
        self.pacing.pace.is_some() || self.pacing.window.is_some()
    }

    /// The calls a second that the API's rejections have taught.
    pub(crate) fn learned_rate(&self) -> Option<f64> {
        self.pacing.pace.as_ref().map(|pace| pace.per_second)
    }

    pub(crate) fn is_breaker_open(&self) -> bool {
        self.backoff.is_on(PauseKind::Breaker)
    }

    pub(crate) fn close_breaker(&mut self) {
        self.breaker.clear();
        self.backoff.end(PauseKind::Breaker);
    }

    /// Ends every pause, clears the debt of units, and forgets what calls have taught. An operator's limits stay.
    #[cfg(feature = "stand-in")]
    pub(crate) fn resume(&mut self, now: Millis) {
        self.forget_calls();
        self.units = self.units.resumed();
        self.operator.pause = None;
        // It has to grow even if the operator's clock is behind that of the last one.
        self.operator.resumed_at = now.max(self.operator.resumed_at + 1);
    }

    /// Forgets the failures and the throttles, with the pauses and the rate that they led to.
    pub(crate) fn forget_calls(&mut self) {
        self.breaker = Breaker { ignore_through: self.breaker.ignore_through, ..Breaker::default() };
        self.backoff = Backoff::default();
        self.pacing = Pacing::default();
    }

    pub(crate) fn was_resumed_since(&self, base: &Self) -> bool {
        self.operator.resumed_at > base.operator.resumed_at
    }

    /// Whether it has changed in a way that can't wait for the lease's next renewal.
    pub(crate) fn is_urgent(&self, stored: &Self) -> bool {
        self.backoff.is_urgent(&stored.backoff)
            || self.pacing.throttled_at() != stored.pacing.throttled_at()
            || self.units.missing != stored.units.missing
    }

    /// Takes what others have changed since `base`, and keeps what this worker has changed, unless it was resumed.
    pub(crate) fn merge(&mut self, base: &Self, theirs: &Self) {
        let Self { operator, breaker, backoff, pacing, units } = self;
        operator.clone_from(&theirs.operator);
        units.merge(&base.units, &theirs.units);
        if theirs.was_resumed_since(base) {
            let ignore_through = breaker.ignore_through.max(theirs.breaker.ignore_through);
            *breaker = Breaker { ignore_through, ..theirs.breaker.clone() };
            backoff.clone_from(&theirs.backoff);
            pacing.clone_from(&theirs.pacing);
        } else {
            breaker.merge(&base.breaker, &theirs.breaker);
            backoff.merge(&base.backoff, &theirs.backoff);
            pacing.merge(&base.pacing, &theirs.pacing);
        }
    }

    /// The attribute whose value no worker could have written, if there is one.
    pub(crate) fn impossible_attribute(&self) -> Option<&'static str> {
        if !self.operator.overrides.is_possible() {
            return Some("limit_override");
        }
        self.pacing.impossible_attribute()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lease::state::{Pace, UnitsAccount};

    fn paused_until(end: Millis) -> ScopeState {
        let mut state = ScopeState::default();
        state.backoff.extend_pause(Pause { kind: PauseKind::Api, until: Some(end), cause: String::new() });
        state
    }

    fn paced(per_second: f64, throttled_at: Millis) -> ScopeState {
        let mut state = ScopeState::default();
        state.pacing.pace = Some(Pace { per_second, throttled_at, ..Pace::default() });
        state
    }

    #[test]
    fn a_merge_keeps_both_sides_changes_and_the_later_pause() {
        for (own_end, their_end) in [(7, 9), (9, 7)] {
            let (mut own, mut theirs, mut expected) = (paused_until(own_end), paused_until(their_end), paused_until(9));
            own.breaker.failures = 2;
            theirs.backoff.breaker_pause = Some(5);
            theirs.operator.pause = Some(Pause::by_operator(None));
            own.merge(&paused_until(5), &theirs);
            expected.breaker.failures = 2;
            expected.backoff.breaker_pause = Some(5);
            expected.operator.pause = Some(Pause::by_operator(None));
            assert_eq!(own, expected);
        }
    }

    #[test]
    fn a_pause_that_another_has_ended_ends_here_too() {
        let mut own = paused_until(5);
        own.merge(&paused_until(5), &ScopeState::default());
        assert_eq!(own, ScopeState::default());
    }

    #[test]
    fn resume_wins_over_what_a_worker_has_not_stored_yet_and_only_once() {
        let (base, mut resumed) = (ScopeState::default(), ScopeState::default());
        resumed.resume(6);
        let mut own = ScopeState { pacing: paced(2.0, 1).pacing, ..paused_until(9) };
        own.breaker.failures = 3;
        own.merge(&base, &resumed);
        assert_eq!(own, resumed);

        own.backoff = paused_until(20).backoff;
        own.merge(&resumed, &resumed);
        assert!(own.pause_at(10).is_some());

        let mut resumed_again = resumed.clone();
        resumed_again.resume(2);
        assert!(resumed_again.was_resumed_since(&resumed), "with a clock that is behind");
    }

    #[test]
    fn resume_clears_the_debt_of_units_and_a_running_worker_adds_only_its_new_charges() {
        let with_units = |spent| {
            let mut state = ScopeState::default();
            state.units.account = UnitsAccount { spent, paid: 100.0, as_of: 5 };
            state
        };
        let (base, mut resumed, mut own) = (with_units(900.0), with_units(900.0), with_units(930.0));
        resumed.resume(6);
        own.merge(&base, &resumed);
        assert_eq!(own.units.account, UnitsAccount { spent: 930.0, paid: 900.0, as_of: 5 });
    }

    #[test]
    fn what_each_task_changes_can_wait_and_a_pause_or_a_throttle_cannot() {
        let stored = paced(4.0, 1);
        let mut counted = paced(4.5, 1);
        counted.breaker.failures = 1;
        counted.units.add_to_mean(7.0);
        assert!(!counted.is_urgent(&stored));
        assert!(paced(4.0, 2).is_urgent(&stored));
        assert!(paused_until(9).is_urgent(&paused_until(5)));
        counted.units.count_missing(&[]);
        assert!(counted.is_urgent(&stored));
    }

    #[test]
    fn a_pace_that_has_grown_gives_way_only_to_a_later_throttle_and_to_being_forgotten() {
        for (theirs, expected) in [
            (paced(4.1, 1), paced(5.0, 1)),
            (paced(3.0, 2), paced(3.0, 2)),
            (ScopeState::default(), ScopeState::default()),
        ] {
            let mut own = paced(5.0, 1);
            own.merge(&paced(4.0, 1), &theirs);
            assert_eq!(own, expected);
        }
    }
}
