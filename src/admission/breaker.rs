//! The breaker: failures in a row pause the activity, and then rounds of probes test whether it can go on.
//!
//! A probe that fails spends one of its task's retries, so without requeue a round is one task. With
//! requeue it spends none that matter. Then the rounds grow, so that a good task gets past a run of bad
//! inputs. One success closes the breaker.

use std::time::Duration;

use tokio::time::Instant;

use super::in_a_row::InARow;
use super::outcome::Claimed;
use super::{Blocked, InUse, Reason};
use crate::config::ActivitySpec;
use crate::lease::{BackPressure, Clock, Millis, Pause};

pub(super) const FIRST_PAUSE: Millis = 5_000;
pub(super) const LONGEST_PAUSE: Millis = 300_000;
pub(super) const LARGEST_ROUND: usize = 256;
/// A requeued task is back after 10 s, so a longer round could take the tasks of a short queue too many times.
const LONGEST_ROUND: Duration = Duration::from_secs(60);
/// A round that gets no further task for this long has tried all that there are.
const DRY_QUEUE: Duration = Duration::from_secs(2);
/// What a task that was revoked after its time is called in the pause's cause.
const TIMED_OUT: &str = "States.Timeout";

pub(super) struct Breaker {
    /// Without one it is off.
    threshold: Option<usize>,
    rounds_grow: bool,
    in_a_row: InARow,
    round: Option<Round>,
    last_error: String,
}

/// A round of probes in which at least one has failed, and none has succeeded.
struct Round {
    began: Instant,
    failed: usize,
    last_failure: Instant,
    /// A probe that is revoked can't be requeued, so the next round risks only one task.
    has_hung: bool,
}

impl Breaker {
    pub(super) fn new(spec: &ActivitySpec) -> Self {
        Self {
            threshold: spec.breaker_failures,
            rounds_grow: spec.requeues,
            in_a_row: InARow::default(),
            round: None,
            last_error: String::new(),
        }
    }

    pub(super) fn is_open(&self, state: &BackPressure) -> bool {
        self.threshold.is_some() && state.breaker_pause.is_some()
    }

    fn round_size(&self, state: &BackPressure) -> usize {
        if self.rounds_grow { state.probes.max(1) } else { 1 }
    }

    pub(super) fn check(&self, state: &BackPressure, in_use: &InUse, now: Instant) -> Result<(), Blocked> {
        if !self.is_open(state) {
            return Ok(());
        }
        let failed = self.round.as_ref().map_or(0, |round| round.failed);
        let is_over = self.round.as_ref().is_some_and(|round| round.has_hung || now - round.began >= LONGEST_ROUND);
        if is_over || in_use.polls + in_use.probes + failed >= self.round_size(state) {
            return Err(Blocked::by(Reason::Breaker));
        }
        Ok(())
    }

    pub(super) fn task_arrived(&mut self, number: u64) {
        if self.threshold.is_some() {
            self.in_a_row.started(number);
        }
    }

    pub(super) fn succeeded(&mut self, state: &mut BackPressure, task: Claimed) {
        // A task that was claimed before the breaker opened tells nothing new.
        if task.is_breakers_probe {
            self.round = None;
            state.close_breaker();
        }
        self.in_a_row.succeeded(task.number, &mut state.failures);
    }

    pub(super) fn said_nothing(&mut self, state: &mut BackPressure, task: Claimed, clock: Clock) {
        // It may have been all that parted two rows of failures.
        let row = self.in_a_row.ended(task.number, 0, &mut state.failures);
        self.open_after(row, state, clock);
    }

    pub(super) fn failed(&mut self, state: &mut BackPressure, task: Claimed, error: &str, clock: Clock, now: Instant) {
        error.clone_into(&mut self.last_error);
        if !self.is_open(state) {
            let row = self.in_a_row.ended(task.number, 1, &mut state.failures);
            return self.open_after(row, state, clock);
        }
        self.in_a_row.ended(task.number, 0, &mut state.failures);
        // One that fell into a poll during the pause is part of no round.
        if task.is_breakers_probe && state.pause_at(clock.now()).is_none() {
            let new = || Round { began: now, failed: 0, last_failure: now, has_hung: false };
            let round = self.round.get_or_insert_with(new);
            round.failed += 1;
            round.last_failure = now;
        }
    }

    pub(super) fn hung(&mut self, state: &mut BackPressure, task: Claimed, clock: Clock, now: Instant) {
        self.failed(state, task, TIMED_OUT, clock, now);
        if let Some(round) = &mut self.round {
            round.has_hung |= task.is_breakers_probe;
        }
    }

    fn open_after(&mut self, row: u32, state: &mut BackPressure, clock: Clock) {
        let Some(threshold) = self.threshold else { return };
        if (row as usize) < threshold || self.is_open(state) {
            return;
        }
        self.in_a_row.forget_all();
        self.round = None;
        let cause = format!("{threshold} failures in a row opened the breaker, the last as {}", self.last_error);
        pause(state, FIRST_PAUSE, 1, &self.last_error, cause, clock.now());
    }

    /// Call it while no probe is in hand. Says when to ask again. `gap` is the rate's, between two starts.
    pub(super) fn end_round(
        &mut self,
        state: &mut BackPressure,
        is_claiming: bool,
        gap: Duration,
        clock: Clock,
        now: Instant,
    ) -> Option<Instant> {
        let round = self.round.as_ref()?;
        let size = self.round_size(state);
        let runs_dry = round.last_failure + DRY_QUEUE + gap;
        let ends = runs_dry.min(round.began + LONGEST_ROUND);
        if is_claiming && round.failed < size && !round.has_hung && now < ends {
            return Some(ends);
        }
        let round = self.round.take()?;
        // An operator may have closed the breaker meanwhile.
        let last_pause = state.breaker_pause?;
        let next_size = match round {
            Round { has_hung: true, .. } => 1,
            Round { failed, .. } if self.rounds_grow && failed >= size => (size * 2).min(LARGEST_ROUND),
            _ => size,
        };
        let cause = format!("the breaker's probe failed as {}", self.last_error);
        pause(state, (last_pause * 2).min(LONGEST_PAUSE), next_size, &self.last_error, cause, clock.now());
        None
    }
}

/// Opens the breaker, or keeps it open, after this error.
pub(super) fn pause(
    state: &mut BackPressure,
    length: Millis,
    next_round: usize,
    error: &str,
    cause: String,
    now: Millis,
) {
    state.failures = 0;
    state.breaker_pause = Some(length);
    state.breaker_error = Some(error.to_owned());
    state.probes = next_round;
    state.extend_pause(Pause { until: Some(now + length), cause });
}
