//! For the simulation: stops one worker while the others and the clock go on, as SIGSTOP or a CPU quota would.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::ready;

use tokio::time::{Instant, sleep_until};

/// Says when a process goes on, if it stands still at the given moment.
pub(crate) type Standstills = Arc<dyn Fn(Instant) -> Option<Instant> + Send + Sync>;

tokio::task_local! {
    static STANDSTILLS: Standstills;
}

/// `work`, and what a drain inside it spawns, does nothing during a standstill.
pub(crate) async fn during<T>(standstills: Option<Standstills>, work: impl Future<Output = T>) -> T {
    let Some(standstills) = standstills else { return work.await };
    let mut thaw = pin!(sleep_until(Instant::now()));
    let mut work = pin!(STANDSTILLS.scope(standstills.clone(), work));
    poll_fn(|waker| {
        while let Some(end) = standstills(Instant::now()) {
            thaw.as_mut().reset(end);
            ready!(thaw.as_mut().poll(waker));
        }
        work.as_mut().poll(waker)
    })
    .await
}

/// `work` stands still whenever its caller does.
pub(crate) fn with_this_process<F: Future>(work: F) -> impl Future<Output = F::Output> + use<F> {
    during(STANDSTILLS.try_with(Clone::clone).ok(), Box::pin(work))
}
