//! Timeouts and retries for any call.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{CALL_TIMEOUT, Call, Outage, ServiceError};
use crate::model::Lifetime;

/// A call that was tried for as long as that made sense.
pub(crate) struct GaveUp {
    pub(crate) error: ServiceError,
    /// An attempt got no clear reply, so it may have had its effect.
    pub(crate) may_have_landed: bool,
}

/// Repeats `call` through transient errors, with backoff, while `end` leaves time.
pub(crate) async fn retry<'a, T>(
    action: &str,
    lifetime: Lifetime,
    end: impl Fn() -> Option<Instant>,
    call: impl Fn() -> Call<'a, T>,
) -> Result<T, GaveUp> {
    let time_left = || end().map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
    let mut may_have_landed = false;
    let mut outage = None;
    loop {
        // Half of what is left, so that one hung attempt near the deadline isn't the last.
        let left = time_left();
        let timeout = (left / 2).clamp(Duration::from_secs(1), CALL_TIMEOUT).min(left);
        let error = match within(timeout, call()).await {
            Ok(reply) => return Ok(reply),
            Err(error) if !error.is_worth_a_retry(lifetime) => return Err(GaveUp { error, may_have_landed }),
            Err(error) => error,
        };
        may_have_landed |= error.may_have_landed();
        let now = Instant::now();
        let outage = Outage::note(&mut outage, error.clone(), now);
        if outage.is_due_a_warning(now) {
            warn!(%error, "{action} failed, and is retried while there is time");
        }
        let pause = outage.pause();
        if pause >= time_left() || (lifetime == Lifetime::LongRunning && outage.credentials_stay_refused(now)) {
            return Err(GaveUp { error, may_have_landed });
        }
        sleep(pause).await;
    }
}

/// The error comes with the action that met it.
#[cfg(feature = "main")]
pub(crate) type Read<T> = Result<T, (&'static str, ServiceError)>;

/// For a call that no task waits on.
#[cfg(feature = "main")]
pub(crate) async fn retry_briefly<'a, T>(action: &'static str, call: impl Fn() -> Call<'a, T>) -> Read<T> {
    let lifetime = Lifetime::from_now(Some(Duration::from_secs(10)));
    retry(action, lifetime, || lifetime.deadline(), call).await.map_err(|gave_up| (action, gave_up.error))
}

pub(crate) async fn within<T>(limit: Duration, call: Call<'_, T>) -> Result<T, ServiceError> {
    tokio::time::timeout(limit, call)
        .await
        .unwrap_or_else(|_| Err(ServiceError::no_reply(format!("no reply within {:.1} s", limit.as_secs_f64()))))
}
