//! Where claimed tasks wait for their groups' turns.
//!
//! A task can't be seen before it is claimed. So an activity with groups claims ahead, to find the other groups behind
//! a large one. What the lobby has no room or time for is requeued.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::lease::Digest;

/// For all of a worker's activities together. Their heartbeats, and their requeues all at once, stay within a third
/// of the smallest quotas.
const MOST_TASKS: usize = 500;
const MOST_BYTES: usize = 8 << 20;
/// Between two claims that no start makes up for. That is 90 a second, of the 300 that those quotas refill.
pub(super) const CLAIM_GAP: Duration = Duration::from_millis(11);
/// A group that came behind more groups than have had a turn in this time would be requeued before its own.
const RECENT: Duration = Duration::from_secs(45);
/// So many groups may wait before any has had a turn.
const FEW_GROUPS: usize = 32;

pub(super) struct Lobby {
    /// The activities that share the bounds.
    shared_by: usize,
    /// By their numbers, and so by age.
    tasks: BTreeMap<u64, Entry>,
    lines: BTreeMap<Digest, Line>,
    /// The groups that have a line, in the order of their turns.
    order: VecDeque<Digest>,
    bytes: usize,
    recent_turns: VecDeque<Instant>,
    pub(super) next_claim: Instant,
}

struct Entry {
    group: Digest,
    bytes: usize,
    since: Instant,
}

#[derive(Default)]
struct Line {
    tasks: VecDeque<u64>,
    bytes: usize,
}

impl Lobby {
    pub(super) fn new(shared_by: usize, now: Instant) -> Self {
        let (tasks, lines, order, recent_turns) = Default::default();
        Self { shared_by, tasks, lines, order, bytes: 0, recent_turns, next_claim: now }
    }

    pub(super) fn len(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn most_tasks(&self) -> usize {
        (MOST_TASKS / self.shared_by).max(1)
    }

    pub(super) fn enter(&mut self, number: u64, group: Digest, bytes: usize, now: Instant) {
        let line = self.lines.entry(group).or_default();
        if line.tasks.is_empty() {
            self.order.push_back(group);
        }
        line.tasks.push_back(number);
        line.bytes += bytes;
        self.bytes += bytes;
        self.tasks.insert(number, Entry { group, bytes, since: now });
    }

    pub(super) fn leave(&mut self, number: u64) {
        let Some(Entry { group, bytes, .. }) = self.tasks.remove(&number) else { return };
        let line = self.lines.get_mut(&group).expect("a task in the lobby should be in its group's line");
        line.tasks.retain(|other| *other != number);
        line.bytes -= bytes;
        self.bytes -= bytes;
        if line.tasks.is_empty() {
            self.lines.remove(&group);
            self.order.retain(|other| *other != group);
        }
    }

    /// The task to turn away, if there are too many: the newest of the group that takes the most room.
    pub(super) fn one_too_many(&self) -> Option<u64> {
        let has_too_many_bytes = self.bytes > MOST_BYTES / self.shared_by && self.len() > 1;
        if !has_too_many_bytes && self.len() <= self.most_tasks() {
            return None;
        }
        let size = |line: &Line| if has_too_many_bytes { line.bytes } else { line.tasks.len() };
        self.lines.values().map(|line| (size(line), line.tasks.back().copied())).max()?.1
    }

    /// With the time of its arrival.
    pub(super) fn oldest(&self) -> Option<(u64, Instant)> {
        self.tasks.first_key_value().map(|(number, entry)| (*number, entry.since))
    }

    pub(super) fn numbers(&self) -> Vec<u64> {
        self.tasks.keys().copied().collect()
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = Digest> {
        self.order.iter().copied()
    }

    /// A group's tasks, oldest first.
    pub(super) fn line_of(&self, group: Digest) -> impl ExactSizeIterator<Item = u64> {
        self.lines.get(&group).map(|line| line.tasks.iter()).unwrap_or_default().copied()
    }

    pub(super) fn waits_since(&self, group: Digest) -> Option<Instant> {
        Some(self.tasks[&self.line_of(group).next()?].since)
    }

    /// The group goes to the back. Each of these tasks makes up for a claim.
    pub(super) fn had_turn(&mut self, group: Digest, tasks: usize, now: Instant) {
        if let Some(place) = self.order.iter().position(|other| *other == group) {
            self.order.remove(place);
            self.order.push_back(group);
        }
        self.next_claim = self.next_claim.checked_sub(CLAIM_GAP * tasks as u32).unwrap_or(now);
        self.recent_turns.truncate(self.most_tasks());
        self.recent_turns.push_front(now);
    }

    /// Whether a further group would only be requeued, if those that wait are ready to start.
    pub(super) fn has_enough_groups(&self, now: Instant) -> bool {
        let turns = self.recent_turns.partition_point(|at| now < *at + RECENT);
        let is_half_full = 2 * self.len() > self.most_tasks() || 2 * self.bytes > MOST_BYTES / self.shared_by;
        self.order.len() >= turns.max(FEW_GROUPS) || (is_half_full && 2 * self.order.len() > self.len())
    }
}
