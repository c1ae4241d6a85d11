//! On what terms a worker takes the lease: how long its claims last, and what they cover.

use std::collections::{BTreeMap, BTreeSet};

use super::item::{Claim, Renewal};
use super::{Digest, Millis};

/// How far two machines' clocks may be apart. A claim lasts this much longer than the work that it covers.
pub(crate) const CLOCK_MARGIN: Millis = 2_000;
pub(super) const RENEWAL_INTERVAL: Millis = 20_000;
/// A renewal gives the right to poll for this long. That is room for a whole poll after two renewals
/// have failed, and lets a dead holder's right lapse within two minutes.
const RIGHT_TO_POLL: Millis = 110_000;

#[derive(Clone)]
pub(crate) struct Terms {
    /// No other invocation or process has the same.
    pub(crate) owner: String,
    pub(crate) tenure: Tenure,
    /// The most tasks that it has in hand at once.
    pub(crate) slots: usize,
    /// Between two starts, under a rate limit.
    pub(crate) start_interval: Millis,
    /// What a task needs from the moment that it is received, up to the end of its report.
    pub(crate) after_receipt: Millis,
    /// What its claims list during a watch for crashes.
    pub(crate) in_hand: BTreeSet<Digest>,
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
            in_hand: self.in_hand.clone(),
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
