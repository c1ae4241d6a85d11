//! The one path from a handler's answer to Step Functions.

use tokio::time::Instant;
use tracing::warn;

use crate::handler::{Failure, names, too_large};
use crate::model::{Error, ErrorKind, Lifetime, MAX_PAYLOAD_BYTES, TaskOutcome, TaskToken};
use crate::service::{GaveUp, Report, Service, ServiceError, ServiceFault, retry};

/// One task at the service.
#[derive(Clone, Copy)]
pub(crate) struct Recipient<'a> {
    pub(crate) service: &'a dyn Service,
    pub(crate) region: &'a str,
    pub(crate) token: &'a TaskToken,
    /// The sender's.
    pub(crate) lifetime: Lifetime,
}

pub(crate) struct Delivery {
    pub(crate) outcome: TaskOutcome,
    /// The handler's failure, or the one that took the place of its output.
    pub(crate) failure: Option<Failure>,
    /// The outcome is only likely: an attempt got no clear reply, and the next found the task closed.
    pub(crate) is_unconfirmed: bool,
    pub(crate) problem: Option<ReportError>,
}

/// Why a result did not arrive, and how far that reaches.
pub(crate) enum ReportError {
    /// Every task would meet it.
    Everyone(Error),
    /// This task's result is lost, and others may be fine.
    ThisTask(Error),
    /// The service doesn't know the token. Once, that is a closed task.
    UnknownToken(Error),
}

impl Delivery {
    pub(crate) fn is_requeued(&self) -> bool {
        self.outcome == TaskOutcome::Failed && self.failure.as_ref().is_some_and(|it| it.requeued_for().is_some())
    }

    pub(crate) fn new(outcome: TaskOutcome) -> Self {
        Self { outcome, failure: None, is_unconfirmed: false, problem: None }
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
    let mut problem = None;
    loop {
        let outcome =
            if matches!(report, Report::Success { .. }) { TaskOutcome::Succeeded } else { TaskOutcome::Failed };
        let action = report.action();
        let sent = retry(action, to.lifetime, &end, || to.service.report(to.region, to.token, &report)).await;
        let Err(GaveUp { error, may_have_landed }) = sent else {
            return Delivery { failure, problem, ..Delivery::new(outcome) };
        };
        report = match (error.fault, &report) {
            (ServiceFault::TaskGone | ServiceFault::InvalidToken, _) if may_have_landed => {
                warn!(
                    %error,
                    "{action} got no clear reply, and the task is now closed. Either that report arrived or the task \
                     timed out"
                );
                return Delivery { outcome, failure, is_unconfirmed: true, problem };
            }
            (ServiceFault::TaskGone, _) => {
                warn!(%error, "Step Functions had closed the task: it timed out or was stopped");
                return Delivery { failure, problem, ..Delivery::new(TaskOutcome::Revoked) };
            }
            (ServiceFault::InvalidToken, _) => {
                warn!(%error, "{action} was refused: Step Functions doesn't know the task's token");
                let problem = problem.or(Some(ReportError::UnknownToken(undelivered(action, &error))));
                return Delivery { failure, problem, ..Delivery::new(TaskOutcome::Revoked) };
            }
            // Earlier attempts carried the same output, so none of them can have landed.
            (ServiceFault::Rejected, Report::Success { .. }) => {
                let cause = format!("Step Functions rejected the output: {error}");
                Report::from(&*failure.insert(Failure::new(names::INVALID_OUTPUT, cause)))
            }
            (ServiceFault::Rejected, Report::Failure { .. }) => Report::BareFailure,
            (ServiceFault::KeyUnusable, Report::Success { .. } | Report::Failure { .. }) if !may_have_landed => {
                let lost = undelivered(action, &error);
                warn!("the worker fails the task without an error name or a cause, because {lost}");
                problem = Some(ReportError::ThisTask(lost));
                Report::BareFailure
            }
            (fault, _) => {
                let reach = if matches!(fault, ServiceFault::KeyUnusable | ServiceFault::Rejected) {
                    ReportError::ThisTask
                } else {
                    ReportError::Everyone
                };
                let lost = undelivered(action, &error);
                warn!("the task's result was not reported, because {lost}");
                return Delivery { failure, problem: Some(reach(lost)), ..Delivery::new(TaskOutcome::Unreported) };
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
