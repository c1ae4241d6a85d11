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
                "the tasks or jobs under way are probes, and show whether the work can go on"
            }
            (Reason::Crash, ..) => "a task that was in hand when a worker died runs alone, in case it was the cause",
            (Reason::NotHolder, ..) => "this worker doesn't hold the lease",
            (Reason::Concurrency, ..) => return own.explain_slots(),
            (Reason::Rate, _, Some(pace)) => return format!("the vendor's pace is {pace:.2} calls a second"),
            (Reason::Rate, _, None) => "the rate allows no further start yet",
            (Reason::Units, ..) if own.state.mean_units.is_none() && own.check_debt(now).is_ok() => {
                "one call runs at a time until an output has said what it cost"
            }
            (Reason::Units, ..) => "the units that were spent are not yet paid off",
            (Reason::NamedLimit, ..) => {
                return match self.limiters_of(queue).skip(1).find(has_dead_holder) {
                    Some(shared) => format!("under the limit {named}, {}", shared.explain_slots()),
                    None => format!("it waits for its turn under the limit {named}"),
                };
            }
            (Reason::Group, ..) => {
                "one group is paused or at its limit. Requeue is off, so the next task, which may be that group's, stays in the queue"
            }
            (Reason::HandlerStarting, ..) => "the handler is not ready yet",
            (Reason::NoRoom, ..) => "the handler has no room: memory or CPU is short, or Lambda throttles it",
            (Reason::Budget, ..) => "the invocation has no time for another poll and its task",
            (Reason::MaxTasks, ..) => "the event's max_tasks is reached",
        };
        text.to_owned()
    }
}
