//! When work must end: at an invocation's deadline, or some time after a stop signal.

use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

/// All I/O ends this long before the deadline, so that the invocation's reply gets out.
const REPLY_MARGIN: Duration = Duration::from_millis(500);

/// Tells a drain to stop. Dropping it tells nothing.
#[derive(Clone, Default)]
pub(crate) struct Stop(Arc<(OnceLock<Instant>, CancellationToken)>);

impl Stop {
    pub(crate) fn signal(&self) {
        let (at, signal) = &*self.0;
        at.get_or_init(Instant::now);
        signal.cancel();
    }

    fn at(&self) -> Option<Instant> {
        self.0.0.get().copied()
    }

    pub(crate) fn is_signalled(&self) -> bool {
        self.at().is_some()
    }

    pub(crate) async fn signalled(&self) {
        self.0.1.cancelled().await;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cutoff {
    Deadline,
    Shutdown,
}

#[derive(Clone)]
pub(crate) struct Deadlines {
    deadline: Option<Instant>,
    pub(crate) stop: Stop,
    pub(crate) task_time: Duration,
    reserve: Duration,
}

impl Deadlines {
    pub(crate) fn new(deadline: Option<Instant>, stop: Stop, task_time: Duration, reserve: Duration) -> Self {
        Self { deadline, stop, task_time, reserve }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// When a handler that starts at `start` is cancelled, and why.
    pub(crate) fn cutoff(&self, start: Instant) -> Option<(Instant, Cutoff)> {
        let deadline = self.deadline.map(|at| (before(at, self.reserve), Cutoff::Deadline));
        let shutdown = self.stop.at().map(|at| (at.max(start) + self.task_time, Cutoff::Shutdown));
        deadline.into_iter().chain(shutdown).min()
    }

    /// When all I/O for work that starts at `start` must be over.
    pub(crate) fn io_end(&self, start: Instant) -> Option<Instant> {
        self.cutoff(start).map(|(at, _)| at + self.reserve - REPLY_MARGIN)
    }

    pub(crate) async fn until_cutoff(&self, start: Instant, lead: Duration) {
        self.until(|| self.cutoff(start).map(|(at, _)| before(at, lead))).await;
    }

    pub(crate) async fn until_io_end(&self, start: Instant) {
        self.until(|| self.io_end(start)).await;
    }

    /// Waits for a moment that a stop signal may bring forward.
    async fn until(&self, moment: impl Fn() -> Option<Instant>) {
        // Both branches only wait, so the loser is safe to drop.
        tokio::select! {
            biased;
            () = self.stop.signalled() => sleep_until_some(moment()).await,
            () = sleep_until_some(moment()) => {}
        }
    }
}

/// No execution lasts longer than a year, and the clock can't count for ever.
pub(crate) fn deadline_after(now: Instant, timeout: Duration) -> Instant {
    now + timeout.min(Duration::from_secs(366 * 86_400))
}

/// `at - span`, or a moment that has passed if the clock doesn't reach back that far.
pub(crate) fn before(at: Instant, span: Duration) -> Instant {
    at.checked_sub(span).unwrap_or_else(Instant::now)
}

pub(crate) async fn sleep_until_some(moment: Option<Instant>) {
    match moment {
        Some(at) => sleep_until(at).await,
        None => pending().await,
    }
}
