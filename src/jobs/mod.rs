//! Jobs: work that a task has begun, and that keeps the task's slot beyond the invocation.
//!
//! An activity's open jobs are listed in one item of the table, the index, and each has an item of its own
//! with its token. The steps are in an order that is safe to cut anywhere:
//!
//! 1. Add the job to the index, on the condition that fewer than the limit are there.
//! 2. Store its item.
//! 3. Start it.
//! 4. When it has ended, answer its task.
//! 5. Delete its item.
//! 6. Take it out of the index.
//!
//! So whatever runs is in the index. The task's own invocation takes the first three steps, in `counted`. Any
//! later one takes the rest, in `sweep`, and gives up a job that has not come past step 3 in time.

mod context;
mod counted;
mod items;
mod open;
mod quota;
mod sweep;
mod tell;
mod visit;

pub(crate) use context::Surroundings;
pub(crate) use counted::counted;
#[cfg(feature = "main")]
pub(crate) use items::Index;
pub(crate) use items::is_job_name;
pub(crate) use open::OpenJobs;
pub(crate) use sweep::Sweeper;
