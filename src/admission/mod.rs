//! The scheduler: whether to poll, which task gets a slot, when it starts, and what its result teaches.
//!
//! docs/internals/scheduler.md follows one task through it, and says how to add a limit.
//!
//! [`Core`] is a plain struct that is given the time, makes no call and logs nothing. [`Admission`] puts it behind its
//! one lock. Its methods are in one file for each step of a task's life: `polls`, `slots`, `starts` and `calls`.

mod blame;
mod blocked;
mod budget;
mod calls;
mod claim_quota;
mod contrast;
mod core;
mod evidence;
mod fair_share;
mod groups;
mod inputs;
mod isolation;
mod judging;
mod lanes;
mod limiter;
mod outcome;
mod pace;
mod permit;
mod polls;
mod probes;
mod queue;
mod rate;
mod recent_calls;
mod slots;
mod starts;
mod status;
mod sync;
#[cfg(test)]
mod tests;
mod units;

pub(crate) use self::core::{Core, QueueId, ScopeId};
pub(crate) use blocked::{Blocked, Reason, Refusal};
pub(crate) use budget::{Budget, POLL_TIMEOUT};
pub(crate) use groups::JobsByGroup;
pub(crate) use lanes::Started;
pub(crate) use outcome::{Fault, Outcome, Treatment, Verdict};
pub(crate) use permit::{Admission, FinishedTask, PollPermit, TaskPermit, Ticket};
pub(crate) use status::{QueueState, too_many_groups};
pub(crate) use sync::{EndedJob, record_job_of_activity, record_job_of_named_limit};
