//! A named limit's share of a drain: its own lease, and what that means for its activities.
//!
//! With a table, the limit holds across the fleet because only the holder of its lease starts calls under it.
//! Its activities ask for their own leases only while that one is held, so that one worker holds them all.
//! For the same reason they stop polling together.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::activity::ActivityDrain;
use super::lease_keeper::{Demand, LeaseKeeper};
use super::work::TableReply;
use super::{Drain, Phase, Served};
use crate::admission::{Budget, NamedLimit};
use crate::config::LimitSpec;
use crate::lease::Standing;

pub(super) struct LimitDrain {
    pub(super) limit: Arc<NamedLimit>,
    lease: Option<LeaseKeeper>,
}

/// What an activity is told of its named limit's lease.
#[derive(Clone, Copy, Default)]
pub(super) struct LimitLease {
    pub(super) role: LimitRole,
    /// When the calls under it must have ended.
    pub(super) work_ends: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum LimitRole {
    /// Or there is no named limit, or no table.
    #[default]
    Held,
    Awaited,
    TurnedAway,
}

impl LimitDrain {
    /// Its calls to the table are tagged with `index`. `member` is any of its activities.
    pub(super) fn new(index: usize, spec: &LimitSpec, member: &Served, drain: &Drain) -> Self {
        let Drain { config, host, .. } = drain;
        let back_pressure = if host.table.is_some() { Arc::default() } else { member.shared_back_pressure.clone() };
        let budget = Budget::new(&member.spec, config.reserve, host.lifetime);
        Self {
            limit: NamedLimit::new(spec, &config.activities, back_pressure, host.clock, drain.changes.clone()),
            lease: LeaseKeeper::new(index, &spec.name, &spec.id(), drain, budget),
        }
    }

    fn members<'a>(&self, all: &'a mut [ActivityDrain]) -> Vec<&'a mut ActivityDrain> {
        all.iter_mut().filter(|activity| self.limit.spec.covers(activity.spec())).collect()
    }

    /// Tells the limit and its activities how the lease stands.
    pub(super) fn tell(&mut self, drain: &Drain, activities: &mut [ActivityDrain], now: Instant) {
        self.limit.follow(self.lease.as_ref().map_or(Standing::NoTable, |lease| lease.standing(now)), now);
        let members = self.members(activities);
        let Some(keeper) = &mut self.lease else { return };
        let role = match keeper.lease.holding() {
            Some(_) => LimitRole::Held,
            None if keeper.lease.is_turned_away() => LimitRole::TurnedAway,
            None => LimitRole::Awaited,
        };
        let budgets = Vec::from_iter(members.iter().filter_map(|member| member.budget_unless_failed()));
        let last_poll = budgets.iter().filter_map(|budget| budget.last_poll()).min();
        if let Some(longest) = budgets.into_iter().max_by_key(|budget| budget.after_receipt()) {
            keeper.follow_budget(drain, longest.with_shared_last_poll(last_poll));
        }
        if last_poll.is_some_and(|at| at < now) {
            self.limit.begin_hand_over();
        }
        for member in members {
            member.follow_limit(drain, LimitLease { role, work_ends: keeper.work_ends() }, last_poll);
        }
    }

    /// Makes the next call to the table if one is due, and says when to look again.
    pub(super) fn advance(
        &mut self,
        drain: &mut Drain,
        activities: &mut [ActivityDrain],
        phase: Phase,
        now: Instant,
    ) -> Option<Instant> {
        let members = self.members(activities);
        let keeper = self.lease.as_mut()?;
        let demand = Demand {
            wants_polls: members.iter().any(|member| member.wants_polls(phase, now)),
            is_claiming: members.iter().any(|member| member.expects_a_start()),
            holdings: self.limit.holdings(),
            holdup: None,
        };
        let next_call = keeper.advance(drain, demand, &mut self.limit.back_pressure(), now);
        // That call may be the one that frees the lease, and no start may follow it.
        self.limit.follow(keeper.standing(now), now);
        next_call
    }

    pub(super) fn table_replied(
        &mut self,
        drain: &mut Drain,
        activities: &mut [ActivityDrain],
        reply: TableReply,
        now: Instant,
    ) {
        let members = self.members(activities);
        let Some(keeper) = &mut self.lease else { return };
        let replied = keeper.replied(drain, &mut self.limit.back_pressure(), reply, now);
        let outcome = match replied {
            Ok(outcome) => outcome,
            Err(fatal) => return members.into_iter().for_each(|member| member.stop_claiming(fatal.clone())),
        };
        if let Some(wait) = outcome.first_start_in {
            self.limit.start_nothing_before(now + Duration::from_millis(wait));
        }
        if outcome.was_woken {
            members.into_iter().for_each(|member| member.woken(drain, now));
        }
    }

    pub(super) fn has_settled(&self) -> bool {
        self.lease.as_ref().is_none_or(LeaseKeeper::has_settled)
    }

    /// A lease that could not be taken or freed fails the limit's activities.
    pub(super) fn finish(&self, drain: &Drain, activities: &mut [ActivityDrain]) {
        if let Some(error) = self.lease.as_ref().and_then(|lease| lease.unsettled(drain)) {
            self.members(activities).into_iter().for_each(|member| member.stop_claiming(error.clone()));
        }
    }
}
