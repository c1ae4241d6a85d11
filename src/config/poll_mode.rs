//! The values of `WORKER_POLL_MODE`.

use std::fmt;

/// How the worker ends the polls that are still open when it stops taking tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PollMode {
    /// The worker ends each poll by sending it a no-op task through the release state machine. This is quick, and
    /// leaves no task unanswered.
    Release,
    /// The worker waits for Step Functions to end each poll, which takes up to 60 seconds. This leaves no task
    /// unanswered.
    Wait,
    /// The worker closes the connection. Step Functions may still give that poll a task, which is
    /// then **left unanswered** until its state times out.
    HangUp,
}

impl fmt::Display for PollMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Release => "release",
            Self::Wait => "wait",
            Self::HangUp => "hang-up",
        })
    }
}
