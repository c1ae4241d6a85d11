//! Without Linux's `/proc`, only the process group is within reach, and nothing is measured.

use std::io;

use rustix::process::Pid;
use tokio::process::{Child, Command};

use super::sample::Sample;

pub(super) const MARKER: &str = "SFN_WORKER_GROUP";
pub(super) const CAN_BE_SAMPLED: bool = false;

#[cfg(feature = "cli")]
pub(crate) fn adopt_orphans() {}

pub(super) fn spawn(command: &mut Command) -> io::Result<(Child, Pid)> {
    let child = command.spawn()?;
    let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    Ok((child, pid.expect("a child that is not yet awaited has an id")))
}

pub(super) fn forget(_: Pid) {}

pub(super) fn has_members(leader: Pid, _: &str) -> bool {
    rustix::process::test_kill_process_group(leader).is_ok()
}

pub(super) fn strays(_: Pid, _: &str) -> Vec<Pid> {
    Vec::new()
}

pub(super) fn sample(_: &[i32]) -> Option<Sample> {
    None
}

#[cfg(feature = "runtimes")]
pub(super) struct Gauge;

#[cfg(feature = "runtimes")]
impl Gauge {
    pub(super) fn of(_: i32) -> Option<Self> {
        None
    }

    pub(super) fn bytes(&self) -> Option<u64> {
        None
    }
}
