//! Why no task may be claimed now.

use tokio::time::Instant;

/// The log and `status` show these by name, so a name never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Paused,
    Breaker,
    NotHolder,
    Concurrency,
    Rate,
    HandlerStarting,
    NoRoom,
    Budget,
    MaxTasks,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Blocked {
    pub(crate) reason: Reason,
    /// When to ask again. Without it, time alone changes nothing, and whatever does will wake the drain.
    pub(crate) until: Option<Instant>,
}

impl Blocked {
    pub(super) fn by(reason: Reason) -> Self {
        Self { reason, until: None }
    }

    pub(super) fn until(reason: Reason, until: Instant) -> Self {
        Self { reason, until: Some(until) }
    }
}
