//! While no call gets through, a scope pauses, and then a round of probes tests whether it can go on. Each round that
//! fails doubles the pause. There are three causes: an open circuit breaker, an API that throttles every call, and a
//! handler that can't be called.
//!
//! A probe that fails spends one of its task's retries, so without requeue a round is one task. With requeue it spends
//! none that matter. Then the rounds grow, so that a good task gets past a run of bad inputs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::merge::take_if_unchanged;
use super::pause::{Pause, PauseKind};
use crate::lease::clock::{Millis, millis};

/// So that work resumes within five minutes of an outage's end.
pub(crate) const LONGEST_PAUSE: Millis = 300_000;
/// Each probe that fails is a requeue, so this bounds what a long outage costs.
const LARGEST_ROUND: usize = 256;
/// A requeued task may be back within 10 s, so a longer round could take the tasks of a short queue too many times.
pub(crate) const LONGEST_ROUND: Duration = Duration::from_secs(60);

/// It is stored because a probe that is a job ends in another invocation.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Backoff {
    /// The latest pause of any cause, including a wait that the API asked for.
    pub(crate) pause: Option<Pause>,
    pub(crate) round: Option<Round>,
    /// For each cause that lasts: the length of its latest pause.
    pub(super) breaker_pause: Option<Millis>,
    #[serde(rename = "throttle_wait")]
    pub(super) throttle_pause: Option<Millis>,
    #[serde(rename = "handler_wait")]
    pub(super) handler_pause: Option<Millis>,
    /// The most tasks in the next round. One task is enough to test a handler that can't be called.
    #[serde(rename = "probes")]
    pub(super) breaker_probes: usize,
    pub(super) throttle_probes: usize,
}

/// How a scope's rounds of probes go.
#[derive(Clone, Copy)]
pub(crate) struct Rounds {
    /// The size of the first. It takes this many failed probes to show that the scope is still in trouble.
    pub(crate) first_size: usize,
    /// Whether a round that was full is followed by a larger one.
    pub(crate) grow: bool,
}

/// A round of probes in which at least one has failed, and none has succeeded.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Round {
    /// The kind and the cause of the pause that will follow it.
    pub(super) kind: PauseKind,
    pub(super) cause: String,
    pub(super) began: Millis,
    pub(super) last_failure: Millis,
    pub(super) failed_tasks: usize,
    /// A probe that Step Functions timed out can't be requeued, so the next round risks only one task.
    pub(crate) has_hung: bool,
}

impl Round {
    fn latest_end(&self) -> Millis {
        self.began.saturating_add(millis(LONGEST_ROUND))
    }
}

impl Backoff {
    /// The cause in force. Where there are several, it is the one that a call meets first.
    pub(crate) fn cause(&self) -> Option<PauseKind> {
        [PauseKind::Handler, PauseKind::Api, PauseKind::Breaker].into_iter().find(|kind| self.is_on(*kind))
    }

    pub(crate) fn is_on(&self, kind: PauseKind) -> bool {
        self.pause_length(kind).is_some()
    }

    pub(crate) fn pause_length(&self, kind: PauseKind) -> Option<Millis> {
        match kind {
            PauseKind::Handler => self.handler_pause,
            PauseKind::Api => self.throttle_pause,
            PauseKind::Breaker | PauseKind::Operator => self.breaker_pause,
        }
    }

    fn set_pause_length(&mut self, kind: PauseKind, length: Option<Millis>) {
        match kind {
            PauseKind::Handler => self.handler_pause = length,
            PauseKind::Api => self.throttle_pause = length,
            PauseKind::Breaker | PauseKind::Operator => self.breaker_pause = length,
        }
    }

    /// The most tasks in a round.
    pub(crate) fn round_size(&self) -> usize {
        match self.cause() {
            Some(PauseKind::Api) => self.throttle_probes.max(1),
            Some(PauseKind::Breaker) => self.breaker_probes.max(1),
            _ => 1,
        }
    }

    /// Whether the round has room for another probe, beside this many that have no result yet.
    pub(crate) fn has_room(&self, probes: usize, now: Millis) -> bool {
        match &self.round {
            None => probes < self.round_size(),
            Some(round) => {
                !round.has_hung && now < round.latest_end() && probes + round.failed_tasks < self.round_size()
            }
        }
    }

    /// Begins a backoff for a cause that is new, with a first round of this many probes.
    pub(crate) fn begin(&mut self, kind: PauseKind, cause: String, probes: usize, now: Millis) {
        self.round = None;
        match kind {
            PauseKind::Breaker => self.breaker_probes = probes,
            PauseKind::Api => self.throttle_probes = probes,
            PauseKind::Handler | PauseKind::Operator => {}
        }
        // A throttle is often over within a second. A failure seldom is.
        let length = if kind == PauseKind::Api { 1_000 } else { 5_000 };
        self.set_pause_length(kind, Some(length));
        self.extend_pause(Pause { kind, until: Some(now + length), cause });
    }

    #[cfg(test)]
    pub(crate) fn begin_with(&mut self, kind: PauseKind, pause_length: Millis) {
        self.set_pause_length(kind, Some(pause_length));
    }

    /// A call has got past this cause.
    pub(crate) fn end(&mut self, kind: PauseKind) {
        self.set_pause_length(kind, None);
        self.round.take_if(|round| round.kind == kind);
        match kind {
            PauseKind::Api => self.throttle_probes = 0,
            // The pause is the breaker's own idea, so it ends too. A wait that the API asked for does not.
            PauseKind::Breaker => {
                self.breaker_probes = 0;
                self.pause.take_if(|pause| pause.kind == kind);
            }
            PauseKind::Handler | PauseKind::Operator => {}
        }
    }

    pub(crate) fn record_failed_probe(&mut self, kind: PauseKind, cause: String, tasks: usize, now: Millis) {
        let (began, failed_before, has_hung) =
            self.round.as_ref().map_or((now, 0, false), |round| (round.began, round.failed_tasks, round.has_hung));
        let failed_tasks = failed_before + tasks;
        self.round = Some(Round { kind, cause, began, last_failure: now, failed_tasks, has_hung });
    }

    /// Ends a failed round with a pause, once it is full or has had no further probe for `patience`. Otherwise it says
    /// when to ask again. Call it only while no probe is running.
    pub(crate) fn end_round(&mut self, patience: Duration, rounds: Rounds, now: Millis) -> Option<Millis> {
        let round = self.round.as_ref()?;
        let (size, cause_in_force) = (self.round_size(), self.cause()?);
        let ends = round.latest_end().min(round.last_failure.saturating_add(millis(patience)));
        if self.has_room(0, now) && now < ends {
            return Some(ends);
        }
        let Round { kind, cause, failed_tasks, has_hung, .. } = self.round.take()?;
        // An operator may have ended the backoff meanwhile.
        let last_pause = self.pause_length(kind)?;
        let next_size = match (has_hung, rounds.grow && failed_tasks >= size) {
            (true, _) => 1,
            (false, true) => size.saturating_mul(2).min(LARGEST_ROUND),
            (false, false) => size,
        };
        match kind {
            PauseKind::Breaker if has_hung || kind == cause_in_force => self.breaker_probes = next_size,
            PauseKind::Api if kind == cause_in_force => self.throttle_probes = next_size,
            _ => {}
        }
        let length = next_wait(last_pause);
        self.set_pause_length(kind, Some(length));
        // Under a slow rate a round has time for only a few probes. They show little, so they earn only their share of
        // the longest pause. Otherwise finding a sound group among broken ones would take hours.
        let needed = if has_hung { 1 } else { rounds.first_size.min(size) };
        let earned = LONGEST_PAUSE * failed_tasks.min(needed) as Millis / needed as Millis;
        self.extend_pause(Pause { kind, until: Some(now + length.min(earned)), cause });
        None
    }

    /// An earlier holder's probe may fail after this holder has ended the round with a pause. That must not begin a new
    /// round, or a second pause would follow with no probe between. A wait that the API asked for does fall in a round.
    pub(crate) fn drop_late_round(&mut self) {
        let Some(pause) = self.pause.as_ref().filter(|pause| pause.kind != PauseKind::Api) else { return };
        let late = self.round.take_if(|round| round.kind == pause.kind && round.began < pause.end());
        if late.is_some_and(|round| round.has_hung) {
            self.risk_only_one_probe();
        }
    }

    pub(crate) fn risk_only_one_probe(&mut self) {
        self.breaker_probes = self.breaker_probes.min(1);
    }

    pub(crate) fn extend_pause(&mut self, pause: Pause) {
        if self.pause.as_ref().is_none_or(|old| old.end() < pause.end()) {
            self.pause = Some(pause);
        }
    }

    /// The round changes with every probe, so it can wait. Nothing else here can.
    pub(super) fn is_urgent(&self, stored: &Self) -> bool {
        let lengths = |it: &Self| [it.breaker_pause, it.throttle_pause, it.handler_pause];
        let sizes = |it: &Self| [it.breaker_probes, it.throttle_probes];
        self.pause != stored.pause || lengths(self) != lengths(stored) || sizes(self) != sizes(stored)
    }

    pub(super) fn merge(&mut self, base: &Self, theirs: &Self) {
        let Self { pause, round, breaker_pause, throttle_pause, handler_pause, breaker_probes, throttle_probes } = self;
        take_if_unchanged(breaker_pause, &base.breaker_pause, &theirs.breaker_pause);
        take_if_unchanged(throttle_pause, &base.throttle_pause, &theirs.throttle_pause);
        take_if_unchanged(handler_pause, &base.handler_pause, &theirs.handler_pause);
        take_if_unchanged(breaker_probes, &base.breaker_probes, &theirs.breaker_probes);
        take_if_unchanged(throttle_probes, &base.throttle_probes, &theirs.throttle_probes);
        // A group's causes are not stored word for word, so these two are compared without them.
        let progress = |round: &Option<Round>| round.as_ref().map(|it| (it.last_failure, it.failed_tasks, it.has_hung));
        if progress(round) == progress(&base.round) {
            round.clone_from(&theirs.round);
        }
        let [own_end, base_end, their_end] =
            [&*pause, &base.pause, &theirs.pause].map(|it| it.as_ref().map(Pause::end));
        if their_end != base_end && (own_end == base_end || own_end < their_end) {
            pause.clone_from(&theirs.pause);
        }
    }
}

/// The pause that follows one of this length, for a scope or for one input.
pub(crate) fn next_wait(last: Millis) -> Millis {
    last.saturating_mul(2).min(LONGEST_PAUSE)
}
