//! One activity in the scheduler: its limiter, its narrower scopes, its polls and its tasks.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::blame::ApiHealth;
use super::blocked::Scope;
use super::budget::Budget;
use super::claim_quota::ClaimQuota;
use super::evidence::Judge;
use super::groups::Groups;
use super::inputs::Inputs;
use super::lanes::{LaneId, Lanes};
use super::limiter::{Call, Limiter};
use super::outcome::{Outcome, Verdict};
use crate::config::{ActivitySpec, LONGEST_WAIT_FOR_TURN, Policy};
use crate::lease::{Digest, Millis, Now};

/// Several times the second by which most APIs count, and small beside the waits of a task that keeps failing.
const LONGEST_JITTER: Millis = 4_000;

pub(super) struct Queue {
    pub(super) spec: Arc<ActivitySpec>,
    pub(super) requeues: bool,
    /// Whether it may take more tasks than it has slots for.
    pub(super) claims_ahead: bool,
    /// How long a task may wait before it is requeued.
    pub(super) patience: Duration,
    pub(super) budget: Budget,

    pub(super) limiter: Limiter,
    /// The position of its named limit in the core.
    pub(super) named_limit: Option<usize>,
    pub(super) groups: Groups,
    pub(super) inputs: Inputs,
    pub(super) judge: Judge,
    /// An input that keeps failing waits until then. See `jitter`.
    pub(super) first_late_try: Instant,

    pub(super) polls: usize,
    pub(super) claim_quota: ClaimQuota,
    /// All tasks so far, and the event's limit on them.
    pub(super) received: u64,
    pub(super) max_tasks: u64,
    pub(super) reached_max_tasks: Option<Instant>,
    pub(super) lanes: Lanes,
    /// For a search for a sound group: since when tasks have been queued with no break or pause, and when the latest came.
    pub(super) search_began: Instant,
    pub(super) last_arrival: Instant,

    /// Under a named limit: until when its next task is expected, and whether its last came in that time.
    pub(super) next_task_by: Option<Instant>,
    pub(super) is_busy: bool,
    /// Suspects come back together, so polls open one at a time until one has brought another task.
    pub(super) is_past_suspects: bool,
    /// The suspect that it holds keeps others waiting for no longer than this.
    pub(super) alone_until: Option<Instant>,
}

/// One call, as the activity and its named limit see it, and as its group does.
#[derive(Clone, Copy)]
pub(super) struct Views {
    pub(super) wider: Call,
    pub(super) group: Call,
}

impl Views {
    pub(super) fn alike(call: Call) -> Self {
        Self { wider: call, group: call }
    }

    pub(super) fn for_limiter(self, limiter: &Limiter) -> Call {
        if limiter.scope == Scope::Group { self.group } else { self.wider }
    }
}

impl Queue {
    pub(super) fn new(spec: Arc<ActivitySpec>, budget: Budget, max_tasks: u64, now: Now) -> Self {
        let mut limiter = Limiter::new(Scope::Activity, spec.limits(), now);
        limiter.rules.learns_pace = spec.limit.is_none();
        limiter.rules.has_groups = spec.groups.is_some();
        Self {
            requeues: false,
            claims_ahead: false,
            patience: LONGEST_WAIT_FOR_TURN,
            budget,
            limiter,
            named_limit: None,
            groups: Groups::new(spec.group_limits(), now),
            inputs: Inputs::default(),
            judge: Judge::default(),
            polls: 0,
            claim_quota: ClaimQuota::new(now.instant),
            received: 0,
            max_tasks,
            reached_max_tasks: None,
            lanes: Lanes::new(spec.tasks_per_call()),
            first_late_try: now.instant + jitter(now),
            search_began: now.instant,
            last_arrival: now.instant,
            next_task_by: None,
            is_busy: true,
            is_past_suspects: false,
            alone_until: None,
            spec,
        }
    }

    pub(super) fn apply_policy(&mut self, policy: &Policy) {
        self.requeues = policy.requeues;
        self.claims_ahead = policy.claims_ahead && self.spec.groups.is_some();
        self.patience = policy.time_to_wait_for_turn(self.budget.task_time);
        self.limiter.rules.apply_policy(policy);
        self.groups.apply_policy(policy);
    }

    /// Whether a task gets its slot with its poll. It has to if it can't be requeued. And with only one lane there is
    /// nothing to choose, so there is no use in waiting for the task.
    pub(super) fn reserves_slots(&self) -> bool {
        self.spec.groups.is_none() || !self.requeues
    }

    /// Whether a poll needs a slot in every group, since its task may be any group's and can't be requeued.
    pub(super) fn waits_for_every_group(&self) -> bool {
        self.spec.groups.is_some() && self.reserves_slots()
    }

    /// Whether a task with this input is to be requeued without a call.
    pub(super) fn is_input_waiting(&self, input: Digest, now: Now) -> bool {
        self.inputs.is_waiting(input, now.wall) || self.judge.must_wait(input, now.wall)
    }

    /// The open polls, and the tasks that have no slot.
    pub(super) fn awaiting_slots(&self) -> usize {
        let total = self.lanes.total();
        self.polls + total.tasks - total.with_slot
    }

    pub(super) fn group_limiter(&self, lane: LaneId) -> Option<&Limiter> {
        lane.map(|digest| &self.groups.get(digest).limiter)
    }

    /// Whether no poll can ever open again in this drain.
    pub(super) fn is_spent(&self, now: Now) -> bool {
        self.received >= self.max_tasks || !self.budget.allows_poll(now.instant)
    }

    /// Gives an outcome to a task's limiters, from the narrowest to the widest. Each gets what the narrower ones could
    /// not explain, through `record`. Returns what the widest got.
    pub(super) fn record(
        &mut self,
        lane: LaneId,
        outcome: &Outcome,
        call: Views,
        named_limit: Option<&mut Limiter>,
        now: Now,
        record: impl Fn(&mut Limiter, &Outcome, Call),
    ) -> Outcome {
        let mut outcome = outcome.clone();
        let api = ApiHealth::of(&self.limiter, named_limit.as_deref(), call.wider.seq);
        if let Some(digest) = lane {
            let blame = self.groups.assign_blame(digest, &outcome, call.group, api, now);
            self.groups.update(digest, now, |limiter| {
                record(limiter, &blame.group, call.group);
                if let Some(threshold) = limiter.threshold_reached()
                    && !limiter.is_still_serving(call.group.seq, now)
                {
                    limiter.open_breaker(threshold, call.group.seq, now);
                }
            });
            self.lanes.set_health(lane, self.groups.health(digest));
            outcome = blame.wider;
        }

        record(&mut self.limiter, &outcome, call.wider);
        if let Some(threshold) = self.limiter.threshold_reached()
            && !self.limiter.is_still_serving(call.wider.seq, now)
            && (lane.is_none() || self.groups.are_failing_together(threshold, api))
        {
            self.limiter.open_breaker(threshold, call.wider.seq, now);
            self.judge.breaker_opened(now.wall);
        }

        if let Some(limiter) = named_limit {
            record(limiter, &outcome, call.wider);
        }
        outcome
    }

    /// A task is requeued if its group or its activity takes the blame.
    pub(super) fn verdict(&self, lane: LaneId, outcome: &Outcome) -> Verdict {
        let mut limiters = self.group_limiter(lane).into_iter().chain([&self.limiter]);
        if limiters.any(|limiter| limiter.verdict(outcome) == Verdict::Requeue) {
            Verdict::Requeue
        } else {
            Verdict::AsItIs
        }
    }
}

/// Ticks come at the same second of each minute, and so may another client's calls. A task that always waits for a tick
/// would meet those at each try. A few seconds that differ from drain to drain keep the two apart.
fn jitter(now: Now) -> Duration {
    let random = Digest::of(&now.wall.to_string()).short();
    Duration::from_millis(u64::from(random) % LONGEST_JITTER)
}
