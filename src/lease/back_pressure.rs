//! Why an activity, a named limit or a group lets less through than its settings say. This is stored data, at the top of its item.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Burst, Chance, Millis, Overrides, Pace, Pause, PauseKind, StoredGroups, ThrottledInputs};

/// Where a call stands in the order of starts, in any process: its time, with six more digits to break ties.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) struct Place(u64);

/// Without a table, the process keeps it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct BackPressure {
    /// Calls up to here tell the breaker nothing new: a later one has succeeded, or it has opened since.
    pub(crate) horizon: Place,
    /// While the breaker is closed: the failures in a row from the horizon on, and the rows after those.
    pub(crate) failures: u32,
    pub(crate) rows: Vec<Row>,
    pub(crate) last_error: Option<String>,
    /// The latest call that the vendor took found the account empty.
    pub(crate) has_no_credit: bool,
    /// The jobs whose failures have been counted, while they are in the index.
    pub(crate) counted_jobs: Vec<Place>,
    /// While the breaker is open: the length of its latest pause.
    pub(crate) breaker_pause: Option<Millis>,
    /// While it is open: the latest error's name, and the most tasks in its next round of probes.
    pub(crate) breaker_error: Option<String>,
    pub(crate) probes: usize,
    /// While the vendor throttles every call: the length of the latest wait, and the most tasks in the next round.
    pub(crate) throttle_wait: Option<Millis>,
    pub(crate) throttle_probes: usize,
    /// While the handler can't be called: the length of the latest wait.
    pub(crate) handler_wait: Option<Millis>,
    pub(crate) round: Option<Round>,
    /// Set by the breaker, by the vendor's throttles, or by a handler that can't be called.
    pub(crate) pause: Option<Pause>,
    pub(crate) operator_pause: Option<Pause>,
    pub(crate) pace: Option<Pace>,
    pub(crate) chance: Option<Chance>,
    /// Of an activity.
    #[serde(flatten)]
    pub(crate) throttled_inputs: ThrottledInputs,
    pub(crate) groups: StoredGroups,
    /// From a throttle until the vendor takes a call again, which is often in another invocation.
    pub(crate) burst: Option<Burst>,
    #[serde(flatten)]
    pub(crate) overrides: Overrides,
    pub(crate) units: UnitsAccount,
    /// Of an activity: what one of its tasks costs.
    pub(crate) mean_units: Option<Mean>,
    /// Until it has a mean.
    pub(crate) missing_units: Option<MissingUnits>,
    /// Of a named limit: how far each activity is ahead of its share, by name.
    pub(crate) leads: BTreeMap<String, f64>,
}

/// Failures that a call which is still running parts from those before them.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Row {
    pub(crate) first: Place,
    pub(crate) failures: u32,
}

/// A round of probes in which at least one has failed, and none has succeeded.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Round {
    /// Those of the pause that will follow it.
    pub(crate) kind: PauseKind,
    pub(crate) cause: String,
    pub(crate) began: Millis,
    pub(crate) last_failure: Millis,
    pub(crate) failed_tasks: usize,
    /// A probe that is revoked can't be requeued, so the next round risks only one task.
    pub(crate) has_hung: bool,
}

/// The outputs in which these pointers have found no number.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct MissingUnits {
    pub(crate) pointers: Vec<String>,
    pub(crate) outputs: u32,
}

/// The debt is the difference. Both are totals, so that the charges of two workers can be added up.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct UnitsAccount {
    pub(crate) spent: f64,
    /// What the limit has allowed of that, up to `as_of`.
    pub(crate) paid: f64,
    pub(crate) as_of: Millis,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Mean {
    pub(crate) units: f64,
    /// How many tasks it stands for, up to a bound.
    pub(crate) tasks: u32,
}

impl Place {
    const TIES: u64 = 1_000_000;

    pub(crate) fn new(started: Millis, tie_breaker: u64) -> Self {
        Self(started.saturating_mul(Self::TIES).saturating_add(tie_breaker % Self::TIES))
    }

    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub(crate) fn started(self) -> Millis {
        self.0 / Self::TIES
    }
}

impl BackPressure {
    /// The pause in force that ends last.
    pub(crate) fn pause_at(&self, now: Millis) -> Option<&Pause> {
        self.pause.iter().chain(&self.operator_pause).filter(|pause| pause.end() > now).max_by_key(|pause| pause.end())
    }

    /// Ends every pause, forgets what failures, throttles and outputs have taught, and clears the debt of units.
    /// The limits stay, and so does the knowledge of which inputs were throttled.
    #[cfg(feature = "stand-in")]
    pub(crate) fn resume(&mut self, now: Millis) {
        let Self { horizon, overrides, mut units, leads, mut throttled_inputs, groups, .. } = std::mem::take(self);
        throttled_inputs.end_waits(now);
        units.paid = units.paid.max(units.spent);
        *self =
            Self { horizon, overrides, units, leads, throttled_inputs, groups: groups.resumed(now), ..Self::default() };
    }

    pub(crate) fn extend_pause(&mut self, pause: Pause) {
        if self.pause.as_ref().is_none_or(|old| old.end() < pause.end()) {
            self.pause = Some(pause);
        }
    }

    /// Ends the breaker's own pause too.
    pub(crate) fn close_breaker(&mut self) {
        self.failures = 0;
        self.rows.clear();
        self.groups.failed.clear();
        self.breaker_pause = None;
        self.breaker_error = None;
        self.probes = 0;
        self.round.take_if(|round| round.kind == PauseKind::Breaker);
        self.pause.take_if(|pause| pause.kind == PauseKind::Breaker);
    }

    pub(super) fn impossible_attribute(&self) -> Option<&'static str> {
        let is_pace_possible = self.pace.as_ref().is_none_or(Pace::is_possible);
        let attributes = [("limit_override", self.overrides.is_possible()), ("pace", is_pace_possible)];
        attributes.into_iter().find(|(_, is_possible)| !is_possible).map(|(name, _)| name)
    }

    /// Whether the two differ only in what changes with every task, and so can wait for the next write. So do
    /// the groups, since with a thousand of them one or another is always changing, and each write is large.
    pub(super) fn is_nearly(&self, other: &Self) -> bool {
        let last_throttle = |state: &Self| state.pace.as_ref().map(|pace| pace.throttled_at);
        let rest = Self {
            horizon: other.horizon,
            failures: other.failures,
            rows: other.rows.clone(),
            last_error: other.last_error.clone(),
            round: other.round.clone(),
            pace: other.pace.clone(),
            burst: other.burst.clone(),
            chance: other.chance,
            throttled_inputs: other.throttled_inputs.clone(),
            groups: other.groups.clone(),
            units: other.units,
            mean_units: other.mean_units,
            leads: other.leads.clone(),
            ..self.clone()
        };
        last_throttle(self) == last_throttle(other) && rest == *other
    }

    /// Takes over what others have changed since `base`, and keeps what this worker has.
    pub(crate) fn merge(&mut self, base: &Self, theirs: &Self) {
        self.horizon = self.horizon.max(theirs.horizon);
        follow(&mut self.failures, &base.failures, &theirs.failures);
        follow(&mut self.rows, &base.rows, &theirs.rows);
        follow(&mut self.last_error, &base.last_error, &theirs.last_error);
        follow(&mut self.has_no_credit, &base.has_no_credit, &theirs.has_no_credit);
        follow(&mut self.round, &base.round, &theirs.round);
        follow(&mut self.missing_units, &base.missing_units, &theirs.missing_units);
        follow(&mut self.breaker_pause, &base.breaker_pause, &theirs.breaker_pause);
        follow(&mut self.breaker_error, &base.breaker_error, &theirs.breaker_error);
        follow(&mut self.probes, &base.probes, &theirs.probes);
        follow(&mut self.burst, &base.burst, &theirs.burst);
        follow(&mut self.throttle_wait, &base.throttle_wait, &theirs.throttle_wait);
        follow(&mut self.throttle_probes, &base.throttle_probes, &theirs.throttle_probes);
        follow(&mut self.handler_wait, &base.handler_wait, &theirs.handler_wait);
        follow(&mut self.mean_units, &base.mean_units, &theirs.mean_units);
        follow(&mut self.leads, &base.leads, &theirs.leads);
        self.operator_pause.clone_from(&theirs.operator_pause);
        self.overrides.clone_from(&theirs.overrides);
        self.counted_jobs.clone_from(&theirs.counted_jobs);
        self.groups.merge(&base.groups, &theirs.groups);
        self.units.merge(base.units, theirs.units);
        self.throttled_inputs.merge(&base.throttled_inputs, &theirs.throttled_inputs);

        follow(&mut self.pause, &base.pause, &theirs.pause);
        if let Some(pause) = &theirs.pause
            && theirs.pause != base.pause
        {
            self.extend_pause(pause.clone());
        }
        self.merge_pace(base, theirs);
    }

    /// The pace changes with every success, so it goes by who has met the later throttle.
    fn merge_pace(&mut self, base: &Self, theirs: &Self) {
        let [own, known, their] = [&*self, base, theirs].map(|state| Some(state.pace.as_ref()?.throttled_at));
        let was_forgotten = their.is_none() && own == known;
        if was_forgotten || (their != known && their > own) {
            self.pace.clone_from(&theirs.pace);
            self.chance = theirs.chance;
        }
    }
}

impl UnitsAccount {
    /// After a write whose reply was lost, this counts its charges twice, which errs on the vendor's side.
    fn merge(&mut self, base: Self, theirs: Self) {
        if theirs == base {
            return;
        }
        self.spent += theirs.spent - base.spent;
        // An item that was deleted begins its totals again.
        self.paid = if theirs.as_of < base.as_of { self.paid - base.paid } else { self.paid.max(theirs.paid) };
        self.as_of = self.as_of.max(theirs.as_of);
    }
}

/// Takes their value, unless this worker has changed its own.
pub(super) fn follow<T: Clone + PartialEq>(own: &mut T, base: &T, theirs: &T) {
    if own == base {
        own.clone_from(theirs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_keeps_both_sides_changes_and_the_later_pause() {
        let pause = |until| Some(Pause { kind: PauseKind::Vendor, until: Some(until), cause: String::new() });
        let base = BackPressure { failures: 1, pause: pause(5), ..BackPressure::default() };
        let theirs = BackPressure { breaker_pause: Some(5), pause: pause(9), operator_pause: pause(1), ..base.clone() };
        let mut mine = BackPressure { failures: 2, pause: pause(7), ..base.clone() };
        mine.merge(&base, &theirs);
        assert_eq!(mine, BackPressure { failures: 2, ..theirs });

        let mut resumed = base.clone();
        resumed.merge(&base, &BackPressure::default());
        assert_eq!(resumed, BackPressure::default());
    }

    #[test]
    fn resume_clears_the_debt_of_units_and_a_running_worker_adds_only_its_new_charges() {
        let with_units =
            |spent| BackPressure { units: UnitsAccount { spent, paid: 100.0, as_of: 5 }, ..BackPressure::default() };
        let (base, mut resumed, mut mine) = (with_units(900.0), with_units(900.0), with_units(930.0));
        resumed.resume(6);
        mine.merge(&base, &resumed);
        assert_eq!(mine.units, UnitsAccount { spent: 930.0, paid: 900.0, as_of: 5 });
    }

    #[test]
    fn what_each_task_changes_waits_for_the_next_write_and_an_open_breaker_does_not() {
        let stored = BackPressure::default();
        let counted = BackPressure { failures: 1, mean_units: Some(Mean { units: 7.0, tasks: 1 }), ..stored.clone() };
        assert!(counted.is_nearly(&stored));
        assert!(!BackPressure { breaker_pause: Some(5_000), ..counted }.is_nearly(&stored));
    }

    #[test]
    fn a_pace_that_has_grown_gives_way_only_to_a_later_throttle_and_to_resume() {
        let paced = |per_second, throttled_at| BackPressure {
            pace: Some(Pace { per_second, throttled_at, ..Pace::default() }),
            ..BackPressure::default()
        };
        for (theirs, expected) in [
            (paced(4.1, 1), paced(5.0, 1)),
            (paced(3.0, 2), paced(3.0, 2)),
            (BackPressure::default(), BackPressure::default()),
        ] {
            let mut mine = paced(5.0, 1);
            mine.merge(&paced(4.0, 1), &theirs);
            assert_eq!(mine, expected);
        }
    }
}
