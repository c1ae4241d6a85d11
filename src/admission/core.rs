//! The queues and limiters of one drain. Check every limiter of a task's list, and then take from every one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::backoff::{DRY_QUEUE, LONGEST_ROUND};
use super::blocked::{Blocked, Reason};
use super::budget::Budget;
use super::limiter::{Ahead, Call, Limiter};
use super::outcome::Outcome;
use super::start_queue::{Stage, StartQueue, Started, Waiting};
use super::{turns, units};
use crate::config::{ActivitySpec, Policy};
use crate::lease::{Digest, GroupKey, Now, Pause, Place};

pub(super) const PAUSED: &str = "the activity is paused";
const GROUP_HELD_BACK: &str = "its group was paused or reached a limit just as the task was about to start";
const SET_ASIDE: &str = "the API throttled this input, and the wait before its next try is not over";
pub(super) const NOT_ALONE: &str =
    "a task that was in progress when a worker died has to run alone, and another such task came first";
pub(super) const NO_TURN: &str = "the limits did not allow the task to start in time";
pub(super) const LEASE_LOST: &str = "the lease had expired, and another worker may be using the limit";

#[derive(Default)]
pub(crate) struct Core {
    pub(crate) limiters: Vec<Limiter>,
    pub(crate) queues: Vec<StartQueue>,
    pub(super) calls: BTreeMap<Place, OpenCall>,
    pub(super) last_place: Place,
}

/// A call whose tasks have not all left.
pub(super) struct OpenCall {
    pub(super) call: Call,
    /// The same call as its group's limiter has it.
    pub(super) of_group: Option<Call>,
    /// The weightiest so far.
    pub(super) outcome: Outcome,
    pub(super) unanswered: usize,
    pub(super) refused: usize,
    pub(super) holding_slots: usize,
    /// The mean that each of its tasks was charged.
    pub(super) charged: f64,
}

#[derive(Clone, Copy)]
pub(super) struct TaskId {
    pub(super) queue: usize,
    pub(super) number: u64,
    pub(super) input: Digest,
    pub(super) group: Option<Digest>,
    pub(super) is_suspect: bool,
}

/// What a task in line is to do.
pub(super) enum Step {
    /// `tasks` are all of the call that this task has just started, or none if it had started before.
    Start {
        started: Started,
        tasks: Vec<u64>,
    },
    /// Ask again at that time, or when the bell rings.
    Wait {
        until: Option<Instant>,
        is_first: bool,
        bell: Arc<Notify>,
    },
    Refuse(&'static str),
}

/// What stands in the way of the first in line.
enum Obstacle {
    Wait(Blocked),
    Refuse(&'static str),
}

/// One queue at one moment.
pub(crate) struct QueueState {
    pub(crate) polls: usize,
    pub(crate) tasks: usize,
    /// The tasks that have yet to start.
    pub(crate) waiting: usize,
    pub(crate) pause: Option<Pause>,
    pub(crate) has_reached_max_tasks: bool,
    /// No poll can ever open again in this drain.
    pub(crate) is_spent: bool,
    /// Why no task can be claimed before an open job has ended.
    pub(crate) held_by_jobs: Option<Reason>,
    pub(crate) rate_gap_end: Option<Instant>,
    /// The calls a second that the vendor's throttles have taught.
    pub(crate) pace: Option<f64>,
    pub(crate) has_no_units: bool,
}

/// What the drain asks.
impl Core {
    pub(crate) fn add_queue(&mut self, spec: Arc<ActivitySpec>, limiters: Vec<usize>, budget: Budget, max_tasks: u64) {
        self.queues.push(StartQueue::new(spec, limiters, budget, max_tasks));
    }

    pub(crate) fn follow_policy(&mut self, queue: usize, policy: &Policy) {
        let queue = &mut self.queues[queue];
        queue.requeues = policy.requeues;
        queue.claims_ahead = policy.claims_ahead;
        queue.longest_wait_for_turn = policy.time_to_wait_for_turn(queue.budget.task_time);
        self.limiters[queue.limiters[0]].follow_policy(policy);
    }

    pub(super) fn limiters_of(&self, queue: usize) -> impl Iterator<Item = &Limiter> + Clone {
        self.queues[queue].limiters.iter().map(|index| &self.limiters[*index])
    }

    pub(super) fn own_limiter(&self, queue: usize) -> &Limiter {
        &self.limiters[self.queues[queue].limiters[0]]
    }

    pub(super) fn counts_units(&self, queue: usize) -> bool {
        self.limiters_of(queue).any(|limiter| limiter.units().is_some())
    }

    /// That of a task's group, if it has one.
    pub(super) fn group_limiter(&self, queue: usize, group: Option<Digest>) -> Option<&Limiter> {
        Some(&self.queues[queue].groups.as_ref()?.0.get(group?).limiter)
    }

    pub(super) fn largest_call(&self, queue: usize) -> usize {
        self.limiters_of(queue).map(Limiter::largest_call).min().unwrap_or(usize::MAX)
    }

    /// How many tasks of the line make its next call. The error is when a batch that is not full is due.
    fn size_of_next_call(&self, queue: usize, first: Waiting, now: Now) -> Result<usize, Instant> {
        let most = self.own_limiter(queue).slots().min(self.largest_call(queue));
        self.queues[queue].next_call(first, most, now.instant)
    }

    /// Whether a task with this input is to be requeued without a call.
    fn is_set_aside(&self, queue: usize, input: Digest, now: Now) -> bool {
        self.queues[queue].requeues && self.own_limiter(queue).blame(input).is_some_and(|it| it.until() > now.wall)
    }

    /// The checks that also end the polls which are open already.
    pub(crate) fn allows_polling(&self, queue: usize, now: Now) -> Result<(), Blocked> {
        self.limiters_of(queue).try_for_each(|limiter| limiter.check_pause(now))?;
        self.check_suspects(queue, now.instant)?;
        let is_holder = self.limiters_of(queue).all(|limiter| limiter.lease.may_poll());
        if is_holder { Ok(()) } else { Err(Blocked::by(Reason::NotHolder)) }
    }

    /// Whether one more poll may open. A poll can't be taken back, so its task must be sure of a slot and a start.
    /// Returns the slots that are claimed already, unless its task is to wait for a turn first.
    pub(crate) fn check_poll(&self, index: usize, now: Now) -> Result<Option<usize>, Blocked> {
        self.allows_polling(index, now)?;
        let queue = &self.queues[index];
        if !queue.budget.allows_poll(now.instant) {
            return Err(Blocked::by(Reason::Budget));
        }
        if queue.received + queue.polls as u64 >= queue.max_tasks {
            return Err(Blocked::by(Reason::MaxTasks));
        }
        if queue.polls > 0 && queue.watch.expects_a_suspect() {
            return Err(Blocked::by(Reason::Crash));
        }
        if let Some((_, lobby)) = queue.groups.as_ref().filter(|_| queue.claims_ahead) {
            return self.check_claim_ahead(index, lobby, now).map(|()| None);
        }
        let ahead = self.ahead(index, queue.polls + queue.without_turn);
        self.check_room(index, ahead, now)?;
        self.check_room_in_every_group(index, now)?;
        Ok(Some(ahead.slots))
    }

    /// Whether the limiters have room for one more task, behind those that are ahead of it.
    pub(super) fn check_room(&self, index: usize, ahead: Ahead, now: Now) -> Result<(), Blocked> {
        self.limiters_of(index).try_for_each(|limiter| limiter.check_poll(ahead, now))?;
        // Until there is a mean, one call runs at a time.
        let has_no_mean = self.own_limiter(index).state.mean_units.is_none() && self.counts_units(index);
        if has_no_mean && (ahead.calls > 0 || ahead.slots >= self.queues[index].spec.tasks_per_call()) {
            return Err(Blocked::by(Reason::Units));
        }
        Ok(())
    }

    /// Ends the queue's round of probes if that has failed. Otherwise says when to ask again.
    pub(crate) fn end_failed_round(&mut self, index: usize, is_claiming: bool, now: Now) -> Option<Instant> {
        let queue = &self.queues[index];
        let gap = self.limiters_of(index).map(Limiter::gap).max().unwrap_or_default();
        let dry_after = match (queue.waiting, is_claiming && !self.is_spent(index, now)) {
            (1.., _) => LONGEST_ROUND,
            (0, true) => DRY_QUEUE + gap,
            (0, false) => Duration::ZERO,
        };
        let mut next = None;
        for limiter in &queue.limiters {
            let limiter = &mut self.limiters[*limiter];
            // The round is the holder's, and one that waits for the lease only has a copy.
            if limiter.lease.is_held_at(now.wall) {
                next = next.into_iter().chain(limiter.end_round(dry_after, now)).min();
            }
        }
        next
    }

    /// Wakes the first of each line, if what it waits for has changed.
    pub(crate) fn wake_lines(&self, now: Now) {
        for (index, queue) in self.queues.iter().enumerate() {
            let Some((told, first)) = queue.told.zip(queue.first_in_line()) else { continue };
            let next = self.next_call(index, first, told.reason != Reason::NoRoom, now);
            if !matches!(next, Err(Obstacle::Wait(blocked)) if blocked == told) {
                queue.ring(queue.line[0]);
            }
        }
    }

    /// Whether no poll can ever open again in this drain.
    pub(crate) fn is_spent(&self, index: usize, now: Now) -> bool {
        let queue = &self.queues[index];
        queue.received >= queue.max_tasks || !queue.budget.allows_poll(now.instant)
    }

    pub(crate) fn state(&self, index: usize, now: Now) -> QueueState {
        let queue = &self.queues[index];
        let limiters = self.limiters_of(index);
        let own = self.own_limiter(index);
        let pointers = queue.spec.units_key.as_deref().unwrap_or_default();
        QueueState {
            polls: queue.polls,
            tasks: queue.tasks.len(),
            waiting: queue.waiting + queue.groups.as_ref().map_or(0, |(_, lobby)| lobby.len()),
            pause: limiters.clone().find_map(|limiter| limiter.state.pause_at(now.wall)).cloned(),
            has_reached_max_tasks: queue.received >= queue.max_tasks,
            is_spent: self.is_spent(index, now),
            held_by_jobs: own.check_open_jobs(now).err().map(|blocked| blocked.reason),
            rate_gap_end: limiters.clone().filter_map(Limiter::rate_gap_end).max(),
            pace: limiters.filter_map(|limiter| limiter.state.pace.as_ref()).map(|pace| pace.per_second).next(),
            has_no_units: units::are_never_found(&own.state, pointers) && self.counts_units(index),
        }
    }
}

/// What a task's permit asks.
impl Core {
    /// A poll has brought a task. One that can be requeued is refused if it can't start soon.
    pub(super) fn receive(
        &mut self,
        queue: usize,
        input: Digest,
        group: Option<&GroupKey>,
        bytes: usize,
        now: Now,
    ) -> (TaskId, Option<&'static str>) {
        let is_suspect = self.queues[queue].watch.is_suspect(input);
        let refusals = [
            (self.limiters_of(queue).any(|limiter| limiter.check_pause(now).is_err()), PAUSED),
            (self.is_set_aside(queue, input, now), SET_ASIDE),
            (is_suspect && self.has_suspect_in_hand(), NOT_ALONE),
        ];
        let line = &mut self.queues[queue];
        let refusal = refusals.into_iter().find_map(|(applies, why)| (applies && line.requeues).then_some(why));
        let runs_alone = line.watch.received(input, refusal.is_none(), line.budget.task_time, now.instant);
        let id = TaskId { queue, number: 0, input, group: group.map(|key| key.digest), is_suspect: runs_alone };
        if let Some(((groups, own), key)) = self.groups_mut(queue).zip(group) {
            groups.receive(key, own, now);
        }
        let line = &mut self.queues[queue];
        let number = line.receive(input, id.group, bytes, runs_alone);
        if number == line.max_tasks {
            line.reached_max_tasks = Some(now.instant);
        }
        (TaskId { number, ..id }, refusal.or_else(|| self.enter_lobby(queue, number, group?, now)))
    }

    /// The bell to wait for, while a task waits for its turn. The error says why it gets none.
    pub(super) fn ask_for_turn(&mut self, id: TaskId) -> Result<Option<Arc<Notify>>, &'static str> {
        let task = self.queues[id.queue].tasks.get_mut(&id.number).ok_or(NO_TURN)?;
        match task.stage {
            Stage::AwaitingTurn => Ok(Some(task.bell.get_or_insert_default().clone())),
            Stage::TurnedAway(why) => Err(why),
            _ if task.has_turn => Ok(None),
            _ => Err(NO_TURN),
        }
    }

    /// The task is ready to start, unless it has started or is in line already.
    pub(super) fn join_line(&mut self, id: TaskId, bytes: usize, now: Now) {
        if !matches!(self.stage(id), Stage::Preparing) {
            return;
        }
        // The first polls open together, so the other queues' tasks may be just behind this one.
        for queue in self.queues.iter_mut().filter(|queue| queue.next_task_by.is_none()) {
            queue.expect_next_task(now.instant);
        }
        self.queues[id.queue].join_line(id.number, bytes, now.instant);
    }

    pub(super) fn stage(&self, id: TaskId) -> Stage {
        self.queues[id.queue].tasks.get(&id.number).map_or(Stage::Finished, |task| task.stage)
    }

    /// What a task that has joined the line is to do now.
    pub(super) fn ask(&mut self, id: TaskId, latest: Option<Instant>, has_room: bool, now: Now) -> Step {
        let waiting = match self.stage(id) {
            Stage::InLine(waiting) => Waiting { latest, ..waiting },
            Stage::Started(started) => return Step::Start { started, tasks: Vec::new() },
            _ => return Step::Refuse("it had left the line"),
        };
        self.queues[id.queue].move_to(id.number, Stage::InLine(waiting));
        let is_first = self.queues[id.queue].line[0] == id.number;
        let told = match is_first.then(|| self.next_call(id.queue, waiting, has_room, now)) {
            Some(Ok(tasks)) => return self.start_call(id.queue, tasks, now),
            Some(Err(Obstacle::Refuse(why))) => {
                self.queues[id.queue].move_to(id.number, Stage::Preparing);
                return Step::Refuse(why);
            }
            Some(Err(Obstacle::Wait(blocked))) => Some(blocked),
            None => None,
        };
        let queue = &mut self.queues[id.queue];
        queue.told = told.or(queue.told);
        let task = queue.tasks.get_mut(&id.number).expect("a task in line should be in hand");
        Step::Wait { until: told.and_then(|it| it.until), is_first, bell: task.bell.get_or_insert_default().clone() }
    }

    /// How many tasks of the line may start now, as one call.
    fn next_call(&self, index: usize, first: Waiting, has_room: bool, now: Now) -> Result<usize, Obstacle> {
        let queue = &self.queues[index];
        // Waits for `blocked` to end, unless that is known to be too late.
        let wait = |blocked: Blocked, give_up: Option<Instant>| {
            let is_too_late = give_up.is_some_and(|at| blocked.until.map_or(at <= now.instant, |until| at < until));
            (!is_too_late).then(|| Obstacle::Wait(Blocked { until: blocked.until.or(give_up), ..blocked }))
        };
        let tasks = self.size_of_next_call(index, first, now);
        let tasks = tasks.map_err(|due| Obstacle::Wait(Blocked::until(Reason::Concurrency, due)))?;

        // One group must not hold up the line, unless its task can't be requeued.
        let group = self.group_limiter(index, queue.tasks[&queue.line[0]].group);
        let (awaited_group, requeued_group) = if queue.requeues { (None, group) } else { (group, None) };
        if let Err(advice) =
            self.limiters_of(index).chain(awaited_group).try_for_each(|limiter| limiter.check_advice(now))
        {
            match wait(advice, queue.heeds_advice_until(first, advice, now.instant)) {
                Some(obstacle) => return Err(obstacle),
                None if queue.requeues && advice.reason == Reason::Rate => return Err(Obstacle::Refuse(NO_TURN)),
                None if queue.requeues => return Err(Obstacle::Refuse(PAUSED)),
                // Failing it would spend a retry for sure.
                None => {}
            }
        }
        if self.is_set_aside(index, queue.tasks[&queue.line[0]].input, now) {
            return Err(Obstacle::Refuse(SET_ASIDE));
        }
        self.check_watch(index, tasks, first, now.instant).map_err(Obstacle::Wait)?;
        if let Some(group) = requeued_group
            && let Err(soon) = group.check_start(tasks, now)
        {
            let waits = soon.and_then(|soon| wait(soon, queue.waits_for_limits_until(first)));
            return Err(waits.unwrap_or(Obstacle::Refuse(GROUP_HELD_BACK)));
        }
        let allowed = self.limiters_of(index).try_for_each(|limiter| limiter.check_limits(tasks, now));
        let allowed =
            allowed.and_then(|()| awaited_group.map_or(Ok(()), |it| it.check_limits(it.open_jobs.len() + tasks, now)));
        let allowed = allowed.and_then(|()| self.check_turn(index, now));
        match allowed.and(if has_room { Ok(()) } else { Err(Blocked::by(Reason::NoRoom)) }) {
            Ok(()) => Ok(tasks),
            Err(Blocked { reason: Reason::NotHolder, .. }) => Err(Obstacle::Refuse(LEASE_LOST)),
            Err(_) if self.must_hand_over(index, now) => Err(Obstacle::Refuse(NO_TURN)),
            Err(blocked) => {
                Err(wait(blocked, queue.waits_for_limits_until(first)).unwrap_or(Obstacle::Refuse(NO_TURN)))
            }
        }
    }

    /// The other queues under its named limit that have the better right to the next start.
    fn rivals(&self, index: usize) -> impl Iterator<Item = (usize, &StartQueue)> {
        let queue = &self.queues[index];
        let shared = queue.limiters.get(1);
        let candidates = self.queues.iter().enumerate().take(if shared.is_some() { usize::MAX } else { 0 });
        candidates.filter(move |(_, other)| {
            let is_before =
                |limiter: &usize| turns::goes_before(&other.spec, &queue.spec, &self.limiters[*limiter].state.leads);
            other.limiters.get(1) == shared && shared.is_some_and(is_before)
        })
    }

    /// No poll opens any more, so its call could pass a task that has the better right. A poll that is still open shows
    /// that its queue has no such task.
    fn must_hand_over(&self, index: usize, now: Now) -> bool {
        let may_have_task = |(_, rival): (usize, &StartQueue)| rival.polls == 0 || !rival.tasks.is_empty();
        self.queues[index].budget.is_handing_over(now.instant) && self.rivals(index).any(may_have_task)
    }

    fn check_turn(&self, index: usize, now: Now) -> Result<(), Blocked> {
        if self.must_hand_over(index, now) {
            return Err(Blocked::by(Reason::NamedLimit));
        }
        for (other, queue) in self.rivals(index) {
            // What its own limits hold back is in nobody's way.
            let own = self.own_limiter(other);
            let is_free = |tasks| {
                queue.suspects == 0 && own.check_advice(now).and_then(|()| own.check_limits(tasks, now)).is_ok()
            };
            let call = queue.first_in_line().and_then(|first| self.size_of_next_call(other, first, now).ok());
            match (call, queue.next_task_by) {
                (Some(tasks), _) if is_free(tasks) => return Err(Blocked::by(Reason::NamedLimit)),
                (None, Some(by)) if queue.is_busy && is_free(1) => {
                    Blocked::before(Reason::NamedLimit, by, now.instant)?
                }
                _ => {}
            }
        }
        Ok(())
    }
}
