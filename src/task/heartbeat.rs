//! Heartbeats for one task.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::TaskRunner;
use super::report::undelivered;
use crate::model::TaskToken;
use crate::service::{CALL_TIMEOUT, Outage, ServiceFault, within};

const ACTION: &str = "states:SendTaskHeartbeat";

/// Sends a heartbeat at each interval, and returns only when one finds the task closed.
pub(super) async fn until_gone(runner: &TaskRunner, token: &TaskToken) {
    let Some(interval) = runner.scope.spec.heartbeat else { return pending().await };
    // A heartbeat that hangs must not hold up the next for long, yet a slow one must get through.
    let timeout = interval.clamp(Duration::from_secs(1), CALL_TIMEOUT);
    let to = runner.recipient(token);
    let mut due = Instant::now() + interval;
    let mut outage = None;
    loop {
        sleep_until(due).await;
        due = Instant::now() + interval;
        let Err(error) = within(timeout, to.service.heartbeat(to.region, to.token)).await else {
            outage = None;
            continue;
        };
        match error.fault {
            ServiceFault::TaskGone => return,
            // LocalStack says this of a live task whose state has no HeartbeatSeconds.
            ServiceFault::InvalidToken => {
                debug!("heartbeats stop: the service doesn't take them for this task");
                return pending().await;
            }
            fault => {
                let now = Instant::now();
                let outage = Outage::note(&mut outage, error.clone(), now);
                if outage.is_due_a_warning(now) {
                    warn!(%error, "{ACTION} failed, and is retried");
                }
                if error.is_worth_a_retry(runner.scope.deadlines.lifetime) {
                    due = due.min(now + outage.pause());
                } else if fault == ServiceFault::Permanent {
                    (runner.stop_claiming)(undelivered(ACTION, &error));
                }
            }
        }
    }
}
