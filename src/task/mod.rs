//! One task, from receipt to report.

mod group;
mod heartbeat;
mod hooks;
pub(crate) mod report;
mod run;
mod runner;
mod running;
mod span;
mod tries;

pub(crate) use hooks::Hooks;
pub use hooks::TaskEnd;
pub(crate) use run::Ended;
pub(crate) use runner::TaskRunner;
