//! Which inputs may have killed a worker. This is stored data. `admission::isolation` has the rules.
//!
//! A worker that dies can't say which inputs it was running, and writing that down before every start would slow them all.
//! So a death begins a watch, and only during a watch is it written down. A further death makes those inputs suspects.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::claim::Claim;
use super::clock::Millis;
use super::digest::Digest;

/// The dead worker's tasks come back behind the whole backlog.
const WATCH: Millis = 6 * 3_600_000;
/// For the suspects, and for the inputs that one worker lists. It keeps the item small.
pub(crate) const MOST_WATCHED: usize = 1_000;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Crashes {
    pub(crate) watch_until: Millis,
    pub(crate) suspects: BTreeSet<Digest>,
}

impl Crashes {
    /// The owner of this claim has not said that its tasks have ended, and now never will.
    pub(super) fn note(&mut self, claim: &Claim, now: Millis) {
        self.watch_until = now + WATCH;
        if self.suspects.len() + claim.running_inputs.len() > MOST_WATCHED {
            self.suspects.clear();
        }
        self.suspects.extend(&claim.running_inputs);
    }

    pub(super) fn forget(&mut self, cleared: &BTreeSet<Digest>, now: Millis) {
        if self.watch_until <= now {
            *self = Self::default();
        }
        cleared.iter().for_each(|digest| _ = self.suspects.remove(digest));
    }
}
