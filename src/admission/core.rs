//! The queues and named limits of one drain, and the list of limiters that a task has to pass.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::Scope;
use super::budget::Budget;
use super::fair_share::FairShare;
use super::lanes::{LaneId, TaskNumber};
use super::limiter::Limiter;
use super::outcome::Outcome;
use super::queue::{Queue, Views};
use crate::config::{ActivitySpec, LimitSpec, Policy};
use crate::lease::{CallSeq, Digest, Now};

#[derive(Default)]
pub(crate) struct Core {
    pub(super) queues: Vec<Queue>,
    pub(super) named_limits: Vec<NamedLimit>,
    pub(super) calls: BTreeMap<CallSeq, OpenCall>,
    pub(super) last_call: CallSeq,
}

/// An activity of this drain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QueueId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NamedLimitId(pub(super) usize);

/// A scope that has an item in the table, and a lease.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScopeId {
    Activity(QueueId),
    NamedLimit(NamedLimitId),
}

#[derive(Clone, Copy)]
pub(super) struct TaskId {
    pub(super) queue: QueueId,
    pub(super) number: TaskNumber,
    pub(super) input: Digest,
    pub(super) lane: LaneId,
    pub(super) is_suspect: bool,
}

pub(super) struct NamedLimit {
    pub(super) limiter: Limiter,
    /// By the activities' names. They are stored, so that shares hold across invocations.
    pub(super) shares: FairShare<String>,
}

/// A call whose tasks have not all left.
pub(super) struct OpenCall {
    pub(super) queue: QueueId,
    pub(super) lane: LaneId,
    pub(super) views: Views,
    /// The weightiest so far.
    pub(super) outcome: Outcome,
    pub(super) unanswered: usize,
    pub(super) refused: usize,
    pub(super) failed: usize,
    pub(super) holding_slots: usize,
    /// The mean that each of its tasks was charged.
    pub(super) charged_units: f64,
}

impl From<QueueId> for ScopeId {
    fn from(queue: QueueId) -> Self {
        Self::Activity(queue)
    }
}

impl Core {
    pub(crate) fn add_queue(&mut self, spec: Arc<ActivitySpec>, budget: Budget, max_tasks: u64, now: Now) -> QueueId {
        self.queues.push(Queue::new(spec, budget, max_tasks, now));
        QueueId(self.queues.len() - 1)
    }

    /// Call it once every queue has been added. It adds nothing if no queue is under the limit.
    pub(crate) fn add_named_limit(&mut self, spec: &LimitSpec, now: Now) -> Option<ScopeId> {
        let position = self.named_limits.len();
        let mut members = self.queues.iter_mut().filter(|queue| spec.covers(&queue.spec)).peekable();
        members.peek()?;
        let mut limiter = Limiter::new(Scope::NamedLimit, spec.limits, now);
        for queue in members {
            queue.named_limit = Some(position);
            limiter.rules.has_groups |= queue.limiter.rules.has_groups;
        }
        self.named_limits.push(NamedLimit { limiter, shares: FairShare::default() });
        Some(ScopeId::NamedLimit(NamedLimitId(position)))
    }

    pub(crate) fn apply_policy(&mut self, id: QueueId, policy: &Policy) {
        self.queue_mut(id).apply_policy(policy);
    }

    pub(crate) fn budget(&self, id: QueueId) -> Budget {
        self.queue(id).budget
    }

    pub(crate) fn set_budget(&mut self, id: QueueId, budget: Budget) {
        self.queue_mut(id).budget = budget;
    }

    /// Whether an activity is the scope, or is under it.
    pub(crate) fn is_in_scope(&self, id: QueueId, scope: ScopeId) -> bool {
        match scope {
            ScopeId::Activity(activity) => activity == id,
            ScopeId::NamedLimit(NamedLimitId(position)) => self.queue(id).named_limit == Some(position),
        }
    }

    pub(super) fn queue_ids(&self) -> impl Iterator<Item = QueueId> + Clone + use<> {
        (0..self.queues.len()).map(QueueId)
    }

    pub(super) fn queue(&self, id: QueueId) -> &Queue {
        &self.queues[id.0]
    }

    pub(super) fn queue_mut(&mut self, id: QueueId) -> &mut Queue {
        &mut self.queues[id.0]
    }

    pub(super) fn named_limit(&self, id: QueueId) -> Option<&NamedLimit> {
        self.queue(id).named_limit.map(|position| &self.named_limits[position])
    }

    pub(super) fn queue_and_named_limit(&mut self, id: QueueId) -> (&mut Queue, Option<&mut NamedLimit>) {
        let queue = &mut self.queues[id.0];
        let named_limit = queue.named_limit.map(|position| &mut self.named_limits[position]);
        (queue, named_limit)
    }

    /// What a task in this lane has to pass, from the narrowest scope to the widest: its group, its activity and its
    /// named limit. For a task whose group is not known yet, pass no lane.
    pub(super) fn limiters(&self, id: QueueId, lane: LaneId) -> impl Iterator<Item = &Limiter> + Clone {
        let queue = self.queue(id);
        [queue.group_limiter(lane), Some(&queue.limiter), self.named_limit(id).map(|it| &it.limiter)]
            .into_iter()
            .flatten()
    }

    pub(super) fn limiters_mut(&mut self, id: QueueId, lane: LaneId) -> impl Iterator<Item = &mut Limiter> {
        let (Queue { groups, limiter, .. }, named_limit) = self.queue_and_named_limit(id);
        let of_group = lane.map(|digest| &mut groups.get_mut(digest).limiter);
        [of_group, Some(limiter), named_limit.map(|it| &mut it.limiter)].into_iter().flatten()
    }

    /// The time between two of an activity's starts.
    pub(super) fn gap(&self, id: QueueId) -> Duration {
        self.limiters(id, None).map(Limiter::gap).max().unwrap_or_default()
    }

    /// When the last of the pauses that apply to a lane ends.
    pub(super) fn pause_end(&self, id: QueueId, lane: LaneId, now: Now) -> Option<Instant> {
        let pauses = self.limiters(id, lane).filter_map(|limiter| limiter.state.pause_at(now.wall));
        pauses.map(|pause| now.moment_of(pause.end())).max()
    }

    pub(super) fn is_backing_off(&self, id: QueueId) -> bool {
        self.limiters(id, None).any(Limiter::is_backing_off)
    }

    pub(super) fn has_window(&self, task: TaskId) -> bool {
        self.limiters(task.queue, task.lane).any(|limiter| limiter.state.learned_concurrency().is_some())
    }

    pub(super) fn counts_units(&self, id: QueueId) -> bool {
        self.limiters(id, None).any(|limiter| limiter.units().is_some())
    }

    pub(super) fn largest_call(&self, id: QueueId, lane: LaneId) -> usize {
        self.limiters(id, lane).map(Limiter::largest_call).min().unwrap_or(usize::MAX)
    }

    /// In a debug build, counts everything that belongs to a task afresh, and panics if a counter disagrees.
    pub(super) fn debug_check(&self, task: TaskId) {
        if !cfg!(debug_assertions) {
            return;
        }
        let queue = self.queue(task.queue);
        queue.lanes.assert_consistent();
        let calls = self.calls.values().filter(|call| call.queue == task.queue);
        let in_calls = queue.lanes.tasks().filter(|(_, task)| task.call.is_some()).count();
        assert_eq!(
            in_calls,
            calls.clone().map(|call| call.holding_slots).sum::<usize>(),
            "the open calls should have the tasks"
        );
        assert_eq!(in_calls, queue.limiter.slots_taken, "the activity should count a slot for each task in a call");
        if let Some(group) = queue.group_limiter(task.lane) {
            let in_group: usize = calls.filter(|call| call.lane == task.lane).map(|call| call.holding_slots).sum();
            assert_eq!(group.slots_taken, in_group, "the group should count a slot for each of its tasks in a call");
        }
        if let Some(named_limit) = self.named_limit(task.queue) {
            let under_it = self.calls.values().filter(|call| self.queue(call.queue).named_limit == queue.named_limit);
            assert_eq!(named_limit.limiter.slots_taken, under_it.count(), "a named limit should count each call");
        }
    }
}
