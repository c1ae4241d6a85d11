//! Step 2: which lane gets the next slot, and which queued tasks are requeued because theirs would come too late.
//!
//! If the worker dies, each task that it holds times out and spends a retry. So it holds only what can start within
//! about a minute, by every limit.

use std::cmp::Reverse;
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::{Blocked, Reason, Refusal};
use super::claim_quota::FEW_LANES;
use super::core::{Core, QueueId};
use super::lanes::{Health, Lane, LaneId, Stage};
use super::limiter::{Ahead, Capacity, Demand, Limiter, check_all};
use super::starts::{GROUP_LEAD, PATIENCE_FOR_A_PAUSE};
use crate::lease::{Now, Standing};
use crate::model::MAX_PAYLOAD_BYTES;

/// The queued tasks of all a worker's activities together. Their heartbeats, and their requeues all at once, stay
/// within a third of the smallest quotas. Their inputs fit in a function of 128 MB.
const ROOM_TO_QUEUE: Room = Room { tasks: 500, bytes: 8 << 20 };
/// The next invocation needs the lease, so after the last poll a task waits no longer than this.
pub(super) const WAIT_AFTER_LAST_POLL: Duration = Duration::from_secs(5);
/// To fill batches, this many tasks may be requeued for each call. More would fill them further, at a higher cost.
const REQUEUES_TO_FILL_A_BATCH: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) tasks: usize,
    bytes: usize,
}

/// The slots for one lane's next call.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    lane: LaneId,
    tasks: usize,
    slots_taken: usize,
}

impl Grant {
    /// The activity's slots that are taken already.
    pub(crate) fn slots_taken(self) -> usize {
        self.slots_taken
    }
}

/// Granting slots.
impl Core {
    /// What comes before one more task, if this many others get their slots first.
    pub(super) fn ahead(&self, id: QueueId, others: usize) -> Ahead {
        let queue = self.queue(id);
        let (lanes, total) = (&queue.lanes, queue.lanes.total());
        let shares = total.unstarted_shares + others * lanes.share_of_call(MAX_PAYLOAD_BYTES);
        let tasks = others + total.unstarted;
        let mut calls = (shares / lanes.whole_call()).max(tasks / self.largest_call(id, None));
        // No two groups share a batch.
        if let (Some(_), Some(batch)) = (&queue.spec.groups, queue.spec.batch) {
            calls = calls.max(lanes.all().map(|(_, lane)| lane.counts.unstarted.div_ceil(batch.size)).sum());
        }
        let units = if calls == 0 { 0.0 } else { tasks as f64 * queue.limiter.state.units.mean().unwrap_or(0.0) };
        Ahead { slots: others + total.with_slot, tasks, calls: calls as u32, units, lead: None }
    }

    /// Whether the activity and its named limit have a slot for one more task.
    pub(super) fn check_slot(&self, id: QueueId, ahead: Ahead, now: Now) -> Result<(), Blocked> {
        check_all(self.limiters(id, None), Demand::Slot(ahead), now)?;
        // Until a task has shown what it costs, one call runs at a time.
        let queue = self.queue(id);
        let is_cost_unknown = queue.limiter.state.units.mean().is_none() && self.counts_units(id);
        if is_cost_unknown && (ahead.calls > 0 || ahead.slots >= queue.spec.tasks_per_call()) {
            return Err(Blocked::by(Reason::Units));
        }
        Ok(())
    }

    /// The lane that is next, if any can take a slot. The error is what the activity itself waits for.
    pub(crate) fn next_grant(&self, id: QueueId, now: Now) -> Result<Option<Grant>, Blocked> {
        let lanes = &self.queue(id).lanes;
        if lanes.total().queued == 0 {
            return Ok(None);
        }
        let ahead = self.ahead(id, 0);
        self.check_slot(id, ahead, now)?;
        let mut able = lanes.waiting().filter_map(|(lane_id, lane)| {
            let tasks = self.next_call_of_lane(id, lane_id, lane, now).ok()?;
            Some((lane, Grant { lane: lane_id, tasks, slots_taken: ahead.slots }))
        });
        // Of the groups that nothing is known of, the newest is the furthest that the search has come.
        let rank_as_probe =
            |lane: &Lane| (lane.health, Reverse(lane.oldest_queued().filter(|_| lane.health == Health::Unknown)));
        let best = if self.is_backing_off(id) {
            able.min_by_key(|(lane, _)| rank_as_probe(lane))
        } else if lanes.was_last_served_failing {
            // However many groups are failing, they get at most every other call that another group could use.
            able.min_by_key(|(lane, _)| lane.is_failing())
        } else {
            able.next()
        };
        let Some((_, grant)) = best else { return Ok(None) };
        // A batch waits for all its slots, or a busy activity would only ever start batches of one.
        self.check_slot(id, Ahead { slots: ahead.slots + grant.tasks - 1, ..ahead }, now)?;
        Ok(Some(grant))
    }

    pub(crate) fn grant(&mut self, id: QueueId, grant: Grant, now: Now) {
        let queue = self.queue_mut(id);
        queue.lanes.serve(grant.lane, grant.tasks);
        queue.claim_quota.record_call(grant.tasks, now.instant);
    }

    /// When time alone will let a lane take a slot, while none can.
    pub(crate) fn next_grant_at(&self, id: QueueId, now: Now) -> Option<Instant> {
        let lanes = self.queue(id).lanes.waiting();
        lanes.filter_map(|(lane_id, lane)| self.next_call_of_lane(id, lane_id, lane, now).err()?).min()
    }

    /// How many tasks a lane would give slots to now. Otherwise when to ask again, if that is known.
    fn next_call_of_lane(&self, id: QueueId, lane_id: LaneId, lane: &Lane, now: Now) -> Result<usize, Option<Instant>> {
        let (queue, counts) = (self.queue(id), lane.counts);
        let digest = lane_id.ok_or(None)?;
        let group = &queue.groups.get(digest).limiter;
        let calls = counts.unstarted.div_ceil(queue.spec.tasks_per_call()) as u32;
        let ahead =
            Ahead { slots: counts.with_slot, tasks: counts.unstarted, calls, units: 0.0, lead: Some(GROUP_LEAD) };
        group.check(Demand::Slot(ahead), now).map_err(|blocked| blocked.until)?;
        if !queue.groups.can_remember_start(digest) {
            return Err(None);
        }
        if let Some(end) = self.searches_past_until(id, lane.health).filter(|end| *end > now.instant) {
            return Err(Some(end));
        }

        let Some(batch) = queue.spec.batch else { return Ok(1) };
        if self.limiters(id, lane_id).any(Limiter::is_backing_off) {
            return Ok(1);
        }
        let beside_jobs = |limiter: &Limiter| limiter.slots().saturating_sub(limiter.open_jobs.len());
        let full =
            batch.size.min(beside_jobs(&queue.limiter)).min(group.slots()).min(self.largest_call(id, lane_id)).max(1);
        let tasks = counts.queued.min(beside_jobs(group) - counts.with_slot).min(full);
        let Some(Stage::Queued { since }) = lane.oldest_queued().map(|it| queue.lanes.stage(it)) else {
            return Err(None);
        };
        // A batch that waited too long to fill would be requeued each time.
        let due = since + batch.wait.min(queue.patience / 2);
        if tasks < full && due > now.instant { Err(Some(due)) } else { Ok(tasks) }
    }
}

/// Requeueing the surplus.
impl Core {
    /// One activity's share.
    pub(super) fn room_to_queue(&self) -> Room {
        let activities = self.queues.iter().filter(|queue| queue.spec.groups.is_some()).count().max(1);
        Room { tasks: (ROOM_TO_QUEUE.tasks / activities).max(1), bytes: ROOM_TO_QUEUE.bytes / activities }
    }

    /// Whether a further lane would only be requeued. Failing groups don't count, since a sound one would pass them.
    pub(super) fn has_enough_lanes(&self, id: QueueId, now: Instant) -> bool {
        let (queue, room) = (self.queue(id), self.room_to_queue());
        let total = queue.lanes.total();
        let is_half_full = 2 * total.queued > room.tasks || 2 * total.queued_bytes > room.bytes;
        let is_enough =
            |lanes| lanes >= queue.claim_quota.enough_lanes(now) || (is_half_full && 2 * lanes > total.queued);
        let sound_lanes = || queue.lanes.all().filter(|(_, it)| it.counts.queued > 0 && !it.is_failing()).count();
        is_enough(queue.lanes.waiting().len()) && is_enough(sound_lanes())
    }

    /// Under a rate, a call with few tasks wastes a start. So it pays to look for more tasks of the waiting lanes.
    pub(super) fn wants_fuller_batches(&self, id: QueueId) -> bool {
        let queue = self.queue(id);
        let in_full_batches = queue.lanes.waiting().len() * queue.spec.tasks_per_call();
        !self.gap(id).is_zero() && queue.lanes.total().queued < in_full_batches.min(self.room_to_queue().tasks)
    }

    /// A task has joined this lane, so there may be one too many.
    pub(super) fn make_room(&mut self, id: QueueId, lane: LaneId, now: Now) {
        self.trim_lane(id, lane, now);
        let is_only_filling_batches = self.wants_fuller_batches(id) && self.has_enough_lanes(id, now.instant);
        if self.trim_longest_lanes(id, now) && is_only_filling_batches {
            let delay = self.gap(id) / REQUEUES_TO_FILL_A_BATCH;
            self.queue_mut(id).claim_quota.delay(delay, now.instant);
        }
    }

    /// Refuses the queued tasks that can get no slot in time, and says when to look again.
    pub(crate) fn requeue_surplus(&mut self, id: QueueId, is_claiming: bool, now: Now) -> Option<Instant> {
        let queue = self.queue_mut(id);
        let has_swept = queue.groups.sweep(|digest| queue.lanes.lane(Some(digest)).is_some(), now);
        if queue.lanes.total().queued == 0 {
            // A sweep is what ends an operator's limit on a group, which may be keeping every poll from opening.
            return (is_claiming && queue.waits_for_every_group()).then(|| queue.groups.next_sweep());
        }
        if let Some(refusal) = self.refusal_for_all(id, is_claiming, now) {
            let lanes = &mut self.queue_mut(id).lanes;
            let queued = lanes.tasks().filter(|(_, task)| matches!(task.stage, Stage::Queued { .. }));
            let refused = queued.filter(|(_, task)| !(task.is_suspect && refusal == Refusal::SuspectRunsAlone));
            for number in Vec::from_iter(refused.map(|(number, _)| number)) {
                lanes.move_to(number, Stage::Refused(refusal));
            }
        }
        if has_swept {
            for lane in Vec::from_iter(self.queue(id).lanes.waiting().map(|(lane, _)| lane)) {
                self.trim_lane(id, lane, now);
            }
            self.trim_longest_lanes(id, now);
        }
        self.refuse_overdue(id, now)
    }

    fn refusal_for_all(&self, id: QueueId, is_claiming: bool, now: Now) -> Option<Refusal> {
        let mut limiters = self.limiters(id, None);
        if !is_claiming {
            Some(Refusal::NoStartInTime)
        } else if limiters.clone().any(|limiter| matches!(limiter.standing, Standing::NotHolder)) {
            Some(Refusal::LeaseLost)
        } else if limiters.any(|limiter| limiter.is_paused_past(now.instant + PATIENCE_FOR_A_PAUSE, now)) {
            Some(Refusal::Paused)
        } else if self.queue(id).limiter.is_full_of_jobs() {
            Some(Refusal::OpenJobs)
        } else if self.check_no_suspect_is_alone(id, now.instant).is_err() {
            Some(Refusal::SuspectRunsAlone)
        } else {
            None
        }
    }

    /// Refuses a lane's newest tasks, until its group's own limits let the rest start in time.
    fn trim_lane(&mut self, id: QueueId, lane: LaneId, now: Now) {
        let queue = self.queue_mut(id);
        let Some(digest) = lane else { return };
        let (group, end) = (&queue.groups.get(digest).limiter, now.instant + queue.patience);
        let capacity = group.capacity_until(end, queue.limiter.workload(), now);
        let (most, refusal) = if group.is_paused_past(end, now) {
            (0, Refusal::GroupPaused)
        } else if group.is_full_of_jobs() {
            (0, Refusal::OpenJobs)
        } else if !queue.groups.can_remember_start(digest) {
            (0, Refusal::TooManyGroups)
        } else {
            (capacity.tasks.min(capacity.calls.saturating_mul(queue.spec.tasks_per_call())), Refusal::LaneFull)
        };
        while queue.lanes.counts_of(lane).queued > most
            && let Some(newest) = queue.lanes.lane(lane).and_then(Lane::newest_queued)
        {
            queue.lanes.move_to(newest, Stage::Refused(refusal));
        }
    }

    /// Refuses the newest tasks of the lanes that take the most room, until the rest fit and can start in time. Says
    /// whether it refused any.
    fn trim_longest_lanes(&mut self, id: QueueId, now: Now) -> bool {
        let (queue, room) = (self.queue(id), self.room_to_queue());
        let (end, workload) = (now.instant + queue.patience, queue.limiter.workload());
        let capacities = self.limiters(id, None).map(|limiter| limiter.capacity_until(end, workload, now));
        let capacity = capacities.fold(Capacity::UNLIMITED, Capacity::min);
        let (tasks_per_call, queued_before) = (queue.spec.tasks_per_call(), queue.lanes.total().queued);
        let calls_of = |lane: &Lane| lane.counts.queued.div_ceil(tasks_per_call);
        let is_backing_off = self.is_backing_off(id);

        let lanes = &mut self.queue_mut(id).lanes;
        loop {
            let total = lanes.total();
            // Any lane may be the next to go, so each of the first few keeps a task.
            let least = lanes.waiting().len().min(FEW_LANES);
            let most_calls = capacity.calls.max(least);
            let has_too_many_calls =
                total.queued > most_calls && lanes.all().map(|(_, it)| calls_of(it)).sum::<usize>() > most_calls;
            let size_of: &dyn Fn(&Lane) -> usize = if total.queued_bytes > room.bytes && total.queued > 1 {
                &|lane| lane.counts.queued_bytes
            } else if has_too_many_calls {
                &calls_of
            } else if total.queued > capacity.tasks.max(least).min(room.tasks) {
                &|lane| lane.counts.queued
            } else {
                return total.queued < queued_before;
            };
            // Of lanes that are equally long, it is the worst probe, or else a failing one, or else the last in line.
            let longest = match is_backing_off {
                true => {
                    lanes.waiting().max_by_key(|(_, lane)| (size_of(lane), lane.health, Reverse(lane.oldest_queued())))
                }
                false => lanes.waiting().max_by_key(|(_, lane)| (size_of(lane), lane.is_failing())),
            };
            let Some(newest) = longest.and_then(|(_, lane)| lane.newest_queued()) else { return true };
            lanes.move_to(newest, Stage::Refused(Refusal::LaneFull));
        }
    }

    /// Refuses the tasks that have waited too long after all, and says when to look again.
    fn refuse_overdue(&mut self, id: QueueId, now: Now) -> Option<Instant> {
        let queue = self.queue_mut(id);
        loop {
            let (number, since) = queue.lanes.oldest_queued()?;
            let after_last_poll = queue.budget.last_poll().map(|last| last.max(since) + WAIT_AFTER_LAST_POLL);
            let ends = [after_last_poll, queue.budget.last_receipt()].into_iter().flatten();
            let latest = ends.fold(since + queue.patience, Instant::min);
            if now.instant <= latest {
                return Some(queue.groups.next_sweep().min(latest + Duration::from_millis(1)));
            }
            queue.lanes.move_to(number, Stage::Refused(Refusal::NoStartInTime));
        }
    }
}
