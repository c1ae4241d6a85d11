//! Puts a failure before the activity's `Judge`, and turns the judgement into what the limiters are told.

use super::core::{Core, TaskId};
use super::evidence::{Circumstances, Judgement, Try};
use super::lanes::Health;
use super::outcome::{Fault, Outcome, Treatment};
use super::queue::Queue;
use crate::lease::{CallSeq, Now, OverloadSign, millis};

/// What one task's outcome means, in the light of the evidence.
pub(super) struct Judged {
    /// For the pace, if the API is taken to be overloaded.
    pub(super) rejection: Option<Outcome>,
    /// For the circuit breakers, and for all else.
    pub(super) outcome: Outcome,
    pub(super) deserves_requeue: bool,
}

impl Judged {
    pub(super) fn as_it_is(outcome: Outcome) -> Self {
        Self { rejection: None, outcome, deserves_requeue: false }
    }
}

impl Core {
    pub(super) fn judge(&mut self, task: TaskId, call: CallSeq, outcome: Outcome, now: Now) -> Judged {
        let this = Try { call, lane: task.lane, input: task.input };
        let outcome = self.queue_mut(task.queue).apply_own_loop(outcome, now);
        let is_breaker_open = self.limiters(task.queue, task.lane).any(|limiter| limiter.state.is_breaker_open());
        let open = self.open_call(call);
        open.failed += usize::from(matches!(outcome, Outcome::Failed { .. }));
        let has_call_failed = 2 * open.failed > open.views.wider.attempt.tasks;
        let queue = self.queue_mut(task.queue);
        if let (Outcome::Failed { error, treatment: Treatment::Retried, .. }, false) = (&outcome, is_breaker_open) {
            let is_singled_out = queue.judge.failed_without_requeue(this, error);
            return Judged::as_it_is(if is_singled_out { Outcome::Nothing } else { outcome });
        }
        let Outcome::Failed { error, fault, treatment: treatment @ (Treatment::Judged | Treatment::Caught) } = &outcome
        else {
            if outcome.is_success() || outcome == Outcome::JobStarted {
                queue.judge.succeeded(this, now.wall);
            }
            return Judged::as_it_is(outcome);
        };
        let is_caught = *treatment == Treatment::Caught;
        if is_breaker_open {
            return Judged::as_it_is(if is_caught { Outcome::Declined } else { outcome });
        }

        let around = Circumstances {
            has_call_failed,
            has_api_taken_blame: *fault == Fault::ApiUnavailable && !is_caught,
            looks_like_timeout: queue.limiter.looks_like_timeout(call, now),
            is_beside_earlier_call: queue.limiter.latest_running_before(call).is_some(),
            is_input_shared: queue
                .lanes
                .tasks()
                .any(|(number, other)| number != task.number && other.input == task.input),
        };
        let Judgement { slows_down_for, was_expected, may_be_its_input, deserves_requeue } =
            queue.judge.failed(this, error, around, now.wall);
        // Where most tenants are broken, most calls fail. So that alone slows only a group that has been succeeding.
        let is_sound = task.lane.is_none_or(|group| queue.groups.health(group) == Health::Sound);
        let rejection = slows_down_for.filter(|sign| is_sound || *sign == OverloadSign::RetriesSucceed).map(|_| {
            // It was the worker that cut the call short, so the API has not rejected it.
            let was_cut_short = *fault == Fault::OutOfTime;
            Outcome::Overloaded { tests_pace: !was_cut_short && !may_be_its_input }
        });
        let outcome = match (is_caught, was_expected, &rejection) {
            (true, _, None) => Outcome::Declined,
            (true, _, Some(_)) | (false, true, _) => Outcome::Nothing,
            (false, false, Some(_)) => {
                Outcome::Failed { error: error.clone(), fault: *fault, treatment: Treatment::Overload }
            }
            (false, false, None) => outcome.clone(),
        };
        Judged { rejection, outcome, deserves_requeue }
    }
}

impl Queue {
    /// For what says nothing about the API's load: a job's end, or a failure before the handler was called.
    pub(super) fn without_judging(&mut self, outcome: Outcome, now: Now) -> Outcome {
        match self.apply_own_loop(outcome, now) {
            Outcome::Failed { treatment: Treatment::Caught, .. } => Outcome::Declined,
            other => other,
        }
    }

    /// An error of a state's own loop counts for nothing, until it has gone on for so long that it may be an outage.
    fn apply_own_loop(&mut self, outcome: Outcome, now: Now) -> Outcome {
        match outcome {
            Outcome::Failed { error, fault, treatment: Treatment::OwnLoop { lasts } } => {
                match self.judge.is_loop_overdue(millis(lasts), now.wall) {
                    true => Outcome::Failed { error, fault, treatment: Treatment::Counted },
                    false => Outcome::Nothing,
                }
            }
            _ => {
                self.judge.evidence.looping.take_if(|_| outcome.is_success());
                outcome
            }
        }
    }
}
