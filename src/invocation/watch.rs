//! Whether a tick can skip its drain, because no watched state machine is running.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tracing::warn;

use crate::model::Arn;
use crate::service::{Service, within};

/// Asks about every machine at once, and only once: the quota is small, and doubt just means a poll.
pub(crate) async fn nothing_runs(service: &Arc<dyn Service>, machines: &[Arn], timeout: Duration) -> bool {
    // The calls only read, so those that are still open at an early return are safe to drop.
    let mut answers = JoinSet::from_iter(machines.iter().cloned().map(|machine| {
        let service = service.clone();
        async move { (within(timeout, service.has_running_execution(&machine)).await, machine) }
    }));
    while let Some(answer) = answers.join_next().await {
        match answer {
            Ok((Ok(false), _)) => {}
            Ok((Err(error), machine)) => {
                let (action, machine) = ("states:ListExecutions", machine.as_str());
                warn!(machine, %error, "{action} failed, so the worker polls. {}", error.advice(action));
                return false;
            }
            _ => return false,
        }
    }
    !machines.is_empty()
}
