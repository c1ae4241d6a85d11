//! The inputs that the API has throttled, by their digests. `admission::inputs` has the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::merge::{is_default, merge_entries};
use crate::lease::clock::Millis;
use crate::lease::digest::Digest;

/// These can be large and seldom change, so copies share them.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct ThrottledInputs {
    #[serde(rename = "throttled_inputs")]
    pub(crate) each: Arc<BTreeMap<Digest, ThrottledInput>>,
    /// Of those that `each` has no room for, only that they were throttled, by their `Digest::short`.
    #[serde(rename = "more_inputs")]
    pub(crate) more: Arc<BTreeSet<u32>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct ThrottledInput {
    /// When it was last throttled, and how long it waits from then.
    pub(crate) at: Millis,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) wait: Millis,
    /// The throttles after its first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) repeats: u32,
    #[serde(rename = "excuse", default, skip_serializing_if = "is_default")]
    pub(crate) other_cause: Option<Cause>,
}

/// What may have caused a throttle, if not its input.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) enum Cause {
    /// The API was throttling other inputs too.
    #[serde(rename = "crowd")]
    Widespread,
    /// Many executions have this input, and the API has accepted it for one of them.
    #[serde(rename = "shared")]
    CommonInput,
}

impl ThrottledInput {
    pub(crate) fn until(&self) -> Millis {
        self.at.saturating_add(self.wait)
    }
}

impl ThrottledInputs {
    pub(crate) fn edit(&mut self) -> &mut BTreeMap<Digest, ThrottledInput> {
        Arc::make_mut(&mut self.each)
    }

    /// Those that were throttled again, or whose wait is not over.
    #[cfg(feature = "main")]
    pub(crate) fn set_aside(&self, now: Millis) -> usize {
        let blamed = self.each.values().filter(|input| input.other_cause != Some(Cause::CommonInput));
        blamed.filter(|input| input.repeats > 0 || input.until() > now).count()
    }

    /// Lets each be called once more. It stays known, so that it can't pause the queue again.
    pub(crate) fn end_waits(&mut self, now: Millis) {
        for input in self.edit().values_mut().filter(|input| input.until() > now) {
            // An input is forgotten some time after its wait has ended, so that end must not move into the past.
            *input = ThrottledInput { at: now, wait: 0, ..*input };
        }
    }

    /// Forgets half of the inputs that have no details, or else a twentieth of the rest. Says whether there were any.
    pub(super) fn shrink(&mut self) -> bool {
        if !self.more.is_empty() {
            self.more = Arc::new(self.more.iter().copied().take(self.more.len() / 2).collect());
            return true;
        }
        let surplus = self.each.len().div_ceil(20);
        self.each = Arc::new(self.each.iter().skip(surplus).map(|(digest, input)| (*digest, *input)).collect());
        surplus > 0
    }

    /// Takes what others have changed since `base`, input by input.
    pub(crate) fn merge(&mut self, base: &Self, theirs: &Self) {
        if theirs == base {
            return;
        }
        if theirs.more != base.more {
            let more = Arc::make_mut(&mut self.more);
            more.retain(|it| theirs.more.contains(it) || !base.more.contains(it));
            more.extend(theirs.more.difference(&base.more));
        }
        merge_entries(self.edit(), &base.each, &theirs.each);
    }
}
