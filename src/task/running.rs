//! A handler at work on its own runtime.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;
use tracing::{Instrument, Span};

use super::{TaskRunner, out_of_time};
use crate::handler::{Answer, Context, Reply, interrupted};
use crate::model::Deadlines;

/// How long a handler that watches for cancellation has to clean up.
const CLEAN_UP: Duration = Duration::from_secs(2);

pub(super) struct Running {
    context: Context,
    handler: AbortOnDropHandle<Answer>,
    answered: bool,
    can_be_cancelled: bool,
}

impl Running {
    pub(super) fn start(runner: &TaskRunner, context: Context, input: String, start: Instant, span: &Span) -> Self {
        let handler = runner.handler.clone();
        let its_context = context.clone();
        let work = async move {
            if start > Instant::now() {
                sleep_until(start).await;
            }
            // A process that was frozen may have lost its lease meanwhile.
            if its_context.is_past_cutoff() {
                return out_of_time(&its_context.scope().deadlines, start);
            }
            handler.call(input, its_context).await
        };
        let handler = AbortOnDropHandle::new(
            runner.handler_runtime.spawn(work.instrument(span.clone()).with_current_subscriber()),
        );
        Self { context, handler, answered: false, can_be_cancelled: runner.handler.can_be_cancelled() }
    }

    pub(super) async fn answer(&mut self) -> Answer {
        let joined = (&mut self.handler).await;
        self.answered = true;
        let answer = joined.unwrap_or_else(|error| Err(interrupted(error)));
        if !matches!(answer, Ok(Reply::Deferred)) {
            self.context.cancel();
        }
        answer
    }

    /// Cancels the handler if it is still at work, and says whether it stopped in time.
    pub(super) async fn stop(mut self, deadlines: &Deadlines, start: Instant) -> bool {
        if self.answered {
            return true;
        }
        let watches_cancellation = self.context.cancel();
        if !self.can_be_cancelled {
            // Both branches only wait. At the end of all I/O the call is over too, by its own timeout.
            tokio::select! {
                biased;
                _ = &mut self.handler => {}
                () = deadlines.until_io_end(start) => {}
            }
            return true;
        }
        if watches_cancellation {
            // The other half of the time is for dropping the handler.
            let half = deadlines.io_end(start).map(|end| end.saturating_duration_since(Instant::now()) / 2);
            if timeout(half.unwrap_or(CLEAN_UP).min(CLEAN_UP), &mut self.handler).await.is_ok() {
                return true;
            }
        }
        self.handler.abort();
        // The handler is aborted already; the branches only wait.
        tokio::select! {
            biased;
            _ = &mut self.handler => true,
            () = deadlines.until_io_end(start) => false,
        }
    }
}
