//! On a real clock, skips the time in which no handler runs, such as a `Retry`'s interval or a vendor's wait.
//!
//! A paused clock jumps ahead whenever the runtime waits, also for a socket. So it is paused only between calls.

use std::future::poll_fn;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::Instant;

use crate::handler::{Answer, BoxFuture, Context, Handler, Scope, Starting};

#[derive(Clone, Default)]
pub(super) struct FastForward(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    /// Those that want time skipped.
    finishers: usize,
    calls: usize,
    /// By this kit.
    is_paused: bool,
}

impl FastForward {
    /// Time is skipped until the result is dropped.
    pub(super) fn begin(&self) -> Skipping {
        let has_one_thread = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
        if !has_one_thread || cfg!(not(feature = "testing")) {
            return Skipping::Impossible;
        }
        if self.0.lock().finishers == 0 && stands_still() {
            return Skipping::ByTheTest;
        }
        self.change(|counts| counts.finishers += 1);
        Skipping::ByTheKit(self.clone())
    }

    /// The handler, with the real clock for each of its calls.
    pub(super) fn in_real_time(&self, inner: Arc<dyn Handler>) -> Arc<dyn Handler> {
        Arc::new(InRealTime { inner, fast_forward: self.clone() })
    }

    fn change(&self, change: impl FnOnce(&mut Counts)) {
        let counts = &mut *self.0.lock();
        change(counts);
        let should_pause = counts.finishers > 0 && counts.calls == 0;
        if std::mem::replace(&mut counts.is_paused, should_pause) != should_pause {
            #[cfg(feature = "testing")]
            if should_pause { tokio::time::pause() } else { tokio::time::resume() }
        }
    }
}

/// Tokio has no call that says whether its clock is paused.
fn stands_still() -> bool {
    let before = Instant::now();
    std::thread::sleep(std::time::Duration::from_micros(1));
    Instant::now() == before
}

pub(super) enum Skipping {
    Impossible,
    ByTheTest,
    ByTheKit(FastForward),
}

impl Skipping {
    pub(super) fn is_in_real_time(&self) -> bool {
        matches!(self, Self::Impossible)
    }
}

impl Drop for Skipping {
    fn drop(&mut self) {
        if let Self::ByTheKit(fast_forward) = self {
            fast_forward.change(|counts| counts.finishers -= 1);
        }
    }
}

struct InRealTime {
    inner: Arc<dyn Handler>,
    fast_forward: FastForward,
}

impl Handler for InRealTime {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let mut answering = self.inner.call(input, context.clone());
        let (fast_forward, mut call) = (self.fast_forward.clone(), None);
        Box::pin(poll_fn(move |waker| {
            let answer = answering.as_mut().poll(waker);
            // Until then it only waits for its start.
            if context.started().is_some() {
                call.get_or_insert_with(|| OpenCall::new(fast_forward.clone()));
            }
            answer
        }))
    }

    /// A runtime's process takes real time to start.
    fn start(&self, scope: &Arc<Scope>) -> Option<Starting> {
        let starting = self.inner.start(scope)?;
        let call = OpenCall::new(self.fast_forward.clone());
        Some(Box::pin(async move {
            let _call = call;
            starting.await
        }))
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.inner)
    }
}

struct OpenCall(FastForward);

impl OpenCall {
    fn new(fast_forward: FastForward) -> Self {
        fast_forward.change(|counts| counts.calls += 1);
        Self(fast_forward)
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.0.change(|counts| counts.calls -= 1);
    }
}
