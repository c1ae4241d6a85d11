//! The groups of an activity that are held back, and what a holder has to know of the others' starts. This is stored
//! data. `admission::groups` has the rules.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::back_pressure::follow;
use super::pace::is_default;
use super::{BackPressure, Digest, Millis, Overrides, Pace, Pause, PauseKind, Place, Row};
use crate::config::Limits;
use crate::model::cut;

/// For those that are held back, and again for those whose rate allows no start yet.
pub(crate) const MOST_GROUPS: usize = 1_000;
/// Room for a UUID.
const MAX_NAME_BYTES: usize = 40;
const MAX_ERROR_BYTES: usize = 32;
/// What a group's calls have taught is kept this long after the last of them.
const KEPT_FOR: Millis = 3_600_000;
/// Rates are stored as whole numbers, which are short.
const PARTS: f64 = 10_000.0;

/// A group is known by the digest of its whole value. Its name is the start of that, for people.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct GroupKey {
    pub(crate) digest: Digest,
    pub(crate) name: Arc<str>,
}

impl GroupKey {
    pub(crate) fn of(value: &str) -> Self {
        let name = if value.len() > MAX_NAME_BYTES { &format!("{}…", cut(value, MAX_NAME_BYTES - 3)) } else { value };
        Self { digest: Digest::of(value), name: name.into() }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct StoredGroups {
    /// Every turn of a drain copies and compares its state, so the map is shared until it changes.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) held: Arc<BTreeMap<Digest, HeldGroup>>,
    /// The last few whose throttles were not of their own making, and those that have failed since the last success.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) throttled: Vec<GroupThrottle>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failed: Vec<Digest>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct GroupThrottle {
    pub(crate) group: Digest,
    pub(crate) at: Millis,
    pub(crate) has_long_wait: bool,
}

/// The part of a group's `BackPressure` that has to outlast a drain. A thousand share one item, so the names are short.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct HeldGroup {
    #[serde(rename = "n")]
    pub(crate) name: Arc<str>,
    /// After this it says nothing.
    #[serde(rename = "u")]
    kept_until: Millis,
    /// The end of the vendor's or the breaker's pause, and that of an operator's.
    #[serde(rename = "w", skip_serializing_if = "is_default")]
    pause: Option<Millis>,
    #[serde(rename = "o", skip_serializing_if = "is_default")]
    operator_pause: Option<Millis>,
    /// The concurrency and the rate that an operator has set, each with its end.
    #[serde(rename = "l", skip_serializing_if = "is_default")]
    overrides: [Option<(u64, Option<Millis>)>; 2],
    /// The length of the latest pause and the size of the next round: while the breaker is open, and while every call
    /// is throttled.
    #[serde(rename = "b", skip_serializing_if = "is_default")]
    breaker: Option<(Millis, usize)>,
    #[serde(rename = "t", skip_serializing_if = "is_default")]
    throttled: Option<(Millis, usize)>,
    #[serde(rename = "e", skip_serializing_if = "is_default")]
    breaker_error: Option<String>,
    #[serde(rename = "c", skip_serializing_if = "is_default")]
    has_no_credit: bool,
    /// While there are failures: the horizon, those in a row from there, and the latest row after those.
    #[serde(rename = "h", skip_serializing_if = "is_default")]
    horizon: Place,
    #[serde(rename = "f", skip_serializing_if = "is_default")]
    failures: u32,
    #[serde(rename = "r", skip_serializing_if = "is_default")]
    last_row: Option<(Place, u32)>,
    /// The pace, its ceiling and its floor, and when it was last throttled.
    #[serde(rename = "p", skip_serializing_if = "is_default")]
    pace: Option<[u64; 4]>,
}

impl HeldGroup {
    /// Nothing, for a group that nothing holds back.
    pub(crate) fn of(name: &Arc<str>, state: &BackPressure, now: Millis) -> Option<Self> {
        let end = |pause: &Option<Pause>| pause.as_ref().map(Pause::end).filter(|end| *end > now);
        let whole = |rate: Option<f64>| (rate.unwrap_or(0.0) * PARTS + 1e-6) as u64;
        let (limits, [slots_end, rate_end, _]) = (state.overrides.at(now), state.overrides.ends());
        let is_open = state.breaker_pause.is_some();
        let has_failed = is_open || state.failures > 0 || !state.rows.is_empty();
        let pace = state.pace.as_ref().filter(|_| !is_open);
        let held = Self {
            pause: end(&state.pause),
            operator_pause: end(&state.operator_pause),
            overrides: [
                limits.concurrency.map(|slots| (slots as u64, slots_end)),
                limits.tasks_per_second.map(|rate| (whole(Some(rate)), rate_end)),
            ],
            breaker: state.breaker_pause.map(|pause| (pause, state.probes)),
            throttled: state.throttle_wait.map(|wait| (wait, state.throttle_probes)),
            breaker_error: state.breaker_error.as_ref().map(|error| cut(error, MAX_ERROR_BYTES).to_owned()),
            has_no_credit: state.has_no_credit,
            horizon: if has_failed { state.horizon } else { Place::default() },
            failures: state.failures,
            last_row: state.rows.last().map(|row| (row.first, row.failures)),
            pace: pace.map(|it| [whole(Some(it.per_second)), whole(it.ceiling), whole(it.floor), it.throttled_at]),
            ..Self::default()
        };
        let has_learned = has_failed || held.pace.is_some() || held.throttled.is_some();
        let for_lessons = has_learned.then(|| held.pause.unwrap_or(now).saturating_add(KEPT_FOR));
        let for_overrides = held.overrides.iter().flatten().map(|(_, end)| end.unwrap_or(Millis::MAX));
        let kept_until =
            [held.pause, held.operator_pause, for_lessons].into_iter().flatten().chain(for_overrides).max()?;
        Some(Self { name: name.clone(), kept_until, ..held })
    }

    pub(crate) fn state(&self) -> BackPressure {
        let rate = |whole: u64| (whole > 0).then(|| whole as f64 / PARTS);
        let (kind, cause) = match &self.breaker_error {
            _ if self.has_no_credit => (PauseKind::Breaker, "its account has no credit left".to_owned()),
            Some(error) => (PauseKind::Breaker, format!("its circuit breaker is open after {error}")),
            None => (PauseKind::Vendor, "the API has throttled it".to_owned()),
        };
        let mut overrides = Overrides::default();
        if let Some((slots, end)) = self.overrides[0] {
            overrides.set(Limits { concurrency: Some(slots as usize), ..Limits::default() }, end, 0);
        }
        if let Some((whole, end)) = self.overrides[1] {
            overrides.set(Limits { tasks_per_second: rate(whole), ..Limits::default() }, end, 0);
        }
        BackPressure {
            pause: self.pause.map(|end| Pause { kind, until: Some(end), cause }),
            operator_pause: self
                .operator_pause
                .map(|end| Pause::by_operator(Some(end).filter(|end| *end < Millis::MAX))),
            overrides,
            breaker_pause: self.breaker.map(|(pause, _)| pause),
            probes: self.breaker.map_or(0, |(_, probes)| probes),
            throttle_wait: self.throttled.map(|(wait, _)| wait),
            throttle_probes: self.throttled.map_or(0, |(_, probes)| probes),
            breaker_error: self.breaker_error.clone(),
            has_no_credit: self.has_no_credit,
            horizon: self.horizon,
            failures: self.failures,
            rows: Vec::from_iter(self.last_row.map(|(first, failures)| Row { first, failures })),
            pace: self.pace.and_then(|[pace, ceiling, floor, throttled_at]| {
                Some(Pace {
                    per_second: rate(pace)?,
                    ceiling: rate(ceiling),
                    floor: rate(floor),
                    throttled_at,
                    ..Pace::default()
                })
            }),
            ..BackPressure::default()
        }
    }

    fn is_operators(&self) -> bool {
        self.operator_pause.is_some() || self.overrides != [None; 2]
    }
}

impl StoredGroups {
    pub(crate) fn state_of(&self, group: Digest) -> BackPressure {
        self.held.get(&group).map(HeldGroup::state).unwrap_or_default()
    }

    /// Past the most, the group that matters least is forgotten, and its next call teaches the same again.
    pub(crate) fn store(&mut self, group: &GroupKey, state: &BackPressure, now: Millis) {
        let held = HeldGroup::of(&group.name, state, now);
        if held.is_some() && self.is_full_without(group.digest) {
            let Some(least) = self.least_needed(now) else { return };
            self.put(least, None);
        }
        self.put(group.digest, held);
    }

    fn is_full_without(&self, group: Digest) -> bool {
        self.held.len() >= MOST_GROUPS && !self.held.contains_key(&group)
    }

    /// What an operator has set is never forgotten.
    fn least_needed(&self, now: Millis) -> Option<Digest> {
        let learned = self.held.iter().filter(|(_, it)| !it.is_operators() || it.kept_until <= now);
        Some(*learned.min_by_key(|(_, it)| (it.breaker.is_some() || it.pause > Some(now), it.kept_until))?.0)
    }

    #[cfg(feature = "main")]
    pub(crate) fn has_room_for(&self, group: Digest, now: Millis) -> bool {
        !self.is_full_without(group) || self.least_needed(now).is_some()
    }

    /// For an operator's command.
    #[cfg(feature = "stand-in")]
    pub(crate) fn edit<T>(&mut self, group: &GroupKey, now: Millis, edit: impl FnOnce(&mut BackPressure) -> T) -> T {
        let mut state = self.state_of(group.digest);
        let result = edit(&mut state);
        self.store(group, &state, now);
        result
    }

    fn put(&mut self, group: Digest, held: Option<HeldGroup>) {
        if self.held.get(&group) != held.as_ref() {
            let all = Arc::make_mut(&mut self.held);
            all.remove(&group);
            all.extend(held.map(|held| (group, held)));
        }
    }

    pub(crate) fn forget_old(&mut self, now: Millis) {
        if self.held.values().any(|held| held.kept_until <= now) {
            Arc::make_mut(&mut self.held).retain(|_, held| held.kept_until > now);
        }
    }

    #[cfg(feature = "stand-in")]
    pub(super) fn resumed(&self, now: Millis) -> Self {
        let resumed = |(group, held): (&Digest, &HeldGroup)| {
            let state = BackPressure { overrides: held.state().overrides, ..BackPressure::default() };
            Some((*group, HeldGroup::of(&held.name, &state, now)?))
        };
        Self { held: Arc::new(self.held.iter().filter_map(resumed).collect()), ..Self::default() }
    }

    /// Takes over what others have changed since `base`, group by group.
    pub(super) fn merge(&mut self, base: &Self, theirs: &Self) {
        follow(&mut self.throttled, &base.throttled, &theirs.throttled);
        follow(&mut self.failed, &base.failed, &theirs.failed);
        if theirs.held == base.held {
            return;
        }
        let new = theirs.held.iter().filter(|(group, _)| !base.held.contains_key(group));
        for (group, any) in base.held.iter().chain(new) {
            let (known, their) = (base.held.get(group), theirs.held.get(group));
            if their == known {
                continue;
            }
            let Some(own) = self.held.get(group).filter(|own| Some(*own) != known) else {
                self.put(*group, their.cloned());
                continue;
            };
            let mut state = own.state();
            state.merge(&base.state_of(*group), &theirs.state_of(*group));
            let kept_until = own.kept_until.max(their.map_or(0, |it| it.kept_until));
            self.put(*group, HeldGroup::of(&any.name, &state, 0).map(|held| HeldGroup { kept_until, ..held }));
        }
    }
}

/// What a holder leaves its successor, so that no group's rate is passed.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct GroupStarts {
    /// Of each group whose gap was not over.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) last: BTreeMap<Digest, Millis>,
    /// A holder that lost the lease said nothing, and may have started any group until then.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) unseen_until: Millis,
}

/// What earlier holders have done, and are still doing.
pub(crate) struct GroupsElsewhere<'a> {
    pub(crate) starts: &'a GroupStarts,
    pub(crate) slots: GroupSlots,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct GroupSlots {
    pub(crate) known: BTreeMap<Digest, usize>,
    /// Any group may have these.
    pub(crate) unknown: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_holds_a_group_back_comes_out_of_the_item_as_it_went_in() {
        let pause = |kind, cause: &str| Some(Pause { kind, until: Some(9_000), cause: cause.to_owned() });
        let pace = Pace { per_second: 2.5, ceiling: Some(3.0), floor: Some(2.0), throttled_at: 900, ..Pace::default() };
        let throttled = BackPressure {
            pause: pause(PauseKind::Vendor, "the API has throttled it"),
            throttle_wait: Some(8_000),
            throttle_probes: 2,
            pace: Some(pace),
            ..BackPressure::default()
        };
        let broken = BackPressure {
            pause: pause(PauseKind::Breaker, "its circuit breaker is open after BadKey"),
            breaker_pause: Some(10_000),
            breaker_error: Some("BadKey".to_owned()),
            probes: 4,
            ..BackPressure::default()
        };
        let failing = BackPressure { failures: 3, ..BackPressure::default() };
        for state in [throttled, broken, failing] {
            let stored = serde_json::to_string(&HeldGroup::of(&"tenant".into(), &state, 1_000).unwrap()).unwrap();
            assert_eq!(serde_json::from_str::<HeldGroup>(&stored).unwrap().state(), state);
        }
    }
}
