//! Whose turn it is, in an activity with groups.
//!
//! A turn is to a task in the lobby what a poll is to any other: it sets the slot aside, under the same checks. From
//! then on the task prepares, joins the line and starts as any other does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::{Blocked, Reason};
use super::core::{Core, LEASE_LOST, NO_TURN, NOT_ALONE, PAUSED};
use super::groups::{Group, Groups};
use super::limiter::{Ahead, Limiter};
use super::lobby::{CLAIM_GAP, Lobby};
use super::start_queue::{PATIENCE_WITH_REQUEUE, Stage, StartQueue};
use crate::lease::{Digest, GroupKey, GroupsElsewhere, MOST_GROUPS, Needs, Now, Pause, Place, Standing};
use crate::model::{MAX_CALLS_IN_FLIGHT, before};

/// The next invocation needs the lease, so after the last poll a task waits no longer than this.
const WAIT_AT_THE_END: Duration = Duration::from_secs(5);
/// While the activity's next start is further away, nothing is claimed for it.
const CLAIM_BEFORE_START: Duration = Duration::from_secs(45);
/// An activity that has claimed ahead this lately shares the quota.
const LATELY: Duration = Duration::from_secs(1);

const GROUP_PAUSED: &str = "its group is paused";
const CROWDED_OUT: &str = "its group has more tasks than can start within a minute";

/// A group's turn, for one task or a batch.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    group: Digest,
    tasks: usize,
    /// The activity's slots that are taken already.
    pub(crate) claimed: usize,
}

impl Core {
    /// Call it once every queue has been added.
    pub(crate) fn add_lobbies(&mut self, now: Now) {
        let shared_by = self.queues.iter().filter(|queue| queue.spec.groups.is_some()).count();
        for queue in self.queues.iter_mut().filter(|queue| queue.spec.groups.is_some()) {
            queue.groups =
                Some((Groups::new(queue.spec.group_limits(), now.instant), Lobby::new(shared_by, now.instant)));
        }
    }

    /// A queue's groups, and its own limiter, which stores them.
    pub(super) fn groups_mut(&mut self, index: usize) -> Option<(&mut Groups, &mut Limiter)> {
        let queue = &mut self.queues[index];
        Some((&mut queue.groups.as_mut()?.0, &mut self.limiters[queue.limiters[0]]))
    }

    /// Takes a task that a poll has brought into the lobby, or says why not.
    pub(super) fn enter_lobby(&mut self, index: usize, number: u64, key: &GroupKey, now: Now) -> Option<&'static str> {
        let queue = &self.queues[index];
        let (groups, lobby) = queue.groups.as_ref().filter(|_| queue.uses_lobby())?;
        let group = &groups.get(key.digest).limiter;
        let latest = now.instant + queue.longest_wait_for_turn;
        let gap = self.limiters_of(index).chain([group]).map(Limiter::gap).max().unwrap_or_default();
        let calls_ahead = lobby.line_of(key.digest).len() / queue.spec.tasks_per_call();
        if is_paused_past(group, latest, now) {
            return Some(GROUP_PAUSED);
        }
        if group.next_start().max(now.instant) + gap * calls_ahead as u32 > latest {
            return Some(CROWDED_OUT);
        }
        let queue = &mut self.queues[index];
        queue.await_turn(number, now.instant);
        while let Some(number) = queue.groups.as_ref()?.1.one_too_many() {
            queue.move_to(number, Stage::TurnedAway(CROWDED_OUT));
        }
        None
    }

    /// A poll is opening, and counts against the quota for claims ahead.
    pub(super) fn count_claim(&mut self, index: usize, now: Instant) {
        let is_claiming_ahead =
            |queue: &&StartQueue| queue.groups.as_ref().is_some_and(|(_, it)| now < it.next_claim + LATELY);
        let sharing = self.queues.iter().filter(is_claiming_ahead).count().max(1);
        if let Some((_, lobby)) = &mut self.queues[index].groups {
            lobby.next_claim = lobby.next_claim.max(before(now, CLAIM_GAP)) + CLAIM_GAP * sharing as u32;
        }
    }

    /// Whether one more poll may open, whose task will wait for its turn.
    pub(super) fn check_claim_ahead(&self, index: usize, lobby: &Lobby, now: Now) -> Result<(), Blocked> {
        let queue = &self.queues[index];
        // Probes are few, so none is worth a requeue of others.
        if self.limiters_of(index).any(Limiter::is_backing_off) {
            self.check_room(index, self.ahead(index, queue.polls), now)?;
        }
        self.own_limiter(index).check_open_jobs(now)?;
        if let Err(blocked @ Blocked { until: Some(start), .. }) = self.check_room(index, Ahead::default(), now) {
            if queue.budget.last_poll().is_some_and(|last| last + WAIT_AT_THE_END < start) {
                return Err(blocked);
            }
            Blocked::before(blocked.reason, before(start, CLAIM_BEFORE_START), now.instant)?;
        }
        // Those that were turned away are still being reported.
        if queue.without_turn + queue.polls >= lobby.most_tasks() + MAX_CALLS_IN_FLIGHT {
            return Err(Blocked::by(Reason::Concurrency));
        }
        if lobby.has_enough_groups(now.instant) {
            match self.next_turn(index, now) {
                Ok(Some(_)) => return Err(Blocked::by(Reason::NoRoom)),
                Ok(None) => {}
                Err(blocked) => return Err(Blocked::by(blocked.reason)),
            }
        }
        Blocked::before(Reason::Rate, lobby.next_claim, now.instant)
    }

    /// Without requeue a task has to start, and nobody knows its group before it has come. So a poll opens only if any
    /// group could take its task, and those of the polls that are open already.
    pub(super) fn check_room_in_every_group(&self, index: usize, now: Now) -> Result<(), Blocked> {
        let queue = &self.queues[index];
        let Some((groups, _)) = queue.groups.as_ref().filter(|_| !queue.uses_lobby()) else { return Ok(()) };
        let check = |(digest, group): (Digest, &Group)| {
            let tasks = queue.polls + group.unstarted;
            let calls = (tasks / queue.spec.tasks_per_call()) as u32;
            let ahead = Ahead { slots: queue.polls + group.with_turn, tasks, calls, units: 0.0 };
            group.limiter.check_pause(now)?;
            group.limiter.check_poll(ahead, now)?;
            if groups.can_remember(digest) { Ok(()) } else { Err(Blocked::until(Reason::Rate, groups.next_sweep())) }
        };
        groups.all().try_for_each(check).map_err(|blocked| Blocked { reason: Reason::Group, ..blocked })
    }

    /// What stands before one more call, if the tasks of this many polls come first.
    pub(super) fn ahead(&self, index: usize, polls: usize) -> Ahead {
        let mean = self.own_limiter(index).state.mean_units.map_or(0.0, |mean| mean.units);
        self.queues[index].ahead(polls, mean, self.largest_call(index))
    }

    /// The next turn, if a group is ready for one. The error is what the activity itself waits for.
    pub(crate) fn next_turn(&self, index: usize, now: Now) -> Result<Option<Turn>, Blocked> {
        let Some((_, lobby)) = self.queues[index].groups.as_ref().filter(|(_, lobby)| lobby.len() > 0) else {
            return Ok(None);
        };
        self.limiters_of(index).try_for_each(|limiter| limiter.check_pause(now))?;
        if !self.limiters_of(index).all(|limiter| limiter.lease.may_poll()) {
            return Err(Blocked::by(Reason::NotHolder));
        }
        let ahead = self.ahead(index, 0);
        self.check_room(index, ahead, now)?;
        let mut ready = lobby.groups().filter_map(|group| Some((group, self.size_of_turn(index, group, now).ok()?)));
        let Some((group, tasks)) = ready.next() else { return Ok(None) };
        // A batch waits for all its slots, or a busy activity would only ever start batches of one.
        self.check_room(index, Ahead { slots: ahead.slots + tasks - 1, ..ahead }, now)?;
        Ok(Some(Turn { group, tasks, claimed: ahead.slots }))
    }

    /// How many tasks a group would start, if its own limits let it. Otherwise when to ask again, if that is known.
    fn size_of_turn(&self, index: usize, digest: Digest, now: Now) -> Result<usize, Option<Instant>> {
        let queue = &self.queues[index];
        let (groups, lobby) = queue.groups.as_ref().ok_or(None)?;
        let group = groups.get(digest);
        let calls = group.unstarted.div_ceil(queue.spec.tasks_per_call()) as u32;
        let free = group.limiter.check_turn(group.with_turn, group.unstarted, calls, now).map_err(|it| it.until)?;
        if !groups.can_remember(digest) {
            return Err(Some(groups.next_sweep()));
        }
        let Some(batch) = queue.spec.batch else { return Ok(1) };
        let (own, limiters) = (self.own_limiter(index), self.limiters_of(index).chain([&group.limiter]));
        if limiters.clone().any(Limiter::is_backing_off) {
            return Ok(1);
        }
        let slots = own.slots().saturating_sub(own.open_jobs.len()).min(group.limiter.slots());
        let full = limiters.map(Limiter::largest_call).fold(batch.size.min(slots), usize::min).max(1);
        let tasks = lobby.line_of(digest).len().min(free).min(full);
        // A batch that waited too long to fill would be requeued each time.
        let time_to_fill = batch.wait.min(queue.longest_wait_for_turn / 2);
        let due = lobby.waits_since(digest).map(|since| since + time_to_fill).filter(|due| *due > now.instant);
        if tasks < full && due.is_some() { Err(due) } else { Ok(tasks) }
    }

    /// When time alone will make a group ready, while none is.
    pub(crate) fn next_ready(&self, index: usize, now: Now) -> Option<Instant> {
        let (_, lobby) = self.queues[index].groups.as_ref()?;
        lobby.groups().filter_map(|group| self.size_of_turn(index, group, now).err()?).min()
    }

    pub(crate) fn give_turn(&mut self, index: usize, turn: Turn, now: Now) {
        let queue = &mut self.queues[index];
        let Some((_, lobby)) = &mut queue.groups else { return };
        let numbers = Vec::from_iter(lobby.line_of(turn.group).take(turn.tasks));
        lobby.had_turn(turn.group, numbers.len(), now.instant);
        numbers.into_iter().for_each(|number| queue.give_turn(number));
    }

    /// Turns away the tasks that can have no turn in time, and says when to look again.
    pub(crate) fn tidy_lobby(&mut self, index: usize, is_claiming: bool, now: Now) -> Option<Instant> {
        let uses_lobby = self.queues[index].uses_lobby();
        let (groups, own) = self.groups_mut(index)?;
        let has_swept = groups.sweep(own, is_claiming, now);
        if !uses_lobby {
            groups.give_each_a_limiter(own, now);
        }
        let hopeless = self.hopeless(index, is_claiming, has_swept, now);
        let queue = &mut self.queues[index];
        hopeless.into_iter().for_each(|(number, why)| queue.move_to(number, Stage::TurnedAway(why)));
        loop {
            let (groups, lobby) = queue.groups.as_ref()?;
            // A sweep is what tells a group of an operator's command.
            let Some((number, since)) = lobby.oldest() else {
                return (is_claiming && !uses_lobby).then(|| groups.next_sweep());
            };
            let at_the_end = queue.budget.last_poll().map(|last| last.max(since) + WAIT_AT_THE_END);
            let latest = [at_the_end, queue.budget.last_receipt()].into_iter().flatten();
            let latest = latest.fold(since + queue.longest_wait_for_turn, Instant::min);
            if now.instant <= latest {
                return Some(groups.next_sweep().min(latest + Duration::from_millis(1)));
            }
            queue.move_to(number, Stage::TurnedAway(NO_TURN));
        }
    }

    fn hopeless(&self, index: usize, is_claiming: bool, has_swept: bool, now: Now) -> Vec<(u64, &'static str)> {
        let queue = &self.queues[index];
        let Some((groups, lobby)) = &queue.groups else { return Vec::new() };
        let all = |why| Vec::from_iter(lobby.numbers().into_iter().map(|number| (number, why)));
        if !is_claiming {
            return all(NO_TURN);
        }
        if self.limiters_of(index).any(|limiter| matches!(limiter.lease, Standing::NotHolder)) {
            return all(LEASE_LOST);
        }
        if self.limiters_of(index).any(|limiter| is_paused_past(limiter, now.instant + PATIENCE_WITH_REQUEUE, now)) {
            return all(PAUSED);
        }
        if self.check_suspects(index, now.instant).is_err() {
            return Vec::from_iter(all(NOT_ALONE).into_iter().filter(|(number, _)| !queue.tasks[number].is_suspect));
        }
        if !has_swept {
            return Vec::new();
        }
        let latest = now.instant + queue.longest_wait_for_turn;
        let paused = lobby.groups().filter(|group| is_paused_past(&groups.get(*group).limiter, latest, now));
        paused.flat_map(|group| lobby.line_of(group)).map(|number| (number, GROUP_PAUSED)).collect()
    }
}

/// What the drain passes between the groups and the table.
impl Core {
    pub(crate) fn follow_lease_of_groups(&mut self, index: usize, elsewhere: Option<GroupsElsewhere>, now: Now) {
        if let Some((groups, own)) = self.groups_mut(index) {
            groups.follow_lease(elsewhere, own, now);
        }
    }

    pub(crate) fn follow_jobs_of_groups(
        &mut self,
        index: usize,
        open_jobs: BTreeMap<Digest, BTreeSet<Place>>,
        now: Now,
    ) {
        if let Some((groups, own)) = self.groups_mut(index) {
            groups.follow_jobs(open_jobs, own, now);
        }
    }

    /// A task in the lobby has no slot, but needs a claim that lasts until it is reported.
    pub(crate) fn add_groups(&self, index: usize, needs: &mut Needs) {
        let queue = &self.queues[index];
        let Some((groups, _)) = &queue.groups else { return };
        needs.slots = (queue.tasks.len() - queue.without_turn).max(needs.slots.min(1));
        if !needs.is_claiming {
            let slots = groups.all().map(|(digest, group)| (digest, group.with_turn)).filter(|(_, tasks)| *tasks > 0);
            needs.group_slots = Some(BTreeMap::from_iter(slots)).filter(|slots| slots.len() <= MOST_GROUPS);
            needs.group_starts = Some(groups.last_starts());
        }
    }

    /// The pauses of groups that have begun since the last call.
    pub(crate) fn take_new_pauses(&mut self, index: usize) -> Vec<(Arc<str>, Pause)> {
        self.groups_mut(index).map(|(groups, _)| std::mem::take(&mut groups.new_pauses)).unwrap_or_default()
    }
}

fn is_paused_past(limiter: &Limiter, moment: Instant, now: Now) -> bool {
    limiter.check_pause(now).is_err_and(|pause| pause.until > Some(moment))
}
