//! Whose fault a throttle or a failure is. The rule is to blame the narrowest scope that can explain it.
//!
//! It counts against the task's group first. Each group is then evidence against the whole API only **once**: when it
//! begins to fail. So a broken tenant gets its own breaker however many others are broken too, and the activity's
//! breaker opens only when many groups that were sound fail together.

use std::time::Duration;

use super::contrast::TOGETHER;
use super::groups::Groups;
use super::lanes::Health;
use super::limiter::{Call, Limiter};
use super::outcome::Outcome;
use crate::config::USUAL_BREAKER_FAILURES;
use crate::lease::{CallSeq, Digest, Failing, Millis, Now, PauseKind};

/// A wait up to this long is about a rate. A longer one is about a quota, which is usually one tenant's.
const SHORT_WAIT: Duration = Duration::from_secs(10);
/// With nine tenants in ten broken, a run of ten is common and a run of a hundred is not.
const MOST_TIMES_THE_THRESHOLD: usize = 10;

/// What the wider scopes know of the API as a call ends.
#[derive(Clone, Copy)]
pub(super) struct ApiHealth {
    is_breaker_open: bool,
    is_throttling_all: bool,
    has_learned_rate: bool,
    last_success: CallSeq,
    /// A failure is often quicker than a success, so an earlier call that is still running may yet be one.
    last_possible_success: CallSeq,
}

/// What one outcome means for the group, and for the activity and its named limit.
pub(super) struct Blame {
    pub(super) group: Outcome,
    pub(super) wider: Outcome,
}

impl ApiHealth {
    pub(super) fn of(activity: &Limiter, named_limit: Option<&Limiter>, call: CallSeq) -> Self {
        let last_success = activity.state.breaker.ignore_through;
        let pacing = &named_limit.unwrap_or(activity).state;
        Self {
            is_breaker_open: activity.state.is_breaker_open(),
            is_throttling_all: pacing.backoff.is_on(PauseKind::Api),
            has_learned_rate: pacing.learned_rate().is_some(),
            last_success,
            last_possible_success: activity.latest_running_before(call).map_or(last_success, |it| it.max(last_success)),
        }
    }
}

impl Groups {
    /// `call` is as the group's limiter saw it.
    pub(super) fn assign_blame(
        &mut self,
        digest: Digest,
        outcome: &Outcome,
        call: Call,
        api: ApiHealth,
        now: Now,
    ) -> Blame {
        let health = self.health(digest);
        self.contrast.record(health, outcome, call, now.wall);
        self.note_health(digest, outcome, call.seq);
        let is_group_to_blame = match health {
            Health::Failing { .. } => true,
            Health::Unknown => self.contrast.is_clear(now.wall),
            Health::Sound => false,
        };
        match outcome {
            // The refusals of broken tenants come at every concurrency, and could pass for a cap.
            Outcome::Throttled { .. } | Outcome::ThrottledAgain | Outcome::Overloaded { .. }
                if is_group_to_blame && !api.is_throttling_all =>
            {
                Blame { group: outcome.clone(), wider: Outcome::GroupRefused }
            }
            Outcome::Throttled { .. } | Outcome::Overloaded { tests_pace: true } => {
                let wait = if let Outcome::Throttled { wait } = outcome { *wait } else { None };
                let is_long = wait > Some(SHORT_WAIT);
                let is_evidence = if api.is_throttling_all {
                    // It is the wider scope's probe, and a round can end only if its probes count.
                    true
                } else if self.contrast.is_clear(now.wall) {
                    false
                } else if is_long {
                    self.are_failing_together(USUAL_BREAKER_FAILURES, api)
                } else {
                    // A busy group may have passed a limit of its own, and many groups may do so at once.
                    !call.was_busy && (self.note_unexplained_throttle(digest, now.wall) || api.has_learned_rate)
                };
                let wider = match outcome {
                    Outcome::Overloaded { .. } => Outcome::Overloaded { tests_pace: is_evidence },
                    // One tenant's long wait never pauses the others. If the whole API is out, their own probes find that.
                    _ if is_evidence => Outcome::Throttled { wait: wait.filter(|_| !is_long) },
                    _ => Outcome::ThrottledAgain,
                };
                Blame { group: outcome.clone(), wider }
            }
            // An outage explains it, so the group can go on as soon as the outage ends.
            Outcome::Failed { .. } | Outcome::Hung
                if api.is_breaker_open && !self.get(digest).limiter.state.is_breaker_open() =>
            {
                Blame { group: Outcome::Nothing, wider: outcome.clone() }
            }
            _ => Blame { group: outcome.clone(), wider: outcome.clone() },
        }
    }

    /// For a throttle that no limit of the group's own explains. Says whether there are now enough to show a shared one.
    fn note_unexplained_throttle(&mut self, digest: Digest, now: Millis) -> bool {
        let throttles = &mut self.unexplained_throttles;
        throttles.retain(|(other, at)| *other != digest && now < at + TOGETHER);
        throttles.push((digest, now));
        throttles.drain(..throttles.len().saturating_sub(USUAL_BREAKER_FAILURES));
        throttles.len() == USUAL_BREAKER_FAILURES
    }

    fn note_health(&mut self, digest: Digest, outcome: &Outcome, call: CallSeq) {
        let group = self.get_mut(digest);
        if outcome.is_success() {
            group.failing.take_if(|failing| failing.latest <= call);
            self.remember_as_sound(digest);
        } else if group.limiter.counts_against_scope(outcome) && call > group.limiter.state.breaker.ignore_through {
            let failing = group.failing.get_or_insert(Failing { since: call, latest: call });
            failing.latest = failing.latest.max(call);
        }
    }

    /// Whether so many groups have begun to fail in a row that the API must be at fault. The more groups were failing
    /// before, the less one more says, so it then takes as many again.
    pub(super) fn are_failing_together(&self, threshold: usize, api: ApiHealth) -> bool {
        let new = self.failing().filter(|failing| failing.since > api.last_possible_success).count();
        let old = self.failing().filter(|failing| failing.since <= api.last_success).count();
        new >= old.clamp(threshold, threshold.saturating_mul(MOST_TIMES_THE_THRESHOLD))
    }
}
