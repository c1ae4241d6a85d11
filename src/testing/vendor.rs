//! A vendor with a limit, for a handler under test to call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::handler::Failure;
use crate::stand_in::vendor::{self, Limit};

/// A vendor that rejects the calls past its limit, and counts both kinds. Cheap to clone.
///
/// ```
/// use sfn_activity_worker::Worker;
/// use sfn_activity_worker::testing::{Outcome, TestKit, Vendor};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let vendor = Vendor::per_second(5.0);
/// let called = vendor.clone();
/// let worker = Worker::builder().requeue(true).handler(move |_: u32, _| called.call());
///
/// let kit = TestKit::new(worker)?;
/// let executions = Vec::from_iter((0..500).map(|order| kit.start(order)));
/// kit.finish_all(&executions).await?;
///
/// assert!(executions.iter().all(|execution| matches!(execution.outcome(), Outcome::Succeeded(_))));
/// assert!(executions.iter().any(|execution| execution.requeues() > 0));
/// assert!(vendor.rejected() < vendor.accepted() / 20);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Vendor {
    model: Arc<Mutex<vendor::Vendor>>,
    call_time: Duration,
}

impl Vendor {
    /// A token bucket that refills at this rate, and holds a second's worth.
    ///
    /// # Panics
    ///
    /// Unless the rate is positive.
    pub fn per_second(calls: f64) -> Self {
        Self::with_limit(token_bucket(calls))
    }

    /// A count that starts again at the end of each window, such as a minute or a day.
    ///
    /// # Panics
    ///
    /// If the window is zero.
    pub fn per_window(calls: usize, window: Duration) -> Self {
        assert!(!window.is_zero(), "a vendor's window must be longer than zero");
        Self::with_limit(Limit::FixedWindow { calls, window })
    }

    /// A cap on the calls that are open at once.
    pub fn at_once(calls: usize) -> Self {
        Self::with_limit(Limit::Concurrency { calls })
    }

    fn with_limit(limit: Limit) -> Self {
        let model = Arc::new(Mutex::new(vendor::Vendor::new(limit, Instant::now())));
        Self { model, call_time: Duration::from_millis(100) }
    }

    /// How long an accepted call takes. 100 ms by default.
    #[must_use]
    pub fn call_time(self, call_time: Duration) -> Self {
        Self { call_time, ..self }
    }

    /// Changes the limit to that of [`per_second`](Self::per_second), for all clones.
    ///
    /// # Panics
    ///
    /// Unless the rate is positive.
    pub fn change_to_per_second(&self, calls: f64) {
        self.model.lock().limit = token_bucket(calls);
    }

    /// Makes a call. One that is rejected fails at once, with the vendor's wait as a [`Failure::retry_after`].
    pub fn call(&self) -> impl Future<Output = Result<(), Failure>> + use<> {
        let Self { model, call_time } = self.clone();
        async move {
            let began = model.lock().begin_call(Instant::now());
            began.map_err(|wait| Failure::retry_after(wait, "429 Too Many Requests"))?;
            let _open = OpenCall(model);
            tokio::time::sleep(call_time).await;
            Ok(())
        }
    }

    /// The calls that it has taken.
    pub fn accepted(&self) -> u64 {
        self.model.lock().accepted
    }

    /// The calls that it has turned away.
    pub fn rejected(&self) -> u64 {
        self.model.lock().rejected
    }
}

fn token_bucket(per_second: f64) -> Limit {
    assert!(per_second > 0.0, "a vendor's rate must be positive");
    Limit::TokenBucket { per_second }
}

struct OpenCall(Arc<Mutex<vendor::Vendor>>);

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.0.lock().end_call();
    }
}

impl fmt::Debug for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Vendor").field(&self.model.lock().limit).finish()
    }
}
