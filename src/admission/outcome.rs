//! What a call's result means. It is the same for a task, a batch and a job, and every limiter hears the same.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Succeeded,
    /// The handler has answered with an error of its choice, so the work is sound.
    Declined,
    /// It counts toward the breaker, under this name.
    Failed {
        error: String,
        fault: Fault,
    },
    /// Step Functions closed the task after more than its time, so the vendor may hang.
    Hung,
    /// The vendor turned the call away, and may have said how long to wait.
    Throttled {
        wait: Option<Duration>,
    },
    /// The vendor turned away an input that it had turned away before, which says nothing of its limit.
    ThrottledAgain,
    /// The handler could not be called, as would happen to any task.
    Unavailable {
        why: String,
    },
    /// Admission gave the task no start.
    NotStarted,
    /// Only the job's end will tell more.
    JobStarted,
    /// It says something about one task or about the host, and nothing about the work.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    OutOfTime,
    /// It opens a breaker even where that is off, and no task is to blame for it.
    NoCredit,
    Other,
}

/// How a failure is reported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    AsItIs,
    Requeue,
}

impl Outcome {
    /// Whether the vendor did no work for the call.
    pub(super) fn is_refusal(&self) -> bool {
        matches!(self, Self::Throttled { .. } | Self::ThrottledAgain | Self::Unavailable { .. } | Self::NotStarted)
    }

    /// Whether the vendor took the call, whatever else became of it.
    pub(super) fn is_taken(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Declined | Self::Failed { .. } | Self::JobStarted)
    }

    /// Of a batch's outcomes, the weightiest stands for the call. So that has failed only if all its tasks have.
    pub(super) fn weight(&self) -> u8 {
        match self {
            Self::Nothing | Self::NotStarted => 0,
            Self::Hung => 1,
            Self::Failed { .. } => 2,
            Self::Throttled { .. } | Self::ThrottledAgain | Self::Unavailable { .. } => 3,
            Self::Succeeded | Self::Declined | Self::JobStarted => 4,
        }
    }
}
