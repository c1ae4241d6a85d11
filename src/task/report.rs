//! The one path from a handler's answer to Step Functions.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::warn;

use super::Outcome;
use crate::handler::names;
use crate::service::{
    Backoff, CALL_TIMEOUT, Call, Fault, MAX_PAYLOAD_BYTES, Report, Service, ServiceError, TaskToken, within,
};
use crate::{Error, ErrorKind, Failure};

/// One task at the service.
#[derive(Clone, Copy)]
pub(crate) struct Recipient<'a> {
    pub(crate) service: &'a dyn Service,
    pub(crate) region: &'a str,
    pub(crate) token: &'a TaskToken,
}

pub(crate) struct Delivery {
    pub(crate) outcome: Outcome,
    /// The handler's failure, or the one that took the place of its output.
    pub(crate) failure: Option<Failure>,
    pub(crate) error: Option<Error>,
}

impl Delivery {
    pub(super) fn unsent(outcome: Outcome) -> Self {
        Self { outcome, failure: None, error: None }
    }
}

/// A call that was tried for as long as that made sense.
pub(crate) struct GaveUp {
    pub(crate) error: ServiceError,
    /// An attempt got no clear reply, so it may have had its effect.
    may_have_landed: bool,
}

/// Reports `result`, trying until the time that `end` gives. A stop signal may move that time.
pub(crate) async fn deliver(
    to: Recipient<'_>,
    result: Result<String, Failure>,
    end: impl Fn() -> Option<Instant>,
) -> Delivery {
    let (mut report, mut failure) = match result.and_then(within_limit) {
        Ok(output) => (Report::Success { output }, None),
        Err(failure) => ((&failure).into(), Some(failure)),
    };
    let mut fatal = None;
    loop {
        let outcome = if matches!(report, Report::Success { .. }) { Outcome::Succeeded } else { Outcome::Failed };
        let sent = persist(report.action(), &end, || to.service.report(to.region, to.token, &report)).await;
        let Err(GaveUp { error, may_have_landed }) = sent else {
            return Delivery { outcome, failure, error: fatal };
        };
        report = match (error.fault, &report) {
            (Fault::TaskGone | Fault::InvalidToken, _) => {
                // After a lost reply, "closed" most likely means closed by this very report.
                let outcome = if may_have_landed { outcome } else { Outcome::Revoked };
                return Delivery { outcome, failure, error: fatal };
            }
            // Earlier attempts carried the same output, so none of them can have landed.
            (Fault::Rejected, Report::Success { .. }) => {
                let cause = format!("Step Functions rejected the output: {error}");
                Report::from(&*failure.insert(Failure::new(names::INVALID_OUTPUT, cause)))
            }
            (Fault::Rejected, Report::Failure { .. }) => Report::BareFailure,
            (Fault::KeyUnusable, Report::Success { .. } | Report::Failure { .. }) if !may_have_landed => {
                fatal = Some(undelivered(report.action(), &error));
                Report::BareFailure
            }
            _ => {
                let error = Some(undelivered(report.action(), &error));
                return Delivery { outcome: Outcome::Unreported, failure, error };
            }
        };
    }
}

/// Repeats `call` through passing errors, with backoff, while `end` leaves time.
pub(crate) async fn persist<'a, T>(
    action: &str,
    end: impl Fn() -> Option<Instant>,
    call: impl Fn() -> Call<'a, T>,
) -> Result<T, GaveUp> {
    let time_left = || end().map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
    let mut may_have_landed = false;
    let mut retries = None;
    loop {
        // Half of what is left, so that one hung attempt near the deadline isn't the last.
        let left = time_left();
        let patience = (left / 2).clamp(Duration::from_secs(1), CALL_TIMEOUT).min(left);
        let error = match within(patience, call()).await {
            Ok(reply) => return Ok(reply),
            Err(error) if !error.is_passing() => return Err(GaveUp { error, may_have_landed }),
            Err(error) => error,
        };
        may_have_landed |= error.fault == Fault::Uncertain;
        let backoff = retries.get_or_insert_with(|| {
            warn!(%error, "{action} failed, and is retried while there is time");
            Backoff::new()
        });
        let pause = backoff.pause();
        if pause >= time_left() {
            return Err(GaveUp { error, may_have_landed });
        }
        sleep(pause).await;
    }
}

fn within_limit(output: String) -> Result<String, Failure> {
    if output.len() > MAX_PAYLOAD_BYTES {
        return Err(too_large(output.len()));
    }
    Ok(output)
}

pub(crate) fn too_large(bytes: impl std::fmt::Display) -> Failure {
    let fix = "store the data elsewhere, such as in S3, and return where it is";
    let cause = format!("the output is {bytes} bytes and the limit is {MAX_PAYLOAD_BYTES}; {fix}");
    Failure::new(names::OUTPUT_TOO_LARGE, cause)
}

pub(crate) fn undelivered(action: &str, error: &ServiceError) -> Error {
    let advice = error.advice(action);
    Error::new(ErrorKind::ReportFailed, format!("{action} could not be delivered: {error}. {advice}"))
}

impl From<&Failure> for Report {
    fn from(failure: &Failure) -> Self {
        Self::Failure { error: failure.error().to_owned(), cause: failure.cause().to_owned() }
    }
}
