//! Which of an activity's groups are stored, and for how long. A group that nothing holds back is not stored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::breaker::CallSeq;
use super::pause::Pause;
use super::scope::ScopeState;
use crate::lease::clock::Millis;
use crate::lease::digest::Digest;
#[cfg(feature = "stand-in")]
use crate::lease::digest::GroupKey;

/// The groups whose whole state is stored. They take up to 200 bytes each, of an item that may have 400 KB.
pub(crate) const MOST_GROUPS: usize = 1_000;
/// The further groups of which it is stored only that they are failing. They take 11 bytes each.
const MOST_MORE_FAILING: usize = 5_000;
/// What a group's calls have taught is kept this long after the last of them. A requeued task is back much sooner.
const KEPT_FOR: Millis = 3_600_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StoredGroups {
    pub(crate) each: BTreeMap<Digest, StoredGroup>,
    /// Failing groups that `each` has no room for, by `Digest::short`. If they came back as news, they would look like
    /// an outage of the whole API.
    pub(crate) more_failing: BTreeSet<u32>,
    /// The last few groups whose calls have succeeded, in the same form. They make the best probes.
    pub(crate) sound: VecDeque<u32>,
    /// When each of the last few groups met a throttle that no limit of its own explains, oldest first.
    pub(crate) unexplained_throttles: Vec<(Digest, Millis)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StoredGroup {
    pub(crate) name: Arc<str>,
    /// After this it says nothing.
    pub(crate) kept_until: Millis,
    pub(crate) failing: Option<Failing>,
    pub(crate) state: ScopeState,
}

/// The first and the latest of a group's calls that have failed or been throttled since its last success.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Failing {
    pub(crate) since: CallSeq,
    pub(crate) latest: CallSeq,
}

impl StoredGroup {
    /// Until when a group has to be stored, if its state was last changed `now`.
    pub(crate) fn needed_until(state: &ScopeState, is_failing: bool, now: Millis) -> Millis {
        let ScopeState { operator, backoff, .. } = state;
        let [pause_end, operators_pause_end] = [&backoff.pause, &operator.pause].map(|it| it.as_ref().map(Pause::end));
        let has_learned = is_failing || backoff.cause().is_some() || state.has_learned_limit();
        let for_learning = has_learned.then(|| pause_end.unwrap_or(now).max(now).saturating_add(KEPT_FOR));
        // Every worker that was running at a `resume` has seen it by then, or has ended.
        let for_resume = Some(operator.resumed_at + KEPT_FOR);
        let ends = [pause_end, operators_pause_end, operator.overrides.last_end(now), for_learning, for_resume];
        ends.into_iter().flatten().max().unwrap_or_default()
    }

    /// Whether it gets less than the other groups do.
    #[cfg(feature = "main")]
    pub(crate) fn is_held_back(&self, now: Millis) -> bool {
        self.is_stopped(now) || self.state.has_learned_limit() || self.has_operators_orders(now)
    }

    fn is_stopped(&self, now: Millis) -> bool {
        self.state.is_breaker_open() || self.state.pause_at(now).is_some()
    }

    fn has_operators_orders(&self, now: Millis) -> bool {
        let operator = &self.state.operator;
        operator.has_pause_at(now) || operator.overrides.last_end(now).is_some()
    }
}

impl StoredGroups {
    /// Forgets the groups that matter least, until at most this many are left. Their next calls teach the same again.
    /// What an operator has set is never forgotten.
    pub(crate) fn keep_at_most(&mut self, most: usize, now: Millis) {
        if self.each.len() <= most {
            return;
        }
        let learned = self.each.iter().filter(|(_, group)| !group.has_operators_orders(now));
        let mut ranked = Vec::from_iter(learned.map(|(digest, it)| (it.is_stopped(now), it.kept_until, *digest)));
        ranked.sort_unstable();
        ranked.truncate(self.each.len() - most);
        for (_, _, digest) in ranked {
            let was_failing = self.each.remove(&digest).is_some_and(|group| group.failing.is_some());
            if was_failing && self.more_failing.len() < MOST_MORE_FAILING {
                self.more_failing.insert(digest.short());
            }
        }
    }

    /// Forgets a twentieth. Says whether there was any to forget.
    pub(super) fn shrink(&mut self) -> bool {
        let groups_before = self.each.len();
        // No clock is at hand here, and at time 0 every pause and every order counts as still in force.
        self.keep_at_most(groups_before - groups_before.div_ceil(20), 0);
        self.each.len() < groups_before || !std::mem::take(&mut self.more_failing).is_empty()
    }

    #[cfg(feature = "main")]
    pub(crate) fn has_room_for(&self, group: Digest, now: Millis) -> bool {
        let orders = self.each.values().filter(|group| group.has_operators_orders(now)).count();
        orders < MOST_GROUPS || self.each.contains_key(&group)
    }

    #[cfg(feature = "stand-in")]
    pub(super) fn edit<T>(&mut self, key: &GroupKey, now: Millis, edit: impl FnOnce(&mut ScopeState) -> T) -> T {
        let mut group = self.each.remove(&key.digest).unwrap_or_default();
        let before = group.state.clone();
        let result = edit(&mut group.state);
        if group.state.was_resumed_since(&before) {
            group.failing = None;
            self.more_failing.remove(&key.digest.short());
        }
        group.name.clone_from(&key.name);
        group.kept_until = StoredGroup::needed_until(&group.state, group.failing.is_some(), now);
        if group.kept_until > now {
            self.keep_at_most(MOST_GROUPS - 1, now);
            self.each.insert(key.digest, group);
        }
        result
    }

    /// Keeps only the limits that an operator has set.
    #[cfg(feature = "stand-in")]
    pub(super) fn resume_all(&mut self, now: Millis) {
        self.more_failing.clear();
        self.unexplained_throttles.clear();
        self.each.retain(|_, group| {
            group.failing = None;
            group.state.forget_calls();
            group.state.operator.pause = None;
            group.kept_until = StoredGroup::needed_until(&group.state, false, now);
            group.kept_until > now
        });
    }
}
