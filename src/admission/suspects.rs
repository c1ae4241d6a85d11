//! An input that kills the worker is to fail alone. `lease::crashes` says how inputs become suspects.
//!
//! A suspect runs with no other task in hand and no poll open, since a death would take those too. It is cleared once
//! it has ended and the worker still lives. Another activity goes on meanwhile, unless it has suspects as well.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::{Blocked, Reason};
use super::core::Core;
use super::start_queue::{Stage, StartQueue, Task, Waiting};
use super::watch::{LONGEST_WAIT_TO_BE_ALONE, Watch};
use crate::lease::{Crashes, Digest, MOST_WATCHED, Needs, Now};

/// A table that is slow or down holds a start up for no longer than this.
const LONGEST_WAIT_FOR_TABLE: Duration = Duration::from_secs(2);

impl StartQueue {
    fn makes_way_for_suspects(&self) -> bool {
        self.suspects > 0 || !self.watch.suspects.is_empty()
    }
}

impl Core {
    /// Takes what the table says of a queue: its crashes, and the inputs that it has as in this worker's hand.
    pub(crate) fn follow_crashes(&mut self, index: usize, crashes: &Crashes, written: &BTreeSet<Digest>, now: Now) {
        let queue = &mut self.queues[index];
        // A job runs elsewhere.
        let is_on = crashes.watch_until > now.wall && queue.spec.job_machine.is_none();
        if !is_on {
            queue.watch = Watch::default();
            return;
        }
        let watch = &mut queue.watch;
        watch.is_on = true;
        watch.cleared.retain(|input| crashes.suspects.contains(input));
        watch.suspects = &crashes.suspects - &watch.cleared;
        for (count, task) in queue.tasks.values_mut().filter(|task| task.has_turn).enumerate() {
            task.is_written_down |= count >= MOST_WATCHED || written.contains(&task.input);
        }
    }

    /// What the table is to be told of them.
    pub(crate) fn add_watch(&self, index: usize, needs: &mut Needs) {
        let queue = &self.queues[index];
        if queue.watch.is_on {
            needs.in_hand =
                queue.tasks.values().filter(|task| task.has_turn).take(MOST_WATCHED).map(|task| task.input).collect();
            needs.cleared.clone_from(&queue.watch.cleared);
        }
    }

    pub(super) fn has_suspect_in_hand(&self) -> bool {
        self.queues.iter().any(|queue| queue.suspects > 0)
    }

    /// Whether a queue may have a poll open, as far as suspects go.
    pub(super) fn check_suspects(&self, index: usize, now: Instant) -> Result<(), Blocked> {
        if !self.queues[index].makes_way_for_suspects() {
            return Ok(());
        }
        let ends = self.queues.iter().filter(|queue| queue.suspects > 0).filter_map(|queue| queue.watch.alone_until);
        ends.max().map_or(Ok(()), |end| Blocked::before(Reason::Crash, end, now))
    }

    /// Whether the first `tasks` of the line may start, as far as a watch goes.
    pub(super) fn check_watch(&self, index: usize, tasks: usize, first: Waiting, now: Instant) -> Result<(), Blocked> {
        let queue = &self.queues[index];
        if !queue.watch.is_on {
            return Ok(());
        }
        let wait_for = |longest| {
            let end = first.latest.into_iter().chain([first.since + longest]).min().unwrap_or(now);
            Blocked::before(Reason::Crash, end, now)
        };
        let mut call = queue.first_call().take(tasks).map(|number| &queue.tasks[&number]);
        if !call.clone().all(|task| task.is_written_down) {
            wait_for(LONGEST_WAIT_FOR_TABLE)?;
        }
        // Suspects that could not be requeued take turns.
        let waits_its_turn = |task: &Task| {
            task.is_suspect && matches!(task.stage, Stage::AwaitingTurn | Stage::Preparing | Stage::InLine(_))
        };
        let mut in_the_way = self.queues.iter().filter(|queue| queue.makes_way_for_suspects());
        let mut is_alone = || in_the_way.all(|queue| queue.polls == 0 && queue.tasks.values().all(waits_its_turn));
        if call.any(|task| task.is_suspect) && !is_alone() { wait_for(LONGEST_WAIT_TO_BE_ALONE) } else { Ok(()) }
    }
}
