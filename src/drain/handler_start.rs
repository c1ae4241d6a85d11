//! Getting an activity's handler ready, before any task is claimed for it.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::work::Event;
use crate::admission::Readiness;
use crate::handler::Starting;
use crate::model::{Error, ErrorKind};
use crate::task::TaskRunner;

const MAX_START_TIME: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum HandlerStart {
    NotStarted,
    Starting,
    Ready,
}

impl HandlerStart {
    pub(super) fn readiness(self) -> Readiness {
        if self == Self::Ready { Readiness::Ready } else { Readiness::NotReady }
    }

    /// The work that starts the handler, if that is due and the handler needs any.
    pub(super) fn begin(
        &mut self,
        runner: &Arc<TaskRunner>,
        time_left: Duration,
    ) -> Option<impl Future<Output = Event> + use<>> {
        if *self != Self::NotStarted {
            return None;
        }
        let Some(starting) = runner.handler.start(&runner.scope) else {
            *self = Self::Ready;
            return None;
        };
        *self = Self::Starting;
        Some(start(runner.clone(), starting, time_left.min(MAX_START_TIME)))
    }
}

async fn start(runner: Arc<TaskRunner>, starting: Starting, timeout: Duration) -> Event {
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
