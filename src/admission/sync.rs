//! What passes between the core and the table: the stored state, the leases and the open jobs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::Scope;
use super::budget::Budget;
use super::core::{Core, NamedLimitId, QueueId, ScopeId};
use super::groups::JobsByGroup;
use super::limiter::{Call, Limiter};
use super::outcome::{Outcome, Verdict};
use super::queue::Views;
use super::status::too_many_groups;
use crate::config::{ActivitySpec, Limits, Policy, PollMode};
use crate::lease::{
    BackPressure, CallSeq, Digest, GroupKey, GroupSlots, HeldTasks, Item, MOST_GROUPS, Needs, Now, ScopeState,
    Standing, millis, take_if_unchanged,
};
use crate::model::Lifetime;

/// A job whose end some invocation has found.
pub(crate) struct EndedJob<'a> {
    pub(crate) seq: CallSeq,
    pub(crate) input: Option<Digest>,
    pub(crate) group: Option<&'a GroupKey>,
    pub(crate) outcome: &'a Outcome,
}

/// The stored state.
impl Core {
    fn limiter(&self, scope: ScopeId) -> &Limiter {
        match scope {
            ScopeId::Activity(id) => &self.queue(id).limiter,
            ScopeId::NamedLimit(NamedLimitId(position)) => &self.named_limits[position].limiter,
        }
    }

    fn limiter_mut(&mut self, scope: ScopeId) -> &mut Limiter {
        match scope {
            ScopeId::Activity(id) => &mut self.queue_mut(id).limiter,
            ScopeId::NamedLimit(NamedLimitId(position)) => &mut self.named_limits[position].limiter,
        }
    }

    /// What the scope's item should hold.
    pub(crate) fn to_stored(&self, scope: ScopeId, now: Now) -> BackPressure {
        let mut stored = BackPressure { scope: self.limiter(scope).state.clone(), ..BackPressure::default() };
        match scope {
            ScopeId::Activity(id) => {
                stored.inputs = self.queue(id).inputs.throttled.clone();
                stored.evidence = self.queue(id).judge.evidence.clone();
                stored.groups = self.queue(id).groups.to_stored(now);
            }
            ScopeId::NamedLimit(NamedLimitId(position)) => {
                stored.leads = self.named_limits[position].shares.leads.clone()
            }
        }
        stored
    }

    /// Whether the scope has changed in a way that others must see soon. What a group has learned can always wait: with
    /// a thousand groups one or another is always changing, and each write is large.
    pub(crate) fn has_urgent_state(&self, scope: ScopeId, stored: &BackPressure) -> bool {
        let has_new_overload =
            matches!(scope, ScopeId::Activity(id) if self.queue(id).judge.evidence.is_urgent(&stored.evidence));
        has_new_overload || self.limiter(scope).state.is_urgent(&stored.scope)
    }

    /// Takes what others have changed in the scope's item, since this worker saw it as `base`.
    pub(crate) fn merge(&mut self, scope: ScopeId, base: &BackPressure, theirs: &BackPressure, now: Now) {
        self.limiter_mut(scope).state.merge(&base.scope, &theirs.scope);
        match scope {
            ScopeId::Activity(id) => {
                let queue = self.queue_mut(id);
                let is_resumed = theirs.scope.was_resumed_since(&base.scope);
                if is_resumed {
                    queue.groups.forget_calls();
                    queue.judge.evidence.errors.clear();
                    queue.judge.evidence.waits.clear();
                }
                let is_group_resumed = queue.groups.merge(&base.groups, &theirs.groups, now);
                if is_resumed || is_group_resumed {
                    queue.inputs.throttled.end_waits(now.wall);
                }
                queue.inputs.throttled.merge(&base.inputs, &theirs.inputs);
                queue.judge.evidence.merge(&base.evidence, &theirs.evidence);
            }
            ScopeId::NamedLimit(NamedLimitId(position)) => {
                take_if_unchanged(&mut self.named_limits[position].shares.leads, &base.leads, &theirs.leads);
            }
        }
    }

    /// Drops what time or a deploy has made stale. If an operator's limits have changed, it returns them, and then the
    /// deployed ones.
    pub(crate) fn refresh(&mut self, scope: ScopeId, now: Now) -> Option<(Limits, Limits)> {
        if let ScopeId::Activity(id) = scope {
            let queue = self.queue_mut(id);
            queue.inputs.forget_old(now.wall);
            queue.judge.evidence.forget_old(now.wall);
        }
        let limiter = self.limiter_mut(scope);
        limiter.refresh(now).map(|overridden| (overridden, limiter.deployed))
    }

    /// The jobs whose tasks this worker no longer holds.
    pub(crate) fn set_open_jobs(&mut self, id: QueueId, jobs: &JobsByGroup, now: Now) {
        let queue = self.queue_mut(id);
        queue.limiter.open_jobs = jobs.keys().copied().collect();
        queue.groups.set_open_jobs(jobs, now);
    }

    pub(crate) fn concurrency(&self, id: QueueId) -> Option<usize> {
        self.queue(id).limiter.limits().concurrency
    }
}

/// The leases.
impl Core {
    pub(crate) fn set_standing(&mut self, scope: ScopeId, standing: Standing) {
        self.limiter_mut(scope).standing = standing;
    }

    /// For the gap after an earlier holder's last start.
    pub(crate) fn start_nothing_before(&mut self, scope: ScopeId, moment: Instant) {
        let limiter = self.limiter_mut(scope);
        limiter.not_before = limiter.not_before.max(moment);
    }

    /// A bad release may be what killed the last holder, so the next round of probes risks only one task.
    pub(crate) fn record_death_of_holder(&mut self, scope: ScopeId) {
        self.limiter_mut(scope).state.backoff.risk_only_one_probe();
    }

    /// Takes what earlier holders have done with each group. There is an `item` only while this worker is the holder.
    pub(crate) fn apply_lease_to_groups(&mut self, id: QueueId, item: Option<&Item>, elsewhere: GroupSlots, now: Now) {
        self.queue_mut(id).groups.apply_lease(item, elsewhere, now);
    }

    /// Makes the activities of a named limit stop polling together, since their leases are handed over together. One
    /// that has had its `max_tasks` can't be served by another invocation meanwhile, so it gives the rest one `tick`.
    /// None polls after `latest`.
    pub(crate) fn align_last_polls(
        &mut self,
        scope: ScopeId,
        is_working: impl Fn(QueueId) -> bool,
        tick: Duration,
        latest: Option<Instant>,
    ) {
        let members = Vec::from_iter(self.queue_ids().filter(|id| self.is_in_scope(*id, scope)));
        let working = members.iter().filter(|id| is_working(**id)).map(|id| self.queue(*id));
        let ends =
            working.flat_map(|queue| [queue.budget.own_last_poll(), queue.reached_max_tasks.map(|at| at + tick)]);
        let last_poll = ends.flatten().chain(latest).min();
        for id in members {
            self.set_budget(id, self.budget(id).with_shared_last_poll(last_poll));
        }
    }

    /// What the scope's polls and tasks ask of its lease. `wants_polls` says whether any of its activities would poll.
    pub(crate) fn needs(&self, scope: ScopeId, wants_polls: bool, now: Now) -> Needs {
        let limiter = self.limiter(scope);
        let next_start = limiter.successors_first_start().filter(|at| *at > now.instant);
        let mut needs = Needs {
            wants_polls,
            slots: limiter.slots_taken,
            concurrency: limiter.limits().concurrency,
            start_interval: millis(limiter.gap()),
            next_start: next_start.map(|at| now.reading_at(at)),
            ..Needs::default()
        };
        for id in self.queue_ids().filter(|id| self.is_in_scope(*id, scope)) {
            let (queue, total) = (self.queue(id), self.queue(id).lanes.total());
            // A poll that can't be released may stay open for a minute, which must not hold up the others' hand-over.
            let is_own_lease = scope == ScopeId::Activity(id);
            let counts_polls = is_own_lease || queue.spec.poll_mode == PollMode::Release || !queue.is_spent(now);
            needs.is_claiming |= total.queued + total.unstarted > 0 || (queue.polls > 0 && counts_polls);
            needs.has_last_polls |= queue.polls > 0 && !counts_polls;
        }
        if let ScopeId::Activity(id) = scope {
            self.add_needs_of_activity(id, &mut needs);
        }
        needs
    }

    fn add_needs_of_activity(&self, id: QueueId, needs: &mut Needs) {
        let (queue, total) = (self.queue(id), self.queue(id).lanes.total());
        needs.slots = queue.polls + total.tasks;
        let not_started = total.queued + total.unstarted;
        needs.held_tasks = HeldTasks { running: total.with_slot - total.unstarted, not_started };
        needs.running_inputs = queue.running_inputs();
        needs.cleared_suspects.clone_from(&queue.inputs.cleared);
        if queue.spec.groups.is_none() {
            return;
        }
        // A task without a slot still needs a claim that lasts until it is reported.
        needs.slots = total.with_slot.max(needs.slots.min(1));
        needs.blocked = queue.groups.has_too_many_starts().then(too_many_groups);
        if !needs.is_claiming {
            let slots = queue.lanes.all().filter_map(|(lane, it)| Some((lane?, it.counts.with_slot)));
            let slots = BTreeMap::from_iter(slots.filter(|(_, slots)| *slots > 0));
            needs.group_slots = (slots.len() <= MOST_GROUPS).then_some(slots);
            needs.group_starts = (!needs.wants_polls).then(|| queue.groups.last_starts());
        }
    }
}

/// Records a job's end in its activity's stored state, by the same rules as the end of a call. Returns how a failure
/// is to be reported, and what the outcome means for a named limit if it is news. It is safe to repeat.
pub(crate) fn record_job_of_activity(
    stored: &mut BackPressure,
    spec: &Arc<ActivitySpec>,
    policy: &Policy,
    open_jobs: &JobsByGroup,
    job: &EndedJob,
    now: Now,
) -> (Verdict, Option<Outcome>) {
    let mut core = Core::default();
    let id = core.add_queue(spec.clone(), Budget::new(spec, Duration::ZERO, Lifetime::LongRunning), 0, now);
    core.apply_policy(id, policy);
    core.merge(ScopeId::Activity(id), &BackPressure::default(), stored, now);
    core.set_open_jobs(id, open_jobs, now);

    let queue = core.queue_mut(id);
    let group = job.group.filter(|_| spec.groups.is_some());
    group.inspect(|key| queue.groups.receive(key, now));
    let lane = group.map(|key| key.digest);
    let outcome = &queue.without_judging(job.outcome.clone(), now);
    let news = queue.limiter.note_end_of_job(outcome, job.seq).then(|| {
        if let Some(digest) = lane {
            queue.groups.get_mut(digest).limiter.open_jobs.retain(|it| queue.limiter.open_jobs.contains(it));
        }
        let for_input = job.input.map(|input| queue.inputs.record(input, outcome, job.seq.started(), false, now.wall));
        let outcome = for_input.as_ref().unwrap_or(outcome).of_job();
        let call = Views::alike(Call::unstarted(job.seq, true, now));
        queue.record(lane, &outcome, call, None, now, |limiter, outcome, call| limiter.record_job(outcome, call, now))
    });
    let verdict = queue.verdict(lane, outcome);
    *stored = core.to_stored(ScopeId::Activity(id), now);
    (verdict, news)
}

/// The same for its named limit, with the news that `record_job_of_activity` has returned.
pub(crate) fn record_job_of_named_limit(stored: &mut ScopeState, job: CallSeq, news: &Outcome, now: Now) {
    let mut limiter = Limiter::new(Scope::NamedLimit, Limits::default(), now);
    limiter.state = std::mem::take(stored);
    if limiter.note_end_of_job(news, job) {
        limiter.record_job(news, Call::unstarted(job, true, now), now);
    }
    *stored = limiter.state;
}
