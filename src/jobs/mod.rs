//! Jobs: work that a task has started, and that keeps the task's slot after the invocation has ended.
//!
//! An activity's open jobs are listed in one item of the table, the index. Each job also has an item of its own, which
//! holds its task's token. The steps are ordered so that a worker can safely crash between any two:
//!
//! 1. Add the job to the index, on the condition that fewer than the limit are there.
//! 2. Store its item.
//! 3. Start it.
//! 4. When it has ended, answer its task.
//! 5. Delete its item.
//! 6. Take it out of the index.
//!
//! So every running job is in the index. The task's own invocation takes the first three steps, in `counted`. Later
//! invocations take the rest, in `sweep`, and abandon a job that has not got past step 3 in time. A *visit* checks on
//! one open job, and a *sweep* visits all those of an activity.

mod context;
mod counted;
mod items;
mod open;
mod quota;
mod record;
mod sweep;
mod visit;

pub(crate) use context::SweepContext;
pub(crate) use counted::counted;
#[cfg(feature = "main")]
pub(crate) use items::Index;
pub(crate) use items::is_job_name;
pub(crate) use open::OpenJobs;
pub(crate) use sweep::Sweeper;
