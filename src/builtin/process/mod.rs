//! What commands and runtimes share: starting processes, ending them, and how many fit.

mod folder;
mod group;
mod program;
mod slots;
#[cfg_attr(not(target_os = "linux"), path = "system_other.rs")]
mod system;

pub(super) use folder::{new_folder, no_folder, remove_leftovers, require_folders};
pub(super) use group::{Group, Groups};
pub(super) use program::Program;
pub(super) use slots::Slots;
#[cfg(feature = "cli")]
pub(crate) use system::adopt_orphans;
