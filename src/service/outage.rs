//! A run of failed calls: how long to pause, when to warn and when to give up. Pure.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use super::ServiceError;

const MAX_PAUSE: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// How long a worker without a deadline waits for credentials that work.
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Outage {
    pub(crate) since: Instant,
    /// The latest.
    pub(crate) error: ServiceError,
    pauses: ExponentialBackoff,
    next_warning: Instant,
    credentials_refused_since: Option<Instant>,
}

impl Outage {
    /// Adds an error to the outage, or begins one with it.
    pub(crate) fn note(outage: &mut Option<Self>, error: ServiceError, now: Instant) -> &mut Self {
        let outage = outage.get_or_insert_with(|| {
            let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_delay(MAX_PAUSE);
            let pauses = pauses.with_jitter().without_max_times().build();
            Self { since: now, error: error.clone(), pauses, next_warning: now, credentials_refused_since: None }
        });
        outage.credentials_refused_since =
            outage.credentials_refused_since.or(Some(now)).filter(|_| error.is_credentials);
        outage.error = error;
        outage
    }

    /// Pauses double from 50 ms to one second. Jitter lengthens each by up to as much again.
    pub(crate) fn pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or(MAX_PAUSE)
    }

    /// True at first, and then once a minute.
    pub(crate) fn is_due_a_warning(&mut self, now: Instant) -> bool {
        let is_due = self.next_warning <= now;
        if is_due {
            self.next_warning = now + WARNING_INTERVAL;
        }
        is_due
    }

    pub(crate) fn credentials_stay_refused(&self, now: Instant) -> bool {
        self.credentials_refused_since.is_some_and(|since| now - since >= CREDENTIALS_TIMEOUT)
    }
}
