//! A process with all that it starts, and its folder. None of them outlives its `Group`.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::runtime::Handle;

use super::{folder, system};

/// One handler's groups. They are kept here, because an exit on a second signal drops nothing.
pub(crate) struct Groups(Mutex<Option<BTreeMap<i32, Members>>>);

/// How to find a group's processes.
struct Members {
    leader: Pid,
    /// In the environment, which a process keeps when it leaves the group.
    marker: String,
    folder: Option<TempDir>,
}

/// Dropping it kills every process in the group, and removes the folder.
pub(crate) struct Group {
    groups: Arc<Groups>,
    leader: Pid,
    marker: String,
    /// Looking through all processes is worth it only for a group that did not end by itself.
    was_interrupted: AtomicBool,
}

impl Groups {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(BTreeMap::new()))))
    }

    /// Nothing, once they are shut down.
    fn live(&self) -> MutexGuard<'_, Option<BTreeMap<i32, Members>>> {
        self.0.lock()
    }

    pub(super) fn leaders(&self) -> Vec<i32> {
        self.live().iter().flat_map(BTreeMap::keys).copied().collect()
    }

    pub(crate) fn start(self: &Arc<Self>, mut command: Command, folder: Option<TempDir>) -> io::Result<(Child, Group)> {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let marker = format!("{}-{}", std::process::id(), STARTED.fetch_add(1, Ordering::Relaxed));
        let mut live = self.live();
        let live = live.as_mut().ok_or_else(|| io::Error::other("the worker is shutting down"))?;
        let (child, leader) = system::spawn(command.env(system::MARKER, &marker).process_group(0))?;
        live.insert(leader.as_raw_pid(), Members { leader, marker: marker.clone(), folder });
        Ok((child, Group { groups: self.clone(), leader, marker, was_interrupted: AtomicBool::new(false) }))
    }

    #[cfg(feature = "runtimes")]
    pub(crate) fn are_shut_down(&self) -> bool {
        self.live().is_none()
    }

    /// Ends them all before it returns, and lets no other start.
    pub(crate) fn shut_down(&self) {
        let live = self.live().take();
        live.into_iter().flat_map(BTreeMap::into_values).for_each(|members| {
            signal(members.leader, Some(&members.marker), Signal::KILL);
            members.clean_up();
        });
    }
}

impl Group {
    pub(crate) fn id(&self) -> i32 {
        self.leader.as_raw_pid()
    }

    /// Has the drop end the processes that have left the group too, as under `setsid` or `timeout`.
    pub(crate) fn interrupt(&self) {
        self.was_interrupted.store(true, Ordering::Relaxed);
    }

    /// Asks every process to end, and waits until they have.
    pub(crate) async fn terminate(&self) {
        self.interrupt();
        signal(self.leader, Some(&self.marker), Signal::TERM);
        // A shell dies at SIGTERM while its children still clean up, and only a parent can wait for those.
        while system::has_members(self.leader, &self.marker) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let Some(members) = self.groups.live().as_mut().and_then(|live| live.remove(&self.id())) else { return };
        signal(self.leader, self.was_interrupted.get_mut().then_some(&self.marker), Signal::KILL);
        // A large folder takes long to remove, and this thread has other tasks to run.
        match Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(|| members.clean_up())),
            Err(_) => members.clean_up(),
        }
    }
}

impl Members {
    fn clean_up(self) {
        self.folder.iter().for_each(|folder| folder::remove(folder.path()));
        system::forget(self.leader);
    }
}

/// With a marker, also to those outside the group. A signal fails only if its process is gone already.
fn signal(leader: Pid, marker: Option<&str>, signal: Signal) {
    // Found first, since a parent's death would hide whose children they are.
    let strays = marker.map(|marker| system::strays(leader, marker)).unwrap_or_default();
    let _ = kill_process_group(leader, signal);
    for stray in strays {
        let _ = kill_process(stray, signal);
    }
}
