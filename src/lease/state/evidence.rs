//! What an activity's failures have shown about errors that the worker doesn't know. `admission::evidence` has the rules.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::FORGOTTEN_AFTER;
use super::merge::{is_default, merge_entries, take_if_unchanged};
use crate::lease::clock::Millis;
use crate::lease::digest::Digest;

/// They take 11 bytes each in the item. Further inputs are not counted.
const MOST_INPUTS: usize = 5_000;
/// They take about 6 KB. More failures than these make a majority, unless they are many tenants'.
const MOST_WAITS: usize = 200;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Evidence {
    /// The latest errors, by name.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) errors: BTreeMap<String, JudgedError>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failed_inputs: FailedInputs,
    /// The errors of the latest calls, oldest first, with nothing for a call that did not fail. A small or slow backlog
    /// takes several invocations to make enough calls for a majority. It is empty while none of them has failed.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) latest_calls: Vec<Option<ErrorTag>>,
    /// Until when each of these inputs waits for a quota to come back. One whose wait is over stays, so that it waits once.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) waits: BTreeMap<Digest, Millis>,
    /// The first and the latest error of a state's own loop, since the last success.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) looping: Option<[Millis; 2]>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct JudgedError {
    pub(crate) failed_at: Millis,
    /// Without this, it is taken for a bad input.
    pub(crate) overload: Option<Overload>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Overload {
    pub(crate) sign: OverloadSign,
    /// When the latest sign came.
    pub(crate) at: Millis,
    /// How many retries have to fail before the worker changes its mind.
    pub(crate) doubts_left: u32,
    /// It rises with each retry that succeeds, and falls with each that fails.
    pub(crate) lead_of_recoveries: i32,
    /// Without this, the evidence is only enough to requeue.
    pub(crate) slows_down: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OverloadSign {
    MostCallsFail,
    RetriesSucceed,
}

/// Stands for an error's name, among the few that are remembered.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ErrorTag(u16);

/// An input that has failed, and not succeeded since.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct FailedInput {
    pub(crate) error: ErrorTag,
    pub(crate) failures: u8,
    /// It has failed while later calls succeeded.
    pub(crate) is_singled_out: bool,
}

/// By `Digest::short`. They can be many, so copies share them.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(from = "Packed", into = "Packed")]
pub(crate) struct FailedInputs {
    each: Arc<BTreeMap<u32, Entry>>,
    swept_at: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Entry {
    failed: FailedInput,
    /// It has not failed since the last sweep, so the next one forgets it.
    is_unseen: bool,
}

/// Each input is one number of 53 bits, which any JSON reader keeps exact. From the highest, they are 32 for the input,
/// 15 for the error, 4 for the failures, and one each for `is_singled_out` and `is_unseen`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Packed {
    #[serde(skip_serializing_if = "is_default")]
    each: Vec<u64>,
    #[serde(skip_serializing_if = "is_default")]
    swept_at: Millis,
}

impl OverloadSign {
    /// For the log and `status`.
    pub(crate) fn conclusion(self, error: &str) -> String {
        match self {
            Self::MostCallsFail => format!("most calls fail with {error}, so it is treated as overload"),
            Self::RetriesSucceed => {
                format!("inputs that fail with {error} succeed on a later try, so it is treated as overload")
            }
        }
    }
}

impl Overload {
    fn is_stale(self, now: Millis) -> bool {
        now >= self.at.saturating_add(FORGOTTEN_AFTER)
    }
}

impl ErrorTag {
    pub(crate) fn of(name: &str) -> Self {
        Self(Digest::of(name).short() as u16 >> 1)
    }
}

impl Evidence {
    pub(crate) fn error(&self, tag: ErrorTag) -> Option<&JudgedError> {
        self.errors.iter().find(|(name, _)| ErrorTag::of(name) == tag).map(|(_, error)| error)
    }

    pub(crate) fn overload_by(&self, tag: ErrorTag) -> Option<Overload> {
        self.error(tag)?.overload
    }

    /// The errors that are taken for overload, each in a sentence.
    #[cfg(feature = "main")]
    pub(crate) fn conclusions(&self, now: Millis) -> impl Iterator<Item = String> {
        let current = move |error: &JudgedError| error.overload.filter(|overload| !overload.is_stale(now));
        self.errors.iter().filter_map(move |(name, error)| Some(current(error)?.sign.conclusion(name)))
    }

    /// Says whether the input's wait begins now. It doesn't if the input has had one, or if too many are waiting.
    pub(crate) fn wait_once(&mut self, input: Digest, until: Millis, now: Millis) -> bool {
        if self.waits.contains_key(&input) {
            return false;
        }
        if self.waits.len() >= MOST_WAITS {
            self.waits.retain(|_, until| now < *until);
        }
        let has_room = self.waits.len() < MOST_WAITS;
        if has_room {
            self.waits.insert(input, until);
        }
        has_room
    }

    /// Forgets each error, conclusion and input that has had no news for an hour or two.
    pub(crate) fn forget_old(&mut self, now: Millis) {
        self.errors.retain(|_, error| now < error.failed_at.saturating_add(FORGOTTEN_AFTER));
        self.errors.values_mut().for_each(|error| _ = error.overload.take_if(|overload| overload.is_stale(now)));
        self.waits.retain(|_, until| now < until.saturating_add(FORGOTTEN_AFTER));
        if self.errors.is_empty() {
            self.latest_calls.clear();
        }
        let inputs = &mut self.failed_inputs;
        if !inputs.each.is_empty() && now >= inputs.swept_at.saturating_add(FORGOTTEN_AFTER) {
            inputs.swept_at = now;
            Arc::make_mut(&mut inputs.each).retain(|_, entry| !std::mem::replace(&mut entry.is_unseen, true));
        }
    }

    /// A successor that doesn't know of an overload would use up its tasks' retries.
    pub(crate) fn is_urgent(&self, stored: &Self) -> bool {
        let is_overload = |evidence: &Self, name| evidence.errors.get(name).is_some_and(|it| it.overload.is_some());
        self.errors.keys().any(|name| is_overload(self, name) && !is_overload(stored, name))
    }

    pub(crate) fn merge(&mut self, base: &Self, theirs: &Self) {
        merge_entries(&mut self.errors, &base.errors, &theirs.errors);
        merge_entries(&mut self.waits, &base.waits, &theirs.waits);
        take_if_unchanged(&mut self.latest_calls, &base.latest_calls, &theirs.latest_calls);
        take_if_unchanged(&mut self.looping, &base.looping, &theirs.looping);
        let [base, theirs] = [base, theirs].map(|it| &it.failed_inputs);
        if theirs != base {
            merge_entries(Arc::make_mut(&mut self.failed_inputs.each), &base.each, &theirs.each);
            self.failed_inputs.swept_at = theirs.swept_at.max(self.failed_inputs.swept_at);
        }
    }
}

impl FailedInputs {
    pub(crate) fn get(&self, input: Digest) -> Option<FailedInput> {
        self.each.get(&input.short()).map(|entry| entry.failed)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = FailedInput> {
        self.each.values().map(|entry| entry.failed)
    }

    pub(crate) fn insert(&mut self, input: Digest, failed: FailedInput) {
        if self.each.len() < MOST_INPUTS || self.get(input).is_some() {
            let failed = FailedInput { failures: failed.failures.min(15), ..failed };
            Arc::make_mut(&mut self.each).insert(input.short(), Entry { failed, is_unseen: false });
        }
    }

    pub(crate) fn update(&mut self, input: Digest, change: impl FnOnce(&mut FailedInput)) {
        if let Some(mut failed) = self.get(input) {
            change(&mut failed);
            self.insert(input, failed);
        }
    }

    pub(crate) fn remove(&mut self, input: Digest) -> Option<FailedInput> {
        let failed = self.get(input)?;
        Arc::make_mut(&mut self.each).remove(&input.short());
        Some(failed)
    }

    /// Forgets half of them, and says whether there were any.
    pub(super) fn shrink(&mut self) -> bool {
        let before = self.each.len();
        self.each = Arc::new(self.each.iter().take(before / 2).map(|(input, entry)| (*input, *entry)).collect());
        before > 0
    }
}

impl From<FailedInputs> for Packed {
    fn from(inputs: FailedInputs) -> Self {
        let pack = |(input, Entry { failed, is_unseen }): (&u32, &Entry)| {
            let flags = u64::from(failed.is_singled_out) << 1 | u64::from(*is_unseen);
            u64::from(*input) << 21 | u64::from(failed.error.0) << 6 | u64::from(failed.failures) << 2 | flags
        };
        Self { each: inputs.each.iter().map(pack).collect(), swept_at: inputs.swept_at }
    }
}

impl From<Packed> for FailedInputs {
    fn from(packed: Packed) -> Self {
        let unpack = |bits: u64| {
            let (error, failures) = (ErrorTag((bits >> 6 & 0x7fff) as u16), (bits >> 2 & 0xf) as u8);
            let failed = FailedInput { error, failures, is_singled_out: bits & 2 != 0 };
            ((bits >> 21) as u32, Entry { failed, is_unseen: bits & 1 != 0 })
        };
        Self { each: Arc::new(packed.each.into_iter().map(unpack).collect()), swept_at: packed.swept_at }
    }
}
