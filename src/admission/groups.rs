//! The groups that one activity has in use, each with a limiter of its own.
//!
//! A group has one only while it has tasks, and for a minute after. What holds it back beyond that is stored with
//! the activity's own state, and comes back with its next task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::DRY_QUEUE;
use super::limiter::Limiter;
use super::rate::Rate;
use crate::config::Limits;
use crate::lease::{
    CLOCK_MARGIN, Digest, GroupKey, GroupSlots, GroupsElsewhere, HeldGroup, MOST_GROUPS, Millis, Now, Pause, Place,
    millis,
};

/// Its recent starts are what its next throttle is judged by.
const KEPT_WHEN_IDLE: Duration = Duration::from_secs(60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Groups {
    deployed: Limits,
    live: BTreeMap<Digest, Group>,
    /// Of those whose gaps are not over, with or without a limiter.
    last_starts: BTreeMap<Digest, LastStart>,
    unseen_until: Millis,
    is_holder: bool,
    slots_elsewhere: GroupSlots,
    open_jobs: BTreeMap<Digest, BTreeSet<Place>>,
    next_sweep: Instant,
    /// The pauses that have begun since the drain last asked, each with its group's name.
    pub(super) new_pauses: Vec<(Arc<str>, Pause)>,
}

pub(super) struct Group {
    key: GroupKey,
    pub(super) limiter: Limiter,
    /// What the activity's state had of it when the two last agreed.
    stored: Option<HeldGroup>,
    /// Its tasks in hand, those of them that have had their turns, and those of these that have yet to start.
    pub(super) tasks: usize,
    pub(super) with_turn: usize,
    pub(super) unstarted: usize,
    last_task: Instant,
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
    pub(super) fn new(deployed: Limits, now: Instant) -> Self {
        Self {
            deployed,
            live: BTreeMap::new(),
            last_starts: BTreeMap::new(),
            unseen_until: 0,
            is_holder: false,
            slots_elsewhere: GroupSlots::default(),
            open_jobs: BTreeMap::new(),
            next_sweep: now,
            new_pauses: Vec::new(),
        }
    }

    pub(super) fn get(&self, group: Digest) -> &Group {
        &self.live[&group]
    }

    pub(super) fn get_mut(&mut self, group: Digest) -> &mut Group {
        self.live.get_mut(&group).expect("a group with a task in hand should have a limiter")
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (Digest, &Group)> {
        self.live.iter().map(|(digest, group)| (*digest, group))
    }

    /// A task of this group has come.
    pub(super) fn receive(&mut self, key: &GroupKey, activity: &Limiter, now: Now) {
        self.add_limiter(key.digest, activity, now);
        let group = self.get_mut(key.digest);
        group.key.name.clone_from(&key.name);
        group.tasks += 1;
        group.last_task = now.instant;
    }

    /// To each group that anything is known of, and to one that stands for all the others.
    pub(super) fn give_each_a_limiter(&mut self, activity: &Limiter, now: Now) {
        let known = activity.state.groups.held.keys().chain(self.last_starts.keys());
        let known = known.chain(self.slots_elsewhere.known.keys()).chain(self.open_jobs.keys()).copied();
        let missing = Vec::from_iter(known.chain([Digest::default()]).filter(|digest| !self.live.contains_key(digest)));
        missing.into_iter().for_each(|digest| self.add_limiter(digest, activity, now));
    }

    fn add_limiter(&mut self, digest: Digest, activity: &Limiter, now: Now) {
        if self.live.contains_key(&digest) {
            return;
        }
        let name = activity.state.groups.held.get(&digest).map(|held| held.name.clone()).unwrap_or_default();
        let limiter = activity.for_group(&name, self.deployed, Default::default(), now);
        let key = GroupKey { digest, name };
        let group = Group { key, limiter, stored: None, tasks: 0, with_turn: 0, unstarted: 0, last_task: now.instant };
        self.live.insert(digest, group);
        self.refresh(digest, activity, now);
    }

    /// Brings a group up to date with what operators, jobs and earlier holders have done.
    fn refresh(&mut self, digest: Digest, activity: &Limiter, now: Now) {
        let last = self.last_starts.get(&digest).map(|it| it.latest());
        let last = last.unwrap_or(0).max(self.unseen_until).min(now.wall + 1);
        let elsewhere = self.slots_elsewhere.unknown + self.slots_elsewhere.known.get(&digest).unwrap_or(&0);
        let open_jobs = self.open_jobs.get(&digest).cloned().unwrap_or_default();
        let group = self.get_mut(digest);
        group.catch_up(activity);
        group.limiter.follow_activity(activity);
        group.limiter.follow(now);
        group.limiter.open_jobs = open_jobs;
        let gap = group.limiter.gap();
        let not_before = if gap.is_zero() { now.instant } else { now.moment_of(last + millis(gap)) };
        group.limiter.follow_others(elsewhere, not_before);
    }

    fn refresh_all(&mut self, activity: &Limiter, now: Now) {
        Vec::from_iter(self.live.keys().copied()).into_iter().for_each(|digest| self.refresh(digest, activity, now));
    }

    /// Changes a group's limiter, and stores what has to outlast it.
    pub(super) fn change<T>(
        &mut self,
        digest: Digest,
        activity: &mut Limiter,
        now: Now,
        change: impl FnOnce(&mut Limiter, &mut Limiter) -> T,
    ) -> T {
        let group = self.live.get_mut(&digest).expect("a group that is changed should have a limiter");
        group.catch_up(activity);
        let paused_until = group.limiter.state.pause.as_ref().map(Pause::end);
        let result = change(&mut group.limiter, activity);
        let stored = &mut activity.state.groups;
        stored.store(&group.key, &group.limiter.state, now.wall);
        group.stored = stored.held.get(&digest).cloned();
        let is_new = |pause: &&Pause| paused_until.is_none_or(|end| end <= now.wall && end < pause.end());
        self.new_pauses
            .extend(group.limiter.state.pause.iter().find(is_new).map(|it| (group.key.name.clone(), it.clone())));
        result
    }

    /// Whether there is room to remember another start of this group.
    pub(super) fn can_remember(&self, digest: Digest) -> bool {
        let has_rate = self.get(digest).limiter.limits().tasks_per_second.is_some();
        !has_rate || self.last_starts.len() < MOST_GROUPS || self.last_starts.contains_key(&digest)
    }

    pub(super) fn started(&mut self, digest: Digest, now: Now) {
        let limiter = &self.get(digest).limiter;
        // A pace is only advice, so it leaves half the room to the rates.
        let has_room = limiter.limits().tasks_per_second.is_some() || 2 * self.last_starts.len() < MOST_GROUPS;
        if !limiter.gap().is_zero() && has_room {
            self.last_starts.insert(digest, LastStart { at: now.wall, is_own: true });
        }
    }

    pub(super) fn follow_lease(&mut self, elsewhere: Option<GroupsElsewhere>, activity: &Limiter, now: Now) {
        let was_holder = std::mem::replace(&mut self.is_holder, elsewhere.is_some());
        let Some(GroupsElsewhere { starts, slots }) = elsewhere else { return };
        if !was_holder {
            self.unseen_until = starts.unseen_until;
            for (digest, at) in &starts.last {
                // After a write that failed to free the lease, the item is behind this worker's own starts.
                let stored = LastStart { at: *at, is_own: false };
                if self.last_starts.get(digest).is_none_or(|known| known.at != *at && known.latest() < stored.latest())
                {
                    self.last_starts.insert(*digest, stored);
                }
            }
        }
        if !was_holder || slots != self.slots_elsewhere {
            self.slots_elsewhere = slots;
            self.refresh_all(activity, now);
        }
    }

    pub(super) fn follow_jobs(&mut self, open_jobs: BTreeMap<Digest, BTreeSet<Place>>, activity: &Limiter, now: Now) {
        self.open_jobs = open_jobs;
        self.refresh_all(activity, now);
    }

    /// For a successor.
    pub(super) fn last_starts(&self) -> BTreeMap<Digest, Millis> {
        self.last_starts.iter().map(|(digest, last)| (*digest, last.at)).collect()
    }

    /// Once a second, ends failed rounds and forgets what is over. Says whether it did.
    pub(super) fn sweep(&mut self, activity: &mut Limiter, is_claiming: bool, now: Now) -> bool {
        if now.instant < self.next_sweep && is_claiming {
            return false;
        }
        self.next_sweep = now.instant + SWEEP_INTERVAL;
        let kept_for = if self.live.len() > 2 * MOST_GROUPS { Duration::ZERO } else { KEPT_WHEN_IDLE };
        self.live.retain(|_, group| group.tasks > 0 || now.instant < group.last_task + kept_for);
        activity.state.groups.forget_old(now.wall);
        self.last_starts.retain(|digest, last| {
            let state = activity.state.groups.state_of(*digest);
            let rate = state.overrides.at(now.wall).or(self.deployed).tasks_per_second;
            let slowest = Rate(rate.into_iter().chain(state.pace.map(|pace| pace.per_second)).reduce(f64::min));
            now.wall < last.at + millis(slowest.interval()) + CLOCK_MARGIN
        });
        self.refresh_all(activity, now);
        let in_a_round = self.all().filter(|(_, group)| group.limiter.state.round.is_some());
        for digest in Vec::from_iter(in_a_round.map(|(digest, _)| digest)) {
            let dry_after = if is_claiming { DRY_QUEUE + self.get(digest).limiter.gap() } else { Duration::ZERO };
            self.change(digest, activity, now, |group, _| group.end_round(dry_after, now));
        }
        true
    }

    pub(super) fn next_sweep(&self) -> Instant {
        self.next_sweep
    }
}

impl Group {
    fn catch_up(&mut self, activity: &Limiter) {
        let stored = activity.state.groups.held.get(&self.key.digest);
        if stored != self.stored.as_ref() {
            self.limiter.state = stored.map(HeldGroup::state).unwrap_or_default();
            self.stored = stored.cloned();
        }
    }
}
