//! The limits of an activity, a named limit or a group: whether a poll may open, and whether a call may start.

mod blame;
mod group;
mod learning;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::{Backoff, Probes};
use super::blocked::{Blocked, Reason};
use super::inputs::Inputs;
use super::pace::{self, Attempt, Pacer};
use super::rate::{MOST_LATENESS, Rate, RecentStarts};
use super::units::Units;
use crate::config::{ActivitySpec, Limits, Policy};
use crate::lease::{BackPressure, Needs, Now, PauseKind, Place, Standing, time_of};
use crate::model::before;
pub(super) use blame::Heard;

/// Under a named limit, no task is claimed while the next start is known to be further away.
const CLAIM_AHEAD: Duration = Duration::from_secs(10);
/// At a slow pace a poll opens only when the next start is due, so its task comes up to this much later.
const TIME_FOR_A_POLL: Duration = Duration::from_millis(250);

pub(crate) struct Limiter {
    pub(crate) name: String,
    pub(crate) deployed: Limits,
    /// A named limit sets no slot aside for a poll, or an idle queue would hold it. Its slots are for calls.
    pub(super) is_shared: bool,
    /// It is an activity's, and each task has its group's limiter too.
    has_groups: bool,
    /// Under a named limit, the vendor's throttles are kept there, so that they slow all its activities.
    learns_pace: bool,
    /// Without a threshold the breaker is off.
    breaker_failures: Option<usize>,
    /// Until it is, a breaker that is open stays so.
    is_policy_known: bool,
    requeues: bool,
    /// What outlasts the drain. Its keeper brings what others have changed.
    pub(crate) state: BackPressure,
    pub(crate) lease: Standing,
    /// Those whose tasks are no longer in hand.
    pub(crate) open_jobs: BTreeSet<Place>,
    /// What an operator has set, as of the last `follow`.
    overridden: Limits,
    /// The calls that have no outcome yet.
    running: BTreeMap<Place, Call>,
    /// By calls, from their starts until their tasks are reported.
    pub(super) slots_taken: usize,
    /// Of a group: those that earlier holders may still have. The lease says that of the others.
    slots_elsewhere: usize,
    /// When the last start was due.
    last_start: Option<Instant>,
    recent_starts: RecentStarts,
    /// From an earlier holder's last start.
    not_before: Instant,
    pacer: Pacer,
    inputs: Inputs,
}

/// A call of the handler, with one task or a batch.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) place: Place,
    pub(super) attempt: Attempt,
    /// It started during a backoff.
    pub(super) is_probe: bool,
    /// For a group: it was busy or held back, so that a throttle may be its own doing.
    pub(super) was_busy: bool,
}

/// What stands before the task of one more poll, if every open poll brings one.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    /// Open polls and tasks in hand.
    pub(super) slots: usize,
    /// Those of them that have not started, the whole calls that these make, and what those calls cost.
    pub(super) tasks: usize,
    pub(super) calls: u32,
    pub(super) units: f64,
}

impl Limiter {
    pub(crate) fn of_activity(spec: &ActivitySpec, now: Now) -> Self {
        Self {
            is_shared: false,
            has_groups: spec.groups.is_some(),
            learns_pace: spec.limit.is_none(),
            is_policy_known: false,
            requeues: false,
            ..Self::shared(&spec.name, spec.limits(), now)
        }
    }

    pub(crate) fn shared(name: &str, deployed: Limits, now: Now) -> Self {
        Self {
            name: name.to_owned(),
            deployed,
            is_shared: true,
            has_groups: false,
            learns_pace: true,
            breaker_failures: None,
            is_policy_known: true,
            requeues: true,
            state: BackPressure::default(),
            lease: Standing::NoTable,
            open_jobs: BTreeSet::new(),
            overridden: Limits::default(),
            running: BTreeMap::new(),
            slots_taken: 0,
            slots_elsewhere: 0,
            last_start: None,
            recent_starts: RecentStarts::default(),
            not_before: now.instant,
            pacer: Pacer::default(),
            inputs: Inputs::default(),
        }
    }

    pub(crate) fn follow_policy(&mut self, policy: &Policy) {
        self.breaker_failures = policy.breaker_failures;
        self.is_policy_known = policy.is_known;
        self.requeues = policy.requeues;
    }

    /// Takes up the override in force, and drops what time or a deploy has made stale. Returns an override that is new.
    pub(crate) fn follow(&mut self, now: Now) -> Option<Limits> {
        let before = std::mem::replace(&mut self.overridden, self.state.overrides.at(now.wall));
        if self.is_policy_known && self.breaker_failures.is_none() && !self.state.has_no_credit {
            self.state.close_breaker();
        }
        if !self.learns_pace {
            self.state.pace = None;
            self.state.chance = None;
            self.state.burst = None;
            Backoff::end(&mut self.state, PauseKind::Vendor);
        }
        Backoff::drop_late_round(&mut self.state);
        pace::forget_if_stale(&mut self.state, now);
        self.inputs.forget_old(&mut self.state.throttled_inputs, now.wall);
        // An earlier holder may have had a slower rate.
        self.not_before = self.not_before.min(now.instant + self.gap() + MOST_LATENESS);
        (self.overridden != before).then_some(self.overridden)
    }

    pub(crate) fn start_nothing_before(&mut self, moment: Instant) {
        self.not_before = self.not_before.max(moment);
    }

    pub(crate) fn limits(&self) -> Limits {
        self.overridden.or(self.deployed)
    }

    fn rate(&self) -> Rate {
        Rate(self.limits().tasks_per_second)
    }

    /// The rate, or the vendor's pace if that is slower.
    fn pace(&self) -> Rate {
        Rate(self.state.pace.iter().map(|pace| pace.per_second).chain(self.rate().0).reduce(f64::min))
    }

    pub(super) fn units(&self) -> Option<Units> {
        self.limits().units_per_minute.map(|per_minute| Units { per_minute })
    }

    fn next_start_at(&self, rate: Rate) -> Instant {
        let end_of_gap = self.last_start.map(|last| last + rate.interval());
        let end_of_second = self.recent_starts.full_until(self.rate());
        end_of_gap.into_iter().chain(end_of_second).fold(self.not_before, Instant::max)
    }

    pub(super) fn next_start(&self) -> Instant {
        self.next_start_at(self.pace())
    }

    /// Between two starts.
    pub(crate) fn gap(&self) -> Duration {
        self.pace().interval()
    }

    /// When another worker may make the next start. That one can't know how late the last second's starts were.
    fn successors_first_start(&self) -> Option<Instant> {
        let lateness = if self.rate().0.is_some() { MOST_LATENESS } else { Duration::ZERO };
        self.last_start.map(|_| self.next_start() + lateness)
    }

    /// When the gap after the last start ends, if a rate is set.
    pub(super) fn rate_gap_end(&self) -> Option<Instant> {
        self.rate().0.and(self.successors_first_start())
    }

    /// What its lease has to cover, as far as started calls go.
    pub(crate) fn needs(&self, now: Now) -> Needs {
        let next_start = self.successors_first_start().filter(|at| *at > now.instant);
        Needs { slots: self.slots_taken, next_start: next_start.map(|at| now.reading_at(at)), ..Needs::default() }
    }

    /// The slots that this worker may use. A raised limit counts once the table knows, in case this worker dies.
    pub(super) fn slots(&self) -> usize {
        let slots = self.limits().concurrency.unwrap_or(usize::MAX);
        match self.lease {
            Standing::Holder(holding) => slots.saturating_sub(holding.elsewhere.all).min(holding.renewed_slots),
            Standing::NoTable | Standing::NotHolder => slots.saturating_sub(self.slots_elsewhere),
        }
    }

    fn check_slots(&self, wanted: usize, now: Now) -> Result<(), Blocked> {
        if wanted <= self.slots() {
            return Ok(());
        }
        // A task may end at any moment, but a holder that has stopped renewing won't say so.
        let elsewhere = self.lease.slots_elsewhere();
        let has_them_all = self.limits().concurrency.is_some_and(|slots| elsewhere.of_lapsed_holders >= slots);
        // Once that time has come, it is for the keeper to say that the slots are free.
        let until = elsewhere.lapsed_until.filter(|end| has_them_all && *end > now.wall).map(|end| now.moment_of(end));
        Err(Blocked { reason: Reason::Concurrency, until })
    }

    pub(super) fn check_pause(&self, now: Now) -> Result<(), Blocked> {
        match self.state.pause_at(now.wall) {
            Some(pause) => Err(Blocked::until(Reason::of_pause(pause), now.moment_of(pause.end()))),
            None => Ok(()),
        }
    }

    /// A job is a probe if it started after the breaker had opened.
    fn probes(&self, backoff: &Backoff, now: Now) -> Probes {
        let calls = self.running.values().rev().take_while(|call| call.is_probe);
        let jobs = self.open_jobs.range(self.state.horizon.next()..).filter(|_| backoff.kind == PauseKind::Breaker);
        let calls = calls.map(|call| (call.place.started(), call.attempt.tasks));
        backoff.probes(calls.chain(jobs.map(|job| (job.started(), 1))), now)
    }

    fn check_backoff(&self, tasks_ahead: usize, now: Now) -> Result<(), Blocked> {
        let Some(backoff) = Backoff::of(&self.state) else { return Ok(()) };
        backoff.check(&self.state, self.probes(&backoff, now), tasks_ahead, now)
    }

    /// Why no task can be claimed before one of the open jobs has ended, if that is so.
    pub(super) fn check_open_jobs(&self, now: Now) -> Result<(), Blocked> {
        if self.open_jobs.is_empty() {
            return Ok(());
        }
        if self.limits().concurrency.is_some_and(|slots| self.open_jobs.len() >= slots) {
            return Err(Blocked::by(Reason::Concurrency));
        }
        self.check_backoff(0, now)
    }

    /// Whether one more poll may open.
    pub(super) fn check_poll(&self, ahead: Ahead, now: Now) -> Result<(), Blocked> {
        if self.is_shared {
            // Each activity claims one call ahead, which then waits for its turn.
            if ahead.calls > 0 {
                return Err(Blocked::by(Reason::NamedLimit));
            }
            let blocked = [self.check_advice(now), self.check_limits(1, now)];
            let next_start = blocked.into_iter().filter_map(|it| it.err()?.until).max().unwrap_or(now.instant);
            return Blocked::before(Reason::NamedLimit, before(next_start, CLAIM_AHEAD), now.instant);
        }
        self.check_backoff(ahead.tasks, now)?;
        self.check_slots(self.open_jobs.len() + ahead.slots + 1, now)?;
        self.pace().check_poll(ahead.calls, self.next_start(), now.instant)?;
        self.units().map_or(Ok(()), |units| units.check_poll(self.state.units, ahead.units, now))
    }

    /// Whether a call should start. A task that can neither wait nor be requeued goes against this advice.
    pub(super) fn check_advice(&self, now: Now) -> Result<(), Blocked> {
        self.check_pause(now)?;
        // A probe may end at any moment.
        self.check_backoff(0, now).map_err(|blocked| Blocked::by(blocked.reason))?;
        match self.state.pace {
            Some(_) => Blocked::before(Reason::Rate, self.next_start(), now.instant),
            None => Ok(()),
        }
    }

    /// Whether a call of this many tasks may start. Nothing goes against these.
    pub(super) fn check_limits(&self, tasks: usize, now: Now) -> Result<(), Blocked> {
        // A successor knows nothing of this worker's starts, and only of the slots that it had set aside.
        if (self.is_shared || self.has_groups || self.rate().0.is_some()) && !self.lease.is_held_at(now.wall) {
            return Err(Blocked::by(Reason::NotHolder));
        }
        self.check_debt(now)?;
        if self.rate().0.is_some() {
            Blocked::before(Reason::Rate, self.next_start_at(self.rate()), now.instant)?;
        }
        self.check_slots(self.slots_taken + self.slots_of(tasks), now)
    }

    /// Whether the units that were spent are paid off.
    pub(super) fn check_debt(&self, now: Now) -> Result<(), Blocked> {
        self.units().map_or(Ok(()), |units| units.check_debt(self.state.units, 0.0, now))
    }

    fn slots_of(&self, tasks: usize) -> usize {
        if self.is_shared { 1 } else { tasks }
    }

    pub(super) fn is_backing_off(&self) -> bool {
        Backoff::of(&self.state).is_some()
    }

    /// Whether it is the vendor's pace that keeps a call from starting before it is `due`.
    pub(super) fn holds_back(&self, due: Instant) -> bool {
        let Some((pace, last)) = self.state.pace.as_ref().zip(self.last_start) else { return false };
        let gap = self.gap();
        let lateness = if pace.per_second < 2.0 { TIME_FOR_A_POLL.max(gap / 4) } else { gap / 4 };
        self.rate().0.is_none_or(|rate| pace.per_second <= rate) && due <= last + gap + lateness
    }

    /// The most tasks that the vendor takes in one call.
    pub(super) fn largest_call(&self) -> usize {
        self.state.pace.as_ref().and_then(|pace| pace.batch_size).map_or(usize::MAX, |size| size.max(1))
    }

    /// Starts a call that was `due` then.
    pub(super) fn take(&mut self, call: Call, due: Instant) {
        self.running.insert(call.place, call);
        self.slots_taken += self.slots_of(call.attempt.tasks);
        self.last_start = Some(due);
        self.recent_starts.add(self.rate(), call.attempt.started);
        if self.learns_pace {
            self.pacer.started(&mut self.state, call.attempt);
        }
    }

    /// One task of a call gives its slot back, and `is_last` if no other is left.
    pub(super) fn give_back(&mut self, is_last: bool) {
        self.slots_taken -= usize::from(is_last || !self.is_shared);
    }

    pub(super) fn charge(&mut self, cost: f64, now: Now) {
        if let Some(units) = self.units() {
            units.charge(&mut self.state.units, cost, now);
        }
    }

    /// Why no slot is free, in words.
    pub(super) fn explain_slots(&self) -> String {
        let slots = self.limits().concurrency.unwrap_or(usize::MAX);
        let elsewhere = self.lease.slots_elsewhere();
        match elsewhere.lapsed_until {
            _ if self.open_jobs.len() >= slots => format!("{} open jobs are using all the slots", self.open_jobs.len()),
            None => format!("all {slots} slots are in use"),
            Some(until) => format!(
                "the worker that last held the lease has stopped renewing it. Its calls may still be running, so its \
                 {} slots stay taken until {}. If that worker is dead, `resume --force` frees them",
                elsewhere.of_lapsed_holders,
                time_of(until)
            ),
        }
    }
}
