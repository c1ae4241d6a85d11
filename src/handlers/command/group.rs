//! A command's process group and folder, neither of which outlives its task.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tracing::warn;

/// Kept here and not in each `Group`, because an exit on a second signal drops nothing.
static LIVE: Mutex<BTreeMap<i32, (Pid, TempDir)>> = Mutex::new(BTreeMap::new());

fn live() -> MutexGuard<'static, BTreeMap<i32, (Pid, TempDir)>> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Dropping it kills every process in the group, and removes the folder.
pub(super) struct Group(Pid);

impl Group {
    pub(super) fn start(mut command: Command) -> io::Result<(Child, Self)> {
        let folder = tempfile::Builder::new().prefix("task-").tempdir()?;
        let mut live = live();
        let child = command.env("TASK_DIR", folder.path()).process_group(0).spawn()?;
        let leader = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let group = Self(leader.expect("a child that nobody has waited for has an id"));
        live.insert(group.id(), (group.0, folder));
        Ok((child, group))
    }

    pub(super) fn id(&self) -> i32 {
        self.0.as_raw_nonzero().get()
    }

    pub(super) fn terminate(&self) {
        // It fails if the group is gone already.
        let _ = kill_process_group(self.0, Signal::TERM);
    }

    /// A shell dies at SIGTERM while its children still clean up, and only a parent can wait for those.
    pub(super) async fn gone(&self) {
        while test_kill_process_group(self.0).is_ok() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let entry = live().remove(&self.id());
        entry.into_iter().for_each(end);
    }
}

/// For a process that is about to exit.
pub(crate) fn kill_all() {
    let mut live = live();
    std::mem::take(&mut *live).into_values().for_each(end);
    // With the lock kept, no further command can start before the exit.
    std::mem::forget(live);
}

fn end((group, folder): (Pid, TempDir)) {
    // It fails if the group is gone already.
    let _ = kill_process_group(group, Signal::KILL);
    if let Err(error) = folder.close()
        && error.kind() != io::ErrorKind::NotFound
    {
        warn!(%error, "a task's TASK_DIR could not be removed");
    }
}
