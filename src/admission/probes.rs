//! Which groups get the starts while those are scarce, above all in a round of probes.
//!
//! A broken tenant is a useless probe, and hundreds of them may be at the head of the queue. So the worker *searches*:
//! for a bounded time it goes on taking tasks, and requeues those that it passes. A sound group is tried as soon as it
//! is found. Of the groups that nothing is known of, a sample is tried, spread over the whole search. A failing group is
//! tried only afterwards.

use std::time::Duration;

use tokio::time::Instant;

use super::core::{Core, QueueId};
use super::lanes::Health;
use crate::lease::{LONGEST_PAUSE, LONGEST_ROUND, Now};

/// At 90 claims a second, a search passes 1,800 tasks. In a long outage it passes 270, which is about as many as a round
/// of probes requeues anyway.
const LONGEST_SEARCH: Duration = Duration::from_secs(20);
const SEARCH_IN_A_LONG_OUTAGE: Duration = Duration::from_secs(3);
/// A search that gets no further task for this long has seen the whole queue.
const END_OF_SEARCH: Duration = Duration::from_secs(1);
/// A round of probes that gets no further task for this long has tried all that there are.
const DRY_QUEUE: Duration = Duration::from_secs(2);

impl Core {
    /// Until when a search keeps a lane of this health from getting a slot, if it does.
    pub(super) fn searches_past_until(&self, id: QueueId, health: Health) -> Option<Instant> {
        match health {
            Health::Sound => None,
            Health::Unknown => {
                let in_backoff = self.limiters(id, None).find(|limiter| limiter.is_backing_off())?;
                let spacing = self.search_time(id) / in_backoff.state.backoff.round_size() as u32;
                let queue = self.queue(id);
                // A start that is wasted costs a whole gap, so the search may take that long to find a sound group.
                let first_sample = queue.search_began + self.gap(id);
                let next_sample = queue.claim_quota.latest_call().map_or(first_sample, |call| call + spacing);
                Some(self.end_of_search(id)?.min(next_sample))
            }
            Health::Failing { .. } => self.end_of_search(id),
        }
    }

    fn end_of_search(&self, id: QueueId) -> Option<Instant> {
        let queue = self.queue(id);
        let are_starts_scarce = self.is_backing_off(id) || self.gap(id) >= DRY_QUEUE;
        if !are_starts_scarce || !queue.claims_ahead {
            return None;
        }
        let last_news = queue.last_arrival.max(queue.search_began);
        let end = (queue.search_began + self.search_time(id)).min(last_news + END_OF_SEARCH);
        Some(queue.budget.last_poll().map_or(end, |last_poll| end.min(last_poll)))
    }

    fn search_time(&self, id: QueueId) -> Duration {
        let is_long_outage = self.limiters(id, None).any(|limiter| {
            let backoff = &limiter.state.backoff;
            backoff.cause().and_then(|cause| backoff.pause_length(cause)) >= Some(LONGEST_PAUSE)
        });
        let time = if is_long_outage { SEARCH_IN_A_LONG_OUTAGE } else { LONGEST_SEARCH };
        time.min(self.queue(id).patience / 2)
    }

    /// Ends the activity's round of probes if that has failed. Otherwise it says when to ask again.
    pub(crate) fn end_failed_round(&mut self, id: QueueId, is_claiming: bool, now: Now) -> Option<Instant> {
        if !self.is_backing_off(id) {
            return None;
        }
        // Tasks stay queued through a short pause, and the next round is to search past them too.
        if let Some(end) = self.pause_end(id, None, now) {
            self.queue_mut(id).search_began = end;
        }
        let queue = self.queue(id);
        let total = queue.lanes.total();
        let time_for_next_probe = if total.unstarted > 0 {
            LONGEST_ROUND
        } else if !is_claiming || queue.is_spent(now) {
            Duration::ZERO
        } else if total.queued > 0 {
            DRY_QUEUE + self.gap(id) + self.search_time(id)
        } else {
            DRY_QUEUE + self.gap(id)
        };
        // The round is the holder's. A worker that waits for the lease has only a copy of it.
        let held = self.limiters_mut(id, None).filter(|limiter| limiter.standing.is_held_at(now.wall));
        held.filter_map(|limiter| limiter.end_round(time_for_next_probe, now)).min()
    }
}
