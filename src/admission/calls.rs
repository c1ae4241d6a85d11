//! A call from its start until its tasks have left: what it takes from the limiters, and what they hear of it.

use tokio::time::Instant;

use super::blocked::Reason;
use super::core::{Core, OpenCall, Step, TaskId};
use super::limiter::{Call, Heard, Limiter};
use super::outcome::{Fault, Outcome, Verdict};
use super::pace::Attempt;
use super::rate::MOST_LATENESS;
use super::start_queue::{Stage, Started};
use super::{turns, units};
use crate::lease::{Digest, Now, Place};
use crate::model::before;

/// A call as the activity's limiters have it, and as its group's has.
type Calls = (Call, Option<Call>);

impl Core {
    fn new_call(&mut self, queue: usize, group: Option<Digest>, attempt: Attempt, now: Now) -> Call {
        let of_group = self.group_limiter(queue, group).map(|limiter| limiter.state.horizon);
        let horizon = self.own_limiter(queue).state.horizon.max(of_group.unwrap_or_default());
        self.last_place = Place::new(now.wall, 0).max(self.last_place.max(horizon).next());
        let is_probe = self.limiters_of(queue).any(Limiter::is_backing_off);
        Call { place: self.last_place, attempt, is_probe, was_busy: false }
    }

    /// When the call that starts now would have started on a host that is never late. Only a wait for a rate is caught
    /// up, and each of the starts that follow it is due one gap after the last.
    fn due_time(&self, index: usize, group: Option<Digest>, now: Instant) -> Instant {
        let waited_for_rate = self.queues[index].told.filter(|told| told.reason == Reason::Rate);
        let Some(end_of_wait) = waited_for_rate.and_then(|told| told.until) else { return now };
        let limiters = self.limiters_of(index).chain(self.group_limiter(index, group));
        let allowed = limiters.map(Limiter::next_start).fold(end_of_wait, Instant::max);
        allowed.clamp(before(now, MOST_LATENESS).min(now), now)
    }

    pub(super) fn start_call(&mut self, index: usize, tasks: usize, now: Now) -> Step {
        let (queue, own) = (&self.queues[index], self.own_limiter(index));
        let numbers = Vec::from_iter(queue.first_call().take(tasks));
        let group = queue.tasks[&numbers[0]].group;
        let due = self.due_time(index, group, now.instant);
        let attempt = Attempt {
            started: now.instant,
            tasks,
            was_held_back: self.limiters_of(index).any(|limiter| limiter.holds_back(due)),
            is_repeat: numbers.iter().all(|number| own.blame(queue.tasks[number].input).is_some()),
        };
        let is_breakers_probe = self.group_limiter(index, group).into_iter().chain([own]).any(Limiter::is_breaker_open);
        let started = Started { at: now.instant, is_breakers_probe };
        let charged = own.state.mean_units.map_or(0.0, |mean| mean.units);
        let call = self.new_call(index, group, attempt, now);
        let of_group = self.groups_mut(index).zip(group).map(|((groups, _), digest)| {
            let limiter = &mut groups.get_mut(digest).limiter;
            let call = limiter.as_own(call, due);
            limiter.take(call, due);
            groups.started(digest, now);
            call
        });
        let queue = &mut self.queues[index];
        for limiter in &queue.limiters {
            let limiter = &mut self.limiters[*limiter];
            limiter.take(call, due);
            limiter.charge(tasks as f64 * charged, now);
            if limiter.is_shared {
                // Under a limit on units it is those that are shared, and otherwise starts.
                let cost = if limiter.units().is_some() { tasks as f64 * charged } else { 1.0 };
                turns::take(&queue.spec, cost, &mut limiter.state.leads);
            }
        }
        queue.expect_next_task(now.instant);
        for number in &numbers {
            queue.move_to(*number, Stage::Started(started));
            queue.tasks.entry(*number).and_modify(|task| task.call = Some(call.place));
        }
        let open = OpenCall {
            call,
            of_group,
            outcome: Outcome::Nothing,
            unanswered: tasks,
            refused: 0,
            holding_slots: tasks,
            charged,
        };
        self.calls.insert(call.place, open);
        Step::Start { started, tasks: numbers }
    }

    /// Takes what became of a task and what its output says that it cost, and says how a failure is reported.
    pub(super) fn finish(&mut self, id: TaskId, outcome: &Outcome, cost: Option<f64>, now: Now) -> Verdict {
        let stage = self.stage(id);
        self.queues[id.queue].move_to(id.number, Stage::Finished);
        let place = self.queues[id.queue].tasks.get(&id.number).and_then(|task| task.call);
        match (stage, place) {
            (Stage::Finished, _) => {}
            (Stage::Started(_), Some(place)) => self.answer(id, place, outcome, cost, now),
            // A layer, a download or a job's slot may answer for a task that has not started.
            _ => {
                let call = self.new_call(id.queue, id.group, Attempt::of_one(now.instant), now);
                let calls = (call, id.group.map(|_| call));
                let outcome = self.hear_of_input(id, outcome, calls, now);
                self.tell_limiters(id, &outcome, calls, 0, now);
            }
        }
        // A probe that ran out of time met the outage, even if another has closed the breaker since.
        let was_probe = matches!(stage, Stage::Started(Started { is_breakers_probe: true, .. }));
        let was_cut_short = was_probe && matches!(outcome, Outcome::Failed { fault: Fault::OutOfTime, .. });
        let outcome = if was_cut_short { &Outcome::NotStarted } else { outcome };
        self.own_limiter(id.queue).verdict(outcome, self.group_limiter(id.queue, id.group))
    }

    /// One task of a call has its outcome. A refusal can't wait for the call's other tasks, since its pause is to
    /// hold back the very next start.
    fn answer(&mut self, id: TaskId, place: Place, outcome: &Outcome, cost: Option<f64>, now: Now) {
        let OpenCall { call, of_group, charged, .. } = self.calls[&place];
        let calls = (call, of_group);
        self.settle_units(id.queue, outcome, cost, charged, now);
        self.queues[id.queue].watch.clear(id.input);
        let outcome = self.hear_of_input(id, outcome, calls, now);
        if outcome.is_refusal() {
            self.tell_limiters(id, &outcome, calls, 0, now);
        }
        let open = self.calls.get_mut(&place).expect("a call should be open while a task has its slot");
        open.unanswered -= 1;
        open.refused += usize::from(outcome.is_refusal());
        if outcome.weight() > open.outcome.weight() {
            open.outcome = outcome;
        }
        if open.unanswered > 0 || open.outcome.is_refusal() {
            return;
        }
        let (outcome, refused) = (open.outcome.clone(), open.refused);
        self.tell_limiters(id, &outcome, calls, refused, now);
    }

    fn hear_of_input(&mut self, id: TaskId, outcome: &Outcome, (call, of_group): Calls, now: Now) -> Outcome {
        let limiters = self.limiters_of(id.queue).map(|limiter| (limiter, call));
        let mut limiters = limiters.chain(self.group_limiter(id.queue, id.group).zip(of_group));
        let is_in_crowd = limiters.any(|(limiter, call)| limiter.is_throttling_others(call));
        drop(limiters);
        let own = &mut self.limiters[self.queues[id.queue].limiters[0]];
        own.hear_of_input(id.input, outcome, call.place, is_in_crowd, now)
    }

    /// The vendor has `refused` this many of the call's tasks.
    fn tell_limiters(&mut self, id: TaskId, outcome: &Outcome, (call, of_group): Calls, refused: usize, now: Now) {
        let tell = |limiter: &mut Limiter, outcome: &Outcome, call: Call| {
            if refused > 0 && outcome.is_taken() {
                limiter.hear_of_part(call.attempt.tasks - refused, call);
            }
            limiter.hear(outcome, call, now);
        };
        let is_probing = self.limiters_of(id.queue).any(|limiter| limiter.state.throttle_wait.is_some());
        let shared = self.groups_mut(id.queue).zip(id.group.zip(of_group)).map(|((groups, own), (digest, call))| {
            groups.change(digest, own, now, |group, own| {
                let Heard { by_activity, by_group } = own.share_blame((digest, group), outcome, call, is_probing, now);
                tell(group, &by_group, call);
                by_activity
            })
        });
        for limiter in &self.queues[id.queue].limiters {
            tell(&mut self.limiters[*limiter], shared.as_ref().unwrap_or(outcome), call);
        }
    }

    /// Puts a task's true cost in place of what its start was `charged`. One whose cost is not known pays the mean.
    fn settle_units(&mut self, index: usize, outcome: &Outcome, cost: Option<f64>, charged: f64, now: Now) {
        let mut limits = self.limiters_of(index).filter_map(Limiter::units);
        let is_absurd = move |cost| cost > units::HIGHEST_COST || limits.any(|units| units.is_absurd(cost));
        let (is_absurd, counts_units) = (cost.is_some_and(is_absurd), self.counts_units(index));
        let queue = &self.queues[index];
        if !counts_units && queue.spec.units_key.is_none() && cost.is_none() {
            return;
        }
        let pointers = queue.spec.units_key.as_deref().unwrap_or_default();
        let state = &mut self.limiters[queue.limiters[0]].state;
        match cost {
            Some(cost) if !is_absurd => units::add_to_mean(state, cost),
            None if counts_units && state.mean_units.is_none() && *outcome == Outcome::Succeeded => {
                units::count_missing(state, pointers);
            }
            _ => {}
        }
        let mean = state.mean_units.map_or(0.0, |mean| mean.units);
        let cost = if outcome.is_refusal() { 0.0 } else { cost.unwrap_or(mean) };
        for limiter in &queue.limiters {
            self.limiters[*limiter].charge(cost - charged, now);
        }
    }

    /// The task gives up its place in the line or in its call, and may join the line again.
    pub(super) fn step_back(&mut self, id: TaskId, outcome: &Outcome, now: Now) {
        if matches!(self.stage(id), Stage::Finished) {
            return;
        }
        self.finish(id, outcome, None, now);
        self.give_back_slot(id);
        self.queues[id.queue].move_to(id.number, Stage::Preparing);
    }

    /// The task is reported, and its handler has stopped.
    pub(super) fn leave(&mut self, id: TaskId, now: Now) {
        self.finish(id, &Outcome::Nothing, None, now);
        self.give_back_slot(id);
        self.queues[id.queue].remove(id.number);
    }

    fn give_back_slot(&mut self, id: TaskId) {
        let queue = &mut self.queues[id.queue];
        let Some(place) = queue.tasks.get_mut(&id.number).and_then(|task| task.call.take()) else { return };
        let open = self.calls.get_mut(&place).expect("a call should be open while a task has its slot");
        open.holding_slots -= 1;
        let is_last = open.holding_slots == 0;
        if is_last {
            self.calls.remove(&place);
        }
        for limiter in &queue.limiters {
            self.limiters[*limiter].give_back(is_last);
        }
        if let Some(((groups, _), group)) = queue.groups.as_mut().zip(id.group) {
            groups.get_mut(group).limiter.give_back(is_last);
        }
    }
}
