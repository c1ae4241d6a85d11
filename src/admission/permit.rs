//! The core behind its lock, and the permits that hold a slot in it.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::time::Instant;

use super::core::{Core, Step, TaskId};
use super::outcome::{Outcome, Verdict};
use super::start_queue::Started;
use crate::config::Policy;
use crate::lease::{Clock, Digest, GroupKey, Now};
use crate::model::{Changes, sleep_until_some};

/// Cheap to clone.
#[derive(Clone)]
pub(crate) struct Admission(Arc<Shared>);

struct Shared {
    core: Mutex<Core>,
    clock: Clock,
    changes: Changes,
}

impl Admission {
    pub(crate) fn new(core: Core, clock: Clock, changes: Changes) -> Self {
        Self(Arc::new(Shared { core: Mutex::new(core), clock, changes }))
    }

    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        // The tasks in hand are still to be reported after a panic.
        action(&mut self.0.core.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// A panic on a handler's thread fails only a task, so the drain has to ask.
    pub(crate) fn has_panicked(&self) -> bool {
        self.0.core.is_poisoned()
    }

    fn with_time<T>(&self, action: impl FnOnce(&mut Core, Now) -> T) -> T {
        self.with(|core| action(core, self.0.clock.read()))
    }

    /// Call it once `Core::check_poll` has allowed one.
    pub(crate) fn open_poll(&self, queue: usize, now: Instant) -> PollPermit {
        self.with(|core| {
            core.queues[queue].polls += 1;
            core.count_claim(queue, now);
        });
        PollPermit { admission: Some(self.clone()), queue }
    }
}

/// The slot of an open poll. Dropping it gives that back.
pub(crate) struct PollPermit {
    /// Until the slot has passed to a task.
    admission: Option<Admission>,
    queue: usize,
}

impl PollPermit {
    /// Passes the slot to the task that the poll has brought. Also says why its handler is not to be called, if so.
    pub(crate) fn into_task(mut self, input: &str, group: Option<GroupKey>) -> (TaskPermit, Option<&'static str>) {
        let admission = self.admission.take().expect("a poll should bring one task");
        let digest = Digest::of(input);
        let (id, refusal) =
            admission.with_time(|core, now| core.receive(self.queue, digest, group.as_ref(), input.len(), now));
        (TaskPermit(Ticket { admission, id, group }), refusal)
    }
}

impl Drop for PollPermit {
    fn drop(&mut self) {
        if let Some(admission) = &self.admission {
            admission.with(|core| core.queues[self.queue].polls -= 1);
        }
    }
}

/// The slot and the start of a task in hand. Dropping it gives back all that it holds.
pub(crate) struct TaskPermit(Ticket);

impl TaskPermit {
    pub(crate) fn ticket(&self) -> Ticket {
        self.0.clone()
    }

    /// Takes what became of the task and what it has cost, once, and says how a failure is to be reported.
    pub(crate) fn finish(&self, outcome: &Outcome, units: Option<f64>) -> Verdict {
        let Ticket { admission, id, .. } = &self.0;
        let verdict = admission.with_time(|core, now| core.finish(*id, outcome, units, now));
        // The drain hears of a success as the task ends. A failure may have begun a pause, which ends the open polls.
        if *outcome != Outcome::Succeeded {
            admission.0.changes.announce();
        }
        verdict
    }
}

impl Drop for TaskPermit {
    fn drop(&mut self) {
        self.0.admission.with_time(|core, now| core.leave(self.0.id, now));
    }
}

/// Lets a task's handler wait for the permit's start. It holds nothing itself.
#[derive(Clone)]
pub(crate) struct Ticket {
    admission: Admission,
    id: TaskId,
    group: Option<GroupKey>,
}

impl Ticket {
    /// No other task of its activity and drain has the same.
    pub(crate) fn number(&self) -> u64 {
        self.id.number
    }

    pub(crate) fn input(&self) -> Digest {
        self.id.input
    }

    pub(crate) fn group(&self) -> Option<&GroupKey> {
        self.group.as_ref()
    }

    /// Waits for its group's turn, if it has a group. The error says why that has not come.
    pub(crate) async fn turn(&self) -> Result<(), &'static str> {
        while self.group.is_some()
            && let Some(bell) = self.admission.with(|core| core.ask_for_turn(self.id))?
        {
            bell.notified().await;
        }
        Ok(())
    }

    /// Whether it runs alone, since it was in hand when a worker died.
    pub(crate) fn is_suspect(&self) -> bool {
        self.id.is_suspect
    }

    /// Joins the line, and starts if nothing is in the way. On the drain's own thread that needs no wake-up.
    pub(crate) fn try_start(&self, input_bytes: usize, latest: Option<Instant>) -> Option<Started> {
        self.admission.with_time(|core, now| {
            core.join_line(self.id, input_bytes, now);
            if let Step::Start { started, .. } = core.ask(self.id, latest, true, now) { Some(started) } else { None }
        })
    }

    /// Waits in line. Returns the start with the tasks of the call that this one has started, or why there is none.
    /// Only the first in line has a timer, and wakes the next as it leaves.
    pub(crate) async fn start(
        &self,
        input_bytes: usize,
        latest: impl Fn() -> Option<Instant>,
        has_room: impl Fn() -> bool,
        is_stopping: impl Future<Output = ()>,
    ) -> Result<(Started, Vec<u64>), &'static str> {
        let changes = &self.admission.0.changes;
        let mut is_stopping = std::pin::pin!(futures_util::FutureExt::fuse(is_stopping));
        let mut is_first_try = true;
        loop {
            let changed = changes.next();
            let (latest, has_room) = (latest(), has_room());
            let step = self.admission.with_time(|core, now| {
                if is_first_try {
                    core.join_line(self.id, input_bytes, now);
                }
                core.ask(self.id, latest, has_room, now)
            });
            // The drain may have a poll to open, or the first of a line to wake.
            let has_changed_line = match &step {
                Step::Start { tasks, .. } => !tasks.is_empty(),
                Step::Refuse(_) => true,
                Step::Wait { .. } => is_first_try,
            };
            if has_changed_line {
                changes.announce();
            }
            is_first_try = false;
            let (until, is_first, bell) = match step {
                Step::Start { started, tasks } => return Ok((started, tasks)),
                Step::Refuse(why) => return Err(why),
                Step::Wait { until, is_first, bell } => (until, is_first, bell),
            };
            // All of these only wait.
            tokio::select! {
                biased;
                () = bell.notified() => {}
                () = sleep_until_some(until) => {}
                () = changed, if is_first && !has_room => {}
                () = &mut is_stopping, if is_first => {}
            }
        }
    }

    /// The drain does this too, but may come to it only after this task's result.
    pub(crate) fn follow_policy(&self, policy: &Policy) {
        self.admission.with(|core| core.follow_policy(self.id.queue, policy));
    }

    /// Gives up the task's place in the line or in its call, so that it can wait for another start.
    pub(crate) fn step_back(&self, outcome: &Outcome) {
        self.admission.with_time(|core, now| core.step_back(self.id, outcome, now));
        self.admission.0.changes.announce();
    }

    /// When the pause in force ends.
    pub(crate) fn pause_end(&self) -> Option<Instant> {
        self.admission.with_time(|core, now| core.state(self.id.queue, now).pause.map(|it| now.moment_of(it.end())))
    }
}
