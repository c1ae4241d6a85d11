//! The thread on which a drain runs.

use std::future::Future;
use std::pin::pin;

use tokio::sync::oneshot;
use tracing::dispatcher;
use tracing::subscriber::NoSubscriber;

use crate::model::{Error, Stop};

/// Runs `work` on a thread and runtime of its own, which no handler can block.
pub(crate) async fn on_io_thread<T, Fut>(work: impl FnOnce() -> Fut + Send + 'static) -> Result<T, Error>
where
    T: Send + 'static,
    Fut: Future<Output = Result<T, Error>>,
{
    let cannot_start = |error| Error::host("the worker's I/O thread could not start", error);
    let (sender, receiver) = oneshot::channel();
    // The caller's own subscriber, unless that is none and a global one may still come.
    let subscriber = dispatcher::get_default(|current| (!current.is::<NoSubscriber>()).then(|| current.clone()));
    let thread = std::thread::Builder::new().name("sfn-worker-io".to_owned()).spawn(move || {
        let _subscriber = subscriber.as_ref().map(dispatcher::set_default);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let result = runtime.map_err(cannot_start).and_then(|runtime| {
            let result = runtime.block_on(work());
            // A slow DNS look-up must not hold the result back.
            runtime.shutdown_background();
            result
        });
        // The caller may have lost interest.
        let _ = sender.send(result);
    });
    thread.map_err(cannot_start)?;
    receiver.await.map_err(|_| Error::host("the worker's I/O thread ended", "it panicked"))?
}

/// Runs `work` on the I/O thread, and tells it to stop when `shutdown` completes or the caller leaves.
pub(crate) async fn with_stop<T, Fut>(
    shutdown: impl Future<Output = ()>,
    work: impl FnOnce(Stop) -> Fut + Send + 'static,
) -> Result<T, Error>
where
    T: Send + 'static,
    Fut: Future<Output = Result<T, Error>>,
{
    struct StopOnDrop(Stop);
    impl Drop for StopOnDrop {
        fn drop(&mut self) {
            self.0.signal();
        }
    }

    let stop = Stop::default();
    let guard = StopOnDrop(stop.clone());
    let mut working = pin!(on_io_thread(move || work(stop)));
    // The work is only borrowed, and `shutdown` only waits.
    tokio::select! {
        biased;
        result = &mut working => return result,
        () = shutdown => drop(guard),
    }
    working.await
}
