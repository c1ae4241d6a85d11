//! The one path from a handler's answer to Step Functions.

use tokio::time::Instant;

use crate::handler::{Failure, names, too_large};
use crate::model::{Error, ErrorKind, MAX_PAYLOAD_BYTES, TaskOutcome, TaskToken};
use crate::service::{Fault, GaveUp, Report, Service, ServiceError, retry};

/// One task at the service.
#[derive(Clone, Copy)]
pub(crate) struct Recipient<'a> {
    pub(crate) service: &'a dyn Service,
    pub(crate) region: &'a str,
    pub(crate) token: &'a TaskToken,
}

pub(crate) struct Delivery {
    pub(crate) outcome: TaskOutcome,
    /// The handler's failure, or the one that took the place of its output.
    pub(crate) failure: Option<Failure>,
    pub(crate) error: Option<Error>,
}

impl Delivery {
    pub(super) fn unsent(outcome: TaskOutcome) -> Self {
        Self { outcome, failure: None, error: None }
    }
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
        let outcome =
            if matches!(report, Report::Success { .. }) { TaskOutcome::Succeeded } else { TaskOutcome::Failed };
        let sent = retry(report.action(), &end, || to.service.report(to.region, to.token, &report)).await;
        let Err(GaveUp { error, may_have_landed }) = sent else {
            return Delivery { outcome, failure, error: fatal };
        };
        report = match (error.fault, &report) {
            (Fault::TaskGone | Fault::InvalidToken, _) => {
                // After a lost reply, "closed" most likely means closed by this very report.
                let outcome = if may_have_landed { outcome } else { TaskOutcome::Revoked };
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
                return Delivery { outcome: TaskOutcome::Unreported, failure, error };
            }
        };
    }
}

fn within_limit(output: String) -> Result<String, Failure> {
    if output.len() > MAX_PAYLOAD_BYTES {
        return Err(too_large(output.len()));
    }
    Ok(output)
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
