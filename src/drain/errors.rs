//! What an activity's errors add up to: whether it goes on claiming, and how the invocation ends. Pure.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::time::Instant;

use super::timing::TICK;
use crate::model::{Error, ErrorKind, TaskOutcome};
use crate::task::report::{Delivery, ReportError};

/// An error that this many reports meet in a row is not that of one task.
const MAX_IN_A_ROW: u32 = 10;

pub(super) struct Errors {
    /// Why no more tasks are claimed.
    fatal: Option<Error>,
    /// A tick after the latest such error.
    next_try: Option<Instant>,
    /// The first error that fails the invocation and stops nothing.
    first_loss: Option<Error>,
    /// Kept by the worker, so that a trickle of tasks reaches the bound too.
    refused_in_a_row: Arc<AtomicU32>,
}

impl Errors {
    pub(super) fn new(refused_in_a_row: Arc<AtomicU32>) -> Self {
        Self { fatal: None, next_try: None, first_loss: None, refused_in_a_row }
    }

    pub(super) fn fatal(&self) -> Option<&Error> {
        self.fatal.as_ref()
    }

    pub(super) fn stop_claiming(&mut self, error: Error) {
        self.fatal.get_or_insert(error);
        self.next_try = None;
    }

    /// When the next tick would try again, if claiming has stopped for a reason that may pass.
    pub(super) fn next_try(&mut self, now: Instant) -> Option<Instant> {
        self.fatal.as_ref().filter(|error| error.kind() != ErrorKind::TimeoutTooShort)?;
        Some(*self.next_try.get_or_insert(now + TICK))
    }

    /// The error still fails the invocation.
    pub(super) fn try_again(&mut self) {
        self.first_loss = self.first_loss.take().or(self.fatal.take());
        self.fatal = None;
    }

    pub(super) fn fail_at_the_end(&mut self, error: Error) {
        self.first_loss.get_or_insert(error);
    }

    pub(super) fn task_ended(&mut self, delivery: Delivery) {
        match delivery.problem {
            Some(ReportError::Everyone(error)) => self.stop_claiming(error),
            Some(ReportError::ThisTask(error)) => {
                self.count_refusal(&error);
                self.fail_at_the_end(error);
            }
            Some(ReportError::UnknownToken(error)) => self.count_refusal(&error),
            None if matches!(delivery.outcome, TaskOutcome::Succeeded | TaskOutcome::Failed) => {
                self.refused_in_a_row.store(0, Ordering::Relaxed);
            }
            None => {}
        }
    }

    /// A marker is no task, so only a refusal that says something about the set-up matters.
    pub(super) fn marker_answered(&mut self, problem: Option<ReportError>) {
        match problem {
            Some(ReportError::Everyone(error)) => self.stop_claiming(error),
            Some(ReportError::ThisTask(error)) => self.fail_at_the_end(error),
            Some(ReportError::UnknownToken(_)) | None => {}
        }
    }

    fn count_refusal(&mut self, error: &Error) {
        if self.refused_in_a_row.fetch_add(1, Ordering::Relaxed) + 1 >= MAX_IN_A_ROW {
            self.stop_claiming(Error::new(error.kind(), format!("{MAX_IN_A_ROW} times in a row, {error}")));
        }
    }

    pub(super) fn into_error(self) -> Option<Error> {
        self.fatal.into_iter().chain(self.first_loss).reduce(Error::and)
    }
}
