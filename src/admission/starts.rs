//! Step 3: when a ready task starts.
//!
//! Only the first ready task asks the limiters, at the moment when it would start. So nothing is booked ahead, and a
//! change of any limit holds for the very next call. A batch is the first few ready tasks of one lane.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::blocked::{Blocked, Reason, Refusal, Scope};
use super::core::{Core, QueueId, TaskId};
use super::lanes::{FULL_BATCH_BYTES, Ready, Stage, Started, TaskNumber};
use super::limiter::{Demand, check_all};
use super::queue::Queue;
use crate::lease::Now;
use crate::model::MAX_BATCH_BYTES;

/// How long a task waits for a pause to end if it could be requeued instead, which takes about as long.
pub(super) const PATIENCE_FOR_A_PAUSE: Duration = Duration::from_secs(10);
/// And if it can't be requeued: long enough for an API that counts by the minute.
const PATIENCE_WITHOUT_REQUEUE: Duration = Duration::from_secs(65);
/// A lane gets its slot this long before its group's rate allows the start, so that timers' lateness doesn't add up.
pub(super) const GROUP_LEAD: Duration = Duration::from_millis(10);
/// Under a named limit, a busy queue's next task is a poll's round trip away, and its start is kept for this long.
/// Otherwise slots that come free together would go to whoever has a task ready, whatever the weights.
const TIME_FOR_NEXT_TASK: Duration = Duration::from_millis(250);

/// What a waiting task is to do.
pub(super) enum Step<T> {
    Go(T),
    /// Ask again at that time, or when notified.
    Wait {
        until: Option<Instant>,
        is_first: bool,
        notify: Arc<Notify>,
    },
    Refuse(Refusal),
}

/// The start, with all the tasks of the call if it is this task that has just started it.
pub(super) type Start = (Started, Vec<TaskNumber>);

/// What the first ready task can do.
enum NextCall {
    Now { tasks: usize },
    Later(Blocked),
    Never(Refusal),
}

impl Core {
    /// Whether a task has got its slot yet.
    pub(super) fn ask_for_slot(&mut self, task: TaskId) -> Step<()> {
        let lanes = &mut self.queue_mut(task.queue).lanes;
        match lanes.stage(task.number) {
            Stage::Queued { .. } => Step::Wait { until: None, is_first: false, notify: lanes.notifier(task.number) },
            Stage::Refused(refusal) => Step::Refuse(refusal),
            Stage::Finished => Step::Refuse(Refusal::Ended),
            Stage::Preparing | Stage::Ready(_) | Stage::Started(_) => Step::Go(()),
        }
    }

    /// The task has prepared. Its input has this size now, since a payload or a layer may have changed it.
    pub(super) fn mark_ready(&mut self, task: TaskId, bytes: usize, now: Now) {
        if !matches!(self.queue(task.queue).lanes.stage(task.number), Stage::Preparing) {
            return;
        }
        // The first polls open together, so the other queues' tasks may be just behind this one.
        for queue in self.queues.iter_mut().filter(|queue| queue.next_task_by.is_none()) {
            queue.expect_next_task(now.instant);
        }
        let queue = self.queue_mut(task.queue);
        if queue.lanes.ready_count() == 0 {
            queue.is_busy = queue.next_task_by.is_some_and(|by| now.instant <= by);
        }
        queue.lanes.update(task.number, |task| {
            task.bytes = bytes;
            task.stage = Stage::Ready(Ready { since: now.instant, latest: None });
        });
    }

    /// What a ready task is to do now. `has_room` says whether the handler can take another call.
    pub(super) fn ask_to_start(
        &mut self,
        task: TaskId,
        latest: Option<Instant>,
        has_room: bool,
        now: Now,
    ) -> Step<Start> {
        let lanes = &mut self.queue_mut(task.queue).lanes;
        match lanes.stage(task.number) {
            Stage::Ready(ready) => lanes.move_to(task.number, Stage::Ready(Ready { latest, ..ready })),
            Stage::Started(started) => return Step::Go((started, Vec::new())),
            _ => return Step::Refuse(Refusal::Ended),
        }
        let Some((number, ready)) = lanes.first_ready().filter(|(number, _)| *number == task.number) else {
            return Step::Wait { until: None, is_first: false, notify: lanes.notifier(task.number) };
        };
        match self.next_call(task.queue, number, ready, has_room, now) {
            NextCall::Now { tasks } => Step::Go(self.start_call(task.queue, tasks, now)),
            NextCall::Later(blocked) => {
                let lanes = &mut self.queue_mut(task.queue).lanes;
                lanes.blocked_on = Some(blocked);
                Step::Wait { until: blocked.until, is_first: true, notify: lanes.notifier(number) }
            }
            NextCall::Never(refusal) => {
                self.queue_mut(task.queue).lanes.move_to(number, Stage::Preparing);
                Step::Refuse(refusal)
            }
        }
    }

    /// Wakes the first ready task of each queue, if what it waits for has changed.
    pub(crate) fn wake_ready_tasks(&self, now: Now) {
        for id in self.queue_ids() {
            let lanes = &self.queue(id).lanes;
            let Some((blocked_on, (number, ready))) = lanes.blocked_on.zip(lanes.first_ready()) else { continue };
            let next = self.next_call(id, number, ready, blocked_on.reason != Reason::NoRoom, now);
            if !matches!(next, NextCall::Later(blocked) if blocked == blocked_on) {
                lanes.notify(number);
            }
        }
    }

    fn next_call(&self, id: QueueId, first: TaskNumber, ready: Ready, has_room: bool, now: Now) -> NextCall {
        let queue = self.queue(id);
        let task = queue.lanes.task(first);
        let tasks = match self.size_of_next_call(id, ready, now) {
            Ok(tasks) => tasks,
            Err(due) => return NextCall::Later(Blocked::until(Reason::Concurrency, due)),
        };
        let check = |is_forced| check_all(self.limiters(id, task.lane), Demand::Start { tasks, is_forced }, now);

        let mut allowed = check(false);
        if let Err(blocked @ Blocked { is_advisory: true, .. }) = allowed {
            match queue.wait_or_refuse(ready, blocked, now.instant) {
                NextCall::Never(_) if !queue.requeues => allowed = check(true),
                next => return next,
            }
        }
        if queue.requeues && queue.is_input_waiting(task.input, now) {
            return NextCall::Never(Refusal::InputWaits);
        }
        let has_time_to_wait = ready.latest.is_none_or(|latest| queue.first_late_try <= latest);
        if now.instant < queue.first_late_try && has_time_to_wait && queue.judge.keeps_failing(task.input) {
            return NextCall::Later(Blocked::until(Reason::Rate, queue.first_late_try));
        }
        if let Err(blocked) = self.check_isolation(id, tasks, ready, now.instant) {
            return NextCall::Later(blocked);
        }
        let allowed = allowed.and_then(|()| self.check_fair_share(id, now));
        match allowed.and(if has_room { Ok(()) } else { Err(Blocked::by(Reason::NoRoom)) }) {
            Ok(()) => NextCall::Now { tasks },
            Err(Blocked { reason: Reason::NotHolder, .. }) => NextCall::Never(Refusal::LeaseLost),
            Err(_) if self.must_hand_over(id, now) => NextCall::Never(Refusal::NoStartInTime),
            Err(blocked) => queue.wait_or_refuse(ready, blocked, now.instant),
        }
    }

    /// How many ready tasks make the next call. The error is when a batch that is not full is due.
    fn size_of_next_call(&self, id: QueueId, first: Ready, now: Now) -> Result<usize, Instant> {
        let queue = self.queue(id);
        let Some(batch) = queue.spec.batch else { return Ok(1) };
        let (lanes, total) = (&queue.lanes, queue.lanes.total());
        let candidates = lanes.ready_beside_first().map(|(_, task)| task);
        let can_join = if total.suspects == 0 && !queue.reserves_slots() {
            // The batch got its slots together, and waits only for those that are still preparing.
            candidates.clone().next().map_or(1, |task| lanes.counts_of(task.lane).unstarted)
        } else if lanes.ready_suspects() > 0 {
            // A suspect is in no batch, and no further task is claimed while it waits.
            candidates.clone().take_while(|task| !task.is_suspect).count()
        } else {
            usize::MAX
        };
        let size = batch.size.min(queue.limiter.slots()).min(self.largest_call(id, None)).min(can_join).max(1);
        let due = first.since + batch.wait;
        // This spares a long list from being added up for each task that joins it.
        if lanes.ready_count() < size && total.unstarted_shares < lanes.whole_call() && now.instant < due {
            return Err(due);
        }
        let mut bytes = 0;
        let fitting = candidates.clone().take(size).take_while(|task| {
            bytes += task.bytes;
            bytes <= MAX_BATCH_BYTES
        });
        let fitting = fitting.count().max(1);
        let has_no_room = candidates.clone().nth(fitting).is_some() || bytes > FULL_BATCH_BYTES;
        if fitting == size || has_no_room || now.instant >= due { Ok(fitting) } else { Err(due) }
    }

    /// The other queues under its named limit that have the better right to the next start.
    fn rivals(&self, id: QueueId) -> impl Iterator<Item = QueueId> {
        let own = self.queue(id);
        let shares = self.named_limit(id).map(|named_limit| &named_limit.shares);
        self.queue_ids().filter(move |other| {
            let (Some(shares), other) = (shares, self.queue(*other)) else { return false };
            // Of two with the same lead, the heavier goes first.
            let rank = |queue: &Queue| (shares.lead(&queue.spec.name), -(queue.spec.weight as f64));
            other.named_limit == own.named_limit && rank(other) < rank(own)
        })
    }

    /// No poll opens any more, so its call could pass a task that has the better right. A poll that is still open shows
    /// that its queue has no such task.
    fn must_hand_over(&self, id: QueueId, now: Now) -> bool {
        let may_have_task = |rival| self.queue(rival).polls == 0 || self.queue(rival).lanes.total().tasks > 0;
        self.queue(id).budget.is_handing_over(now.instant) && self.rivals(id).any(may_have_task)
    }

    fn check_fair_share(&self, id: QueueId, now: Now) -> Result<(), Blocked> {
        if self.must_hand_over(id, now) {
            return Err(Blocked::by(Reason::NamedLimit));
        }
        for rival_id in self.rivals(id) {
            let rival = self.queue(rival_id);
            // A rival that its own limits hold back is in nobody's way.
            let is_free = |tasks| {
                let start = Demand::Start { tasks, is_forced: false };
                rival.lanes.total().suspects == 0 && rival.limiter.check(start, now).is_ok()
            };
            let call =
                rival.lanes.first_ready().and_then(|(_, first)| self.size_of_next_call(rival_id, first, now).ok());
            match (call, rival.next_task_by) {
                (Some(tasks), _) if is_free(tasks) => return Err(Blocked::by(Reason::NamedLimit)),
                (None, Some(by)) if rival.is_busy && is_free(1) => {
                    Blocked::before(Reason::NamedLimit, by, now.instant)?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Queue {
    pub(super) fn expect_next_task(&mut self, now: Instant) {
        self.next_task_by = Some(now + TIME_FOR_NEXT_TASK);
    }

    /// A task waits for a block to end, unless that is known to be too late.
    fn wait_or_refuse(&self, task: Ready, blocked: Blocked, now: Instant) -> NextCall {
        let for_limit = self.waits_for_limit_until(task);
        let (gives_up, refusal) = match blocked {
            // The ready tasks of other groups are behind it.
            Blocked { scope: Scope::Group, until, .. } if self.requeues => {
                let soon = if until.is_some() { now + 2 * GROUP_LEAD } else { now };
                (for_limit.into_iter().chain([soon]).min(), Refusal::GroupBlocked)
            }
            Blocked { is_advisory: false, .. } => (for_limit, Refusal::NoStartInTime),
            Blocked { reason: Reason::Rate | Reason::Concurrency, .. } => {
                (self.heeds_advice_until(task, blocked, now), Refusal::NoStartInTime)
            }
            Blocked { .. } => (self.heeds_advice_until(task, blocked, now), Refusal::Paused),
        };
        let is_too_late = gives_up.is_some_and(|at| blocked.until.map_or(at <= now, |until| at < until));
        if is_too_late {
            NextCall::Never(refusal)
        } else {
            NextCall::Later(Blocked { until: blocked.until.or(gives_up), ..blocked })
        }
    }

    /// Without a time, it waits for as long as it takes.
    fn heeds_advice_until(&self, task: Ready, advice: Blocked, now: Instant) -> Option<Instant> {
        let patience = match (advice, self.requeues) {
            // It would only take the place of a probe that may fare better.
            (Blocked { reason: Reason::Breaker, .. }, true) => Some(now),
            (Blocked { reason: Reason::Rate | Reason::Concurrency, .. }, false) => None,
            (Blocked { reason: Reason::Rate, .. } | Blocked { until: None, .. }, true) => {
                Some(task.since + self.budget.longest_wait.max(self.patience))
            }
            (Blocked { until: None, .. }, false) => Some(task.since + PATIENCE_WITHOUT_REQUEUE),
            (_, true) => Some(now + PATIENCE_FOR_A_PAUSE),
            (_, false) => Some(now + PATIENCE_WITHOUT_REQUEUE),
        };
        patience.into_iter().chain(task.latest).min()
    }

    /// The budget has left time for a wait under the deployed rate.
    fn waits_for_limit_until(&self, task: Ready) -> Option<Instant> {
        let longest_wait = self.budget.longest_wait;
        let out_of_time = task.latest.map(|latest| latest.max(task.since) + longest_wait);
        let out_of_patience = self.requeues.then(|| task.since + longest_wait.max(self.patience));
        out_of_time.into_iter().chain(out_of_patience).min()
    }
}
