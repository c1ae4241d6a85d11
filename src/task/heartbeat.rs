//! Heartbeats for one task.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::report::Recipient;
use crate::service::{Backoff, CALL_TIMEOUT, Fault, within};

/// Sends a heartbeat every `interval`, and returns only when one finds the task closed.
pub(super) async fn until_gone(to: Recipient<'_>, interval: Option<Duration>) {
    let Some(interval) = interval else { return pending().await };
    // A heartbeat that hangs must not hold up the next for long, yet a slow one must get through.
    let timeout = interval.clamp(Duration::from_secs(1), CALL_TIMEOUT);
    let mut due = Instant::now() + interval;
    let mut retries = None;
    loop {
        sleep_until(due).await;
        due = Instant::now() + interval;
        let Err(error) = within(timeout, to.service.heartbeat(to.region, to.token)).await else {
            retries = None;
            continue;
        };
        match error.fault {
            Fault::TaskGone => return,
            // LocalStack says this of a live task whose state has no HeartbeatSeconds.
            Fault::InvalidToken => {
                debug!("heartbeats stop: the service doesn't take them for this task");
                return pending().await;
            }
            _ => {
                let backoff = retries.get_or_insert_with(|| {
                    warn!(%error, "states:SendTaskHeartbeat failed, and is retried");
                    Backoff::new()
                });
                if error.is_transient() {
                    due = due.min(Instant::now() + backoff.pause());
                }
            }
        }
    }
}
