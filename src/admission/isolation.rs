//! An input that kills the worker is to fail alone.
//!
//! So a suspect runs with no other task held and no poll open, since a death would take those too. Another activity
//! goes on meanwhile, unless it has suspects as well. `inputs` keeps the list of suspects.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::blocked::{Blocked, Reason};
use super::core::{Core, QueueId};
use super::lanes::{Ready, Stage, Task};
use super::queue::Queue;
use crate::lease::{Crashes, Digest, MOST_WATCHED, Now};

/// Any open poll has ended by then. A task that is still running is put at risk, so that the queue goes on.
const LONGEST_WAIT_TO_BE_ALONE: Duration = Duration::from_secs(65);
/// A table that is slow or down holds a start up for no longer than this.
const LONGEST_WAIT_FOR_TABLE: Duration = Duration::from_secs(2);

impl Queue {
    fn has_suspects(&self) -> bool {
        self.lanes.total().suspects > 0 || !self.inputs.suspects.is_empty()
    }

    pub(super) fn expects_a_suspect(&self) -> bool {
        !self.is_past_suspects && !self.inputs.suspects.is_empty()
    }

    /// A poll has brought this input, which may be refused. Says whether it is to run alone.
    pub(super) fn receive_input(&mut self, input: Digest, is_kept: bool, now: Instant) -> bool {
        let is_suspect = self.inputs.suspects.contains(&input);
        self.is_past_suspects = self.inputs.is_watching_for_crashes && !is_suspect;
        if is_kept && is_suspect {
            self.alone_until = Some(now + LONGEST_WAIT_TO_BE_ALONE + self.budget.task_time);
        }
        is_kept && is_suspect
    }

    /// During a crash watch, the table has to list these.
    pub(super) fn running_inputs(&self) -> BTreeSet<Digest> {
        if !self.inputs.is_watching_for_crashes {
            return BTreeSet::new();
        }
        self.lanes.tasks().filter(|(_, task)| task.has_slot).take(MOST_WATCHED).map(|(_, task)| task.input).collect()
    }
}

impl Core {
    /// Takes what the table says of an activity's crashes, and the inputs that it `lists` as running in this worker.
    pub(crate) fn apply_crashes(&mut self, id: QueueId, crashes: &Crashes, listed: &BTreeSet<Digest>, now: Now) {
        let queue = self.queue_mut(id);
        // A job runs elsewhere, so it can't kill the worker.
        let is_watching = crashes.watch_until > now.wall && queue.spec.job_machine.is_none();
        queue.inputs.apply_crashes(is_watching.then_some(crashes));
        if !is_watching {
            queue.alone_until = None;
            return;
        }
        let with_slot = queue.lanes.tasks().filter(|(_, task)| task.has_slot).enumerate();
        let newly_listed = with_slot
            .filter(|(count, (_, task))| !task.is_listed && (*count >= MOST_WATCHED || listed.contains(&task.input)));
        for number in Vec::from_iter(newly_listed.map(|(_, (number, _))| number)) {
            queue.lanes.update(number, |task| task.is_listed = true);
        }
    }

    pub(super) fn holds_a_suspect(&self) -> bool {
        self.queues.iter().any(|queue| queue.lanes.total().suspects > 0)
    }

    /// Whether a queue may take tasks, as far as suspects go.
    pub(super) fn check_no_suspect_is_alone(&self, id: QueueId, now: Instant) -> Result<(), Blocked> {
        if !self.queue(id).has_suspects() {
            return Ok(());
        }
        let holding_one = self.queues.iter().filter(|queue| queue.lanes.total().suspects > 0);
        let end = holding_one.filter_map(|queue| queue.alone_until).max();
        end.map_or(Ok(()), |end| Blocked::before(Reason::Crash, end, now))
    }

    /// Whether the first few ready tasks may start, as far as a crash watch goes.
    pub(super) fn check_isolation(&self, id: QueueId, tasks: usize, first: Ready, now: Instant) -> Result<(), Blocked> {
        let queue = self.queue(id);
        if !queue.inputs.is_watching_for_crashes {
            return Ok(());
        }
        let wait_for = |longest| {
            let end = first.latest.into_iter().fold(first.since + longest, Instant::min);
            Blocked::before(Reason::Crash, end, now)
        };
        let mut call = queue.lanes.ready_beside_first().take(tasks).map(|(_, task)| task);
        if !call.clone().all(|task| task.is_listed) {
            wait_for(LONGEST_WAIT_FOR_TABLE)?;
        }
        // Suspects that could not be requeued run one after the other.
        let is_waiting_suspect = |task: &Task| {
            task.is_suspect && matches!(task.stage, Stage::Queued { .. } | Stage::Preparing | Stage::Ready(_))
        };
        let is_quiet =
            |queue: &Queue| queue.polls == 0 && queue.lanes.tasks().all(|(_, task)| is_waiting_suspect(task));
        let is_alone = || self.queues.iter().filter(|queue| queue.has_suspects()).all(is_quiet);
        if call.any(|task| task.is_suspect) && !is_alone() { wait_for(LONGEST_WAIT_TO_BE_ALONE) } else { Ok(()) }
    }
}
