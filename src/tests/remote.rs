//! A vendor on the simulated network, and a record of its calls.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::network::OnDrop;
use super::rig::secs;
use crate::handler::Failure;
use crate::stand_in::vendor::{Limit, Vendor};
use crate::worker::Builder;

pub(super) const NO_LIMIT: Limit = Limit::Concurrency { calls: usize::MAX };

/// How the handler passes a 429 on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Signal {
    /// With the time until the vendor would take the call, or with this many seconds if that is longer.
    RetryAfter(u32),
    /// As an error that `WORKER_THROTTLE_ERRORS` lists, which gives no wait.
    ErrorName,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Habits {
    pub(super) limit: Limit,
    pub(super) signal: Signal,
    /// An accepted call takes this long, give or take a quarter.
    pub(super) call_time: Duration,
    /// The share of calls that it rejects whatever their rate. They don't count against its limit.
    pub(super) random_share: f64,
}

pub(super) struct Remote {
    habits: Habits,
    pub(super) vendor: Mutex<Vendor>,
    pub(super) calls: Mutex<Vec<Call>>,
    random: Mutex<fastrand::Rng>,
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) at: Instant,
    pub(super) is_accepted: bool,
    /// The number of an input that is always throttled.
    pub(super) too_large: Option<u64>,
}

impl Habits {
    pub(super) fn new(limit: Limit, signal: Signal) -> Self {
        Self { limit, signal, call_time: secs(1), random_share: 0.0 }
    }
}

impl Remote {
    pub(super) fn new(habits: Habits, seed: u64) -> Arc<Self> {
        let (vendor, random) = (Vendor::new(habits.limit, Instant::now()), fastrand::Rng::with_seed(seed));
        Arc::new(Self { habits, vendor: Mutex::new(vendor), calls: Mutex::default(), random: Mutex::new(random) })
    }

    /// It arrives after 10 to 30 ms.
    pub(super) async fn call(self: Arc<Self>, too_large: Option<u64>) -> Result<(), Failure> {
        let [travel, work, luck] = [(); 3].map(|()| self.random.lock().unwrap().f64());
        sleep(secs(0.01 + 0.02 * travel)).await;
        let began = match too_large.is_some() || luck < self.habits.random_share {
            true => Err(Duration::ZERO),
            false => self.vendor.lock().unwrap().begin_call(Instant::now()),
        };
        self.calls.lock().unwrap().push(Call { at: Instant::now(), is_accepted: began.is_ok(), too_large });
        began.map_err(|wait| self.habits.signal.failure(wait))?;
        let _end = OnDrop(|| self.vendor.lock().unwrap().end_call());
        sleep(self.habits.call_time.mul_f64(0.75 + 0.5 * work)).await;
        Ok(())
    }

    pub(super) fn serve(self: &Arc<Self>, worker: Builder) -> Builder {
        let remote = self.clone();
        let call = move |input: Value, _| remote.clone().call(input["too_large"].as_u64());
        worker.handler(call)
    }

    /// The calls from then on.
    pub(super) fn since(&self, from: Instant) -> Vec<Call> {
        self.calls.lock().unwrap().iter().filter(|call| call.at >= from).copied().collect()
    }
}

impl Signal {
    pub(super) fn failure(self, wait: Duration) -> Failure {
        match self {
            Self::RetryAfter(seconds) => Failure::retry_after(wait.max(secs(seconds)), "429"),
            Self::ErrorName => Failure::thrown("RateLimitError", "", "429"),
        }
    }
}
