//! Every limit, each checked in one place: for a poll, for a slot and for a start alike.

use std::time::Duration;

use tokio::time::Instant;

use super::Limiter;
use crate::admission::blocked::{Blocked, Reason, Scope};
use crate::lease::{LONGEST_PAUSE, Millis, Now, PauseKind};
use crate::model::before;

/// Under a named limit, no task gets a slot while the next start is known to be further away.
const LEAD_UNDER_NAMED_LIMIT: Duration = Duration::from_secs(10);
/// A refusal comes quickly. A probe that is still running after this long holds back no other.
pub(super) const TIME_TO_BE_REFUSED: Millis = 10_000;

/// With shorter calls, the time for a poll would leave a learned window noticeably empty. So their successors wait ready.
const SHORT_CALL: Duration = Duration::from_secs(2);

/// What a limiter is asked for.
#[derive(Clone, Copy)]
pub(in crate::admission) enum Demand {
    /// To have polls open at all.
    Listen,
    /// A slot for one more task, which can then be sure of a start soon.
    Slot(Ahead),
    /// To start a call now. A call that is forced passes whatever is only advisory.
    Start { tasks: usize, is_forced: bool },
}

/// What comes before the task that wants a slot.
#[derive(Clone, Copy, Default)]
pub(in crate::admission) struct Ahead {
    /// The slots that open polls and other tasks have.
    pub(in crate::admission) slots: usize,
    /// Those of them that have not started, the whole calls that these make, and what those calls cost.
    pub(in crate::admission) tasks: usize,
    pub(in crate::admission) calls: u32,
    pub(in crate::admission) units: f64,
    /// How long the task may wait for the rate once it has its slot, if not for a second's worth of calls.
    pub(in crate::admission) lead: Option<Duration>,
}

/// Walks a task's list of limiters. An advisory block comes first, because it may mean that waiting is of no use.
pub(in crate::admission) fn check_all<'a>(
    limiters: impl Iterator<Item = &'a Limiter>,
    demand: Demand,
    now: Now,
) -> Result<(), Blocked> {
    let blocks = limiters.filter_map(|limiter| limiter.check(demand, now).err());
    blocks.min_by_key(|blocked| !blocked.is_advisory).map_or(Ok(()), Err)
}

impl Limiter {
    pub(in crate::admission) fn check(&self, demand: Demand, now: Now) -> Result<(), Blocked> {
        let checked = match demand {
            Demand::Slot(ahead) if self.scope == Scope::NamedLimit => self.check_shared_slot(ahead, now),
            _ => self.check_each_limit(demand, now),
        };
        checked.map_err(|blocked| Blocked { scope: self.scope, ..blocked })
    }

    fn check_each_limit(&self, demand: Demand, now: Now) -> Result<(), Blocked> {
        self.check_pause(demand, now)?;
        self.check_lease(demand, now)?;
        self.check_probes(demand, now)?;
        self.check_units(demand, now)?;
        self.check_rate(demand, now)?;
        self.check_concurrency(demand, now)?;
        self.check_window(demand)
    }

    /// A named limit sets no slot aside, or an idle queue would hold it. Each activity has one call ready instead.
    fn check_shared_slot(&self, ahead: Ahead, now: Now) -> Result<(), Blocked> {
        self.check_each_limit(Demand::Listen, now)?;
        if ahead.calls > 0 {
            return Err(Blocked::by(Reason::NamedLimit));
        }
        let waits =
            [false, true].map(|is_forced| match self.check_each_limit(Demand::Start { tasks: 1, is_forced }, now) {
                Err(Blocked { until: Some(end), .. }) => end,
                _ => now.instant,
            });
        let next_start = waits.into_iter().fold(now.instant, Instant::max);
        Blocked::before(Reason::NamedLimit, before(next_start, LEAD_UNDER_NAMED_LIMIT), now.instant)
    }

    fn check_pause(&self, demand: Demand, now: Now) -> Result<(), Blocked> {
        match (demand, self.state.pause_at(now.wall)) {
            (Demand::Start { is_forced: true, .. }, _) | (_, None) => Ok(()),
            (_, Some(pause)) => Err(Blocked::until(Reason::of_pause(pause), now.moment_of(pause.end()))),
        }
    }

    fn check_lease(&self, demand: Demand, now: Now) -> Result<(), Blocked> {
        let is_allowed = match demand {
            Demand::Listen | Demand::Slot(_) => self.standing.may_poll(),
            // A successor knows of the slots that this worker had set aside, but nothing of its starts.
            Demand::Start { .. } => {
                let needs_lease =
                    self.scope == Scope::NamedLimit || self.rules.has_groups || self.set_rate().0.is_some();
                !needs_lease || self.standing.is_held_at(now.wall)
            }
        };
        if is_allowed { Ok(()) } else { Err(Blocked::by(Reason::NotHolder)) }
    }

    /// During a backoff, only a round of probes may run.
    fn check_probes(&self, demand: Demand, now: Now) -> Result<(), Blocked> {
        let Some(cause) = self.state.backoff.cause() else { return Ok(()) };
        let (probes, first_overdue) = self.running_probes(now);
        let (tasks_ahead, until) = match demand {
            Demand::Listen | Demand::Start { is_forced: true, .. } => return Ok(()),
            Demand::Slot(ahead) => (ahead.tasks, first_overdue),
            // A probe may end at any moment, so a ready task must not give up because of that time.
            Demand::Start { .. } => (0, None),
        };
        let has_room = self.state.backoff.has_room(probes + tasks_ahead, now.wall);
        if has_room { Ok(()) } else { Err(Blocked { until, ..Blocked::by(Reason::of_kind(cause)) }) }
    }

    /// The tasks that are running as probes, and when the first of them stops holding others back.
    pub(super) fn running_probes(&self, now: Now) -> (usize, Option<Instant>) {
        let is_breakers = self.state.backoff.cause() == Some(PauseKind::Breaker);
        let patience = if is_breakers { LONGEST_PAUSE } else { TIME_TO_BE_REFUSED };
        let calls = self.running.values().rev().take_while(|call| call.is_probe);
        // A job is a probe if it started after the breaker had opened.
        let jobs = self.open_jobs.range(self.state.breaker.ignore_through.next()..).filter(|_| is_breakers);
        let probes = calls.map(|call| (call.seq, call.attempt.tasks)).chain(jobs.map(|job| (*job, 1)));
        let probes = probes.map(|(seq, tasks)| (seq.started() + patience, tasks)).filter(|(end, _)| *end > now.wall);
        let first_end = probes.clone().map(|(end, _)| now.moment_of(end)).min();
        (probes.map(|(_, tasks)| tasks).sum(), first_end)
    }

    fn check_units(&self, demand: Demand, now: Now) -> Result<(), Blocked> {
        let Some(units) = self.units() else { return Ok(()) };
        match demand {
            Demand::Listen => Ok(()),
            Demand::Slot(ahead) => units.check_slot(self.state.units.account, ahead.units, now),
            Demand::Start { .. } => units.check_debt(self.state.units.account, 0.0, now),
        }
    }

    fn check_rate(&self, demand: Demand, now: Now) -> Result<(), Blocked> {
        match demand {
            Demand::Listen => Ok(()),
            Demand::Slot(ahead) => {
                let rate = self.rate_with_ramp();
                rate.check(ahead.calls, ahead.lead.unwrap_or(rate.lead()), self.next_start_at(rate), now.instant)
            }
            Demand::Start { is_forced, .. } => {
                let rate = if is_forced { self.set_rate() } else { self.rate_with_ramp() };
                let is_advisory = !is_forced && (self.state.learned_rate().is_some() || rate.0 != self.set_rate().0);
                let next_start = if rate.0.is_some() { self.next_start_at(rate) } else { now.instant };
                Blocked::before(Reason::Rate, next_start, now.instant).map_err(|it| Blocked { is_advisory, ..it })
            }
        }
    }

    fn check_concurrency(&self, demand: Demand, now: Now) -> Result<(), Blocked> {
        let wanted = match demand {
            Demand::Listen => return Ok(()),
            Demand::Slot(ahead) => self.open_jobs.len() + ahead.slots + 1,
            // The index of jobs has already counted this task against the activity's open jobs, but not the group's.
            Demand::Start { tasks, .. } if self.scope == Scope::Group => {
                self.open_jobs.len() + self.slots_taken + tasks
            }
            Demand::Start { tasks, .. } => self.slots_taken + self.slots_for(tasks),
        };
        if wanted <= self.slots() {
            return Ok(());
        }
        // A task may end at any moment, but a holder that has stopped renewing won't say so.
        let elsewhere = self.standing.slots_elsewhere();
        let has_them_all = self.limits().concurrency.is_some_and(|slots| elsewhere.of_lapsed_holders >= slots);
        // Once that time has come, it is for the lease to say that the slots are free.
        let until = elsewhere.lapsed_until.filter(|end| has_them_all && *end > now.wall).map(|end| now.moment_of(end));
        Err(Blocked { until, ..Blocked::by(Reason::Concurrency) })
    }

    /// The learned concurrency counts calls, from their starts until their answers.
    fn check_window(&self, demand: Demand) -> Result<(), Blocked> {
        let Some(window) = self.state.learned_concurrency() else { return Ok(()) };
        let (calls_ahead, spare) = match demand {
            Demand::Listen | Demand::Start { is_forced: true, .. } => return Ok(()),
            Demand::Start { .. } => (0, 0),
            // A group's task that can't start at once would hold up other groups.
            Demand::Slot(ahead) if self.scope == Scope::Group => (ahead.calls as usize, 0),
            Demand::Slot(ahead) => {
                let are_calls_short = self.pacer.time_to_succeed().is_some_and(|time| time < SHORT_CALL);
                (ahead.calls as usize, if are_calls_short { window } else { 0 })
            }
        };
        let has_room = self.calls_elsewhere() + self.running.len() + calls_ahead < window + spare;
        if has_room { Ok(()) } else { Err(Blocked { is_advisory: true, ..Blocked::by(Reason::Concurrency) }) }
    }

    /// Why no task can start before one of the open jobs has ended, if that is so.
    pub(in crate::admission) fn check_open_jobs(&self, now: Now) -> Result<(), Blocked> {
        if self.is_full_of_jobs() {
            return Err(Blocked::by(Reason::Concurrency));
        }
        if self.open_jobs.is_empty() { Ok(()) } else { self.check_probes(Demand::Slot(Ahead::default()), now) }
    }

    pub(in crate::admission) fn is_paused_past(&self, moment: Instant, now: Now) -> bool {
        self.check_pause(Demand::Listen, now).is_err_and(|pause| pause.until > Some(moment))
    }
}
