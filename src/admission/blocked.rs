//! Why a task has to wait, or will not be started at all.

use tokio::time::Instant;

use crate::lease::{Pause, PauseKind};

/// The log and `status` show these by name, so a name never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Paused,
    Breaker,
    Crash,
    NotHolder,
    Concurrency,
    Rate,
    Units,
    NamedLimit,
    Group,
    HandlerStarting,
    NoRoom,
    Budget,
    MaxTasks,
}

impl Reason {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Paused => "paused",
            Self::Breaker => "breaker",
            Self::Crash => "crash",
            Self::NotHolder => "not_holder",
            Self::Concurrency => "concurrency",
            Self::Rate => "rate",
            Self::Units => "units",
            Self::NamedLimit => "named_limit",
            Self::Group => "group",
            Self::HandlerStarting => "handler_starting",
            Self::NoRoom => "no_room",
            Self::Budget => "budget",
            Self::MaxTasks => "max_tasks",
        }
    }

    /// Whether it is only a limit at work, as under any backlog.
    pub(crate) fn is_a_limit(self) -> bool {
        matches!(self, Self::Concurrency | Self::Rate | Self::Units | Self::NamedLimit | Self::Group | Self::NoRoom)
    }

    /// Whose pause this is.
    pub(crate) fn of_pause(pause: &Pause) -> Self {
        Self::of_kind(pause.kind)
    }

    pub(super) fn of_kind(kind: PauseKind) -> Self {
        if kind == PauseKind::Breaker { Self::Breaker } else { Self::Paused }
    }
}

/// What a limiter is for, from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    Group,
    Activity,
    NamedLimit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Blocked {
    pub(crate) reason: Reason,
    /// When to ask again. Without it, time alone changes nothing, and whatever does will wake the drain.
    pub(crate) until: Option<Instant>,
    pub(super) scope: Scope,
    /// A pause, a round of probes and a learned limit are advisory: a task that can neither wait nor be requeued starts
    /// anyway, since failing it would spend a retry for sure. A limit that the user has set is never passed.
    pub(super) is_advisory: bool,
}

/// Why a task's handler is not called. The task is requeued where that is on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    Paused,
    GroupPaused,
    GroupBlocked,
    InputWaits,
    SuspectRunsAlone,
    NoStartInTime,
    LaneFull,
    OpenJobs,
    TooManyGroups,
    LeaseLost,
    Ended,
}

impl Blocked {
    pub(crate) fn by(reason: Reason) -> Self {
        let is_advisory = matches!(reason, Reason::Paused | Reason::Breaker);
        Self { reason, until: None, scope: Scope::Activity, is_advisory }
    }

    pub(super) fn until(reason: Reason, until: Instant) -> Self {
        Self { until: Some(until), ..Self::by(reason) }
    }

    /// Blocked until `end`, unless that has come.
    pub(super) fn before(reason: Reason, end: Instant, now: Instant) -> Result<(), Self> {
        if end > now { Err(Self::until(reason, end)) } else { Ok(()) }
    }
}

impl Refusal {
    /// Completes the sentence "the handler was not called, because ...".
    pub(crate) fn why(self) -> &'static str {
        match self {
            Self::Paused => "the activity is paused",
            Self::GroupPaused => "its group is paused",
            Self::GroupBlocked => "its group was paused or reached a limit just as the task was about to start",
            Self::InputWaits => "the API turned this input away, and the wait before its next try is not over",
            Self::SuspectRunsAlone => {
                "a task that was in progress when a worker died has to run alone, and another such task came first"
            }
            Self::NoStartInTime => "the limits did not allow the task to start in time",
            Self::LaneFull => "more tasks were waiting than can start within a minute",
            Self::OpenJobs => "open jobs are using all the slots",
            Self::TooManyGroups => "too many other groups are waiting for their rates",
            Self::LeaseLost => "the lease had expired, and another worker may be using the limit",
            Self::Ended => "the task had already ended",
        }
    }
}
