//! An activity's polls and tasks in hand, and the one line in which those tasks wait for their starts.
//!
//! Only the first in line asks the limiters, at the moment when it would start. So nothing is booked ahead, and a
//! change of any limit holds for the very next call. A batch is the first few in line.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::blocked::{Blocked, Reason};
use super::budget::Budget;
use super::groups::{Group, Groups};
use super::limiter::Ahead;
use super::lobby::Lobby;
use super::watch::Watch;
use crate::config::{ActivitySpec, LONGEST_WAIT_FOR_TURN};
use crate::lease::{Digest, Place};
use crate::model::{MAX_BATCH_BYTES, MAX_PAYLOAD_BYTES};

/// How long a task in hand waits for a pause to end, if it could be requeued instead, and if not.
pub(super) const PATIENCE_WITH_REQUEUE: Duration = Duration::from_secs(10);
const PATIENCE_WITHOUT: Duration = Duration::from_secs(65);
/// A batch with fewer bytes has room for any further input.
const FULL_BATCH_BYTES: u64 = (MAX_BATCH_BYTES - MAX_PAYLOAD_BYTES) as u64;
/// A busy queue's next task is a poll's round trip away, and its turn is kept for this long. Otherwise slots that
/// come free together would go to whoever has a task in hand, whatever the weights.
const TIME_FOR_NEXT_TASK: Duration = Duration::from_millis(250);

pub(crate) struct StartQueue {
    pub(super) spec: Arc<ActivitySpec>,
    pub(super) requeues: bool,
    pub(super) claims_ahead: bool,
    /// Its own limiter, and then that of its named limit.
    pub(crate) limiters: Vec<usize>,
    pub(crate) budget: Budget,
    /// The event's limit on the tasks that one invocation takes.
    pub(super) max_tasks: u64,
    pub(super) reached_max_tasks: Option<Instant>,
    pub(super) polls: usize,
    /// All tasks so far. Each has its count as its number.
    pub(super) received: u64,
    /// From its arrival until it is reported and its handler has stopped.
    pub(super) tasks: BTreeMap<u64, Task>,
    /// The tasks that have yet to start, and their shares of a call added up.
    pub(super) waiting: usize,
    waiting_shares: u64,
    pub(super) line: VecDeque<u64>,
    /// What the first in line was last told to wait for.
    pub(super) told: Option<Blocked>,
    /// Under a named limit: until when its next task is expected, and whether its last came in that time.
    pub(super) next_task_by: Option<Instant>,
    pub(super) is_busy: bool,
    pub(super) watch: Watch,
    /// The tasks in hand that are to run alone.
    pub(super) suspects: usize,
    pub(super) groups: Option<(Groups, Lobby)>,
    /// The tasks in hand that have not had their groups' turns, and so have no slots.
    pub(super) without_turn: usize,
    pub(super) longest_wait_for_turn: Duration,
}

pub(super) struct Task {
    pub(super) stage: Stage,
    bytes: usize,
    pub(super) input: Digest,
    pub(super) group: Option<Digest>,
    pub(super) has_turn: bool,
    /// During a watch for crashes: whether the table has its input, and whether it is to run alone.
    pub(super) is_written_down: bool,
    pub(super) is_suspect: bool,
    /// The call whose slot it has.
    pub(super) call: Option<Place>,
    /// Rung when it is worth asking again.
    pub(super) bell: Option<Arc<Notify>>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// In the lobby, and sent away from it for this reason.
    AwaitingTurn,
    TurnedAway(&'static str),
    /// It waits for its payload, for its job's slot or for another try.
    Preparing,
    InLine(Waiting),
    Started(Started),
    Finished,
}

#[derive(Clone, Copy)]
pub(super) struct Waiting {
    pub(super) since: Instant,
    /// After this, a wait under the deployed rate could leave it less than its guaranteed time.
    pub(super) latest: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Started {
    pub(crate) at: Instant,
    pub(crate) is_breakers_probe: bool,
}

impl StartQueue {
    pub(super) fn new(spec: Arc<ActivitySpec>, limiters: Vec<usize>, budget: Budget, max_tasks: u64) -> Self {
        Self {
            spec,
            requeues: false,
            claims_ahead: false,
            limiters,
            budget,
            max_tasks,
            reached_max_tasks: None,
            polls: 0,
            received: 0,
            tasks: BTreeMap::new(),
            waiting: 0,
            waiting_shares: 0,
            line: VecDeque::new(),
            told: None,
            next_task_by: None,
            is_busy: true,
            watch: Watch::default(),
            suspects: 0,
            groups: None,
            without_turn: 0,
            longest_wait_for_turn: LONGEST_WAIT_FOR_TURN,
        }
    }

    /// No other invocation can serve it while this one holds its named limit. So once it has had its `max_tasks`, the
    /// limit's other activities poll for only one more `tick`.
    pub(crate) fn last_poll_under_named_limit(&self, tick: Duration) -> Option<Instant> {
        self.budget.own_last_poll().into_iter().chain(self.reached_max_tasks.map(|at| at + tick)).min()
    }

    /// The share of a call that an input of this size takes. A batch is full by its count or by its bytes.
    fn share(&self, bytes: usize) -> u64 {
        (bytes as u64 * self.spec.tasks_per_call() as u64).max(FULL_BATCH_BYTES).min(self.whole_call())
    }

    fn whole_call(&self) -> u64 {
        FULL_BATCH_BYTES * self.spec.tasks_per_call() as u64
    }

    /// A call has at most `largest_call` tasks, whatever the size of a batch.
    pub(super) fn ahead(&self, polls: usize, mean_units: f64, largest_call: usize) -> Ahead {
        let shares = self.waiting_shares + polls as u64 * self.share(MAX_PAYLOAD_BYTES);
        let tasks = polls + self.waiting;
        let mut calls = (shares / self.whole_call()).max((tasks / largest_call) as u64) as u32;
        // No two groups share a batch.
        if let Some(((groups, _), batch)) = self.groups.as_ref().zip(self.spec.batch) {
            calls = calls.max(groups.all().map(|(_, group)| group.unstarted.div_ceil(batch.size) as u32).sum());
        }
        let units = if calls == 0 { 0.0 } else { tasks as f64 * mean_units };
        Ahead { slots: polls + self.tasks.len() - self.without_turn, tasks, calls, units }
    }

    /// A poll has brought a task. Returns its number.
    pub(super) fn receive(&mut self, input: Digest, group: Option<Digest>, bytes: usize, is_suspect: bool) -> u64 {
        self.polls -= 1;
        self.received += 1;
        self.suspects += usize::from(is_suspect);
        self.without_turn += 1;
        let task = Task {
            stage: Stage::TurnedAway(""),
            bytes,
            input,
            group,
            has_turn: false,
            is_written_down: false,
            is_suspect,
            call: None,
            bell: None,
        };
        self.tasks.insert(self.received, task);
        if !self.uses_lobby() {
            self.give_turn(self.received);
        }
        self.received
    }

    /// A task that can't be requeued can't be turned away from the lobby, so it goes straight to the line.
    pub(super) fn uses_lobby(&self) -> bool {
        self.groups.is_some() && self.requeues
    }

    pub(super) fn await_turn(&mut self, number: u64, now: Instant) {
        let task = &self.tasks[&number];
        if let Some(((_, lobby), group)) = self.groups.as_mut().zip(task.group) {
            lobby.enter(number, group, task.bytes, now);
            self.move_to(number, Stage::AwaitingTurn);
        }
    }

    /// The task has a slot from here on.
    pub(super) fn give_turn(&mut self, number: u64) {
        let Some(task) = self.tasks.get_mut(&number) else { return };
        task.has_turn = true;
        self.without_turn -= 1;
        self.group_of(number).into_iter().for_each(|group| group.with_turn += 1);
        self.move_to(number, Stage::Preparing);
    }

    fn group_of(&mut self, number: u64) -> Option<&mut Group> {
        Some(self.groups.as_mut()?.0.get_mut(self.tasks.get(&number)?.group?))
    }

    pub(super) fn remove(&mut self, number: u64) {
        let Some(has_turn) = self.tasks.get(&number).map(|task| task.has_turn) else { return };
        if let Some(group) = self.group_of(number) {
            group.tasks -= 1;
            group.with_turn -= usize::from(has_turn);
        }
        self.without_turn -= usize::from(!has_turn);
        self.suspects -= usize::from(self.tasks.remove(&number).is_some_and(|task| task.is_suspect));
    }

    /// The tasks in line that can be in one call with the first.
    pub(super) fn first_call(&self) -> impl Iterator<Item = u64> + Clone {
        let group = self.line.front().and_then(|first| self.tasks[first].group);
        self.line.iter().copied().filter(move |number| group.is_none() || self.tasks[number].group == group)
    }

    /// The tasks in line that are not suspects. They come first.
    fn ordinary_in_line(&self) -> usize {
        let suspects = self.line.iter().rev().take(self.suspects).take_while(|it| self.tasks[it].is_suspect);
        self.line.len() - suspects.count()
    }

    /// Every change of a task's stage comes through here, which keeps the line and the counts.
    pub(super) fn move_to(&mut self, number: u64, stage: Stage) {
        let Some(task) = self.tasks.get_mut(&number) else { return };
        let (old, bytes) = (std::mem::replace(&mut task.stage, stage), task.bytes);
        let is_waiting = |stage: Stage| matches!(stage, Stage::Preparing | Stage::InLine(_));
        if is_waiting(old) {
            self.waiting -= 1;
            self.waiting_shares -= self.share(bytes);
        }
        if is_waiting(stage) {
            self.waiting += 1;
            self.waiting_shares += self.share(bytes);
        }
        if let Some(group) = self.group_of(number) {
            group.unstarted = group.unstarted + usize::from(is_waiting(stage)) - usize::from(is_waiting(old));
        }
        if let (Stage::AwaitingTurn, Some((_, lobby))) = (old, &mut self.groups) {
            lobby.leave(number);
            self.ring(number);
        }
        match (old, stage) {
            (Stage::InLine(_), Stage::InLine(_)) => {}
            (_, Stage::InLine(_)) if self.tasks[&number].is_suspect => self.line.push_back(number),
            (_, Stage::InLine(_)) => self.line.insert(self.ordinary_in_line(), number),
            (Stage::InLine(_), _) => self.leave_line(number),
            _ => {}
        }
    }

    fn leave_line(&mut self, number: u64) {
        let index = self.line.iter().position(|it| *it == number).expect("a task that is in line should be there");
        self.line.remove(index);
        self.ring(number);
        match self.line.front() {
            Some(first) if index == 0 => self.ring(*first),
            Some(_) => {}
            None => self.told = None,
        }
    }

    /// Its input has this size now, since a payload or a layer may have changed it.
    pub(super) fn join_line(&mut self, number: u64, bytes: usize, now: Instant) {
        self.move_to(number, Stage::Finished);
        self.tasks.entry(number).and_modify(|task| task.bytes = bytes);
        if self.line.is_empty() {
            self.is_busy = self.next_task_by.is_some_and(|by| now <= by);
        }
        self.move_to(number, Stage::InLine(Waiting { since: now, latest: None }));
    }

    pub(super) fn expect_next_task(&mut self, now: Instant) {
        self.next_task_by = Some(now + TIME_FOR_NEXT_TASK);
    }

    pub(super) fn ring(&self, number: u64) {
        self.tasks.get(&number).and_then(|task| task.bell.as_ref()).inspect(|bell| bell.notify_one());
    }

    pub(super) fn first_in_line(&self) -> Option<Waiting> {
        match self.tasks[self.line.front()?].stage {
            Stage::InLine(waiting) => Some(waiting),
            _ => None,
        }
    }

    /// How many tasks make the next call, of at most `slots`. The error is when a batch that is not full is due.
    pub(super) fn next_call(&self, first: Waiting, slots: usize, now: Instant) -> Result<usize, Instant> {
        let Some(batch) = self.spec.batch else { return Ok(1) };
        // A suspect is in no batch, and no further task is claimed while it waits.
        let is_ordinary = |number: &u64| !self.tasks[number].is_suspect;
        let can_join = match (&self.groups, self.tasks[&self.line[0]].group) {
            // Its batch was filled in the lobby, and only waits for those that are still preparing.
            (Some((groups, _)), Some(group)) if self.suspects == 0 && self.uses_lobby() => groups.get(group).unstarted,
            _ if self.ordinary_in_line() < self.line.len() => self.first_call().take_while(is_ordinary).count(),
            _ => usize::MAX,
        };
        let size = batch.size.min(slots).min(can_join).max(1);
        let due = first.since + batch.wait;
        // This spares a long line from being added up for each task that joins it.
        if self.line.len() < size && self.waiting_shares < self.whole_call() && now < due {
            return Err(due);
        }
        let mut bytes = 0;
        let fits = |number: &u64| {
            bytes += self.tasks[number].bytes;
            bytes <= MAX_BATCH_BYTES
        };
        let fitting = self.first_call().take(size).take_while(fits).count().max(1);
        let has_no_room = self.first_call().nth(fitting).is_some() || bytes as u64 > FULL_BATCH_BYTES;
        if fitting == size || has_no_room || now >= due { Ok(fitting) } else { Err(due) }
    }

    /// Until when a task follows a limiter's advice to wait. Without a time, it always does.
    pub(super) fn heeds_advice_until(&self, task: Waiting, advice: Blocked, now: Instant) -> Option<Instant> {
        let patience = match (advice, self.requeues) {
            // It would only take the place of a probe that may fare better.
            (Blocked { reason: Reason::Breaker, .. }, true) => Some(now),
            (Blocked { reason: Reason::Rate, .. }, false) => None,
            (Blocked { reason: Reason::Rate, .. } | Blocked { until: None, .. }, true) => {
                Some(task.since + self.budget.longest_wait.max(self.longest_wait_for_turn))
            }
            (Blocked { until: None, .. }, false) => Some(task.since + PATIENCE_WITHOUT),
            (_, true) => Some(now + PATIENCE_WITH_REQUEUE),
            (_, false) => Some(now + PATIENCE_WITHOUT),
        };
        patience.into_iter().chain(task.latest).min()
    }

    /// Until when it waits for a limit. The budget has left time for a wait under the deployed rate.
    pub(super) fn waits_for_limits_until(&self, task: Waiting) -> Option<Instant> {
        let longest_wait = self.budget.longest_wait;
        let out_of_time = task.latest.map(|latest| latest.max(task.since) + longest_wait);
        let out_of_patience = self.requeues.then(|| task.since + longest_wait.max(self.longest_wait_for_turn));
        out_of_time.into_iter().chain(out_of_patience).min()
    }
}
