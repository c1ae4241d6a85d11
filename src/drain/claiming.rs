//! Opening an activity's polls, and noting why none opens.

use tokio::time::Instant;

use super::activity::ActivityDrain;
use super::handler_start::HandlerStart;
use super::{Drain, earliest};
use crate::admission::{Blocked, Reason};

/// The latest limit that was met, if it lasts until a known time. It is remembered because freeing the lease hides
/// it: admission then says only `not_holder`.
pub(super) struct LongWait {
    pub(super) reason: Reason,
    pub(super) until: Instant,
    pub(super) explanation: Option<String>,
}

impl ActivityDrain {
    /// A worker that can't work leaves the lease to one that may be able to.
    pub(super) fn makes_way(&self, now: Instant) -> bool {
        self.handler.is_overdue(now) || self.polling.makes_way_until(now).is_some()
    }

    /// Opens the polls that are wanted and allowed, and says when to look again.
    pub(super) fn claim(&mut self, drain: &mut Drain) -> Option<Instant> {
        let now = drain.now.instant;
        let mut may_poll = drain.admission.with(|core| core.allows_polling(self.index, drain.now));
        if drain.host.table.is_some() && self.makes_way(now) {
            may_poll = may_poll.and(Err(Blocked::by(Reason::NotHolder)));
        }
        // The handler is first started when it is needed. From then on it is tried while a poll could follow.
        if (may_poll.is_ok() || self.handler != HandlerStart::NotStarted) && self.handler != HandlerStart::Ready {
            let budget = self.budget(drain);
            if budget.allows_poll(now)
                && let Some(starting) = self.handler.begin(&self.runner, budget.time_to_last_poll(now), now)
            {
                drain.work.spawn(self.index, starting);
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
            self.holdups.clear(now);
        }
        self.long_wait = None;
        // No task will come to ask for the reading that may turn requeue on, so the drain asks, and stays for it.
        let awaits_reading = opened.is_err_and(|blocked| blocked.reason == Reason::Group)
            && self.runner.scope.policy.ask_for_reading().is_some();
        // A probe may end at any moment, so only a limit's time is certain.
        if let Err(Blocked { reason, until: Some(until) }) = opened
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
            let claimed = drain.admission.with(|core| core.check_poll(self.index, drain.now))?;
            if self.handler != HandlerStart::Ready {
                return Err(Blocked::by(Reason::HandlerStarting));
            }
            // This comes last, because asking may start a process. The handler announces when it may have room again.
            if claimed.is_some_and(|claimed| !self.runner.handler.has_room(claimed)) {
                return Err(Blocked::by(Reason::NoRoom));
            }
            self.polling.open(drain, &self.runner, drain.admission.open_poll(self.index, drain.now.instant));
            self.tally.summary.polls += 1;
        }
    }

    /// Notes why no poll opens, and says when to look again.
    fn wait(&mut self, drain: &Drain, blocked: Blocked) -> Option<Instant> {
        if self.polling.pollers.open() > 0 {
            return blocked.until;
        }
        let now = drain.now.instant;
        if self.holdups.note(blocked.reason, now) {
            self.holdups.tell(blocked.reason, self.explain(drain, blocked.reason), now);
        }
        earliest([blocked.until, Some(self.holdups.next_look(now))])
    }

    /// A reason in words, for the log and `status`.
    pub(super) fn explain(&self, drain: &Drain, reason: Reason) -> String {
        let known_here = match reason {
            Reason::NoRoom => self.runner.handler.why_no_room(),
            Reason::NotHolder => drain.leases_of(self.index).into_iter().rev().find_map(|lease| lease.why_not_holder()),
            _ => None,
        };
        known_here.unwrap_or_else(|| drain.admission.with(|core| core.explain(self.index, reason, drain.now)))
    }
}
