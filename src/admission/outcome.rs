//! What a call's result means. It is the same for a task, a batch and a job, and every limiter is given the same.

use std::time::Duration;

/// After a job's throttle that names no wait. Jobs are too few and too slow to learn a rate from.
const WAIT_AFTER_A_JOB: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Succeeded,
    /// The handler has answered with an error of its choice, so the work is sound.
    Declined,
    /// It counts toward the breaker, under this name.
    Failed {
        error: String,
        fault: Fault,
        treatment: Treatment,
    },
    /// Step Functions closed the task after more than its time, so the API may hang.
    Hung,
    /// The API turned the call away, and may have said how long to wait.
    Throttled {
        wait: Option<Duration>,
    },
    /// The API turned away an input that it had turned away before, or a group that may have a limit of its own. That can
    /// shrink the window of the scope that is given this, but not cut its pace.
    ThrottledAgain,
    /// The API turned away a group that it is likely to turn away at any load. That says nothing about a wider scope.
    GroupRefused,
    /// A failure that the evidence puts down to the API's load. If its input or its group may be to blame as well, it
    /// can shrink the window but not cut the pace.
    Overloaded {
        tests_pace: bool,
    },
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
    /// The API has said that the fault is its own.
    ApiUnavailable,
    Other,
}

/// What the states' rules let the worker make of a failure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Treatment {
    /// It only counts toward the breaker.
    Counted,
    /// Every state retries it, but its task can't be requeued. It counts toward the breaker unless its input is singled out.
    Retried,
    /// Every state would repeat the handler for it anyway, so the evidence may have it requeued.
    Judged,
    /// The same, but every state also catches it, so the breaker stays out of it.
    Caught,
    /// The states retry it as a loop of their own, which lasts this long.
    OwnLoop { lasts: Duration },
    /// It has been judged to be overload, and the limiters have been told so.
    Overload,
}

/// How a failure is reported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    AsItIs,
    Requeue,
}

impl Outcome {
    /// Whether the API did no work for the call.
    pub(super) fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::Throttled { .. }
                | Self::ThrottledAgain
                | Self::GroupRefused
                | Self::Overloaded { .. }
                | Self::Unavailable { .. }
                | Self::NotStarted
        )
    }

    /// Whether the API accepted the call, whatever else became of it.
    pub(super) fn is_accepted(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Declined | Self::Failed { .. } | Self::JobStarted)
    }

    /// The same outcome for a job, whose throttle always has a wait.
    pub(super) fn of_job(&self) -> Self {
        match self {
            Self::Throttled { wait: None } => Self::Throttled { wait: Some(WAIT_AFTER_A_JOB) },
            other => other.clone(),
        }
    }

    /// Whether the call shows that the work is sound.
    pub(super) fn is_success(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Declined)
    }

    /// Of a batch's outcomes, the weightiest stands for the call. So that has failed only if all its tasks have.
    pub(super) fn weight(&self) -> u8 {
        match self {
            Self::Nothing | Self::NotStarted => 0,
            Self::Hung => 1,
            Self::Failed { .. } => 2,
            Self::Throttled { .. }
            | Self::ThrottledAgain
            | Self::GroupRefused
            | Self::Overloaded { .. }
            | Self::Unavailable { .. } => 3,
            Self::Succeeded | Self::Declined | Self::JobStarted => 4,
        }
    }
}
