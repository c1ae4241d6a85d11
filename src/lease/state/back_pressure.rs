//! All the state in one item: that of its own scope, and that of the narrower ones inside it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::evidence::Evidence;
use super::group_format;
use super::groups::StoredGroups;
use super::inputs::ThrottledInputs;
use super::scope::ScopeState;
#[cfg(feature = "stand-in")]
use crate::lease::{clock::Millis, digest::GroupKey};

/// Why an activity or a named limit lets less through than its settings say.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct BackPressure {
    #[serde(flatten)]
    pub(crate) scope: ScopeState,
    /// Only an activity has these three.
    #[serde(flatten)]
    pub(crate) inputs: ThrottledInputs,
    pub(crate) evidence: Evidence,
    #[serde(flatten, with = "group_format")]
    pub(crate) groups: StoredGroups,
    /// Only a named limit has this: how far each activity is ahead of its share, by name.
    pub(crate) leads: BTreeMap<String, f64>,
}

impl BackPressure {
    /// Forgets a part of what a worker can learn again, to make the item smaller. Says whether there was any.
    pub(crate) fn shrink(&mut self) -> bool {
        let had_inputs = self.inputs.shrink() | self.evidence.failed_inputs.shrink();
        self.groups.shrink() || had_inputs
    }
}

/// An operator's commands.
#[cfg(feature = "stand-in")]
impl BackPressure {
    /// Changes the state of one group, or else that of the item's own scope.
    pub(crate) fn edit<T>(&mut self, group: Option<&str>, now: Millis, edit: impl FnOnce(&mut ScopeState) -> T) -> T {
        match group {
            Some(value) => self.groups.edit(&GroupKey::of(value), now, edit),
            None => edit(&mut self.scope),
        }
    }

    /// Resumes one group, or else the item's own scope with all its groups.
    pub(crate) fn resume(&mut self, group: Option<&str>, now: Millis) {
        self.edit(group, now, |state| state.resume(now));
        if group.is_none() {
            self.groups.resume_all(now);
            self.evidence.errors.clear();
        }
        // Nobody knows an input's group, and the input that paused this group must not go on waiting.
        self.inputs.end_waits(now);
    }
}
