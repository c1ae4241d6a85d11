//! A worker's claim in the item, and the terms on which it makes one: how long it lasts, and what it covers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::clock::Millis;
use super::digest::Digest;

/// How far two machines' clocks may be apart. A claim lasts this much longer than the work that it covers.
pub(crate) const CLOCK_MARGIN: Millis = 2_000;
pub(super) const RENEWAL_INTERVAL: Millis = 20_000;
/// A renewal gives the right to poll for this long. That is room for a whole poll after two renewals
/// have failed, and lets a dead holder's right lapse within two minutes.
const RIGHT_TO_POLL: Millis = 110_000;
/// A scheduled invocation stands by if the lease will be free this soon. With one a minute, one always does.
pub(crate) const STANDBY_WINDOW: Millis = 65_000;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Claim {
    pub(crate) owner: String,
    /// All of its owner's work has ended by then.
    pub(crate) expires: Millis,
    /// Of a holder in Lambda: it opens no poll after this. Of a finishing worker: its right to poll lapsed then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_poll: Option<Millis>,
    /// Of a finishing worker: its unfinished tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) slots: Option<usize>,
    /// How many of those each group has, if it has said so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) groups: Option<BTreeMap<Digest, usize>>,
    /// During a crash watch: the inputs that its owner may be running.
    #[serde(rename = "in_hand", default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) running_inputs: BTreeSet<Digest>,
}

/// What a holder renews.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Renewal {
    pub(crate) owner: String,
    /// All its polls have ended by then, and another worker may take the lease.
    pub(crate) lapses: Millis,
    /// The most tasks that it may hold.
    pub(crate) slots: usize,
}

impl Claim {
    /// Of a finishing worker: whether it lost the lease by not renewing, so that it is probably dead.
    pub(crate) fn has_lapsed(&self) -> bool {
        self.last_poll.is_some()
    }
}

#[derive(Clone)]
pub(crate) struct Terms {
    /// No other invocation or process has the same.
    pub(crate) owner: String,
    pub(crate) tenure: Tenure,
    /// The most tasks that it holds at once.
    pub(crate) slots: usize,
    /// Between two starts, under a rate limit.
    pub(crate) start_interval: Millis,
    /// What a task needs from the moment that it is received, up to the end of its report.
    pub(crate) after_receipt: Millis,
    /// What its claims list during a crash watch.
    pub(crate) running_inputs: BTreeSet<Digest>,
}

#[derive(Clone, Copy)]
pub(crate) enum Tenure {
    Invocation { last_poll: Millis, deadline: Millis, is_wake_up: bool },
    LongRunning,
}

impl Terms {
    /// Nothing of an invocation outlasts its deadline, so no claim needs to.
    pub(super) fn or_deadline(&self, moment: Millis) -> Millis {
        match self.tenure {
            Tenure::Invocation { deadline, .. } => moment.min(deadline),
            Tenure::LongRunning => moment,
        }
    }

    /// A claim that covers every task which can arrive under the renewal at `renewed`.
    fn claim(&self, renewed: Millis) -> Claim {
        let expires = self.or_deadline(renewed + RIGHT_TO_POLL + self.after_receipt) + CLOCK_MARGIN;
        Claim {
            owner: self.owner.clone(),
            expires,
            last_poll: None,
            slots: None,
            groups: None,
            running_inputs: self.running_inputs.clone(),
        }
    }

    pub(super) fn as_holder(&self, renewed: Millis) -> (Claim, Renewal) {
        let last_poll = match self.tenure {
            Tenure::Invocation { last_poll, .. } => Some(last_poll),
            Tenure::LongRunning => None,
        };
        let lapses = self.or_deadline(renewed + RIGHT_TO_POLL) + CLOCK_MARGIN;
        (Claim { last_poll, ..self.claim(renewed) }, Renewal { owner: self.owner.clone(), lapses, slots: self.slots })
    }

    pub(super) fn as_finishing(&self, renewed: Millis, slots: usize, groups: Option<BTreeMap<Digest, usize>>) -> Claim {
        Claim { slots: Some(slots), groups, ..self.claim(renewed) }
    }

    pub(super) fn owns(&self, claim: &Claim) -> bool {
        claim.owner == self.owner
    }
}
