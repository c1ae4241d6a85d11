//! Heartbeats for one task.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::TaskRunner;
use super::report::undelivered;
use crate::model::{TaskToken, sleep_until_some};
use crate::service::{CALL_TIMEOUT, Outage, ServiceFault, within};

const ACTION: &str = "states:SendTaskHeartbeat";

/// Sends a heartbeat at each interval, and returns only when one finds the task closed.
pub(super) async fn until_gone(runner: &TaskRunner, token: &TaskToken) {
    let (began, policy) = (Instant::now(), &runner.scope.policy);
    if !policy.is_settled() {
        // The state may turn out to need them more often. Both only wait.
        tokio::select! {
            biased;
            () = policy.until_settled() => {}
            () = sleep_until_some(policy.get().heartbeat.map(|interval| began + interval)) => {}
        }
    }
    let Some(mut interval) = policy.get().heartbeat else { return pending().await };
    let to = runner.recipient(token);
    let mut due = began + interval;
    let mut outage = None;
    loop {
        sleep_until(due).await;
        interval = policy.get().heartbeat.unwrap_or(interval);
        due = Instant::now() + interval;
        // A heartbeat that hangs must not hold up the next for long, yet a slow one must get through.
        let timeout = interval.clamp(Duration::from_secs(1), CALL_TIMEOUT);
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
