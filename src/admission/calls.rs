//! Step 4: a call, from its start until its tasks have left. What it takes from the limiters, and what they learn.

use tokio::time::Instant;

use super::blocked::Reason;
use super::core::{Core, OpenCall, QueueId, TaskId};
use super::judging::Judged;
use super::lanes::{LaneId, Stage, Started};
use super::limiter::{Call, Limiter};
use super::outcome::{Fault, Outcome, Verdict};
use super::pace::{Attempt, History};
use super::queue::Views;
use super::rate::MOST_LATENESS;
use super::starts::Start;
use super::units::HIGHEST_COST;
use crate::lease::{CallSeq, Now};
use crate::model::before;

impl Core {
    /// It comes after every call that the breakers know of, even if another worker's clock was ahead.
    fn next_seq(&mut self, id: QueueId, lane: LaneId, now: Now) -> CallSeq {
        let known = self.limiters(id, lane).map(|limiter| limiter.state.breaker.ignore_through);
        self.last_call = CallSeq::new(now.wall, 0).max(known.fold(self.last_call, CallSeq::max).next());
        self.last_call
    }

    pub(super) fn open_call(&mut self, call: CallSeq) -> &mut OpenCall {
        self.calls.get_mut(&call).expect("a call should be open while a task has its slot")
    }

    /// When the call that starts now would have started on a host that is never late. Only a wait for a rate is caught
    /// up, and each of the starts that follow it is due one gap after the last.
    fn due_time(&self, id: QueueId, lane: LaneId, now: Instant) -> Instant {
        let waited_for_rate = self.queue(id).lanes.blocked_on.filter(|blocked| blocked.reason == Reason::Rate);
        let Some(end_of_wait) = waited_for_rate.and_then(|blocked| blocked.until) else { return now };
        let allowed = self.limiters(id, lane).map(Limiter::next_start).fold(end_of_wait, Instant::max);
        allowed.clamp(before(now, MOST_LATENESS).min(now), now)
    }

    /// Starts the first few ready tasks, once every limiter has allowed it.
    pub(super) fn start_call(&mut self, id: QueueId, tasks: usize, now: Now) -> Start {
        let queue = self.queue(id);
        let numbers = Vec::from_iter(queue.lanes.ready_beside_first().take(tasks).map(|(number, _)| number));
        let lane = queue.lanes.task(numbers[0]).lane;
        let due = self.due_time(id, lane, now.instant);
        let inputs = numbers.iter().map(|number| queue.lanes.task(*number).input);
        let history_of =
            |input| if queue.inputs.blame(input).is_some() { History::Blamed } else { queue.judge.history(input) };
        let history = inputs.map(history_of).min().unwrap_or(History::Clean);
        let is_pace_limited = self.limiters(id, None).any(|limiter| limiter.is_pace_limited(due));
        let attempt = Attempt::new(now.instant, tasks, is_pace_limited, history);

        let is_breakers_probe = self.limiters(id, lane).any(|limiter| limiter.state.is_breaker_open());
        let started = Started { at: now.instant, is_breakers_probe };
        let charged_units = queue.limiter.state.units.mean().unwrap_or(0.0);
        let call =
            Call { seq: self.next_seq(id, lane, now), attempt, is_probe: self.is_backing_off(id), was_busy: false };
        let in_group = self.queue(id).group_limiter(lane).map_or(call, |group| group.own_view_of(call, due));
        let views = Views { wider: call, group: in_group };

        let units = tasks as f64 * charged_units;
        for limiter in self.limiters_mut(id, lane) {
            limiter.start(views.for_limiter(limiter), due);
            limiter.charge_units(units, now);
        }
        let (queue, named_limit) = self.queue_and_named_limit(id);
        if let Some(named_limit) = named_limit {
            // Under a limit on units it is those that are shared, and otherwise starts.
            let cost = if named_limit.limiter.units().is_some() { units } else { 1.0 };
            named_limit.shares.serve(&queue.spec.name);
            named_limit.shares.charge(&queue.spec.name, cost, queue.spec.weight as f64);
        }
        lane.inspect(|digest| queue.groups.remember_start(*digest, now));
        queue.expect_next_task(now.instant);
        if lane.is_none_or(|digest| queue.groups.get(digest).failing.is_none()) {
            queue.judge.started(call.seq, queue.lanes.task(numbers[0]).input);
        }
        for number in &numbers {
            queue.lanes.update(*number, |task| {
                task.stage = Stage::Started(started);
                task.call = Some(call.seq);
            });
        }
        let (outcome, unanswered, holding_slots) = (Outcome::Nothing, tasks, tasks);
        let open = OpenCall {
            queue: id,
            lane,
            views,
            outcome,
            unanswered,
            refused: 0,
            failed: 0,
            holding_slots,
            charged_units,
        };
        self.calls.insert(call.seq, open);
        (started, numbers)
    }

    /// Takes what became of a task and what its output says that it cost, and says how a failure is to be reported.
    pub(super) fn finish(&mut self, task: TaskId, outcome: &Outcome, cost: Option<f64>, now: Now) -> Verdict {
        let lanes = &mut self.queue_mut(task.queue).lanes;
        let (stage, call) = (lanes.stage(task.number), lanes.task(task.number).call);
        lanes.move_to(task.number, Stage::Finished);
        let judged = match (stage, call) {
            (Stage::Finished, _) => Judged::as_it_is(outcome.clone()),
            (Stage::Started(_), Some(call)) => self.record_answer(task, call, outcome, cost, now),
            // These say nothing of the work. They are most of what happens while tasks are claimed ahead.
            _ if matches!(outcome, Outcome::NotStarted | Outcome::Nothing) => Judged::as_it_is(outcome.clone()),
            // A layer, a download or a job's item may answer for a task that has not started.
            _ => {
                let call =
                    Call::unstarted(self.next_seq(task.queue, task.lane, now), self.is_backing_off(task.queue), now);
                let outcome = self.queue_mut(task.queue).without_judging(outcome.clone(), now);
                let for_wider = self.record_for_input(task, &outcome, Views::alike(call), now);
                self.record_for_limiters(task, &for_wider, Views::alike(call), 0, now);
                Judged::as_it_is(outcome)
            }
        };
        // A probe that ran out of time met the outage, even if another has closed the breaker since.
        let was_probe = matches!(stage, Stage::Started(Started { is_breakers_probe: true, .. }));
        let was_cut_short = was_probe && matches!(outcome, Outcome::Failed { fault: Fault::OutOfTime, .. });
        let is_blameless = was_cut_short || judged.deserves_requeue;
        self.queue(task.queue).verdict(task.lane, if is_blameless { &Outcome::NotStarted } else { &judged.outcome })
    }

    /// One task of a call has its outcome. A refusal can't wait for the call's other tasks, since its pause is to
    /// hold back the very next start.
    fn record_answer(&mut self, task: TaskId, call: CallSeq, outcome: &Outcome, cost: Option<f64>, now: Now) -> Judged {
        let OpenCall { views, charged_units, .. } = self.calls[&call];
        self.settle_units(task.queue, outcome, cost, charged_units, now);
        self.queue_mut(task.queue).inputs.record_survival(task.input, outcome);
        let judged = self.judge(task, call, outcome.clone(), now);
        let outcome = self.record_for_input(task, &judged.outcome, views, now);
        let refusal = judged.rejection.as_ref().or(outcome.is_refusal().then_some(&outcome));
        if let Some(refusal) = refusal {
            self.record_for_limiters(task, refusal, views, 0, now);
        }
        let open = self.open_call(call);
        open.unanswered -= 1;
        open.refused += usize::from(refusal.is_some());
        if outcome.weight() > open.outcome.weight() {
            open.outcome = outcome;
        }
        if open.unanswered == 0 && !open.outcome.is_refusal() {
            let (outcome, refused) = (open.outcome.clone(), open.refused);
            self.record_for_limiters(task, &outcome, views, refused, now);
        }
        judged
    }

    /// Returns what the input can't explain.
    fn record_for_input(&mut self, task: TaskId, outcome: &Outcome, views: Views, now: Now) -> Outcome {
        let is_widespread =
            self.limiters(task.queue, task.lane).any(|it| it.is_throttling_others(views.for_limiter(it)));
        self.queue_mut(task.queue).inputs.record(
            task.input,
            outcome,
            views.wider.seq.started(),
            is_widespread,
            now.wall,
        )
    }

    /// The API has `refused` this many of the call's tasks.
    fn record_for_limiters(&mut self, task: TaskId, outcome: &Outcome, views: Views, refused: usize, now: Now) {
        let (queue, named_limit) = self.queue_and_named_limit(task.queue);
        let record = |limiter: &mut Limiter, outcome: &Outcome, call| limiter.record_call(outcome, call, refused, now);
        queue.record(task.lane, outcome, views, named_limit.map(|it| &mut it.limiter), now, record);
    }

    /// Puts a task's true cost in place of what its start was `charged`. One whose cost is not known pays the mean.
    fn settle_units(&mut self, id: QueueId, outcome: &Outcome, cost: Option<f64>, charged: f64, now: Now) {
        let is_absurd = cost.is_some_and(|cost| {
            cost > HIGHEST_COST || self.limiters(id, None).filter_map(Limiter::units).any(|units| units.is_absurd(cost))
        });
        let counts_units = self.counts_units(id);
        let queue = self.queue_mut(id);
        let units = &mut queue.limiter.state.units;
        match cost {
            Some(cost) if !is_absurd => units.add_to_mean(cost),
            None if counts_units && units.mean().is_none() && *outcome == Outcome::Succeeded => {
                units.count_missing(queue.spec.units_key.as_deref().unwrap_or_default());
            }
            _ => {}
        }
        let cost = if outcome.is_refusal() { 0.0 } else { cost.or(units.mean()).unwrap_or(0.0) };
        self.limiters_mut(id, None).for_each(|limiter| limiter.charge_units(cost - charged, now));
    }

    /// The task gives up its start or its part in a call, and may get ready again.
    pub(super) fn step_back(&mut self, task: TaskId, outcome: &Outcome, now: Now) {
        if matches!(self.queue(task.queue).lanes.stage(task.number), Stage::Finished) {
            return;
        }
        self.finish(task, outcome, None, now);
        self.leave_call(task, now);
        self.queue_mut(task.queue).lanes.move_to(task.number, Stage::Preparing);
        self.debug_check(task);
    }

    /// The task is reported, and its handler has stopped.
    pub(super) fn leave(&mut self, task: TaskId, now: Now) {
        self.finish(task, &Outcome::Nothing, None, now);
        self.leave_call(task, now);
        self.queue_mut(task.queue).lanes.remove(task.number);
        self.debug_check(task);
    }

    fn leave_call(&mut self, task: TaskId, now: Now) {
        let lanes = &mut self.queue_mut(task.queue).lanes;
        let Some(call) = lanes.task(task.number).call else { return };
        lanes.update(task.number, |task| task.call = None);
        let open = self.open_call(call);
        open.holding_slots -= 1;
        let (others, held_for) = (open.holding_slots, now.instant - open.views.wider.attempt.started);
        if others == 0 {
            self.calls.remove(&call);
        }
        self.limiters_mut(task.queue, task.lane).for_each(|limiter| limiter.release_slot(others, held_for));
    }
}
