//! What commands and runtimes share: starting processes, ending them, and how many fit.

mod folder;
mod group;
#[cfg(feature = "runtimes")]
mod growth;
mod program;
mod sample;
mod sizing;
mod slots;
#[cfg_attr(not(target_os = "linux"), path = "system_other.rs")]
mod system;
mod too_large;

#[cfg(feature = "runtimes")]
pub(super) use folder::new_folder_in;
pub(super) use folder::{new_folder, no_folder, remove_leftovers, require_folders};
pub(super) use group::{Group, Groups};
#[cfg(feature = "runtimes")]
pub(super) use growth::Growth;
pub(super) use program::Program;
pub(super) use slots::{Ceiling, Slots};
#[cfg(feature = "cli")]
pub(crate) use system::adopt_orphans;
pub(super) use too_large::answer_too_large;
