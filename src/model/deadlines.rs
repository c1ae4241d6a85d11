//! When work must end: at an invocation's deadline, or some time after a stop signal.

use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

/// All I/O ends this long before the deadline, so that the invocation's reply gets out.
pub(crate) const REPLY_MARGIN: Duration = Duration::from_millis(500);

/// What converting between the wall clock and the monotonic one may shift a moment by.
const CLOCK_JITTER: Duration = Duration::from_millis(50);

/// A start in the first third of an invocation is early. A smaller part would let a task that hangs run many times.
const EARLY_PART: u32 = 3;

/// How long the host lets a drain run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lifetime {
    /// Until the deadline. The next invocation takes over, with credentials of its own.
    Invocation { deadline: Instant },
    /// Until it is told to stop, as under `run`.
    LongRunning,
}

impl Lifetime {
    /// That of an invocation which begins now with this timeout, or else of a long-running worker.
    pub(crate) fn from_now(timeout: Option<Duration>) -> Self {
        match timeout {
            Some(timeout) => Self::Invocation { deadline: deadline_after(Instant::now(), timeout) },
            None => Self::LongRunning,
        }
    }

    pub(crate) fn deadline(self) -> Option<Instant> {
        match self {
            Self::Invocation { deadline } => Some(deadline),
            Self::LongRunning => None,
        }
    }
}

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
    LeaseEnd,
    /// One task's own.
    TimeLimit,
    /// Just before its state would time it out.
    StateTimeout,
}

#[derive(Clone)]
pub(crate) struct Deadlines {
    pub(crate) lifetime: Lifetime,
    pub(crate) stop: Stop,
    /// What a task needs from its receipt: the longest wait for its start, and its guaranteed time.
    pub(crate) time_per_task: Duration,
    reserve: Duration,
    began: Instant,
    /// With a table: when its claim on the lease ends, unless it is renewed.
    lease_end: Arc<Mutex<Option<Instant>>>,
}

impl Deadlines {
    pub(crate) fn new(lifetime: Lifetime, stop: Stop, time_per_task: Duration, reserve: Duration) -> Self {
        Self { lifetime, stop, time_per_task, reserve, began: Instant::now(), lease_end: Arc::default() }
    }

    /// Whether a task that started then would have had much longer if it had started early in the invocation.
    pub(crate) fn is_late_start(&self, started: Instant) -> bool {
        self.lifetime.deadline().is_some_and(|deadline| started - self.began > (deadline - self.began) / EARLY_PART)
    }

    /// A claim that lasts to the deadline is no further bound.
    pub(crate) fn set_lease_end(&self, end: Instant) {
        let is_before_deadline = self.lifetime.deadline().is_none_or(|deadline| end + CLOCK_JITTER < deadline);
        *self.lease_end.lock() = is_before_deadline.then_some(end);
    }

    /// The cutoff that a handler is told of. A lease's end is none, since it is nearly always renewed.
    pub(crate) fn announced_cutoff(&self, received: Instant) -> Option<(Instant, Cutoff)> {
        let deadline = self.lifetime.deadline().map(|at| (before(at, self.reserve), Cutoff::Deadline));
        let shutdown = self.stop.at().map(|at| (at.max(received) + self.time_per_task, Cutoff::Shutdown));
        deadline.into_iter().chain(shutdown).min()
    }

    /// When the handler of a task that is `received` then is cancelled, and why.
    pub(crate) fn cutoff(&self, received: Instant) -> Option<(Instant, Cutoff)> {
        let lease_end = *self.lease_end.lock();
        let lease_end = lease_end.map(|at| (before(at, self.reserve), Cutoff::LeaseEnd));
        self.announced_cutoff(received).into_iter().chain(lease_end).min()
    }

    /// The last moment at which such a task can book its start.
    pub(crate) fn latest_start(&self, received: Instant) -> Option<Instant> {
        self.cutoff(received).map(|(at, _)| before(at, self.time_per_task))
    }

    /// When a call that can't be cancelled must have returned.
    #[cfg(feature = "functions")]
    pub(crate) fn calls_end(&self, received: Instant) -> Option<Instant> {
        self.cutoff(received).map(|(at, _)| at + self.reserve - REPLY_MARGIN)
    }

    /// When all I/O for work that is `received` then must be over. A report takes no slot, so it may outlast the lease.
    pub(crate) fn io_end(&self, received: Instant) -> Option<Instant> {
        self.announced_cutoff(received).map(|(at, _)| at + self.reserve - REPLY_MARGIN)
    }

    pub(crate) async fn until_wrap_up(&self, received: Instant, lead: Duration) {
        self.until(|| self.announced_cutoff(received).map(|(at, _)| before(at, lead))).await;
    }

    pub(crate) async fn until_cutoff(&self, received: Instant) {
        self.until(|| self.cutoff(received).map(|(at, _)| at)).await;
    }

    pub(crate) async fn until_io_end(&self, received: Instant) {
        self.until(|| self.io_end(received)).await;
    }

    /// Waits for a moment that a stop signal may bring forward, and a renewal may put off.
    async fn until(&self, moment: impl Fn() -> Option<Instant>) {
        loop {
            let stopping = self.stop.is_signalled();
            // Both branches only wait, so the loser is safe to drop.
            tokio::select! {
                biased;
                () = self.stop.signalled(), if !stopping => {}
                () = sleep_until_some(moment()) => if moment().is_some_and(|at| at <= Instant::now()) {
                    return;
                }
            }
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
