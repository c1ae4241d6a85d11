//! What Linux tells about processes: whose they are, and what they take of the machine.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::{Mutex, MutexGuard};
use procfs::process::{Process, Stat};
use procfs::{Current, Meminfo};
use rustix::process::{Pid, Resource, WaitOptions};
use tokio::process::{Child, Command};

use super::sample::{Followers, Sample};
use super::sizing::Usage;

pub(super) const MARKER: &str = "SFN_WORKER_GROUP";
pub(super) const CAN_BE_SAMPLED: bool = true;
/// Lambda gives a function one core for this much memory.
const MB_PER_CORE: u64 = 1_769;
/// Dead orphans are collected at each sample, and after this many groups have ended.
const REAPING_INTERVAL: u32 = 8;

static ADOPTS_ORPHANS: AtomicBool = AtomicBool::new(false);
/// The children that Tokio waits for.
static LEADERS: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

fn leaders() -> MutexGuard<'static, BTreeSet<i32>> {
    LEADERS.lock()
}

/// Makes this process the parent of its commands' orphans, and has it collect them, since a
/// container's or Lambda's first process may not. Only for a program that has no other children.
#[cfg(feature = "cli")]
pub(crate) fn adopt_orphans() {
    let adopts = rustix::process::set_child_subreaper(Some(rustix::process::getpid())).is_ok();
    ADOPTS_ORPHANS.store(adopts, Ordering::Relaxed);
}

pub(super) fn spawn(command: &mut Command) -> io::Result<(Child, Pid)> {
    // Held from before the start, so that a child that dies at once is not taken for an orphan.
    let mut leaders = leaders();
    let child = command.spawn()?;
    let pid = child
        .id()
        .and_then(|id| Pid::from_raw(id.try_into().ok()?))
        .expect("a child that is not yet awaited has an id");
    leaders.insert(pid.as_raw_pid());
    Ok((child, pid))
}

/// Nobody waits for this leader any more.
pub(super) fn forget(leader: Pid) {
    static ENDED: AtomicU32 = AtomicU32::new(0);
    leaders().remove(&leader.as_raw_pid());
    if ADOPTS_ORPHANS.load(Ordering::Relaxed) && ENDED.fetch_add(1, Ordering::Relaxed).is_multiple_of(REAPING_INTERVAL)
    {
        collect_orphans(&processes());
    }
}

fn collect_orphans(all: &BTreeMap<i32, Stat>) {
    let dead = all.values().filter(|it| it.state == 'Z' && it.ppid.cast_unsigned() == std::process::id());
    let leaders = leaders();
    for orphan in dead.filter(|it| !leaders.contains(&it.pid)).filter_map(|it| Pid::from_raw(it.pid)) {
        // It fails only if the orphan is collected already.
        let _ = rustix::process::waitpid(Some(orphan), WaitOptions::NOHANG);
    }
}

fn processes() -> BTreeMap<i32, Stat> {
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    all.filter_map(|process| Some((process.pid, process.stat().ok()?))).collect()
}

/// A process, its parent, and so on. The bound guards against a loop from reused ids.
fn lineage<'a>(all: &'a BTreeMap<i32, Stat>, process: &'a Stat) -> impl Iterator<Item = &'a Stat> {
    std::iter::successors(Some(process), |child| all.get(&child.ppid)).take(256)
}

/// The living processes that come from this leader, each with whether it is still in the group.
fn members(leader: Pid, marker: &str) -> Vec<(Pid, bool)> {
    let (all, leader) = (processes(), leader.as_raw_pid());
    let began = all.get(&std::process::id().cast_signed()).map_or(0, |own| own.starttime);
    let is_marked = |process: &Stat| {
        let environment = Process::new(process.pid).and_then(|it| it.environ()).unwrap_or_default();
        environment.get(OsStr::new(MARKER)).is_some_and(|value| value == marker)
    };
    let living = all.values().filter(|it| it.state != 'Z' && it.starttime >= began);
    let members = living.filter(|it| lineage(&all, it).any(|above| above.pgrp == leader) || is_marked(it));
    members.filter_map(|it| Some((Pid::from_raw(it.pid)?, it.pgrp == leader))).collect()
}

pub(super) fn has_members(leader: Pid, marker: &str) -> bool {
    !members(leader, marker).is_empty()
}

/// Those that have left the group.
pub(super) fn strays(leader: Pid, marker: &str) -> Vec<Pid> {
    members(leader, marker).into_iter().filter(|(_, is_in_group)| !is_in_group).map(|(pid, _)| pid).collect()
}

/// What the worker and all its processes take now. `own_leaders` are one handler's.
pub(super) fn sample(own_leaders: &[i32]) -> Option<Sample> {
    let all = processes();
    let myself = Process::myself().ok()?;
    // A list without this process is one that could not be read.
    all.get(&myself.pid)?;
    if ADOPTS_ORPHANS.load(Ordering::Relaxed) {
        collect_orphans(&all);
    }
    let own_bytes = proportional_bytes(&myself)?;
    let mut used = own_bytes;
    let mut runnable = 0;
    let mut by_slot = BTreeMap::<i32, u64>::new();
    let mut groups = BTreeMap::<i32, Followers>::new();
    for stat in all.values().filter(|it| it.pid != myself.pid) {
        let slot = lineage(&all, stat).map(|above| above.pgrp).find(|group| own_leaders.contains(group));
        if stat.state == 'Z' {
            if let Some(slot) = slot
                && stat.ppid != myself.pid
            {
                groups.entry(slot).or_default().zombies += 1;
            }
            continue;
        }
        if slot.is_none() && !lineage(&all, stat).any(|above| above.ppid == myself.pid) {
            continue;
        }
        // It may have ended since it was listed.
        let Ok(process) = Process::new(stat.pid) else { continue };
        let bytes = proportional_bytes(&process).unwrap_or(stat.rss * procfs::page_size());
        used += bytes;
        runnable += usize::from(is_runnable(&process, stat));
        if let Some(slot) = slot {
            *by_slot.entry(slot).or_default() += bytes;
            groups.entry(slot).or_default().bytes += if stat.pid == slot { 0 } else { bytes };
        }
    }
    let megabytes =
        std::env::var("AWS_LAMBDA_FUNCTION_MEMORY_SIZE").ok().and_then(|size| size.trim().parse::<u64>().ok());
    let memory = megabytes
        .map(|size| size << 20)
        .or_else(|| Some(host_memory(used)?.min(container_memory().unwrap_or(u64::MAX))))?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let descriptors = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let usage = Usage {
        memory,
        used,
        slots: by_slot.len(),
        largest_slot: by_slot.into_values().max().unwrap_or(0),
        cores: megabytes.map_or(cores, |size| cores.min(size.div_ceil(MB_PER_CORE).max(1) as usize)),
        runnable,
        free_descriptors: usize::try_from(descriptors).unwrap_or(usize::MAX).saturating_sub(myself.fd_count().ok()?),
    };
    let share = usage.usable_memory().saturating_sub(own_bytes) / leaders().len().max(1) as u64;
    Some(Sample { usage, groups, share })
}

/// One that waits for a CPU, as under a quota, counts as running.
fn is_runnable(process: &Process, stat: &Stat) -> bool {
    let runs = |state| matches!(state, 'R' | 'D');
    if runs(stat.state) || stat.num_threads == 1 {
        return runs(stat.state);
    }
    let mut threads = process.tasks().into_iter().flatten().flatten();
    threads.any(|thread| thread.stat().is_ok_and(|stat| runs(stat.state)))
}

/// Reads the memory that one process shares with no other, cheaply enough to do so after every task.
#[cfg(feature = "runtimes")]
pub(super) struct Gauge(std::fs::File);

#[cfg(feature = "runtimes")]
impl Gauge {
    pub(super) fn of(pid: i32) -> Option<Self> {
        std::fs::File::open(format!("/proc/{pid}/statm")).ok().map(Self)
    }

    pub(super) fn bytes(&self) -> Option<u64> {
        use procfs::FromRead;
        use std::os::unix::fs::FileExt;

        let mut text = [0; 128];
        let length = self.0.read_at(&mut text, 0).ok()?;
        let pages = procfs::process::StatM::from_read(&text[..length]).ok()?;
        Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
    }
}

/// PSS, which counts a page that processes share only once.
fn proportional_bytes(process: &Process) -> Option<u64> {
    let resident = || Some(process.stat().ok()?.rss * procfs::page_size());
    let rollup = process.smaps_rollup().ok();
    rollup.and_then(|it| it.memory_map_rollup.0.first()?.extension.map.get("Pss").copied()).or_else(resident)
}

fn host_memory(used: u64) -> Option<u64> {
    Some(Meminfo::current().ok()?.mem_available? + used)
}

fn container_memory() -> Option<u64> {
    let files = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    files.iter().find_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok())
}
