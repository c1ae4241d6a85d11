//! The limits of one scope: a group, an activity or a named limit. A task has to pass a list of limiters.

mod capacity;
mod checks;
mod learning;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::Scope;
use super::pace::{self, Attempt, History, Pacer, Ramp};
use super::rate::{MOST_LATENESS, Rate, RecentStarts};
use super::units::Units;
use crate::config::{Limits, Policy};
use crate::lease::{CallSeq, Now, PauseKind, ScopeState, Standing};
pub(super) use capacity::Capacity;
pub(super) use checks::{Ahead, Demand, check_all};

/// At a slow pace a poll opens only when the next start is due, so its task comes up to this much later.
const TIME_FOR_A_POLL: Duration = Duration::from_millis(250);
/// APIs count by the second, so a call this long after the last can't have passed a rate.
const BUSY_FOR: Duration = Duration::from_secs(2);
/// The mean time of a call follows about this many of the latest calls.
const CALLS_IN_MEAN: u32 = 8;

pub(super) struct Limiter {
    pub(super) scope: Scope,
    pub(super) deployed: Limits,
    /// What an operator has set, as of the last `refresh`.
    overridden: Limits,
    pub(super) rules: Rules,
    /// What outlasts the drain.
    pub(super) state: ScopeState,
    pub(super) standing: Standing,
    /// The jobs that have outlived their tasks' time in this worker. Each keeps a slot.
    pub(super) open_jobs: BTreeSet<CallSeq>,
    /// The calls that have no outcome yet.
    running: BTreeMap<CallSeq, Call>,
    /// By calls, from their starts until their tasks are reported.
    pub(super) slots_taken: usize,
    mean_call_time: Option<Duration>,
    /// When the last start was due.
    last_start: Option<Instant>,
    recent_starts: RecentStarts,
    /// For the gap after a start that this limiter has not seen, such as an earlier holder's.
    pub(super) not_before: Instant,
    pacer: Pacer,
    ramp: Ramp,
    /// When a call last succeeded, and whether the latest failure was put down to overload.
    last_success: Option<Instant>,
    is_overloaded: bool,
}

/// How a limiter behaves, apart from its limits.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Rules {
    /// Without a threshold the breaker is off.
    breaker_threshold: Option<usize>,
    /// Until the states have been read, a breaker that is open stays so.
    is_policy_known: bool,
    requeues: bool,
    /// Under a named limit, the API's throttles are recorded there, so that they slow all its activities.
    pub(super) learns_pace: bool,
    /// Whether the scope's tasks come from many groups, each of which may be broken by itself.
    pub(super) has_groups: bool,
}

/// A call of the handler, with one task or a batch, as one limiter sees it.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) seq: CallSeq,
    pub(super) attempt: Attempt,
    /// It started during a backoff.
    pub(super) is_probe: bool,
    /// The scope was making other calls, so a limit of its own can explain a throttle.
    pub(super) was_busy: bool,
}

impl Rules {
    pub(super) fn apply_policy(&mut self, policy: &Policy) {
        self.breaker_threshold = policy.breaker_failures;
        self.is_policy_known = policy.is_known;
        self.requeues = policy.requeues;
    }
}

impl Call {
    /// For an outcome that has no start in this drain.
    pub(super) fn unstarted(seq: CallSeq, is_probe: bool, now: Now) -> Self {
        Self { seq, attempt: Attempt::new(now.instant, 1, false, History::Clean), is_probe, was_busy: false }
    }
}

impl Limiter {
    pub(super) fn new(scope: Scope, deployed: Limits, now: Now) -> Self {
        // A named limit has no policy of its own, and no breaker.
        let is_named = scope == Scope::NamedLimit;
        let rules = Rules {
            breaker_threshold: None,
            is_policy_known: is_named,
            requeues: is_named,
            learns_pace: true,
            has_groups: false,
        };
        Self {
            scope,
            deployed,
            overridden: Limits::default(),
            rules,
            state: ScopeState::default(),
            standing: Standing::without_lease(0),
            open_jobs: BTreeSet::new(),
            running: BTreeMap::new(),
            slots_taken: 0,
            mean_call_time: None,
            last_start: None,
            recent_starts: RecentStarts::default(),
            not_before: now.instant,
            pacer: Pacer::default(),
            ramp: Ramp::default(),
            last_success: None,
            is_overloaded: false,
        }
    }

    /// Takes up the override in force, and drops what time or a deploy has made stale. Returns an override that is new.
    pub(super) fn refresh(&mut self, now: Now) -> Option<Limits> {
        let before = std::mem::replace(&mut self.overridden, self.state.operator.overrides.at(now.wall));
        if self.rules.is_policy_known && self.breaker_threshold().is_none() {
            self.state.close_breaker();
        }
        if !self.rules.learns_pace {
            self.state.pacing = Default::default();
            self.state.backoff.end(PauseKind::Api);
        }
        self.state.backoff.drop_late_round();
        pace::forget_if_stale(&mut self.state.pacing, now);
        // An earlier holder may have had a slower rate.
        self.not_before = self.not_before.min(now.instant + self.gap() + MOST_LATENESS);
        (self.overridden != before).then_some(self.overridden)
    }

    pub(super) fn limits(&self) -> Limits {
        self.overridden.or(self.deployed)
    }

    fn set_rate(&self) -> Rate {
        Rate(self.limits().tasks_per_second)
    }

    /// The rate that is set, or the learned one if that is slower.
    fn slowest_rate(&self) -> Rate {
        // A search for a good input or a sound group would take hours at the rate that is left once every call has failed.
        let is_searching =
            self.state.is_breaker_open() || (self.rules.has_groups && self.state.backoff.is_on(PauseKind::Api));
        Rate(self.state.learned_rate().filter(|_| !is_searching).into_iter().chain(self.set_rate().0).reduce(f64::min))
    }

    /// The same, or slower still just after a pause.
    fn rate_with_ramp(&self) -> Rate {
        let ramp = self
            .last_start
            .filter(|_| !self.is_backing_off())
            .and_then(|at| self.ramp.rate(at, self.state.learned_rate()));
        Rate(ramp.into_iter().chain(self.slowest_rate().0).reduce(f64::min))
    }

    pub(super) fn units(&self) -> Option<Units> {
        self.limits().units_per_minute.map(|per_minute| Units { per_minute })
    }

    fn next_start_at(&self, rate: Rate) -> Instant {
        let end_of_gap = self.last_start.map(|last| last + rate.interval());
        let end_of_second = self.recent_starts.full_until(self.set_rate());
        end_of_gap.into_iter().chain(end_of_second).fold(self.not_before, Instant::max)
    }

    pub(super) fn next_start(&self) -> Instant {
        self.next_start_at(self.slowest_rate())
    }

    /// The time between two starts.
    pub(super) fn gap(&self) -> Duration {
        self.slowest_rate().interval()
    }

    /// When another worker may make the next start. That one can't know how late the last second's starts were.
    pub(super) fn successors_first_start(&self) -> Option<Instant> {
        let lateness = if self.set_rate().0.is_some() { MOST_LATENESS } else { Duration::ZERO };
        self.last_start.map(|_| self.next_start() + lateness)
    }

    /// The slots that this worker may use. A raised limit counts once the table knows, in case this worker dies.
    pub(super) fn slots(&self) -> usize {
        let slots = self.limits().concurrency.unwrap_or(usize::MAX);
        match self.standing {
            Standing::Holder(holding) => slots.saturating_sub(holding.elsewhere.all).min(holding.renewed_slots),
            Standing::NotHolder => slots,
        }
    }

    /// At most this many calls of an earlier holder are still running, unless it has died.
    fn calls_elsewhere(&self) -> usize {
        let elsewhere = self.standing.slots_elsewhere();
        elsewhere.all - elsewhere.of_lapsed_holders
    }

    /// A named limit's concurrency counts calls, and the others' count tasks.
    pub(super) fn slots_for(&self, tasks: usize) -> usize {
        if self.scope == Scope::NamedLimit { tasks.min(1) } else { tasks }
    }

    pub(super) fn is_full_of_jobs(&self) -> bool {
        self.limits().concurrency.is_some_and(|slots| self.open_jobs.len() >= slots)
    }

    pub(super) fn latest_running_before(&self, call: CallSeq) -> Option<CallSeq> {
        self.running.range(..call).next_back().map(|(seq, _)| *seq)
    }

    /// For a call that has just failed.
    pub(super) fn looks_like_timeout(&self, call: CallSeq, now: Now) -> bool {
        self.pacer.looks_like_timeout(Duration::from_millis(now.wall.saturating_sub(call.started())))
    }

    pub(super) fn is_backing_off(&self) -> bool {
        self.state.backoff.cause().is_some()
    }

    /// Whether it is the learned rate that keeps a call from starting before it is `due`.
    pub(super) fn is_pace_limited(&self, due: Instant) -> bool {
        let Some((learned, last)) = self.state.learned_rate().zip(self.last_start) else { return false };
        let gap = self.gap();
        let lateness = if learned < 2.0 { TIME_FOR_A_POLL.max(gap / 4) } else { gap / 4 };
        self.set_rate().0.is_none_or(|rate| learned <= rate) && due <= last + gap + lateness
    }

    /// The most tasks that the API accepts in one call.
    pub(super) fn largest_call(&self) -> usize {
        self.state.pacing.pace.as_ref().and_then(|pace| pace.batch_size).map_or(usize::MAX, |size| size.max(1))
    }

    /// The same call, judged by this limiter alone. It is `due` then.
    pub(super) fn own_view_of(&self, call: Call, due: Instant) -> Call {
        let (is_pace_limited, is_probe) = (self.is_pace_limited(due), self.is_backing_off());
        let has_just_called = self.last_start.is_some_and(|last| due < last + BUSY_FOR);
        let was_busy = is_pace_limited || is_probe || has_just_called || !self.running.is_empty();
        let attempt = Attempt::new(call.attempt.started, call.attempt.tasks, is_pace_limited, call.attempt.history);
        Call { seq: call.seq, attempt, is_probe, was_busy }
    }

    /// Starts a call that was `due` then.
    pub(super) fn start(&mut self, mut call: Call, due: Instant) {
        self.slots_taken += self.slots_for(call.attempt.tasks);
        self.last_start = Some(due);
        self.recent_starts.add(self.set_rate(), call.attempt.started);
        let wall = call.seq.started();
        self.ramp.started(self.state.end_of_last_pause(wall), due, wall);
        if self.rules.learns_pace {
            let is_probe = self.is_backing_off();
            call.attempt = self.pacer.started(&mut self.state.pacing, call.attempt, self.running.len(), is_probe);
        }
        self.running.insert(call.seq, call);
    }

    /// One task gives its slot back after this long, and leaves `others` in its call.
    pub(super) fn release_slot(&mut self, others: usize, held_for: Duration) {
        self.slots_taken -= self.slots_for(others + 1) - self.slots_for(others);
        let mean = self.mean_call_time.unwrap_or(held_for);
        self.mean_call_time = Some((mean * (CALLS_IN_MEAN - 1) + held_for) / CALLS_IN_MEAN);
    }

    /// A refund is a negative cost.
    pub(super) fn charge_units(&mut self, cost: f64, now: Now) {
        if let Some(units) = self.units() {
            units.charge(&mut self.state.units.account, cost, now);
        }
    }
}
