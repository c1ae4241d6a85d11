//! Step 1: whether a poll may open, and what becomes of the task that it brings.
//!
//! A poll can't be taken back. So it opens only if its task is sure of a slot and a start, or can be requeued.

use std::time::Duration;

use tokio::time::Instant;

use super::blocked::{Blocked, Reason, Refusal};
use super::core::{Core, QueueId, TaskId};
use super::lanes::{Stage, Task};
use super::limiter::{Ahead, Demand, check_all};
use super::slots::WAIT_AFTER_LAST_POLL;
use crate::lease::{Digest, GroupKey, Now};
use crate::model::{MAX_CALLS_IN_FLIGHT, before};

/// While the activity's next start is further away, nothing is claimed for it. A task waits for a minute at most.
const CLAIM_BEFORE_START: Duration = Duration::from_secs(45);

impl Core {
    /// The checks that also end the polls which are open already.
    pub(crate) fn check_listening(&self, id: QueueId, now: Now) -> Result<(), Blocked> {
        check_all(self.limiters(id, None), Demand::Listen, now)?;
        self.check_no_suspect_is_alone(id, now.instant)
    }

    /// Whether one more poll may open. If its task is to have a slot at once, this returns the slots that are taken.
    pub(crate) fn check_poll(&self, id: QueueId, now: Now) -> Result<Option<usize>, Blocked> {
        self.check_listening(id, now)?;
        let queue = self.queue(id);
        if !queue.budget.allows_poll(now.instant) {
            return Err(Blocked::by(Reason::Budget));
        }
        if queue.received + queue.polls as u64 >= queue.max_tasks {
            return Err(Blocked::by(Reason::MaxTasks));
        }
        if queue.polls > 0 && queue.expects_a_suspect() {
            return Err(Blocked::by(Reason::Crash));
        }
        if queue.claims_ahead {
            return self.check_claim_ahead(id, now).map(|()| None);
        }
        let ahead = self.ahead(id, queue.awaiting_slots());
        self.check_slot(id, ahead, now)?;
        if queue.waits_for_every_group() {
            self.check_slot_in_every_group(id, now).map_err(|it| Blocked { reason: Reason::Group, ..it })?;
        }
        Ok(Some(ahead.slots))
    }

    /// Nobody knows a task's group before it has come. So any group must be able to take it, and those of the polls
    /// that are open already.
    fn check_slot_in_every_group(&self, id: QueueId, now: Now) -> Result<(), Blocked> {
        let queue = self.queue(id);
        if queue.groups.has_too_many_starts() {
            return Err(Blocked::until(Reason::Rate, queue.groups.next_sweep()));
        }
        queue.groups.limiters().try_for_each(|(lane, limiter)| {
            let counts = queue.lanes.counts_of(lane);
            let tasks = queue.polls + counts.unstarted;
            let calls = (tasks / queue.spec.tasks_per_call()) as u32;
            limiter.check(
                Demand::Slot(Ahead { slots: queue.polls + counts.with_slot, tasks, calls, ..Ahead::default() }),
                now,
            )
        })
    }

    /// Whether it is worth taking one more task that will have to wait for a slot.
    fn check_claim_ahead(&self, id: QueueId, now: Now) -> Result<(), Blocked> {
        let queue = self.queue(id);
        let total = queue.lanes.total();
        if self.is_backing_off(id) {
            // Probes are few, so tasks are taken only while the round has room. More polls open only in a search.
            let polls = if total.queued == 0 { queue.polls } else { 0 };
            self.check_slot(id, self.ahead(id, polls), now)?;
        }
        queue.limiter.check_open_jobs(now)?;
        // These tasks are about to be open jobs too, so no slot of theirs will come free soon.
        let slots_of_jobs = queue.limiter.open_jobs.len() + total.with_slot;
        if queue.spec.job_machine.is_some() && slots_of_jobs >= queue.limiter.slots() {
            return Err(Blocked::by(Reason::Concurrency));
        }
        if let Err(blocked @ Blocked { until: Some(start), .. }) = self.check_slot(id, Ahead::default(), now) {
            if queue.budget.last_poll().is_some_and(|last| last + WAIT_AFTER_LAST_POLL < start) {
                return Err(blocked);
            }
            Blocked::before(blocked.reason, before(start, CLAIM_BEFORE_START), now.instant)?;
        }
        // Those that were refused are still being reported.
        if queue.awaiting_slots() >= self.room_to_queue().tasks + MAX_CALLS_IN_FLIGHT {
            return Err(Blocked::by(Reason::Concurrency));
        }
        if self.has_enough_lanes(id, now.instant) && !self.wants_fuller_batches(id) {
            match self.next_grant(id, now) {
                Ok(Some(_)) => return Err(Blocked::by(Reason::NoRoom)),
                // Each lane waits for its own group, so another group could use the slots.
                Ok(None) => {}
                Err(blocked) => return Err(Blocked::by(blocked.reason)),
            }
        }
        Blocked::before(Reason::Rate, queue.claim_quota.next_claim, now.instant)
    }

    /// Call it once `check_poll` has allowed one.
    pub(super) fn open_poll(&mut self, id: QueueId, now: Instant) {
        self.queue_mut(id).polls += 1;
        if self.queue(id).claims_ahead {
            let sharing = self.queues.iter().filter(|it| it.claims_ahead && it.claim_quota.is_in_use(now)).count();
            self.queue_mut(id).claim_quota.record_claim(sharing, now);
        }
    }

    pub(super) fn close_poll(&mut self, id: QueueId) {
        self.queue_mut(id).polls -= 1;
    }

    /// A poll has brought a task, which joins its lane. Also says why its handler is not to be called, if that is so.
    pub(super) fn receive(
        &mut self,
        id: QueueId,
        input: Digest,
        group: Option<&GroupKey>,
        bytes: usize,
        now: Now,
    ) -> (TaskId, Option<Refusal>) {
        self.close_poll(id);
        let refusal = self.refusal_on_arrival(id, input, now);
        let queue = self.queue_mut(id);
        queue.received += 1;
        if queue.received == queue.max_tasks {
            queue.reached_max_tasks = Some(now.instant);
        }
        if queue.lanes.total().queued == 0 {
            queue.search_began = now.instant;
        }
        queue.last_arrival = now.instant;
        let is_suspect = queue.receive_input(input, refusal.is_none(), now.instant);
        group.inspect(|key| queue.groups.receive(key, now));

        let (number, lane, has_slot) = (queue.received, group.map(|key| key.digest), queue.reserves_slots());
        let stage = match refusal {
            _ if has_slot => Stage::Preparing,
            Some(refusal) => Stage::Refused(refusal),
            None => Stage::Queued { since: now.instant },
        };
        let health = lane.map(|digest| queue.groups.health(digest)).unwrap_or_default();
        let task = Task { stage, bytes, input, lane, has_slot, is_suspect, is_listed: false, call: None, notify: None };
        queue.lanes.add(number, task, health);
        if matches!(stage, Stage::Queued { .. }) {
            self.make_room(id, lane, now);
        }

        let task = TaskId { queue: id, number, input, lane, is_suspect };
        self.debug_check(task);
        match self.queue(id).lanes.stage(number) {
            Stage::Refused(refusal) => (task, Some(refusal)),
            _ => (task, refusal),
        }
    }

    /// A task that can be requeued is not kept for what would take long.
    fn refusal_on_arrival(&self, id: QueueId, input: Digest, now: Now) -> Option<Refusal> {
        let queue = self.queue(id);
        if !queue.requeues {
            None
        } else if self.pause_end(id, None, now).is_some() {
            Some(Refusal::Paused)
        } else if queue.is_input_waiting(input, now) {
            Some(Refusal::InputWaits)
        } else if queue.inputs.suspects.contains(&input) && self.holds_a_suspect() {
            Some(Refusal::SuspectRunsAlone)
        } else {
            None
        }
    }
}
