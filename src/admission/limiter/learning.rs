//! What a limiter learns from each call: the vendor's pace, which inputs are to blame, and when to back off.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::blame::SEVERAL_GROUPS;
use super::{Call, Limiter};
use crate::admission::backoff::{Backoff, LONGEST_ROUND};
use crate::admission::inputs::Throttle;
use crate::admission::outcome::{Fault, Outcome, Verdict};
use crate::admission::pace::{Attempt, Lesson};
use crate::admission::rows;
use crate::config::USUAL_BREAKER_FAILURES;
use crate::lease::{Digest, Now, Pause, PauseKind, Place, ThrottledInput, millis};

/// After a job's throttle that names no wait. Jobs are too few and too slow to learn a pace from.
const WAIT_AFTER_A_JOB: Duration = Duration::from_secs(60);
/// What a task that was revoked after its time is called in the pause's cause.
const TIMED_OUT: &str = "States.Timeout";

impl Limiter {
    /// Learns from a call that has ended.
    pub(in crate::admission) fn hear(&mut self, outcome: &Outcome, call: Call, now: Now) {
        self.running.remove(&call.place);
        match outcome {
            _ if outcome.is_taken() => {
                Backoff::end(&mut self.state, PauseKind::Handler);
                if self.learns_pace && self.pacer.taken(&mut self.state, call.attempt, now) {
                    Backoff::end(&mut self.state, PauseKind::Vendor);
                }
            }
            Outcome::Throttled { wait } => {
                Backoff::end(&mut self.state, PauseKind::Handler);
                self.throttled(*wait, call, now);
            }
            Outcome::ThrottledAgain => {
                Backoff::end(&mut self.state, PauseKind::Handler);
                self.pacer.throttled_again(call.attempt);
            }
            Outcome::Unavailable { why } if !self.is_shared => {
                self.back_off(PauseKind::Handler, format!("the handler can't be called: {why}"), call, now);
            }
            _ => {}
        }
        self.tell_breaker(outcome, call, now);
        self.end_round(LONGEST_ROUND, now);
    }

    /// The vendor took only this many tasks of a batch.
    pub(in crate::admission) fn hear_of_part(&mut self, taken: usize, call: Call) {
        self.pacer.partly_taken(&mut self.state, call.attempt, taken);
    }

    /// The throttle that an input of this activity is blamed for, if there is one.
    pub(in crate::admission) fn blame(&self, input: Digest) -> Option<ThrottledInput> {
        self.inputs.blame(&self.state.throttled_inputs, input)
    }

    /// Whether the vendor is throttling other calls than this one.
    pub(in crate::admission) fn is_throttling_others(&self, call: Call) -> bool {
        self.state.throttle_wait.is_some() || self.pacer.is_in_last_round(call.attempt)
    }

    /// Learns of one task's input, and returns what its outcome means for the rest.
    pub(in crate::admission) fn hear_of_input(
        &mut self,
        input: Digest,
        outcome: &Outcome,
        call: Place,
        is_in_crowd: bool,
        now: Now,
    ) -> Outcome {
        let known = &mut self.state.throttled_inputs;
        match outcome {
            Outcome::Throttled { wait } => {
                let wait = wait.map_or(0, millis);
                let throttle = Throttle { input, started: call.started(), at: now.wall, wait, is_in_crowd };
                if !self.inputs.throttled(known, throttle) {
                    return Outcome::ThrottledAgain;
                }
            }
            Outcome::JobStarted => {}
            _ if outcome.is_taken() => self.inputs.taken(known, input),
            _ => {}
        }
        outcome.clone()
    }

    /// Learns from a job that has ended, in any invocation. Returns what that says of the vendor, if it is news.
    pub(crate) fn hear_of_job(
        &mut self,
        outcome: &Outcome,
        job: Place,
        input: Option<Digest>,
        group: Option<(Digest, &mut Self)>,
        now: Now,
    ) -> Option<Outcome> {
        // A job that is newer than all that are known may be in an index that is newer too.
        let newest = self.open_jobs.last().copied().max(Some(job));
        self.state.counted_jobs.retain(|it| *it == job || self.open_jobs.contains(it) || Some(*it) > newest);
        if self.state.counted_jobs.contains(&job) {
            return None;
        }
        let is_counted = self.threshold(outcome).is_some() && matches!(outcome, Outcome::Failed { .. });
        if is_counted || matches!(outcome, Outcome::Throttled { .. }) {
            self.state.counted_jobs.push(job);
        }
        self.open_jobs.retain(|it| *it != job && !self.state.counted_jobs.contains(it));
        let mut outcome = input.map_or(outcome.clone(), |input| self.hear_of_input(input, outcome, job, false, now));
        let call = Call { place: job, attempt: Attempt::of_one(now.instant), is_probe: true, was_busy: false };
        if let Some((digest, group)) = group {
            group.open_jobs.retain(|it| self.open_jobs.contains(it));
            let heard = self.share_blame((digest, group), &outcome, call, false, now);
            // A group's round is not stored, so it ends with each probe.
            group.hear_end_of_job(&heard.by_group, call, Duration::ZERO, now);
            outcome = heard.by_activity;
        }
        self.hear_end_of_job(&outcome, call, LONGEST_ROUND, now);
        Some(outcome)
    }

    fn hear_end_of_job(&mut self, outcome: &Outcome, call: Call, dry_after: Duration, now: Now) {
        if let (Outcome::Throttled { wait }, true) = (outcome, self.learns_pace) {
            self.pause_for(wait.unwrap_or(WAIT_AFTER_A_JOB), "the API throttled a job".to_owned(), now);
        }
        self.tell_breaker(outcome, call, now);
        self.end_round(dry_after, now);
    }

    fn throttled(&mut self, wait: Option<Duration>, call: Call, now: Now) {
        if !self.learns_pace {
            return;
        }
        match self.pacer.throttled(&mut self.state, call.attempt, wait.map_or(0, millis), now) {
            Lesson::Nothing => {}
            Lesson::Slower => self.last_start = Some(now.instant),
            Lesson::NoCallIsTaken => {
                self.back_off(PauseKind::Vendor, "the API is throttling every call".into(), call, now)
            }
        }
        if let Some(wait) = wait {
            self.pause_as_told(wait, now);
        }
    }

    pub(super) fn pause_as_told(&mut self, wait: Duration, now: Now) {
        self.pause_for(wait, format!("the handler was told to wait for {} s", wait.as_secs_f64()), now);
    }

    fn pause_for(&mut self, wait: Duration, cause: String, now: Now) {
        self.state.extend_pause(Pause { kind: PauseKind::Vendor, until: Some(now.wall + millis(wait)), cause });
    }

    fn back_off(&mut self, kind: PauseKind, cause: String, call: Call, now: Now) {
        if !Backoff::begin(&mut self.state, kind, &cause, now) && call.is_probe {
            Backoff::probe_failed(&mut self.state, kind, cause, call.attempt.tasks, now);
        }
    }

    /// Nothing, if the breaker is not to hear of this outcome.
    fn threshold(&self, outcome: &Outcome) -> Option<usize> {
        let has_no_credit =
            self.state.has_no_credit || matches!(outcome, Outcome::Failed { fault: Fault::NoCredit, .. });
        // A success doesn't wait for the policy, and must still end the row of a breaker that turns out to be on.
        let may_end_row = !self.is_policy_known && self.failures_in_a_row() > 0 && *outcome == Outcome::Succeeded;
        let is_needed = !self.is_shared && (has_no_credit || may_end_row || self.is_breaker_open());
        self.breaker_failures.or(is_needed.then_some(USUAL_BREAKER_FAILURES))
    }

    /// Failures in a row open the breaker, and one success closes it.
    fn tell_breaker(&mut self, outcome: &Outcome, call: Call, now: Now) {
        let Some(threshold) = self.threshold(outcome).filter(|_| call.place > self.state.horizon) else { return };
        if outcome.is_taken() {
            self.state.has_no_credit = matches!(outcome, Outcome::Failed { fault: Fault::NoCredit, .. });
        }
        let error = match outcome {
            Outcome::Failed { error, .. } => Some(error.as_str()),
            Outcome::Hung => Some(TIMED_OUT),
            _ => None,
        };
        match (outcome, error, self.is_breaker_open()) {
            (Outcome::Succeeded | Outcome::Declined, _, is_open) => {
                if is_open {
                    self.state.close_breaker();
                }
                rows::succeeded(&mut self.state, call.place);
            }
            (_, Some(error), false) => rows::failed(&mut self.state, call.place, error),
            (_, Some(error), true) => {
                let cause = format!("the circuit breaker's probe failed with {error}");
                Backoff::probe_failed(&mut self.state, PauseKind::Breaker, cause, call.attempt.tasks, now);
                self.state.round.iter_mut().for_each(|round| round.has_hung |= *outcome == Outcome::Hung);
                self.state.breaker_error = Some(error.to_owned());
            }
            (_, None, _) => {}
        }
        // Any call that ends may have been all that parted two rows.
        let Self { state, running, open_jobs, .. } = self;
        let is_any_running = |places: Range<Place>| {
            running.range(places.clone()).next().is_some() || open_jobs.range(places).next().is_some()
        };
        rows::join(state, is_any_running);
        let is_widespread = !self.has_groups || self.state.groups.failed.len() >= SEVERAL_GROUPS;
        if self.failures_in_a_row() >= threshold && is_widespread && !self.is_breaker_open() {
            self.open_breaker(threshold, call.place, now);
        }
    }

    fn failures_in_a_row(&self) -> usize {
        rows::longest(&self.state) as usize
    }

    fn open_breaker(&mut self, threshold: usize, last: Place, now: Now) {
        let error = self.state.last_error.take().unwrap_or_default();
        let latest = self.running.keys().next_back().max(self.open_jobs.last()).copied();
        let latest_failure = self.state.rows.last().map(|row| row.first);
        self.state.close_breaker();
        self.state.horizon = last.max(latest.max(latest_failure).unwrap_or_default());
        self.state.probes = 1;
        let cause = format!("{threshold} failures in a row opened the circuit breaker, and the last error was {error}");
        self.state.breaker_error = Some(error);
        Backoff::begin(&mut self.state, PauseKind::Breaker, &cause, now);
    }

    pub(in crate::admission) fn is_breaker_open(&self) -> bool {
        self.state.breaker_pause.is_some()
    }

    /// Ends a round of probes that has failed, which pauses the queue. Otherwise says when to ask again.
    pub(in crate::admission) fn end_round(&mut self, dry_after: Duration, now: Now) -> Option<Instant> {
        let backoff = Backoff::of(&self.state)?;
        let probes = self.probes(&backoff, now);
        if probes.tasks > 0 { probes.until } else { backoff.end_round(&mut self.state, dry_after, self.requeues, now) }
    }

    /// A task is requeued if it is not to blame. `group` is its group's limiter.
    pub(crate) fn verdict(&self, outcome: &Outcome, group: Option<&Self>) -> Verdict {
        let is_open = self.is_breaker_open() || group.is_some_and(Self::is_breaker_open);
        // Failures of too few groups open no breaker, but they may be an outage all the same.
        let looks_like_outage =
            self.has_groups && self.breaker_failures.is_some_and(|it| self.failures_in_a_row() > it);
        let is_blameless = match outcome {
            Outcome::Failed { fault, .. } => *fault == Fault::NoCredit || is_open || looks_like_outage,
            _ => outcome.is_refusal(),
        };
        if is_blameless && self.requeues { Verdict::Requeue } else { Verdict::AsItIs }
    }
}
