//! Heartbeats for one task.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::report::undelivered;
use super::runner::TaskRunner;
use crate::config::LivePolicy;
use crate::model::TaskToken;
use crate::service::{CALL_TIMEOUT, Outage, ServiceFault, within};

const ACTION: &str = "states:SendTaskHeartbeat";

/// Sends a heartbeat at each interval, and returns only when one finds the task closed.
pub(super) async fn until_gone(runner: &TaskRunner, token: &TaskToken) {
    let to = runner.recipient(token);
    let (mut last, mut retry_at, mut outage) = (Instant::now(), None, None);
    loop {
        let interval = until_due(&runner.scope.policy, last, retry_at.take()).await;
        last = Instant::now();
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
                debug!("the worker stops sending heartbeats, because Step Functions doesn't accept them for this task");
                return pending().await;
            }
            fault => {
                let now = Instant::now();
                let outage = Outage::note(&mut outage, error.clone(), now);
                if outage.is_due_a_warning(now) {
                    warn!(%error, "{ACTION} failed, and is retried");
                }
                if error.is_worth_a_retry(runner.scope.deadlines.lifetime) {
                    retry_at = Some(now + outage.pause());
                } else if fault == ServiceFault::Permanent {
                    (runner.stop_claiming)(undelivered(ACTION, &error));
                }
            }
        }
    }
}

/// Returns the interval in force. A new reading of the states may shorten it while a task runs.
async fn until_due(policy: &LivePolicy, last: Instant, retry_at: Option<Instant>) -> Duration {
    loop {
        let changed = policy.next_change();
        let Some(interval) = policy.get().heartbeat else { return pending().await };
        let due = retry_at.into_iter().fold(last + interval, Instant::min);
        // Both only wait.
        tokio::select! {
            biased;
            () = sleep_until(due) => return interval,
            () = changed => {}
        }
    }
}
