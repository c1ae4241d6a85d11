//! Who goes next, among those that share a limit: the lanes of an activity, or the activities of a named limit.
//!
//! Each has a *lead*, which says how far it is ahead of its share, and the one with the smallest lead goes next. Its
//! call then puts it ahead by the call's cost over its weight. All leads count from that of the one that went last, and
//! none falls below zero, so idleness saves nothing up. This is start-time fair queueing.

use std::collections::BTreeMap;

/// So that calls which cost nothing still take turns.
const LEAST_COST: f64 = 0.001;

#[derive(Default)]
pub(super) struct FairShare<K> {
    pub(super) leads: BTreeMap<K, f64>,
}

impl<K: Clone + Ord> FairShare<K> {
    pub(super) fn lead(&self, member: &K) -> f64 {
        self.leads.get(member).copied().unwrap_or(0.0)
    }

    /// The member goes now, so all leads count from its own.
    pub(super) fn serve(&mut self, member: &K) {
        let Some(own_lead) = self.leads.remove(member) else { return };
        self.leads.retain(|_, lead| {
            *lead -= own_lead;
            *lead > 0.0
        });
    }

    /// Puts the member ahead by one call of this cost.
    pub(super) fn charge(&mut self, member: &K, cost: f64, weight: f64) {
        self.leads.insert(member.clone(), cost.max(LEAST_COST) / weight);
    }
}
