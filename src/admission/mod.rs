//! Whether to claim a task, when to start it, and what its result teaches.
//!
//! | Concept | Is |
//! | --- | --- |
//! | [`Limiter`] | Concurrency, rate, pace and units, with their stored state. A task has a list of them. |
//! | `StartQueue` | The one line in which an activity's claimed tasks wait for their starts. With groups, they first wait in its `lobby` for a turn. |
//! | [`PollPermit`], [`TaskPermit`] | The slot, from before a poll opens until its task is reported. |
//! | [`Outcome`] | What a call's result means. |
//! | `Backoff` | A cause, a wait and a round of probes. |
//!
//! A throttle is blamed on the vendor's limit (`pace`), on chance, on its input (`inputs`) or on its group. A death may be an
//! input's doing too (`suspects`).
//!
//! [`Core`] holds these for one drain. It is a plain struct that is given the time, makes no call and logs
//! nothing. [`Admission`] puts it behind its one lock.
//!
//! To add a limit:
//!
//! 1. Write its sums in a file here, as `rate.rs` does. A check returns `Ok(())`, or `Blocked` with a reason and when
//!    to ask again.
//! 2. In `limiter/mod.rs`, call it from `check_poll` and `check_limits`, and count a start in `take`. It then holds for
//!    tasks, batches, jobs and named limits.
//! 3. Let a seed pick it in `src/tests/simulation/settings.rs`, and check it in `fleet.rs` there.

mod backoff;
mod blocked;
mod budget;
mod calls;
mod core;
mod explain;
mod group_turns;
mod groups;
mod inputs;
mod limiter;
mod lobby;
mod outcome;
mod pace;
mod permit;
mod rate;
mod rows;
mod start_queue;
mod suspects;
#[cfg(test)]
mod tests;
mod turns;
mod units;
mod watch;

pub(crate) use self::core::{Core, QueueState};
pub(crate) use blocked::{Blocked, Reason};
pub(crate) use budget::{Budget, POLL_TIMEOUT};
pub(crate) use limiter::Limiter;
pub(crate) use outcome::{Fault, Outcome, Verdict};
pub(crate) use permit::{Admission, PollPermit, TaskPermit, Ticket};
pub(crate) use start_queue::Started;
