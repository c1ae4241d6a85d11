//! What the drain can see of a queue, and why the queue is blocked, in words.

use std::sync::Arc;

use tokio::time::Instant;

use super::blocked::Reason;
use super::core::{Core, QueueId};
use super::lanes::Stage;
use super::limiter::{Demand, Limiter};
use crate::config::Limits;
use crate::config::settings::GROUP_TASKS_PER_SECOND;
use crate::lease::{BlockedReason, Digest, MOST_GROUP_STARTS, Millis, Now, Pause, Window, time_of};

/// The one reason that can block some tasks while polls stay open.
pub(crate) fn too_many_groups() -> BlockedReason {
    let detail = format!(
        "{MOST_GROUP_STARTS} groups have started too recently to start again, which is as many as the worker can keep \
         track of. Tasks of other groups wait until some of those may start again. Raise {GROUP_TASKS_PER_SECOND}, or \
         spread the groups over more activities"
    );
    BlockedReason { reason: "too_many_groups".to_owned(), detail }
}

/// One queue at one moment.
pub(crate) struct QueueState {
    pub(crate) polls: usize,
    pub(crate) pause: Option<Pause>,
    pub(crate) has_reached_max_tasks: bool,
    /// No poll can ever open again in this drain.
    pub(crate) is_spent: bool,
    pub(crate) has_open_jobs: bool,
    /// Why no task can start before an open job has ended.
    pub(crate) held_by_jobs: Option<Reason>,
    /// When the gap after the last start ends, if a rate is set.
    pub(crate) rate_gap_end: Option<Instant>,
    pub(crate) has_no_units: bool,
    pub(crate) has_too_many_groups: bool,
    /// Its own limits, with an operator's overrides.
    pub(crate) limits: Limits,
    pub(crate) resumed_at: Millis,
}

impl Core {
    pub(crate) fn state(&self, id: QueueId, now: Now) -> QueueState {
        let (queue, limiters) = (self.queue(id), self.limiters(id, None));
        let with_set_rate = limiters.clone().filter(|limiter| limiter.limits().tasks_per_second.is_some());
        let pointers = queue.spec.units_key.as_deref().unwrap_or_default();
        QueueState {
            polls: queue.polls,
            pause: limiters.clone().find_map(|limiter| limiter.state.pause_at(now.wall)).cloned(),
            has_reached_max_tasks: queue.received >= queue.max_tasks,
            is_spent: queue.is_spent(now),
            has_open_jobs: !queue.limiter.open_jobs.is_empty(),
            held_by_jobs: queue.limiter.check_open_jobs(now).err().map(|blocked| blocked.reason),
            rate_gap_end: with_set_rate.filter_map(Limiter::successors_first_start).max(),
            has_no_units: queue.limiter.state.units.are_never_found(pointers) && self.counts_units(id),
            has_too_many_groups: queue.groups.has_too_many_starts(),
            limits: queue.limiter.limits(),
            resumed_at: queue.limiter.state.operator.resumed_at,
        }
    }

    pub(crate) fn holds_tasks(&self, id: QueueId) -> bool {
        self.queue(id).lanes.total().tasks > 0
    }

    pub(crate) fn learned_rate(&self, id: QueueId) -> Option<f64> {
        self.limiters(id, None).find_map(|limiter| limiter.state.learned_rate())
    }

    fn learned_window(&self, id: QueueId) -> Option<Window> {
        self.limiters(id, None).find_map(|limiter| limiter.state.pacing.window)
    }

    /// The input of the call that has been running for longest, and when that started.
    pub(crate) fn oldest_call(&self, id: QueueId) -> Option<(Digest, Millis)> {
        let running = self.queue(id).lanes.tasks().filter(|(_, task)| matches!(task.stage, Stage::Started(_)));
        running.filter_map(|(_, task)| Some((task.input, task.call?.started()))).min_by_key(|(_, started)| *started)
    }

    /// What the worker has concluded about errors since the last call, in words.
    pub(crate) fn take_conclusions(&mut self, id: QueueId) -> Vec<String> {
        std::mem::take(&mut self.queue_mut(id).judge.news)
    }

    /// Whether no poll can ever open again in this drain.
    pub(crate) fn is_spent(&self, id: QueueId, now: Now) -> bool {
        self.queue(id).is_spent(now)
    }

    /// The pauses of groups that have begun since the last call, each with its group's name.
    pub(crate) fn take_new_pauses(&mut self, id: QueueId) -> Vec<(Arc<str>, Pause)> {
        std::mem::take(&mut self.queue_mut(id).groups.new_pauses)
    }

    /// A reason in words, for the log and `status`.
    pub(crate) fn explain(&self, id: QueueId, reason: Reason, now: Now) -> String {
        let (state, own) = (self.state(id, now), &self.queue(id).limiter);
        let start = Demand::Start { tasks: 1, is_forced: true };
        let is_in_debt = own.check(start, now).is_err_and(|blocked| blocked.reason == Reason::Units);
        let text = match (reason, state.pause, self.learned_rate(id)) {
            (Reason::Paused | Reason::Breaker, Some(pause), _) => return pause.cause,
            (Reason::Paused | Reason::Breaker, None, _) => {
                "the worker is waiting for its probe tasks or jobs, which will show whether the work can continue"
            }
            (Reason::Crash, ..) => {
                "a task that was in progress when a worker died runs alone, in case it was the cause"
            }
            (Reason::NotHolder, ..) => "this worker doesn't hold the lease",
            (Reason::Concurrency, ..) => {
                return self.learned_window(id).filter(|window| window.calls < own.slots()).map_or_else(
                    || explain_slots(own),
                    |window| format!("the worker makes calls {}", window.explain()),
                );
            }
            (Reason::Rate, _, Some(rate)) => {
                return format!("the worker is keeping to the learned rate of {rate:.2} calls a second");
            }
            (Reason::Rate, _, None) => "the rate limit doesn't allow another task to start yet",
            (Reason::Units, ..) if own.state.units.mean().is_none() && !is_in_debt => {
                "only one call runs at a time until a task has reported how many units it used"
            }
            (Reason::Units, ..) => "recent tasks have used up the units that the limit allows so far",
            (Reason::NamedLimit, ..) => return self.explain_named_limit(id),
            (Reason::Group, ..) => {
                "one group is paused or at its limit. The next task may belong to that group and requeuing is off, so \
                 the task stays in the queue"
            }
            (Reason::HandlerStarting, ..) => "the handler is not ready yet",
            (Reason::NoRoom, ..) => {
                "the handler can't take another task, because memory or CPU is short or Lambda is throttling it"
            }
            (Reason::Budget, ..) => "the invocation doesn't have enough time left for another poll and its task",
            (Reason::MaxTasks, ..) => "the worker has reached the max_tasks that the event set",
        };
        text.to_owned()
    }

    fn explain_named_limit(&self, id: QueueId) -> String {
        let name = self.queue(id).spec.limit.as_deref().unwrap_or_default();
        match self.named_limit(id).map(|it| &it.limiter) {
            Some(limiter) if limiter.standing.slots_elsewhere().lapsed_until.is_some() => {
                format!("under the limit {name}, {}", explain_slots(limiter))
            }
            _ => format!("the activity is waiting for its turn to start a task under the limit {name}"),
        }
    }
}

/// Why no slot is free.
fn explain_slots(limiter: &Limiter) -> String {
    let elsewhere = limiter.standing.slots_elsewhere();
    match elsewhere.lapsed_until {
        _ if limiter.is_full_of_jobs() => format!("{} open jobs are using all the slots", limiter.open_jobs.len()),
        None => format!("all {} slots are in use", limiter.limits().concurrency.unwrap_or(usize::MAX)),
        Some(until) => format!(
            "the worker that last held the lease has stopped renewing it. Its calls may still be running, so its {} \
             slots stay taken until {}. If that worker is dead, `resume --force` frees them",
            elsewhere.of_lapsed_holders,
            time_of(until)
        ),
    }
}
