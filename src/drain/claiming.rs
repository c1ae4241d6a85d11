//! Taking an activity's tasks: opening its polls, noting why none opens, and granting slots to the tasks that wait.

use tokio::time::Instant;

use super::activity::ActivityDrain;
use super::blocked::LongWait;
use super::handler_start::HandlerStart;
use super::shared::Drain;
use super::timing::earliest;
use crate::admission::{Blocked, Reason};
use crate::config::settings::TASK_TIMEOUT_SECONDS;
use crate::lease::time_of;

impl ActivityDrain {
    /// A worker that can't work leaves the lease to one that may be able to.
    pub(super) fn makes_way(&self, now: Instant) -> bool {
        self.handler.is_overdue(now) || self.polling.makes_way_until(now).is_some()
    }

    /// Grants every slot that is due. Says when to look again, and what of the activity's keeps the next task waiting.
    pub(super) fn grant_slots(&mut self, drain: &Drain, is_claiming: bool) -> (Option<Instant>, Option<Reason>) {
        let (Drain { admission, now, .. }, queue) = (drain, self.queue);
        let for_surplus = admission.lock().requeue_surplus(queue, is_claiming, *now);
        loop {
            let next_grant = admission.lock().next_grant(queue, *now);
            let grant = match next_grant {
                Ok(Some(grant)) => grant,
                Ok(None) => return (earliest([for_surplus, admission.lock().next_grant_at(queue, *now)]), None),
                Err(blocked) => return (earliest([for_surplus, blocked.until]), Some(blocked.reason)),
            };
            // Asking for room may start a process, so the core is not locked. The handler announces new room.
            if self.handler != HandlerStart::Ready || !self.runner.handler.has_room(grant.slots_taken()) {
                return (for_surplus, Some(Reason::NoRoom));
            }
            admission.lock().grant(queue, grant, *now);
        }
    }

    /// Opens the polls that are wanted and allowed, and says when to look again.
    pub(super) fn claim(&mut self, drain: &mut Drain) -> Option<Instant> {
        let now = drain.now.instant;
        let mut may_poll = drain.admission.lock().check_listening(self.queue, drain.now);
        if drain.host.has_leases() && self.makes_way(now) {
            may_poll = may_poll.and(Err(Blocked::by(Reason::NotHolder)));
        }
        // The handler is first started when it is needed. From then on it is tried while a poll could follow.
        if (may_poll.is_ok() || self.handler != HandlerStart::NotStarted) && self.handler != HandlerStart::Ready {
            let budget = self.budget(drain);
            if budget.allows_poll(now)
                && let Some(starting) = self.handler.begin(&self.runner, budget.time_to_last_poll(now), now)
            {
                drain.work.spawn(self.queue, starting);
            }
        }
        let for_polls = match may_poll {
            Ok(()) => self.keep_polling(drain),
            Err(blocked) => {
                // No poll is open meanwhile, so this time must not count toward the idle timeout.
                self.polling.pollers.forget_listening();
                earliest([self.wait(drain, blocked), self.polling.end(drain, &self.runner)])
            }
        };
        earliest([for_polls, self.handler.next_change(now), self.polling.makes_way_until(now)])
    }

    fn keep_polling(&mut self, drain: &mut Drain) -> Option<Instant> {
        let now = drain.now.instant;
        let opened = self.open_polls(drain);
        if self.polling.pollers.open() > 0 {
            self.blocked.clear(now);
        }
        self.long_wait = None;
        // No task will come to ask for the reading that may turn requeue on, so the drain asks, and stays for it.
        let awaits_reading = opened.is_err_and(|blocked| blocked.reason == Reason::Group)
            && self.runner.scope.policy.ask_for_reading().is_some();
        // A probe may end at any moment, so only a limit's time is certain.
        if let Err(Blocked { reason, until: Some(until), .. }) = opened
            && reason.is_a_limit()
            && !awaits_reading
        {
            self.long_wait = Some(LongWait { reason, until, explanation: None });
        }
        let ending = self.ending(drain);
        let (is_left_to_next_tick, rate_gap_end) = (ending.waits_past_next_tick(), ending.rate_gap_end());
        // The idle timeout counts only time in which a poll was open, and now none follows those that ended.
        let stops_listening = ending.is_exhausted() && !ending.is_idle();
        let next_poll = opened.unwrap_or_else(|blocked| {
            if blocked.reason == Reason::NoRoom || stops_listening {
                self.polling.pollers.listen_through_open_polls();
            }
            let explanation = is_left_to_next_tick.then(|| self.explain(drain, blocked.reason));
            self.long_wait.iter_mut().for_each(|wait| wait.explanation.clone_from(&explanation));
            self.wait(drain, blocked)
        });
        self.polling.go_on(now);
        let last_receipt = self.budget(drain).last_receipt();
        if last_receipt.is_some_and(|at| at <= now) {
            self.polling.hang_up();
        }
        let moments = [next_poll, last_receipt, self.idle_at(drain), rate_gap_end];
        moments.into_iter().flatten().filter(|at| *at > now).min()
    }

    /// Opens polls until enough are open, and says when the next is wanted. The error says what stood in the way.
    fn open_polls(&mut self, drain: &mut Drain) -> Result<Option<Instant>, Blocked> {
        loop {
            match self.polling.pollers.next_wanted() {
                Some(at) if at <= drain.now.instant => {}
                later => return Ok(later),
            }
            let claimed = drain.admission.lock().check_poll(self.queue, drain.now)?;
            if self.handler != HandlerStart::Ready {
                return Err(Blocked::by(Reason::HandlerStarting));
            }
            // This comes last, because asking may start a process. The handler announces when it may have room again.
            if claimed.is_some_and(|claimed| !self.runner.handler.has_room(claimed)) {
                return Err(Blocked::by(Reason::NoRoom));
            }
            self.polling.open(drain, &self.runner, drain.admission.open_poll(self.queue, drain.now.instant));
            self.tally.summary.polls += 1;
        }
    }

    /// Notes why no poll opens, and says when to look again.
    fn wait(&mut self, drain: &Drain, blocked: Blocked) -> Option<Instant> {
        if self.polling.pollers.open() > 0 {
            return blocked.until;
        }
        let now = drain.now.instant;
        if self.blocked.note(blocked.reason, now) {
            self.blocked.report(blocked.reason, self.explain(drain, blocked.reason), now);
        }
        earliest([blocked.until, Some(self.blocked.next_look(now))])
    }

    /// One call that hangs can keep a handler from taking any other.
    fn name_oldest_call(&self, drain: &Drain) -> String {
        let Some((input, started)) = drain.admission.lock().oldest_call(self.queue) else { return String::new() };
        let advice = match self.spec.task_timeout {
            Some(_) => String::new(),
            None => format!(". If calls can hang, set {TASK_TIMEOUT_SECONDS}"),
        };
        format!(
            ". The oldest call has been running since {}, and its input_digest is {input}{advice}",
            time_of(started)
        )
    }

    /// A reason in words, for the log and `status`.
    pub(super) fn explain(&self, drain: &Drain, reason: Reason) -> String {
        let known_here = match reason {
            Reason::NoRoom => self.runner.handler.why_no_room().map(|why| why + &self.name_oldest_call(drain)),
            Reason::NotHolder => drain.leases_of(self.queue).into_iter().rev().find_map(|lease| lease.why_not_holder()),
            _ => None,
        };
        known_here.unwrap_or_else(|| drain.admission.lock().explain(self.queue, reason, drain.now))
    }
}
