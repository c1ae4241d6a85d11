//! The groups that one activity knows of, each with a limiter of its own.
//!
//! A group is known while it has tasks or jobs, for a minute after, and for as long as anything holds it back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::Scope;
use super::contrast::Contrast;
use super::lanes::Health;
use super::limiter::Limiter;
use super::rate::Rate;
use crate::config::{Limits, Policy};
use crate::lease::{
    CLOCK_MARGIN, CallSeq, Digest, Failing, GroupKey, GroupSlots, Item, LONGEST_ROUND, MOST_GROUP_STARTS, MOST_GROUPS,
    Millis, Now, Pause, Standing, StoredGroup, StoredGroups, millis, take_if_unchanged,
};

/// A group's next throttle is judged by its recent starts, which are not stored.
const KEPT_WHEN_IDLE: Duration = Duration::from_secs(60);
/// A limiter takes about a kilobyte. Past the first number idle groups are dropped at once, and past the second so are
/// those that the table has no room for.
const MANY_GROUPS: usize = 2 * MOST_GROUPS;
const TOO_MANY_GROUPS: usize = 5 * MOST_GROUPS;
/// Enough for some of them to have a task waiting when a probe is needed. They take 11 bytes each in the item.
const MOST_SOUND: usize = 64;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Each job by its position among the calls, with its group if it has one.
pub(crate) type JobsByGroup = BTreeMap<CallSeq, Option<Digest>>;

pub(super) struct Groups {
    known: BTreeMap<Digest, Group>,
    /// Stands for every group that is not known. A new group's limiter begins like this one.
    unknown: Limiter,
    /// The groups of which it is known only that they are failing, by `Digest::short`.
    more_failing: BTreeSet<u32>,
    /// The last few groups whose calls have succeeded, latest first, and also by `Digest::short`.
    sound: VecDeque<u32>,
    pub(super) unexplained_throttles: Vec<(Digest, Millis)>,
    pub(super) contrast: Contrast,
    /// Of the groups whose gaps are not over, known or not.
    last_starts: BTreeMap<Digest, LastStart>,
    unseen_starts_until: Millis,
    is_holder: bool,
    slots_elsewhere: GroupSlots,
    next_sweep: Instant,
    /// The pauses that have begun since the drain last asked, each with its group's name.
    pub(super) new_pauses: Vec<(Arc<str>, Pause)>,
}

pub(super) struct Group {
    name: Arc<str>,
    pub(super) limiter: Limiter,
    pub(super) failing: Option<Failing>,
    /// Until then it is stored.
    kept_until: Millis,
    last_task: Option<Instant>,
}

#[derive(Clone, Copy)]
struct LastStart {
    at: Millis,
    /// Another worker's clock may be behind.
    is_own: bool,
}

impl LastStart {
    /// The latest that it can have been, by this worker's clock.
    fn latest(self) -> Millis {
        self.at + if self.is_own { 1 } else { CLOCK_MARGIN }
    }
}

impl Groups {
    pub(super) fn new(deployed: Limits, now: Now) -> Self {
        Self {
            known: BTreeMap::new(),
            unknown: Limiter::new(Scope::Group, deployed, now),
            more_failing: BTreeSet::new(),
            sound: VecDeque::new(),
            unexplained_throttles: Vec::new(),
            contrast: Contrast::default(),
            last_starts: BTreeMap::new(),
            unseen_starts_until: 0,
            is_holder: false,
            slots_elsewhere: GroupSlots::default(),
            next_sweep: now.instant,
            new_pauses: Vec::new(),
        }
    }

    /// For a group that has a task or a job.
    pub(super) fn get(&self, digest: Digest) -> &Group {
        &self.known[&digest]
    }

    pub(super) fn get_mut(&mut self, digest: Digest) -> &mut Group {
        self.known.get_mut(&digest).expect("a group with a task should be known")
    }

    /// Every limiter that a task of any group could meet. The last stands for the groups that are not known.
    pub(super) fn limiters(&self) -> impl Iterator<Item = (Option<Digest>, &Limiter)> {
        self.known.iter().map(|(digest, group)| (Some(*digest), &group.limiter)).chain([(None, &self.unknown)])
    }

    /// Those of which no more is known have been failing for as long as can be.
    pub(super) fn failing(&self) -> impl Iterator<Item = Failing> + Clone {
        let without_details = std::iter::repeat_n(Failing::default(), self.more_failing.len());
        self.known.values().filter_map(|group| group.failing).chain(without_details)
    }

    pub(super) fn health(&self, digest: Digest) -> Health {
        match self.get(digest).failing {
            Some(Failing { latest, .. }) => Health::Failing { latest },
            None if self.sound.contains(&digest.short()) => Health::Sound,
            None => Health::Unknown,
        }
    }

    pub(super) fn remember_as_sound(&mut self, digest: Digest) {
        self.sound.retain(|other| *other != digest.short());
        self.sound.push_front(digest.short());
        self.sound.truncate(MOST_SOUND);
    }

    pub(super) fn apply_policy(&mut self, policy: &Policy) {
        let before = self.unknown.rules;
        self.unknown.rules.apply_policy(policy);
        if self.unknown.rules != before {
            self.known.values_mut().for_each(|group| group.limiter.rules = self.unknown.rules);
        }
    }

    /// A task of this group has come.
    pub(super) fn receive(&mut self, key: &GroupKey, now: Now) {
        let group = self.get_or_add(key.digest, now);
        group.name.clone_from(&key.name);
        group.last_task = Some(now.instant);
    }

    fn get_or_add(&mut self, digest: Digest, now: Now) -> &mut Group {
        if !self.known.contains_key(&digest) {
            let mut limiter = Limiter::new(Scope::Group, self.unknown.deployed, now);
            limiter.rules = self.unknown.rules;
            let failing = self.more_failing.remove(&digest.short()).then(Failing::default);
            let kept_until = StoredGroup::needed_until(&limiter.state, failing.is_some(), now.wall);
            self.known.insert(digest, Group { name: Arc::default(), limiter, failing, kept_until, last_task: None });
            self.refresh(digest, now);
        }
        self.get_mut(digest)
    }

    /// Changes a group's state, and notes what that means for the table and the log.
    pub(super) fn update(&mut self, digest: Digest, now: Now, change: impl FnOnce(&mut Limiter)) {
        let group = self.get_mut(digest);
        let paused_until = group.limiter.state.backoff.pause.as_ref().map(Pause::end);
        change(&mut group.limiter);
        group.kept_until = StoredGroup::needed_until(&group.limiter.state, group.failing.is_some(), now.wall);
        let is_new = |pause: &Pause| paused_until.is_none_or(|end| end <= now.wall && end < pause.end());
        let new_pause = group.limiter.state.backoff.pause.clone().filter(is_new).map(|it| (group.name.clone(), it));
        self.new_pauses.extend(new_pause);
    }

    /// Brings a group up to date with what operators and earlier holders have done.
    fn refresh(&mut self, digest: Digest, now: Now) {
        let last_start = self.last_start(digest).unwrap_or(0).max(self.unseen_starts_until);
        // A start that is known only in short is forgotten after the deployed gap, and this group's may be longer.
        if self.get(digest).limiter.state.operator.overrides.at(now.wall).tasks_per_second.is_some()
            && let Some(start) = self.last_starts.get(&Digest::from_short(digest.short())).copied()
        {
            self.last_starts.entry(digest).or_insert(start);
        }
        let slots = self.slots_elsewhere.unknown + self.slots_elsewhere.known.get(&digest).unwrap_or(&0);
        catch_up(&mut self.get_mut(digest).limiter, last_start, slots, now);
    }

    /// An earlier holder may have left only the short form of the group's digest.
    fn last_start(&self, digest: Digest) -> Option<Millis> {
        let starts = [digest, Digest::from_short(digest.short())].map(|key| self.last_starts.get(&key));
        starts.into_iter().flatten().map(|start| start.latest()).max()
    }

    fn refresh_all(&mut self, now: Now) {
        for digest in Vec::from_iter(self.known.keys().copied()) {
            self.refresh(digest, now);
        }
        let of_unknown = self.last_starts.iter().filter(|(digest, _)| !self.known.contains_key(digest));
        let last_start = of_unknown.map(|(_, it)| it.latest()).fold(self.unseen_starts_until, Millis::max);
        catch_up(&mut self.unknown, last_start, self.slots_elsewhere.unknown, now);
    }

    /// Whether no further group with a rate can start, because a successor could not be told of that start.
    pub(super) fn has_too_many_starts(&self) -> bool {
        self.last_starts.len() >= MOST_GROUP_STARTS
    }

    pub(super) fn can_remember_start(&self, digest: Digest) -> bool {
        let has_rate = self.get(digest).limiter.limits().tasks_per_second.is_some();
        !has_rate || !self.has_too_many_starts() || self.last_start(digest).is_some()
    }

    pub(super) fn remember_start(&mut self, digest: Digest, now: Now) {
        let limiter = &self.get(digest).limiter;
        // A learned rate is only advisory, so it leaves most of the room to the rates that are set.
        let has_room = limiter.limits().tasks_per_second.is_some() || self.last_starts.len() < MOST_GROUPS;
        if !limiter.gap().is_zero() && has_room {
            self.last_starts.insert(digest, LastStart { at: now.wall, is_own: true });
        }
    }

    fn gap_end(&self, digest: Digest, start: LastStart) -> Millis {
        let of_unknown = || Rate(self.unknown.deployed.tasks_per_second).interval();
        start.at + millis(self.known.get(&digest).map_or_else(of_unknown, |group| group.limiter.gap()))
    }

    /// For a successor. Those whose gaps end last come first.
    pub(super) fn last_starts(&self) -> Vec<(Digest, Millis)> {
        let mut starts = Vec::from_iter(self.last_starts.iter());
        starts.sort_by_cached_key(|(digest, start)| std::cmp::Reverse(self.gap_end(**digest, **start)));
        starts.into_iter().map(|(digest, start)| (*digest, start.at)).collect()
    }

    /// Takes what earlier holders have done. There is an `item` only while this worker holds the lease.
    pub(super) fn apply_lease(&mut self, item: Option<&Item>, slots_elsewhere: GroupSlots, now: Now) {
        let was_holder = std::mem::replace(&mut self.is_holder, item.is_some());
        let Some(item) = item else { return };
        if !was_holder {
            self.unseen_starts_until = item.unseen_group_starts_until();
            for (digest, at) in item.group_starts() {
                // After a write that failed to free the lease, the item is behind this worker's own starts.
                let stored = LastStart { at, is_own: false };
                if self.last_starts.get(&digest).is_none_or(|own| own.at != at && own.latest() < stored.latest()) {
                    self.last_starts.insert(digest, stored);
                }
            }
        }
        if !was_holder || slots_elsewhere != self.slots_elsewhere {
            slots_elsewhere.known.keys().for_each(|digest| _ = self.get_or_add(*digest, now));
            self.slots_elsewhere = slots_elsewhere;
            self.refresh_all(now);
        }
    }

    pub(super) fn set_open_jobs(&mut self, jobs: &JobsByGroup, now: Now) {
        self.known.values_mut().for_each(|group| group.limiter.open_jobs.clear());
        for (job, digest) in jobs.iter().filter_map(|(job, digest)| Some((*job, (*digest)?))) {
            self.get_or_add(digest, now).limiter.open_jobs.insert(job);
        }
        self.sweep_soon(now);
    }

    /// Tasks that were worth holding may no longer be, and the next sweep finds them.
    fn sweep_soon(&mut self, now: Now) {
        self.next_sweep = now.instant;
    }

    pub(super) fn next_sweep(&self) -> Instant {
        self.next_sweep
    }

    /// Once a second, ends failed rounds of probes and forgets what is over. Says whether it did.
    pub(super) fn sweep(&mut self, has_tasks: impl Fn(Digest) -> bool, now: Now) -> bool {
        if now.instant < self.next_sweep {
            return false;
        }
        self.next_sweep = now.instant + SWEEP_INTERVAL;
        self.forget_old(has_tasks, now);
        self.refresh_all(now);
        // A group's tasks come back one by one and wait for the activity's limits, so its round takes all its time.
        let in_a_round = self.known.iter().filter(|(_, group)| group.limiter.state.backoff.round.is_some());
        for digest in Vec::from_iter(in_a_round.map(|(digest, _)| *digest)) {
            self.update(digest, now, |limiter| _ = limiter.end_round(LONGEST_ROUND, now));
        }
        true
    }

    fn forget_old(&mut self, has_tasks: impl Fn(Digest) -> bool, now: Now) {
        let is_over =
            |(digest, start): &(&Digest, &LastStart)| self.gap_end(**digest, **start) + CLOCK_MARGIN <= now.wall;
        for digest in Vec::from_iter(self.last_starts.iter().filter(is_over).map(|(digest, _)| *digest)) {
            self.last_starts.remove(&digest);
        }

        let idle_time = if self.known.len() > MANY_GROUPS { Duration::ZERO } else { KEPT_WHEN_IDLE };
        let is_in_use = |digest: &Digest, group: &Group| {
            let has_slots = !group.limiter.open_jobs.is_empty() || self.slots_elsewhere.known.contains_key(digest);
            has_slots || group.last_task.is_some_and(|at| now.instant < at + idle_time) || has_tasks(*digest)
        };
        self.known.retain(|digest, group| {
            let is_stored = group.kept_until > now.wall;
            if !is_stored && group.failing.take().is_some() {
                group.limiter.state.forget_calls();
            }
            is_stored || is_in_use(digest, group)
        });
        if self.known.len() > TOO_MANY_GROUPS {
            let stored = self.to_stored(now);
            self.known.retain(|digest, group| stored.each.contains_key(digest) || is_in_use(digest, group));
            self.more_failing = stored.more_failing;
        }
        // These have no times. Those that still come back keep the table full, so the rest are gone.
        if 2 * self.known.len() < MOST_GROUPS {
            self.more_failing.clear();
        }
    }

    pub(super) fn to_stored(&self, now: Now) -> StoredGroups {
        let needed = self.known.iter().filter(|(_, group)| group.kept_until > now.wall);
        let stored = |(digest, group): (&Digest, &Group)| {
            let Group { name, kept_until, failing, limiter, .. } = group;
            (
                *digest,
                StoredGroup {
                    name: name.clone(),
                    kept_until: *kept_until,
                    failing: *failing,
                    state: limiter.state.clone(),
                },
            )
        };
        let mut groups = StoredGroups {
            each: needed.map(stored).collect(),
            more_failing: self.more_failing.clone(),
            sound: self.sound.clone(),
            unexplained_throttles: self.unexplained_throttles.clone(),
        };
        groups.keep_at_most(MOST_GROUPS, now.wall);
        groups
    }

    /// An operator has resumed the whole activity.
    pub(super) fn forget_calls(&mut self) {
        self.unexplained_throttles.clear();
        self.contrast = Contrast::default();
        self.more_failing.clear();
        for group in self.known.values_mut() {
            group.failing = None;
            group.limiter.state.forget_calls();
        }
    }

    /// Takes what others have changed since `base`, group by group. Says whether an operator has resumed any.
    pub(super) fn merge(&mut self, base: &StoredGroups, theirs: &StoredGroups, now: Now) -> bool {
        if theirs == base {
            return false;
        }
        let (absent, mut is_any_resumed) = (StoredGroup::default(), false);
        for digest in BTreeSet::from_iter(base.each.keys().chain(theirs.each.keys())) {
            let [base, theirs] = [base, theirs].map(|groups| groups.each.get(digest).unwrap_or(&absent));
            if theirs != base {
                is_any_resumed |= theirs.state.was_resumed_since(&base.state);
                self.get_or_add(*digest, now).merge(base, theirs, now);
            }
        }
        take_if_unchanged(&mut self.unexplained_throttles, &base.unexplained_throttles, &theirs.unexplained_throttles);
        take_if_unchanged(&mut self.sound, &base.sound, &theirs.sound);
        self.more_failing.extend(theirs.more_failing.difference(&base.more_failing));
        self.refresh_all(now);
        self.sweep_soon(now);
        is_any_resumed
    }
}

impl Group {
    fn merge(&mut self, base: &StoredGroup, theirs: &StoredGroup, now: Now) {
        self.limiter.state.merge(&base.state, &theirs.state);
        // The stored times are rounded, so it is the stored copy that has to be unchanged.
        let is_unchanged = self.failing.map(|it| it.latest.started()) == base.failing.map(|it| it.latest.started());
        if is_unchanged || theirs.state.was_resumed_since(&base.state) {
            self.failing = theirs.failing;
        }
        if self.name.is_empty() {
            self.name.clone_from(&theirs.name);
        }
        let is_needed = StoredGroup::needed_until(&self.limiter.state, self.failing.is_some(), now.wall) > now.wall;
        take_if_unchanged(&mut self.kept_until, &base.kept_until, &theirs.kept_until);
        self.kept_until = if is_needed { self.kept_until.max(theirs.kept_until) } else { 0 };
    }
}

/// Gives a group's limiter its last start and the slots that it has at other workers.
fn catch_up(limiter: &mut Limiter, last_start: Millis, slots_elsewhere: usize, now: Now) {
    limiter.refresh(now);
    limiter.standing = Standing::without_lease(slots_elsewhere);
    let gap = limiter.gap();
    let gap_end = last_start.min(now.wall + 1) + millis(gap);
    limiter.not_before = if gap.is_zero() { now.instant } else { now.moment_of(gap_end) };
}
