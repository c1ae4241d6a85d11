//! One measurement of what the worker and its processes use.

use std::collections::BTreeMap;

use super::sizing::Usage;

pub(super) struct Sample {
    pub(super) usage: Usage,
    /// Each of this handler's groups, by its leader.
    pub(super) groups: BTreeMap<i32, Followers>,
    /// The usable memory, less the worker's own, divided among the groups of all handlers.
    #[cfg_attr(not(feature = "runtimes"), expect(dead_code))]
    pub(super) share: u64,
}

/// A group's processes, other than its leader.
#[derive(Clone, Copy, Default)]
pub(super) struct Followers {
    pub(super) bytes: u64,
    /// They have ended, and their parent has not collected them.
    pub(super) zombies: usize,
}
