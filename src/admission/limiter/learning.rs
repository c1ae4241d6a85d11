//! What a limiter learns from each call: the API's rate, and when to back off.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::checks::TIME_TO_BE_REFUSED;
use super::{Call, Limiter};
use crate::admission::blocked::Scope;
use crate::admission::outcome::{Fault, Outcome, Treatment, Verdict};
use crate::admission::pace::{ROUND, Reaction, Rejection};
use crate::config::USUAL_BREAKER_FAILURES;
use crate::lease::{CallSeq, LONGEST_ROUND, Millis, Now, Pause, PauseKind, Rounds, millis};

/// What a task that was revoked after its time is called in the pause's cause.
const TIMED_OUT: &str = "States.Timeout";

impl Limiter {
    /// Learns from a call that has ended, of whose tasks the API has `refused` this many. A refusal is recorded for
    /// each task, and any other outcome once for the whole call.
    pub(in crate::admission) fn record_call(&mut self, outcome: &Outcome, call: Call, refused: usize, now: Now) {
        // The pacer has added to what this limiter keeps of the call.
        let call = self.running.remove(&call.seq).unwrap_or(call);
        let is_throttle =
            matches!(outcome, Outcome::Throttled { .. } | Outcome::ThrottledAgain | Outcome::GroupRefused);
        if outcome.is_accepted() || is_throttle {
            self.state.backoff.end(PauseKind::Handler);
        }
        match outcome {
            _ if outcome.is_accepted() => self.record_accepted(outcome, call, refused, now),
            Outcome::Throttled { wait } => self.record_throttle(*wait, call, now),
            Outcome::ThrottledAgain => {
                _ = self.record_rejection(Rejection { tests_pace: false, ..self.rejection(call) }, now)
            }
            Outcome::GroupRefused => self.pacer.disregard(call.attempt),
            // If every call fails, it is for the breaker to pause the queue.
            Outcome::Overloaded { tests_pace } => {
                self.record_rejection(
                    Rejection { tests_pace: *tests_pace, may_be_timeout: true, ..self.rejection(call) },
                    now,
                );
            }
            Outcome::Unavailable { why } if self.scope == Scope::Activity => {
                self.back_off(PauseKind::Handler, format!("the handler can't be called: {why}"), call, now);
            }
            _ => {}
        }
        self.record_for_breaker(outcome, call, now);
        self.end_round(LONGEST_ROUND, now);
    }

    /// Learns from a job that has ended, in any invocation.
    pub(in crate::admission) fn record_job(&mut self, outcome: &Outcome, job: Call, now: Now) {
        self.open_jobs.remove(&job.seq);
        if let (Outcome::Throttled { wait: Some(wait) }, true) = (outcome.of_job(), self.rules.learns_pace) {
            self.pause_for(wait, "the API throttled a job".to_owned(), now);
        }
        self.record_for_breaker(outcome, job, now);
        self.end_round(LONGEST_ROUND, now);
    }

    /// Several invocations may find the same job ended. This says whether it is news, and notes that it no longer is.
    pub(in crate::admission) fn note_end_of_job(&mut self, outcome: &Outcome, job: CallSeq) -> bool {
        let counts_against = self.counts_against_scope(outcome);
        let Self { open_jobs, state, .. } = self;
        let counted = &mut state.breaker.counted_jobs;
        // A job that is newer than all that are known may be in an index that is newer too.
        let newest = open_jobs.last().copied().max(Some(job));
        counted.retain(|it| *it == job || open_jobs.contains(it) || Some(*it) > newest);
        if counted.contains(&job) {
            return false;
        }
        counted.extend(counts_against.then_some(job));
        open_jobs.retain(|it| !counted.contains(it));
        true
    }

    /// Whether the API is throttling other calls than this one.
    pub(in crate::admission) fn is_throttling_others(&self, call: Call) -> bool {
        self.state.backoff.is_on(PauseKind::Api) || self.pacer.is_in_last_round(call.attempt)
    }

    fn record_accepted(&mut self, outcome: &Outcome, call: Call, refused: usize, now: Now) {
        let ends_backoff = self.state.backoff.is_on(PauseKind::Api) && !self.pacer.predates_cut(call.attempt.started);
        let closes_breaker =
            self.state.is_breaker_open() && outcome.is_success() && call.seq > self.state.breaker.ignore_through;
        // Nobody may have asked for a while after the pause.
        let pause_end = self.state.backoff.pause.as_ref().map_or(Millis::MAX, Pause::end);
        let end_of_refusal = (ends_backoff || closes_breaker).then(|| pause_end.min(call.seq.started()));
        let is_alone = self.calls_elsewhere() == 0;
        if ends_backoff {
            self.state.backoff.end(PauseKind::Api);
        }
        if end_of_refusal.is_some() {
            self.ramp.begin(now.instant);
        }
        let was_slow = millis(now.instant - call.attempt.started) > TIME_TO_BE_REFUSED;
        match outcome {
            // Rounds of probes that time out could keep a slow server overloaded for good, so they shrink the window.
            Outcome::Failed { treatment: Treatment::Judged, .. } if call.is_probe && was_slow => {
                self.record_rejection(
                    Rejection { tests_pace: false, may_be_timeout: true, ..self.rejection(call) },
                    now,
                );
            }
            Outcome::Failed { treatment: Treatment::Judged, .. } => {
                self.pacer.failed(&mut self.state.pacing, call.attempt)
            }
            Outcome::Failed { .. } => {}
            _ => {
                self.last_success = Some(now.instant);
                let (pacing, mut others) = (&mut self.state.pacing, self.running.values().map(|it| it.attempt.started));
                self.pacer.succeeded(pacing, call.attempt, is_alone.then_some(&mut others), end_of_refusal, now);
                if refused > 0 {
                    self.pacer.partly_accepted(pacing, call.attempt, call.attempt.tasks - refused);
                }
            }
        }
    }

    fn rejection(&self, call: Call) -> Rejection {
        let is_in_backoff = self.state.backoff.is_on(PauseKind::Api);
        Rejection {
            call: call.attempt,
            wait: 0,
            may_be_timeout: false,
            tests_pace: true,
            has_groups: self.rules.has_groups,
            is_in_backoff,
        }
    }

    fn record_rejection(&mut self, rejection: Rejection, now: Now) -> Reaction {
        if !self.rules.learns_pace {
            return Reaction::None;
        }
        let mut others = self.running.values().map(|call| call.attempt.started);
        let is_alone = self.calls_elsewhere() == 0;
        let reaction = self.pacer.rejected(&mut self.state.pacing, rejection, is_alone.then_some(&mut others), now);
        if reaction == Reaction::Cut {
            self.last_start = Some(now.instant);
        }
        reaction
    }

    fn record_throttle(&mut self, wait: Option<Duration>, call: Call, now: Now) {
        if !self.rules.learns_pace {
            return;
        }
        let rejection = Rejection { wait: wait.map_or(0, millis), ..self.rejection(call) };
        // A round of probes can end only if each of them counts.
        if self.record_rejection(rejection, now) == Reaction::AllRejected || rejection.is_in_backoff {
            self.back_off(PauseKind::Api, "the API is throttling every call".into(), call, now);
        }
        if let Some(wait) = wait {
            self.pause_for(wait, format!("the handler was told to wait for {} s", wait.as_secs_f64()), now);
        }
    }

    fn pause_for(&mut self, wait: Duration, cause: String, now: Now) {
        self.state.backoff.extend_pause(Pause { kind: PauseKind::Api, until: Some(now.wall + millis(wait)), cause });
    }

    /// For one task that was refused.
    fn back_off(&mut self, kind: PauseKind, cause: String, call: Call, now: Now) {
        if !self.state.backoff.is_on(kind) {
            self.state.backoff.begin(kind, cause, self.rounds().first_size, now.wall);
        } else if call.is_probe {
            self.record_failed_probe(kind, cause, 1, now);
        }
    }

    /// With groups, one probe that fails may only have met one more broken tenant. So a round is of as many as it
    /// usually takes to blame the API.
    fn rounds(&self) -> Rounds {
        let first_size = if self.rules.has_groups && self.rules.requeues { USUAL_BREAKER_FAILURES } else { 1 };
        Rounds { first_size, grow: self.rules.requeues }
    }

    fn record_failed_probe(&mut self, kind: PauseKind, cause: String, tasks: usize, now: Now) {
        // One that ran during the pause is part of no round.
        if self.state.pause_at(now.wall).is_none() {
            self.state.backoff.record_failed_probe(kind, cause, tasks, now.wall);
            self.pacer.probe_failed(&mut self.state.pacing);
        }
    }

    /// Nothing while the breaker is off. An empty account turns it on, since no task can succeed without credit.
    pub(super) fn breaker_threshold(&self) -> Option<usize> {
        self.rules.breaker_threshold.or(self.state.breaker.has_no_credit.then_some(USUAL_BREAKER_FAILURES))
    }

    /// Whether this outcome is a sign that the scope is in trouble.
    pub(in crate::admission) fn counts_against_scope(&self, outcome: &Outcome) -> bool {
        match outcome {
            Outcome::Throttled { .. } | Outcome::Failed { fault: Fault::NoCredit, .. } => true,
            Outcome::Failed { .. } | Outcome::Hung => {
                self.breaker_threshold().is_some() || self.state.is_breaker_open()
            }
            _ => false,
        }
    }

    fn record_for_breaker(&mut self, outcome: &Outcome, call: Call, now: Now) {
        if self.scope == Scope::NamedLimit || call.seq <= self.state.breaker.ignore_through {
            return;
        }
        match outcome {
            _ if outcome.is_success() => {
                if self.state.is_breaker_open() {
                    self.state.close_breaker();
                }
                self.state.breaker.has_no_credit = false;
                self.state.breaker.record_success(call.seq);
            }
            Outcome::Failed { error, fault, treatment } if self.counts_against_scope(outcome) => {
                self.is_overloaded = *treatment == Treatment::Overload;
                self.state.breaker.has_no_credit = *fault == Fault::NoCredit;
                self.record_failure(error, call, now);
            }
            Outcome::Hung if self.counts_against_scope(outcome) => {
                self.record_failure(TIMED_OUT, call, now);
                if self.state.is_breaker_open() {
                    self.state.backoff.round.iter_mut().for_each(|round| round.has_hung = true);
                }
            }
            _ => {}
        }
        // Whatever its outcome, this call may have been all that separated two streaks.
        let Self { state, running, open_jobs, .. } = self;
        state.breaker.join_streaks(|calls: Range<CallSeq>| {
            running.range(calls.clone()).next().is_some() || open_jobs.range(calls).next().is_some()
        });
    }

    fn record_failure(&mut self, error: &str, call: Call, now: Now) {
        if !self.state.is_breaker_open() {
            return self.state.breaker.record_failure(call.seq, error);
        }
        let cause = format!("the circuit breaker's probe failed with {error}");
        self.record_failed_probe(PauseKind::Breaker, cause, call.attempt.tasks, now);
        self.state.breaker.open_error = Some(error.to_owned());
    }

    /// The breaker's threshold, if it is closed and that many calls in a row have failed.
    pub(in crate::admission) fn threshold_reached(&self) -> Option<usize> {
        let threshold = self.breaker_threshold().filter(|_| !self.state.is_breaker_open())?;
        (self.state.breaker.longest_streak() >= threshold).then_some(threshold)
    }

    /// An overloaded API rejects many calls in a row while it works on others. That calls for a slower pace, not a pause.
    pub(in crate::admission) fn is_still_serving(&self, call: CallSeq, now: Now) -> bool {
        let has_just_succeeded = self.last_success.is_some_and(|at| now.instant < at + ROUND);
        self.is_overloaded && (has_just_succeeded || self.latest_running_before(call).is_some())
    }

    /// The calls that are still running tell nothing new after this, so they don't count as probes.
    pub(in crate::admission) fn open_breaker(&mut self, threshold: usize, last: CallSeq, now: Now) {
        let latest = self.running.keys().next_back().max(self.open_jobs.last()).map_or(last, |it| last.max(*it));
        let breaker = &mut self.state.breaker;
        let error = breaker.last_error.take().unwrap_or_default();
        let cause = format!("{threshold} failures in a row opened the circuit breaker, and the last error was {error}");
        breaker.restart_after(latest.max(breaker.ignore_through));
        breaker.open_error = Some(error);
        self.state.backoff.begin(PauseKind::Breaker, cause, self.rounds().first_size, now.wall);
    }

    /// Ends a round of probes that has failed, which begins the next pause. Otherwise it says when to ask again.
    /// `patience` is how long the round waits for a further probe.
    pub(in crate::admission) fn end_round(&mut self, patience: Duration, now: Now) -> Option<Instant> {
        self.state.backoff.cause()?;
        match self.running_probes(now) {
            (0, _) => self.state.backoff.end_round(patience, self.rounds(), now.wall).map(|at| now.moment_of(at)),
            (_, first_overdue) => first_overdue,
        }
    }

    /// A task is requeued if it is not to blame, as far as this scope can tell.
    pub(in crate::admission) fn verdict(&self, outcome: &Outcome) -> Verdict {
        let is_blameless = match outcome {
            Outcome::Failed { fault: Fault::NoCredit, .. } => true,
            // The failures of a few groups don't open the activity's breaker, but they may be an outage all the same.
            Outcome::Failed { .. } => self.state.is_breaker_open() || self.threshold_reached().is_some(),
            _ => outcome.is_refusal(),
        };
        if is_blameless && self.rules.requeues { Verdict::Requeue } else { Verdict::AsItIs }
    }
}
