//! Why a queue is held up, in words.

use super::blocked::Reason;
use super::core::Core;
use super::limiter::Limiter;
use crate::lease::Now;

impl Core {
    /// A reason in words, for the log and `status`.
    pub(crate) fn explain(&self, queue: usize, reason: Reason, now: Now) -> String {
        let state = self.state(queue, now);
        let own = self.own_limiter(queue);
        let named = self.queues[queue].spec.limit.as_deref().unwrap_or_default();
        let has_dead_holder = |limiter: &&Limiter| limiter.lease.slots_elsewhere().lapsed_until.is_some();
        let text = match (reason, state.pause, state.pace) {
            (Reason::Paused | Reason::Breaker, Some(pause), _) => return pause.cause,
            (Reason::Paused | Reason::Breaker, None, _) => {
                "the worker is waiting for its probe tasks or jobs, which will show whether the work can continue"
            }
            (Reason::Crash, ..) => {
                "a task that was in progress when a worker died runs alone, in case it was the cause"
            }
            (Reason::NotHolder, ..) => "this worker doesn't hold the lease",
            (Reason::Concurrency, ..) => return own.explain_slots(),
            (Reason::Rate, _, Some(pace)) => {
                return format!("the worker is keeping to the learned rate of {pace:.2} calls a second");
            }
            (Reason::Rate, _, None) => "the rate limit doesn't allow another task to start yet",
            (Reason::Units, ..) if own.state.mean_units.is_none() && own.check_debt(now).is_ok() => {
                "only one call runs at a time until a task has reported how many units it used"
            }
            (Reason::Units, ..) => "recent tasks have used up the units that the limit allows so far",
            (Reason::NamedLimit, ..) => {
                return match self.limiters_of(queue).skip(1).find(has_dead_holder) {
                    Some(shared) => format!("under the limit {named}, {}", shared.explain_slots()),
                    None => format!("the activity is waiting for its turn to start a task under the limit {named}"),
                };
            }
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
}
