//! The core behind its lock, and the permits that hold a poll's or a task's place in it.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::FutureExt;
use tokio::time::Instant;

use super::blocked::Refusal;
use super::core::{Core, QueueId, TaskId};
use super::lanes::Started;
use super::outcome::{Outcome, Verdict};
use super::starts::{Start, Step};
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

    pub(crate) fn lock(&self) -> MutexGuard<'_, Core> {
        // The tasks that it holds are still to be reported after a panic.
        self.0.core.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A panic on a handler's thread fails only a task, so the drain has to ask.
    pub(crate) fn has_panicked(&self) -> bool {
        self.0.core.is_poisoned()
    }

    /// Reads the time under the lock, so that the core never sees it go back.
    fn with_time<T>(&self, action: impl FnOnce(&mut Core, Now) -> T) -> T {
        action(&mut self.lock(), self.0.clock.read())
    }

    /// Call it once `Core::check_poll` has allowed one.
    pub(crate) fn open_poll(&self, queue: QueueId, now: Instant) -> PollPermit {
        self.lock().open_poll(queue, now);
        PollPermit { admission: Some(self.clone()), queue }
    }
}

/// An open poll. Dropping it gives back its slot.
pub(crate) struct PollPermit {
    /// Until the poll has brought a task.
    admission: Option<Admission>,
    queue: QueueId,
}

impl PollPermit {
    /// For the task that the poll has brought. Also says why its handler is not to be called, if that is so.
    pub(crate) fn into_task(mut self, input: &str, group: Option<GroupKey>) -> (TaskPermit, Option<Refusal>) {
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
            admission.lock().close_poll(self.queue);
        }
    }
}

/// A task that the worker holds. Dropping it gives back all that it has.
pub(crate) struct TaskPermit(Ticket);

/// A task whose outcome is recorded. It keeps its slot until it is dropped.
pub(crate) struct FinishedTask {
    _permit: TaskPermit,
}

impl TaskPermit {
    pub(crate) fn ticket(&self) -> Ticket {
        self.0.clone()
    }

    /// Records what became of the task and what it has cost, and says how a failure is to be reported.
    pub(crate) fn finish(self, outcome: &Outcome, units: Option<f64>) -> (Verdict, FinishedTask) {
        let Ticket { admission, id, .. } = &self.0;
        let (verdict, has_window) =
            admission.with_time(|core, now| (core.finish(*id, outcome, units, now), core.has_window(*id)));
        // The drain learns of a success as the task ends, but a window has room before that. A failure may have begun a
        // pause, which ends the open polls.
        if *outcome != Outcome::Succeeded || has_window {
            admission.0.changes.announce();
        }
        (verdict, FinishedTask { _permit: self })
    }
}

impl Drop for TaskPermit {
    fn drop(&mut self) {
        self.0.admission.with_time(|core, now| core.leave(self.0.id, now));
    }
}

/// Lets a task's handler wait for its slot and its start. It holds nothing itself, so it can be cloned.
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

    /// Whether it runs alone, because it was running when a worker died.
    pub(crate) fn is_suspect(&self) -> bool {
        self.id.is_suspect
    }

    pub(crate) async fn wait_for_slot(&self) -> Result<(), Refusal> {
        // Without a group it got its slot with its poll, and this spares it the lock.
        if self.group.is_none() {
            return Ok(());
        }
        let ask = || (self.admission.lock().ask_for_slot(self.id), true);
        self.wait(ask, std::future::pending()).await
    }

    /// Gets ready, and starts if nothing is in the way. On the drain's own thread that needs no wake-up.
    pub(crate) fn try_start(&self, input_bytes: usize, latest: Option<Instant>) -> Option<Started> {
        self.admission.with_time(|core, now| {
            core.mark_ready(self.id, input_bytes, now);
            if let Step::Go((started, _)) = core.ask_to_start(self.id, latest, true, now) {
                Some(started)
            } else {
                None
            }
        })
    }

    /// Gets ready and waits. Returns the start, with the tasks of the call if it is this task that has started it.
    pub(crate) async fn wait_for_start(
        &self,
        input_bytes: usize,
        latest: impl Fn() -> Option<Instant>,
        has_room: impl Fn() -> bool,
        is_stopping: impl Future<Output = ()>,
    ) -> Result<Start, Refusal> {
        let mut is_first_try = true;
        let ask = || {
            let (latest, has_room) = (latest(), has_room());
            let step = self.admission.with_time(|core, now| {
                if is_first_try {
                    core.mark_ready(self.id, input_bytes, now);
                }
                core.ask_to_start(self.id, latest, has_room, now)
            });
            // The drain may have a poll to open, or a ready task to wake.
            let has_changed_core = match &step {
                Step::Go((_, tasks)) => !tasks.is_empty(),
                Step::Refuse(_) => true,
                Step::Wait { .. } => is_first_try,
            };
            if has_changed_core {
                self.admission.0.changes.announce();
            }
            is_first_try = false;
            (step, has_room)
        };
        self.wait(ask, is_stopping).await
    }

    /// Asks until the answer is not to wait. `ask` also says whether the handler has room. Only the first ready task
    /// has a timer, and it wakes the next as it leaves.
    async fn wait<T>(
        &self,
        mut ask: impl FnMut() -> (Step<T>, bool),
        is_stopping: impl Future<Output = ()>,
    ) -> Result<T, Refusal> {
        let mut is_stopping = pin!(is_stopping.fuse());
        loop {
            let changed = self.admission.0.changes.next();
            let (until, is_first, notify, has_room) = match ask() {
                (Step::Go(granted), _) => return Ok(granted),
                (Step::Refuse(refusal), _) => return Err(refusal),
                (Step::Wait { until, is_first, notify }, has_room) => (until, is_first, notify, has_room),
            };
            // All of these only wait.
            tokio::select! {
                biased;
                () = notify.notified() => {}
                () = sleep_until_some(until) => {}
                () = changed, if is_first && !has_room => {}
                () = &mut is_stopping, if is_first => {}
            }
        }
    }

    /// The drain does this too, but may come to it only after this task's result.
    pub(crate) fn apply_policy(&self, policy: &Policy) {
        self.admission.lock().apply_policy(self.id.queue, policy);
    }

    /// Gives up the task's start or its part in a call, so that it can wait for another start.
    pub(crate) fn step_back(&self, outcome: &Outcome) {
        self.admission.with_time(|core, now| core.step_back(self.id, outcome, now));
        self.admission.0.changes.announce();
    }

    /// When the last of the pauses that apply to this task ends.
    pub(crate) fn pause_end(&self) -> Option<Instant> {
        self.admission.with_time(|core, now| {
            // A handler may outlive its task, and then the group may be gone too.
            core.queue(self.id.queue).lanes.lane(self.id.lane)?;
            core.pause_end(self.id.queue, self.id.lane, now)
        })
    }
}
