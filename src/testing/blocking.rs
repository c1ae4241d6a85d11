//! Notices a handler that blocks its thread past its deadline.
//!
//! In a test the worker shares that thread, so it would only find the handler's answer afterwards
//! and take it. In production the task would have failed by then.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, names};

/// Less than this in one go is ordinary work, on however slow a machine.
const SHORTEST_BLOCK: Duration = Duration::from_millis(100);

pub(super) struct Watched {
    pub(super) inner: Arc<dyn Handler>,
    pub(super) has_blocked: Arc<AtomicBool>,
}

impl Handler for Watched {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let (inner, has_blocked, its_context) = (self.inner.clone(), self.has_blocked.clone(), context.clone());
        let mut answering = Box::pin(async move { inner.call(input, its_context).await });
        Box::pin(poll_fn(move |waker| {
            // Real time, since a paused clock stands still for a handler that blocks.
            let (time_left, began) = (context.time_left(), std::time::Instant::now());
            let answer = answering.as_mut().poll(waker);
            if time_left.is_none_or(|left| began.elapsed() <= left.max(SHORTEST_BLOCK)) {
                return answer;
            }
            has_blocked.store(true, Ordering::Relaxed);
            Err(Failure::new(names::DEADLINE_EXCEEDED, "the handler blocked its thread past its deadline")).into()
        }))
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.inner)
    }
}
