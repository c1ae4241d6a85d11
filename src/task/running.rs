//! A handler at work on its own runtime.

use std::time::Duration;

use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;
use tracing::{Instrument, Span};

use super::runner::TaskRunner;
use super::tries;
use crate::admission::Refusal;
use crate::handler::{Answer, Context, Failure, Reply, interrupted};

/// How long a handler that watches for cancellation has to clean up.
const CLEAN_UP: Duration = Duration::from_secs(2);

pub(super) struct Running {
    context: Context,
    handler: AbortOnDropHandle<Answer>,
    answered: bool,
    can_be_cancelled: bool,
}

impl Running {
    /// With a `refusal` from admission, the handler is not called.
    pub(super) fn start(
        runner: &TaskRunner,
        context: Context,
        input: String,
        refusal: Option<Refusal>,
        span: &Span,
    ) -> Self {
        let (refusal, calling) =
            (refusal.map(Failure::refused), tries::call(runner.handler.clone(), input, context.clone()));
        let work = async move { if let Some(refusal) = refusal { Err(refusal) } else { calling.await } };
        let handler = runner.handler_runtime.spawn(work.instrument(span.clone()).with_current_subscriber());
        Self {
            context,
            handler: AbortOnDropHandle::new(handler),
            answered: false,
            can_be_cancelled: runner.handler.can_be_cancelled(),
        }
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

    /// Cancels the handler if it is still at work, and says whether it and its blocking work stopped in time.
    pub(super) async fn stop(mut self) -> bool {
        if !self.stop_handler().await {
            return false;
        }
        // Both only wait.
        tokio::select! {
            biased;
            () = self.context.until_blocking_work_has_ended() => true,
            () = self.context.scope().deadlines.until_io_end(self.context.received()) => false,
        }
    }

    async fn stop_handler(&mut self) -> bool {
        if self.answered {
            return true;
        }
        let deadlines = &self.context.scope().deadlines;
        let received = self.context.received();
        let watches_cancellation = self.context.cancel();
        if !self.can_be_cancelled {
            // Both branches only wait. At the end of all I/O the call is over too, by its own timeout.
            tokio::select! {
                biased;
                _ = &mut self.handler => {}
                () = deadlines.until_io_end(received) => {}
            }
            return true;
        }
        if watches_cancellation {
            // The other half of the time is for dropping the handler.
            let half = deadlines.io_end(received).map(|end| end.saturating_duration_since(Instant::now()) / 2);
            if timeout(half.unwrap_or(CLEAN_UP).min(CLEAN_UP), &mut self.handler).await.is_ok() {
                return true;
            }
        }
        self.handler.abort();
        // The handler is aborted already; the branches only wait.
        tokio::select! {
            biased;
            _ = &mut self.handler => true,
            () = deadlines.until_io_end(received) => false,
        }
    }
}
