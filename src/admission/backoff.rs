//! While no call gets through, the queue pauses, and then a round of probes tests whether it can go on. Each
//! round that fails doubles the pause. The causes are an open breaker, a vendor that throttles every call, and
//! a handler that can't be called.
//!
//! A probe that fails spends one of its task's retries, so without requeue a round is one task. With requeue it
//! spends none that matter. Then the rounds grow, so that a good task gets past a run of bad inputs.

use std::time::Duration;

use tokio::time::Instant;

use super::blocked::{Blocked, Reason};
use crate::lease::{BackPressure, Millis, Now, Pause, PauseKind, Round, millis};

const LONGEST_PAUSE: Millis = 300_000;
const LARGEST_ROUND: usize = 256;
/// A requeued task may be back within 10 s, so a longer round could take the tasks of a short queue too many times.
pub(super) const LONGEST_ROUND: Duration = Duration::from_secs(60);
/// A round of probes that gets no further task for this long has tried all that there are.
pub(super) const DRY_QUEUE: Duration = Duration::from_secs(2);
/// A refusal comes quickly. A probe that is still running after this long holds back no other.
const TIME_TO_BE_REFUSED: Millis = 10_000;

/// The backoff that is in force. Its state is stored, since a job's probe ends in another invocation.
pub(super) struct Backoff {
    pub(super) kind: PauseKind,
    /// The most tasks in a round.
    size: usize,
}

/// The tasks that are running as probes.
#[derive(Clone, Copy, Default)]
pub(super) struct Probes {
    pub(super) tasks: usize,
    /// When the first of them stops holding others back.
    pub(super) until: Option<Instant>,
}

impl Backoff {
    /// Where there are several causes, the one that a call meets first.
    pub(super) fn of(state: &BackPressure) -> Option<Self> {
        let (kind, size) = match state {
            BackPressure { handler_wait: Some(_), .. } => (PauseKind::Handler, 1),
            BackPressure { throttle_wait: Some(_), .. } => (PauseKind::Vendor, state.throttle_probes.max(1)),
            BackPressure { breaker_pause: Some(_), .. } => (PauseKind::Breaker, state.probes.max(1)),
            _ => return None,
        };
        Some(Self { kind, size })
    }

    /// Counts the probes among calls that started at these times, each with its tasks.
    pub(super) fn probes(&self, calls: impl Iterator<Item = (Millis, usize)>, now: Now) -> Probes {
        let patience = if self.kind == PauseKind::Breaker { LONGEST_PAUSE } else { TIME_TO_BE_REFUSED };
        let mut probes = Probes::default();
        for (started, tasks) in calls.filter(|(started, _)| started + patience > now.wall) {
            let until = now.moment_of(started + patience);
            probes.tasks += tasks;
            probes.until = Some(probes.until.map_or(until, |earliest| earliest.min(until)));
        }
        probes
    }

    /// Whether the round has room for one more task, beside those `ahead` of it that have not started.
    pub(super) fn check(&self, state: &BackPressure, probes: Probes, ahead: usize, now: Now) -> Result<(), Blocked> {
        let failed = state.round.as_ref().map_or(0, |round| round.failed_tasks);
        let is_over = state.round.as_ref().is_some_and(|round| round.has_hung || now.wall >= latest_end(round));
        if is_over || ahead + probes.tasks + failed >= self.size {
            return Err(Blocked { reason: Reason::of_kind(self.kind), until: probes.until });
        }
        Ok(())
    }

    /// Ends a failed round once it is full, or has got no further task for `dry_after`. Otherwise says when to ask
    /// again. Call it while no probe is running.
    pub(super) fn end_round(
        &self,
        state: &mut BackPressure,
        dry_after: Duration,
        rounds_grow: bool,
        now: Now,
    ) -> Option<Instant> {
        let round = state.round.as_ref()?;
        let ends = latest_end(round).min(round.last_failure.saturating_add(millis(dry_after)));
        if round.failed_tasks < self.size && !round.has_hung && now.wall < ends {
            return Some(now.moment_of(ends));
        }
        let Round { kind, cause, failed_tasks, has_hung, .. } = state.round.take()?;
        // An operator may have ended the backoff meanwhile.
        let last_pause = (*wait_of(state, kind))?;
        let size = match (has_hung, rounds_grow && failed_tasks >= self.size) {
            (true, _) => 1,
            (false, true) => self.size.saturating_mul(2).min(LARGEST_ROUND),
            (false, false) => self.size,
        };
        match kind {
            PauseKind::Breaker if has_hung || kind == self.kind => state.probes = size,
            PauseKind::Vendor if kind == self.kind => state.throttle_probes = size,
            _ => {}
        }
        pause(state, kind, next_wait(last_pause), cause, now);
        None
    }

    /// Begins a backoff of this kind, unless it is on. Says whether it did.
    pub(super) fn begin(state: &mut BackPressure, kind: PauseKind, cause: &str, now: Now) -> bool {
        if wait_of(state, kind).is_some() {
            return false;
        }
        state.round = None;
        pause(state, kind, if kind == PauseKind::Vendor { 1_000 } else { 5_000 }, cause.to_owned(), now);
        true
    }

    pub(super) fn probe_failed(state: &mut BackPressure, kind: PauseKind, cause: String, tasks: usize, now: Now) {
        // One that ran during the pause is part of no round.
        if state.pause_at(now.wall).is_some() {
            return;
        }
        let (began, failed, has_hung) =
            state.round.as_ref().map_or((now.wall, 0, false), |it| (it.began, it.failed_tasks, it.has_hung));
        state.round =
            Some(Round { kind, cause, began, last_failure: now.wall, failed_tasks: failed + tasks, has_hung });
    }

    /// An earlier holder's probe may fail after this holder has ended its round with a pause. That begins no new round,
    /// or a second pause would follow with no probe between. A vendor's own wait does fall within a round.
    pub(super) fn drop_late_round(state: &mut BackPressure) {
        let Some(pause) = state.pause.as_ref().filter(|pause| pause.kind != PauseKind::Vendor) else { return };
        let late = state.round.take_if(|round| round.kind == pause.kind && round.began < pause.end());
        if late.is_some_and(|round| round.has_hung) {
            state.probes = 1;
        }
    }

    /// A call has got past this cause.
    pub(super) fn end(state: &mut BackPressure, kind: PauseKind) {
        *wait_of(state, kind) = None;
        if kind == PauseKind::Vendor {
            state.throttle_probes = 0;
        }
        state.round.take_if(|round| round.kind == kind);
    }
}

/// After one of this length, for a queue or for one input.
pub(super) fn next_wait(last: Millis) -> Millis {
    last.saturating_mul(2).min(LONGEST_PAUSE)
}

fn latest_end(round: &Round) -> Millis {
    round.began.saturating_add(millis(LONGEST_ROUND))
}

/// The length of the latest pause, while that cause lasts.
fn wait_of(state: &mut BackPressure, kind: PauseKind) -> &mut Option<Millis> {
    match kind {
        PauseKind::Handler => &mut state.handler_wait,
        PauseKind::Vendor => &mut state.throttle_wait,
        PauseKind::Breaker | PauseKind::Operator => &mut state.breaker_pause,
    }
}

fn pause(state: &mut BackPressure, kind: PauseKind, length: Millis, cause: String, now: Now) {
    *wait_of(state, kind) = Some(length);
    state.extend_pause(Pause { kind, until: Some(now.wall + length), cause });
}
