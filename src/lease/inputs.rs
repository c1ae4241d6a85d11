//! The inputs that the vendor has throttled, by their digests. This is stored data. `admission::inputs` has the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Millis;
use super::pace::is_default;
use crate::model::sha256;

/// The first 16 digits of an input's SHA-256. The input itself is never stored or logged.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Digest([u8; 8]);

/// Every turn of a drain copies and compares its state, so these are shared until they change.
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
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) excuse: Option<Excuse>,
}

/// Why a throttle may not be its input's fault.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Excuse {
    /// The vendor was throttling other inputs too.
    Crowd,
    /// The vendor has also taken this input, which many executions have.
    Shared,
}

impl Digest {
    pub(crate) fn of(input: &str) -> Self {
        Self(*sha256(input).first_chunk().expect("a hash should be longer than a digest"))
    }

    pub(crate) fn short(self) -> u32 {
        u64::from_be_bytes(self.0) as u32
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::FromHex::from_hex(text).map(Self)
    }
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
        let blamed = self.each.values().filter(|input| input.excuse != Some(Excuse::Shared));
        blamed.filter(|input| input.repeats > 0 || input.until() > now).count()
    }

    /// Lets each be called once more. It stays known, so that it can't pause the queue again.
    #[cfg(feature = "stand-in")]
    pub(crate) fn end_waits(&mut self, now: Millis) {
        for input in self.edit().values_mut().filter(|input| input.until() > now) {
            // An input is forgotten some time after its wait has ended, so that end must not move into the past.
            *input = ThrottledInput { at: now, wait: 0, ..*input };
        }
    }

    /// Takes over what others have changed since `base`, input by input.
    pub(super) fn merge(&mut self, base: &Self, theirs: &Self) {
        if theirs == base {
            return;
        }
        if theirs.more != base.more {
            let more = Arc::make_mut(&mut self.more);
            more.retain(|it| theirs.more.contains(it) || !base.more.contains(it));
            more.extend(theirs.more.difference(&base.more));
        }
        for digest in base.each.keys().chain(theirs.each.keys()) {
            let (known, their) = (base.each.get(digest), theirs.each.get(digest));
            if their != known && self.each.get(digest) == known {
                match their {
                    Some(input) => self.edit().insert(*digest, *input),
                    None => self.edit().remove(digest),
                };
            }
        }
    }
}
