//! A vendor with a limit, for a handler under test to call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::handler::Failure;
use crate::stand_in::vendor::{self, Limit};

/// A fake API with a rate limit, for a handler under test to call.
///
/// It rejects the calls that exceed its limit, and counts how many it has accepted and rejected. Clones are cheap, and
/// share the limit and the counts.
///
/// ```
/// use sfn_activity_worker::Worker;
/// use sfn_activity_worker::testing::{Outcome, TestKit, Vendor};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let api = Vendor::per_second(5.0);
/// let client = api.clone();
/// // The worker is given no limit, so it has to learn the rate from the throttles.
/// let worker = Worker::builder().requeue(true).handler(move |_: u32, _| client.call());
///
/// let kit = TestKit::new(worker)?;
/// let executions = Vec::from_iter((0..500).map(|order| kit.start(order)));
/// kit.finish_all(&executions).await?;
///
/// assert!(executions.iter().all(|execution| matches!(execution.outcome(), Outcome::Succeeded(_))));
/// assert!(executions.iter().any(|execution| execution.requeues() > 0));
/// assert!(api.rejected() < api.accepted() / 20);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Vendor {
    model: Arc<Mutex<vendor::Vendor>>,
    call_time: Duration,
}

impl Vendor {
    /// Creates an API that accepts this many calls a second. It uses a token bucket that holds one second's worth of
    /// calls.
    ///
    /// # Panics
    ///
    /// If the rate is not positive.
    pub fn per_second(calls: f64) -> Self {
        Self::with_limit(token_bucket(calls))
    }

    /// Creates an API that accepts this many calls in each fixed window of time, such as a minute or a day.
    ///
    /// # Panics
    ///
    /// If the window is zero.
    pub fn per_window(calls: usize, window: Duration) -> Self {
        assert!(!window.is_zero(), "the window of a `Vendor` must be longer than zero");
        Self::with_limit(Limit::FixedWindow { calls, window })
    }

    /// Creates an API that allows this many calls to be in progress at once.
    pub fn at_once(calls: usize) -> Self {
        Self::with_limit(Limit::Concurrency { calls })
    }

    fn with_limit(limit: Limit) -> Self {
        let model = Arc::new(Mutex::new(vendor::Vendor::new(limit, Instant::now())));
        Self { model, call_time: Duration::from_millis(100) }
    }

    /// Sets how long an accepted call takes. The default is 100 ms.
    #[must_use]
    pub fn call_time(self, call_time: Duration) -> Self {
        Self { call_time, ..self }
    }

    /// Changes the limit to this many calls a second, as in [`per_second`](Self::per_second). The change applies to all
    /// clones.
    ///
    /// # Panics
    ///
    /// If the rate is not positive.
    pub fn change_to_per_second(&self, calls: f64) {
        self.model.lock().limit = token_bucket(calls);
    }

    /// Calls the API. A rejected call fails at once with a [`Failure::retry_after`] that says how long to wait.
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

    /// Returns how many calls the API has accepted.
    pub fn accepted(&self) -> u64 {
        self.model.lock().accepted
    }

    /// Returns how many calls the API has rejected.
    pub fn rejected(&self) -> u64 {
        self.model.lock().rejected
    }
}

fn token_bucket(per_second: f64) -> Limit {
    assert!(per_second > 0.0, "the rate of a `Vendor` must be positive");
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
