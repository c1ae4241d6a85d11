//! The bound on wake-ups: of all the executions that start in one window, one wakes a drain.
//!
//! Step Functions lets only one execution of a machine have a given name. So each woken invocation
//! starts the gate machine under its window's name, and only the one that succeeds goes on.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use serde_json::json;
use tracing::warn;

use crate::model::{Arn, Error, ErrorKind};
use crate::service::{Service, ServiceFault, within};

const WINDOW_SECONDS: i64 = 20;

/// A woken drain opens no poll after this long. By then a tick has taken over any backlog.
pub(crate) const CLAIMING_TIME: Duration = Duration::from_secs(60);

/// Remembers the last window that is known to be taken, which spares a burst most of its calls.
pub(crate) struct Gate(AtomicI64);

impl Default for Gate {
    fn default() -> Self {
        Self(AtomicI64::new(i64::MIN))
    }
}

impl Gate {
    /// If this invocation is the one for the window of `started` (in seconds since 1970), returns
    /// what is left of that window. It must listen for that long, on behalf of those turned away.
    pub(crate) async fn pass(
        &self,
        service: &dyn Service,
        machine: &Arn,
        started: i64,
        invocation: &str,
        timeout: Duration,
    ) -> Result<Option<Duration>, Error> {
        let window = started.div_euclid(WINDOW_SECONDS);
        if self.0.load(Ordering::Relaxed) == window {
            return Ok(None);
        }
        // With the same input too, the service would take a second call for a retry of the first.
        let (name, input) = (format!("wake-{window}"), json!({"invocation": invocation}).to_string());
        let entered = within(timeout, service.start_execution(machine, Some(&name), &input)).await;
        let action = "states:StartExecution";
        match &entered {
            Err(error) if error.is_transient() => {
                // A burst is what gets throttled, so going on here would undo the bound.
                warn!(%error, "{action} failed on the wake gate, so a task may wait for the next tick");
            }
            Err(error) if error.fault != ServiceFault::Conflict => {
                let message = format!("{action} on {machine} failed: {error}. {}", error.advice(action));
                return Err(Error::new(ErrorKind::WakeFailed, message));
            }
            _ => self.0.store(window, Ordering::Relaxed),
        }
        let rest = WINDOW_SECONDS - started.rem_euclid(WINDOW_SECONDS);
        Ok(entered.is_ok().then_some(Duration::from_secs(rest.unsigned_abs())))
    }
}
