//! For the simulation: freezes one worker while the others and the clock go on, as SIGSTOP would.

use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::task::ready;

use tokio::time::{Instant, sleep_until};

tokio::task_local! {
    static FROZEN: Range<Instant>;
}

/// `work`, and what a drain inside it spawns, stands still during `frozen`.
pub(crate) async fn during<T>(frozen: Option<Range<Instant>>, work: impl Future<Output = T>) -> T {
    let Some(frozen) = frozen else { return work.await };
    let mut thaw = pin!(sleep_until(frozen.end));
    let mut work = pin!(FROZEN.scope(frozen.clone(), work));
    poll_fn(|waker| {
        if frozen.contains(&Instant::now()) {
            ready!(thaw.as_mut().poll(waker));
        }
        work.as_mut().poll(waker)
    })
    .await
}

/// `work` is frozen whenever its caller is.
pub(crate) fn with_this_process<F: Future>(work: F) -> impl Future<Output = F::Output> + use<F> {
    during(FROZEN.try_with(Clone::clone).ok(), Box::pin(work))
}
