//! Getting an activity's handler ready, before any task is claimed for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, warn};

use super::timing::MAX_TIME_UNABLE;
use super::work::Event;
use crate::handler::Starting;
use crate::model::{Error, ErrorKind, Lifetime};
use crate::task::TaskRunner;

const MAX_START_TIME: Duration = Duration::from_secs(120);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// `since` is when the first of the tries in a row began.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HandlerStart {
    NotStarted,
    Starting { since: Instant },
    AwaitingRetry { since: Instant, at: Instant },
    Ready,
}

impl HandlerStart {
    /// The work that starts the handler, if that is due and the handler needs any.
    pub(super) fn begin(
        &mut self,
        runner: &Arc<TaskRunner>,
        time_left: Duration,
        now: Instant,
    ) -> Option<impl Future<Output = Event> + use<>> {
        let since = match *self {
            Self::NotStarted => now,
            Self::AwaitingRetry { since, at } if at <= now => since,
            _ => return None,
        };
        let Some(starting) = runner.handler.start(&runner.scope) else {
            *self = Self::Ready;
            return None;
        };
        *self = Self::Starting { since };
        Some(start(runner.clone(), starting, time_left.min(MAX_START_TIME)))
    }

    /// The handler could not start, or can take no more tasks. The error comes back if another try is of no use.
    pub(super) fn failed(
        &mut self,
        error: Error,
        activity: &str,
        lifetime: Lifetime,
        now: Instant,
    ) -> Result<(), Error> {
        let since = self.trying_since().unwrap_or(now);
        // An invocation leaves further tries to the next tick, and its failure raises the alarm.
        let has_tried_enough = lifetime != Lifetime::LongRunning && (*self == Self::Ready || self.is_overdue(now));
        if !error.may_pass() || has_tried_enough {
            return Err(error);
        }
        warn!(activity, "the worker will start the handler again in 5 s: {error}");
        *self = Self::AwaitingRetry { since, at: now + RETRY_INTERVAL };
        Ok(())
    }

    /// Whether it has taken so long that another worker should have the lease meanwhile.
    pub(super) fn is_overdue(self, now: Instant) -> bool {
        self.trying_since().is_some_and(|since| now - since >= MAX_TIME_UNABLE)
    }

    /// When to look again.
    pub(super) fn next_change(self, now: Instant) -> Option<Instant> {
        let retry = if let Self::AwaitingRetry { at, .. } = self { Some(at) } else { None };
        let overdue = self.trying_since().map(|since| since + MAX_TIME_UNABLE);
        [retry, overdue].into_iter().flatten().filter(|at| *at > now).min()
    }

    fn trying_since(self) -> Option<Instant> {
        match self {
            Self::Starting { since } | Self::AwaitingRetry { since, .. } => Some(since),
            Self::NotStarted | Self::Ready => None,
        }
    }
}

async fn start(runner: Arc<TaskRunner>, starting: Starting, timeout: Duration) -> Event {
    let unavailable = |why: String| {
        let message = format!("the handler of {} {why}", runner.scope.spec.name);
        Error::new(ErrorKind::HandlerUnavailable, message)
    };
    let starting = AbortOnDropHandle::new(runner.handler_runtime.spawn(starting.in_current_span()));
    // No task depends on the start yet, so it is safe to drop.
    Event::HandlerStarted(tokio::select! {
        biased;
        started = starting => started.unwrap_or_else(|error| Err(unavailable(format!("could not start: {error}")))),
        () = runner.scope.deadlines.stop.signalled() => Ok(()),
        () = tokio::time::sleep(timeout) => {
            let why = format!("was not ready after {} s. Give the function more memory or time", timeout.as_secs());
            Err(unavailable(why).passing())
        }
    })
}
