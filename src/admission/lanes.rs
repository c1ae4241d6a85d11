//! The tasks that an activity holds. Each is in the lane of its group, and an activity without groups has one lane.
//!
//! A task is `Queued` in its lane until it gets a slot. It then prepares, is `Ready`, and starts. Lanes get slots by
//! their fair shares, and ready tasks start in the order in which they got ready.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::blocked::{Blocked, Refusal};
use super::fair_share::FairShare;
use crate::lease::{CallSeq, Digest};
use crate::model::{MAX_BATCH_BYTES, MAX_PAYLOAD_BYTES};

/// A batch with fewer bytes has room for any further input.
pub(super) const FULL_BATCH_BYTES: usize = MAX_BATCH_BYTES - MAX_PAYLOAD_BYTES;

/// The digest of the lane's group, if the activity has groups.
pub(super) type LaneId = Option<Digest>;

/// A task's position among all that its activity has received in this drain.
pub(super) type TaskNumber = u64;

pub(super) struct Lanes {
    tasks_per_call: usize,
    /// From its arrival until it is reported and its handler has stopped. They are in the order of their arrival.
    tasks: BTreeMap<TaskNumber, Task>,
    lanes: BTreeMap<LaneId, Lane>,
    total: Counts,
    /// The lanes that have queued tasks, in the order of their leads.
    waiting: VecDeque<LaneId>,
    shares: FairShare<LaneId>,
    pub(super) was_last_served_failing: bool,
    /// Suspects come last, since each has to wait until it is alone.
    ready: VecDeque<TaskNumber>,
    /// What the first ready task was last told to wait for.
    pub(super) blocked_on: Option<Blocked>,
}

#[derive(Default)]
pub(super) struct Lane {
    /// Oldest first.
    queued: VecDeque<TaskNumber>,
    pub(super) counts: Counts,
    pub(super) health: Health,
}

/// What is known of a lane's group. The best probe comes first.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Health {
    /// It is one of the last few whose calls have succeeded.
    Sound,
    #[default]
    Unknown,
    Failing {
        latest: CallSeq,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Counts {
    pub(super) tasks: usize,
    pub(super) queued: usize,
    pub(super) queued_bytes: usize,
    pub(super) with_slot: usize,
    /// Those that have a slot and have yet to start, and their `Lanes::share_of_call` added up.
    pub(super) unstarted: usize,
    pub(super) unstarted_shares: usize,
    pub(super) suspects: usize,
}

pub(super) struct Task {
    pub(super) stage: Stage,
    pub(super) bytes: usize,
    pub(super) input: Digest,
    pub(super) lane: LaneId,
    pub(super) has_slot: bool,
    /// Whether it is to run alone.
    pub(super) is_suspect: bool,
    /// During a crash watch: whether the table lists its input as running.
    pub(super) is_listed: bool,
    /// The call that it is part of, until it gives its slot back.
    pub(super) call: Option<CallSeq>,
    /// Notified when it is worth asking again.
    pub(super) notify: Option<Arc<Notify>>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Queued {
        since: Instant,
    },
    /// It gets no slot.
    Refused(Refusal),
    /// It has a slot, and waits for its payload, for its job's item or for another try.
    Preparing,
    Ready(Ready),
    Started(Started),
    Finished,
}

#[derive(Clone, Copy)]
pub(super) struct Ready {
    pub(super) since: Instant,
    /// After this, a wait under the deployed rate could leave it less than its guaranteed time.
    pub(super) latest: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Started {
    pub(crate) at: Instant,
    pub(crate) is_breakers_probe: bool,
}

impl Counts {
    /// Adds or subtracts another, field by field.
    fn apply(&mut self, other: Self, operation: impl Fn(usize, usize) -> usize) {
        *self = Self {
            tasks: operation(self.tasks, other.tasks),
            queued: operation(self.queued, other.queued),
            queued_bytes: operation(self.queued_bytes, other.queued_bytes),
            with_slot: operation(self.with_slot, other.with_slot),
            unstarted: operation(self.unstarted, other.unstarted),
            unstarted_shares: operation(self.unstarted_shares, other.unstarted_shares),
            suspects: operation(self.suspects, other.suspects),
        };
    }
}

impl Lane {
    pub(super) fn is_failing(&self) -> bool {
        matches!(self.health, Health::Failing { .. })
    }

    pub(super) fn newest_queued(&self) -> Option<TaskNumber> {
        self.queued.back().copied()
    }

    pub(super) fn oldest_queued(&self) -> Option<TaskNumber> {
        self.queued.front().copied()
    }
}

/// Looking.
impl Lanes {
    pub(super) fn total(&self) -> Counts {
        self.total
    }

    pub(super) fn task(&self, number: TaskNumber) -> &Task {
        &self.tasks[&number]
    }

    /// A handler may still ask after its task has left.
    pub(super) fn stage(&self, number: TaskNumber) -> Stage {
        self.tasks.get(&number).map_or(Stage::Finished, |task| task.stage)
    }

    /// Oldest first.
    pub(super) fn tasks(&self) -> impl Iterator<Item = (TaskNumber, &Task)> {
        self.tasks.iter().map(|(number, task)| (*number, task))
    }

    pub(super) fn lane(&self, lane: LaneId) -> Option<&Lane> {
        self.lanes.get(&lane)
    }

    pub(super) fn counts_of(&self, lane: LaneId) -> Counts {
        self.lane(lane).map(|lane| lane.counts).unwrap_or_default()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (LaneId, &Lane)> + Clone {
        self.lanes.iter().map(|(id, lane)| (*id, lane))
    }

    /// The lanes that have queued tasks. The first has the best right to a slot.
    pub(super) fn waiting(&self) -> impl ExactSizeIterator<Item = (LaneId, &Lane)> + Clone {
        self.waiting.iter().map(|id| (*id, &self.lanes[id]))
    }

    /// With the time of its arrival.
    pub(super) fn oldest_queued(&self) -> Option<(TaskNumber, Instant)> {
        if self.total.queued == 0 {
            return None;
        }
        self.tasks().find_map(|(number, task)| match task.stage {
            Stage::Queued { since } => Some((number, since)),
            _ => None,
        })
    }

    pub(super) fn first_ready(&self) -> Option<(TaskNumber, Ready)> {
        let number = *self.ready.front()?;
        match self.stage(number) {
            Stage::Ready(ready) => Some((number, ready)),
            _ => None,
        }
    }

    pub(super) fn ready_count(&self) -> usize {
        self.ready.len()
    }

    /// The ready tasks that can be in one call with the first.
    pub(super) fn ready_beside_first(&self) -> impl Iterator<Item = (TaskNumber, &Task)> + Clone {
        let tasks = self.ready.iter().map(|number| (*number, self.task(*number)));
        let first_lane = tasks.clone().next().map(|(_, task)| task.lane);
        tasks.filter(move |(_, task)| Some(task.lane) == first_lane)
    }

    pub(super) fn ready_suspects(&self) -> usize {
        self.ready.iter().rev().take(self.total.suspects).take_while(|it| self.task(**it).is_suspect).count()
    }

    /// The share of a call that an input of this size takes, out of `whole_call`. A batch is full by its count or by
    /// its bytes.
    pub(super) fn share_of_call(&self, bytes: usize) -> usize {
        (bytes * self.tasks_per_call).clamp(FULL_BATCH_BYTES, self.whole_call())
    }

    pub(super) fn whole_call(&self) -> usize {
        FULL_BATCH_BYTES * self.tasks_per_call
    }

    /// What one task adds to the counts.
    fn counts_of_task(&self, task: &Task) -> Counts {
        let is_queued = matches!(task.stage, Stage::Queued { .. });
        let is_unstarted = matches!(task.stage, Stage::Preparing | Stage::Ready(_));
        Counts {
            tasks: 1,
            queued: usize::from(is_queued),
            queued_bytes: if is_queued { task.bytes } else { 0 },
            with_slot: usize::from(task.has_slot),
            unstarted: usize::from(is_unstarted),
            unstarted_shares: if is_unstarted { self.share_of_call(task.bytes) } else { 0 },
            suspects: usize::from(task.is_suspect),
        }
    }

    /// Counts everything afresh, and panics if a counter or a list disagrees.
    pub(super) fn assert_consistent(&self) {
        let mut total = Counts::default();
        self.tasks.values().for_each(|task| total.apply(self.counts_of_task(task), usize::saturating_add));
        assert_eq!(total, self.total, "the tasks should add up to the total");
        let mut of_lanes = Counts::default();
        for lane in self.lanes.values() {
            of_lanes.apply(lane.counts, usize::saturating_add);
            assert_eq!(lane.queued.len(), lane.counts.queued, "a lane should list its queued tasks");
            assert_ne!(lane.counts.tasks, 0, "an empty lane should be gone");
        }
        assert_eq!(of_lanes, self.total, "the lanes should add up to the total");
        let waiting = self.lanes.values().filter(|lane| lane.counts.queued > 0).count();
        assert_eq!(waiting, self.waiting.len(), "each lane with queued tasks should be waiting, once");
        assert!(self.shares.leads.len() <= waiting, "only a waiting lane should have a lead");
        let ready = self.tasks.values().filter(|task| matches!(task.stage, Stage::Ready(_))).count();
        assert_eq!(ready, self.ready.len(), "each ready task should be listed, once");
    }
}

/// Changing.
impl Lanes {
    pub(super) fn new(tasks_per_call: usize) -> Self {
        Self {
            tasks_per_call,
            tasks: BTreeMap::new(),
            lanes: BTreeMap::new(),
            total: Counts::default(),
            waiting: VecDeque::new(),
            shares: FairShare::default(),
            was_last_served_failing: false,
            ready: VecDeque::new(),
            blocked_on: None,
        }
    }

    pub(super) fn add(&mut self, number: TaskNumber, task: Task, health: Health) {
        let (lane, stage) = (task.lane, task.stage);
        self.lanes.entry(lane).or_default().health = health;
        self.count(lane, self.counts_of_task(&task), std::ops::Add::add);
        self.tasks.insert(number, task);
        self.relist(number, lane, Stage::Finished, stage);
    }

    /// Call it for a task that is `Finished`.
    pub(super) fn remove(&mut self, number: TaskNumber) {
        let Some(task) = self.tasks.remove(&number) else { return };
        self.count(task.lane, self.counts_of_task(&task), std::ops::Sub::sub);
        if self.counts_of(task.lane).tasks == 0 {
            self.lanes.remove(&task.lane);
        }
    }

    /// Every change of a task comes through here, which keeps the lists and the counts.
    pub(super) fn update(&mut self, number: TaskNumber, change: impl FnOnce(&mut Task)) {
        let Some(task) = self.tasks.get(&number) else { return };
        let (lane, old_stage) = (task.lane, task.stage);
        self.count(lane, self.counts_of_task(task), std::ops::Sub::sub);
        self.tasks.entry(number).and_modify(change);
        self.count(lane, self.counts_of_task(self.task(number)), std::ops::Add::add);
        self.relist(number, lane, old_stage, self.stage(number));
    }

    pub(super) fn move_to(&mut self, number: TaskNumber, stage: Stage) {
        self.update(number, |task| task.stage = stage);
    }

    /// Gives slots to this many of a lane's oldest tasks, which make one call.
    pub(super) fn serve(&mut self, lane: LaneId, tasks: usize) {
        self.shares.serve(&lane);
        self.was_last_served_failing = self.lane(lane).is_some_and(Lane::is_failing);
        for _ in 0..tasks {
            let Some(number) = self.lane(lane).and_then(Lane::oldest_queued) else { break };
            self.update(number, |task| {
                task.stage = Stage::Preparing;
                task.has_slot = true;
            });
        }
        if self.counts_of(lane).queued > 0 {
            self.stop_waiting(lane);
            self.begin_waiting(lane);
        }
    }

    pub(super) fn set_health(&mut self, lane: LaneId, health: Health) {
        self.lanes.entry(lane).and_modify(|lane| lane.health = health);
    }

    /// What wakes this task. One that has left gets a notifier that nobody uses.
    pub(super) fn notifier(&mut self, number: TaskNumber) -> Arc<Notify> {
        self.tasks.get_mut(&number).map(|task| task.notify.get_or_insert_default().clone()).unwrap_or_default()
    }

    pub(super) fn notify(&self, number: TaskNumber) {
        if let Some(notify) = &self.task(number).notify {
            notify.notify_one();
        }
    }

    fn count(&mut self, lane: LaneId, counts: Counts, operation: impl Fn(usize, usize) -> usize + Copy) {
        self.total.apply(counts, operation);
        self.lanes.entry(lane).or_default().counts.apply(counts, operation);
    }

    /// Takes a task off the list of its old stage, and puts it on that of its new one.
    fn relist(&mut self, number: TaskNumber, lane: LaneId, old: Stage, new: Stage) {
        match (old, new) {
            (Stage::Queued { .. }, Stage::Queued { .. }) | (Stage::Ready(_), Stage::Ready(_)) => {}
            (_, Stage::Queued { .. }) => self.join_lane(number, lane),
            (Stage::Queued { .. }, _) => self.leave_lane(number, lane),
            (_, Stage::Ready(_)) if self.task(number).is_suspect => self.ready.push_back(number),
            (_, Stage::Ready(_)) => self.ready.insert(self.ready.len() - self.ready_suspects(), number),
            (Stage::Ready(_), _) => self.leave_ready(number),
            _ => {}
        }
    }

    fn join_lane(&mut self, number: TaskNumber, lane: LaneId) {
        let queued = &mut self.lanes.entry(lane).or_default().queued;
        queued.push_back(number);
        if queued.len() == 1 {
            self.begin_waiting(lane);
        }
    }

    fn leave_lane(&mut self, number: TaskNumber, lane: LaneId) {
        let queued = &mut self.lanes.entry(lane).or_default().queued;
        queued.retain(|other| *other != number);
        if queued.is_empty() {
            self.stop_waiting(lane);
        }
        self.notify(number);
    }

    /// A new lane is charged as if it had just been served. If it went first, a stream of new groups could starve the
    /// groups that are already waiting.
    fn begin_waiting(&mut self, lane: LaneId) {
        self.shares.charge(&lane, 1.0, 1.0);
        let lead = self.shares.lead(&lane);
        let position = self.waiting.partition_point(|other| self.shares.lead(other) <= lead);
        self.waiting.insert(position, lane);
    }

    fn stop_waiting(&mut self, lane: LaneId) {
        remove_from(&mut self.waiting, lane);
        self.shares.leads.remove(&lane);
    }

    fn leave_ready(&mut self, number: TaskNumber) {
        let was_first = remove_from(&mut self.ready, number) == 0;
        self.notify(number);
        match self.ready.front() {
            Some(first) if was_first => self.notify(*first),
            Some(_) => {}
            None => self.blocked_on = None,
        }
    }
}

/// Returns the position that the item had.
fn remove_from<T: PartialEq>(list: &mut VecDeque<T>, item: T) -> usize {
    let position = list.iter().position(|other| *other == item).expect("the item should be in its list");
    list.remove(position);
    position
}
