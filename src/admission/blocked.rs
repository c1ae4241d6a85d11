//! Why no task may be claimed or started now.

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Blocked {
    pub(crate) reason: Reason,
    /// When to ask again. Without it, time alone changes nothing, and whatever does will wake the drain.
    pub(crate) until: Option<Instant>,
}

impl Blocked {
    pub(crate) fn by(reason: Reason) -> Self {
        Self { reason, until: None }
    }

    pub(super) fn until(reason: Reason, until: Instant) -> Self {
        Self { reason, until: Some(until) }
    }

    /// Blocked until `end`, unless that has come.
    pub(super) fn before(reason: Reason, end: Instant, now: Instant) -> Result<(), Self> {
        if end > now { Err(Self::until(reason, end)) } else { Ok(()) }
    }
}
