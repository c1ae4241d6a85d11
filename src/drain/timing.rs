//! The times that several parts of the drain go by.

use std::time::Duration;

use tokio::time::Instant;

/// A holder whose polls or whose handler's start have failed for this long makes way for another worker.
pub(super) const MAX_TIME_UNABLE: Duration = Duration::from_secs(30);

/// Between two scheduled invocations (*ticks*), under the schedule that we ship.
pub(super) const TICK: Duration = Duration::from_secs(60);

/// The earliest of the moments at which to look again.
pub(super) fn earliest<const N: usize>(moments: [Option<Instant>; N]) -> Option<Instant> {
    moments.into_iter().flatten().min()
}
