//! The drain's background work, and the calls that make it up.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::budget::POLL_TIMEOUT;
use crate::handler::Starting;
use crate::lease::{Item, Request};
use crate::model::{Error, ErrorKind};
use crate::service::{ServiceError, Task, within};
use crate::task::report::ReportError;
use crate::task::{Ended, TaskRunner};

/// What a piece of work comes back with.
pub(super) enum Event {
    HandlerStarted(Result<Option<Duration>, Error>),
    Polled {
        began: Instant,
        reply: Result<Option<Task>, ServiceError>,
    },
    HungUp {
        began: Instant,
    },
    TaskEnded {
        ended: Box<Ended>,
        is_probe: bool,
    },
    TableReplied(Box<(Request, Result<Option<Item>, ServiceError>)>),
    ReleaseStarted(Result<(), ServiceError>),
    MarkerAnswered(Option<ReportError>),
    /// A task that is still running has met a fault that would hit every task.
    Fault(Error),
}

/// Each piece is tagged with its activity's index.
#[derive(Default)]
pub(super) struct Work(JoinSet<(usize, Event)>);

impl Work {
    pub(super) fn spawn(&mut self, activity: usize, work: impl Future<Output = Event> + Send + 'static) {
        self.0.spawn(async move { (activity, work.await) }.in_current_span());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) async fn next(&mut self) -> Option<(usize, Event)> {
        // Handlers run elsewhere, so a panic is a bug in the worker and its counts are void.
        Some(self.0.join_next().await?.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())))
    }
}

/// Only `hang-up` mode has a signal: in the other modes nothing can end a poll early.
pub(super) async fn poll(
    runner: Arc<TaskRunner>,
    worker: Arc<str>,
    hang_up: Option<CancellationToken>,
    began: Instant,
) -> Event {
    let hung_up = async {
        match &hang_up {
            Some(signal) => signal.cancelled().await,
            None => pending().await,
        }
    };
    // Dropping the poll is not safe. It is what `hang-up` mode opts into.
    tokio::select! {
        biased;
        reply = within(POLL_TIMEOUT, runner.service.poll(&runner.scope.spec.arn, &worker)) => Event::Polled { began, reply },
        () = hung_up => Event::HungUp { began },
    }
}

pub(super) async fn start_handler(runner: Arc<TaskRunner>, starting: Starting, timeout: Duration) -> Event {
    let unavailable = |why: String| {
        let message = format!("the handler of {} {why}", runner.scope.spec.name);
        Err(Error::new(ErrorKind::HandlerUnavailable, message))
    };
    let starting = AbortOnDropHandle::new(runner.handler_runtime.spawn(starting.in_current_span()));
    // No task depends on the start yet, so it is safe to drop.
    Event::HandlerStarted(tokio::select! {
        biased;
        started = starting => started.unwrap_or_else(|error| unavailable(format!("could not start: {error}"))),
        () = runner.scope.deadlines.stop.signalled() => Ok(None),
        () = tokio::time::sleep(timeout) => {
            unavailable(format!("was not ready after {} s. Give the function more memory or time", timeout.as_secs()))
        }
    })
}
