//! Giving the groups of an activity their turns.

use tokio::time::Instant;

use super::activity::ActivityDrain;
use super::handler_start::HandlerStart;
use super::{Drain, earliest};
use crate::admission::Reason;

impl ActivityDrain {
    /// Gives every turn that is due, and says when to look again and what of the activity's keeps the next from coming.
    pub(super) fn give_turns(&mut self, drain: &Drain, is_claiming: bool) -> (Option<Instant>, Option<Reason>) {
        if self.spec.groups.is_none() {
            return (None, None);
        }
        let Drain { admission, now, .. } = drain;
        let policy = &self.runner.scope.policy;
        if self.tally.summary.received > 0 && policy.is_settled() {
            self.notices.groups_held_back(policy.get().why_groups_are_held_back());
        }
        let (for_lobby, pauses) =
            admission.with(|core| (core.tidy_lobby(self.index, is_claiming, *now), core.take_new_pauses(self.index)));
        for (group, pause) in pauses {
            self.notices.group_paused(&group, &pause, &mut self.tally.metrics, *now);
        }
        let (for_turn, held_by) = loop {
            match admission.with(|core| core.next_turn(self.index, *now)) {
                // Asking for room may start a process. The handler announces when it may have room again.
                Ok(Some(turn)) if self.handler == HandlerStart::Ready && self.runner.handler.has_room(turn.claimed) => {
                    admission.with(|core| core.give_turn(self.index, turn, *now));
                }
                Ok(Some(_)) => break (None, Some(Reason::NoRoom)),
                Ok(None) => break (admission.with(|core| core.next_ready(self.index, *now)), None),
                Err(blocked) => break (blocked.until, Some(blocked.reason)),
            }
        };
        (earliest([for_lobby, for_turn]), held_by)
    }
}
