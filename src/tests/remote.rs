//! A vendor on the simulated network, and a record of its calls.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::network::OnDrop;
use super::rig::secs;
use crate::handler::Failure;
use crate::model::before;
use crate::stand_in::vendor::{Limit, Vendor};
use crate::worker::Builder;

pub(super) const NO_LIMIT: Limit = Limit::Concurrency { calls: usize::MAX };

/// For a call that it rejects with `Signal::Unknown`, and for one that times out in its queue.
pub(super) const UNKNOWN_ERRORS: [&str; 2] = ["GatewayError", "ReadTimeout"];

/// How the handler passes a 429 on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Signal {
    /// With the time until the vendor would take the call, or with this many seconds if that is longer.
    RetryAfter(u32),
    /// As an error that `WORKER_THROTTLE_ERRORS` lists, which gives no wait.
    ErrorName,
    /// As an error that the worker doesn't take for a throttle, such as a 503.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Habits {
    pub(super) limit: Limit,
    pub(super) signal: Signal,
    /// An accepted call takes this long, give or take a quarter.
    pub(super) call_time: Duration,
    /// The share of calls that it rejects whatever their rate. They don't count against its limit.
    pub(super) random_share: f64,
    /// The share of calls that it takes and never answers.
    pub(super) hanging_share: f64,
    /// The most calls at once, beside its limit.
    pub(super) cap: Option<usize>,
    /// It works on this many calls, and the rest wait in a queue until their callers give up.
    pub(super) threads: Option<usize>,
    /// Another client makes this many calls a second against the same limit.
    pub(super) second_client: f64,
    pub(super) outages: Option<Outages>,
}

/// It turns every call away for the last part of each period.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outages {
    pub(super) length: Duration,
    pub(super) period: Duration,
}

pub(super) struct Remote {
    habits: Habits,
    began: Instant,
    pub(super) vendor: Mutex<Vendor>,
    pub(super) calls: Mutex<Vec<Call>>,
    random: Mutex<fastrand::Rng>,
    second_clients_next_call: Mutex<Instant>,
    /// When each thread will have done all that is queued for it.
    threads: Mutex<Vec<Instant>>,
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) at: Instant,
    pub(super) is_accepted: bool,
    /// It was rejected at random, or left hanging.
    pub(super) was_unlucky: bool,
    /// The number of an input that is always throttled.
    pub(super) too_large: Option<u64>,
}

impl Habits {
    pub(super) fn new(limit: Limit, signal: Signal) -> Self {
        Self {
            limit,
            signal,
            call_time: secs(1),
            random_share: 0.0,
            hanging_share: 0.0,
            cap: None,
            threads: None,
            second_client: 0.0,
            outages: None,
        }
    }

    /// How long a caller waits for a vendor whose queue gets slow.
    fn callers_timeout(self) -> Duration {
        self.call_time * 2 + secs(1)
    }

    /// With its travel, unless it hangs.
    pub(super) fn longest_call(self) -> Duration {
        secs(0.03) + if self.threads.is_some() { self.callers_timeout() } else { self.call_time.mul_f64(1.25) }
    }

    /// The calls a second that it can take in the long run, from a client with this many slots.
    pub(super) fn capacity(self, slots: usize) -> f64 {
        let uptime = 1.0 - self.outages.map_or(0.0, |it| it.length.div_duration_f64(it.period));
        let (rate, own_cap) = match self.limit {
            Limit::TokenBucket { per_second } => ((per_second - self.second_client) * uptime, None),
            Limit::FixedWindow { calls, window } | Limit::SlidingWindow { calls, window, .. } => {
                // A window that outlasts an outage can still be filled.
                let uptime = if self.outages.is_some_and(|it| it.length < window) { 1.0 } else { uptime };
                ((calls as f64 / window.as_secs_f64() - self.second_client) * uptime, None)
            }
            Limit::Concurrency { calls } => (f64::INFINITY, Some(calls)),
        };
        let at_once = [own_cap, self.cap, self.threads].into_iter().flatten().fold(slots, usize::min);
        rate.min(at_once as f64 * uptime / self.call_time.as_secs_f64())
    }
}

impl Remote {
    pub(super) fn new(habits: Habits, seed: u64) -> Arc<Self> {
        let now = Instant::now();
        Arc::new(Self {
            habits,
            began: now,
            vendor: Mutex::new(Vendor::new(habits.limit, now)),
            calls: Mutex::default(),
            random: Mutex::new(fastrand::Rng::with_seed(seed)),
            second_clients_next_call: Mutex::new(now),
            threads: Mutex::new(vec![now; habits.threads.unwrap_or(0)]),
        })
    }

    /// It arrives after 10 to 30 ms.
    pub(super) async fn call(self: Arc<Self>, too_large: Option<u64>) -> Result<(), Failure> {
        let [travel, work, luck] = [(); 3].map(|()| self.random.lock().unwrap().f64());
        sleep(secs(0.01 + 0.02 * travel)).await;
        let (now, habits) = (Instant::now(), self.habits);
        let (is_rejected, hangs) = (luck < habits.random_share, 1.0 - luck < habits.hanging_share);
        let admitted = if too_large.is_some() || is_rejected { Err(Duration::ZERO) } else { self.admit(now) };
        let answered_after = admitted.map(|()| self.time_to_answer(habits.call_time.mul_f64(0.75 + 0.5 * work), now));
        let is_accepted = matches!(answered_after, Ok(Some(_))) && !hangs;
        self.calls.lock().unwrap().push(Call { at: now, is_accepted, was_unlucky: is_rejected || hangs, too_large });
        let answered_after = answered_after.map_err(|wait| habits.signal.failure(wait))?;
        let _end = OnDrop(|| self.vendor.lock().unwrap().end_call());
        if hangs {
            return std::future::pending().await;
        }
        sleep(answered_after.unwrap_or(habits.callers_timeout())).await;
        answered_after.map(drop).ok_or_else(|| Failure::thrown(UNKNOWN_ERRORS[1], "", "the vendor was too slow"))
    }

    /// The error is the wait that it would ask for.
    fn admit(&self, now: Instant) -> Result<(), Duration> {
        let mut vendor = self.vendor.lock().unwrap();
        self.let_second_client_call(&mut vendor, now);
        let is_down = |outages: Outages| {
            (now - self.began).as_millis() % outages.period.as_millis() >= (outages.period - outages.length).as_millis()
        };
        if self.habits.outages.is_some_and(is_down) || self.habits.cap.is_some_and(|cap| vendor.open >= cap) {
            return Err(Duration::ZERO);
        }
        vendor.begin_call(now)
    }

    /// Makes the calls that it has been due since our last. Those from before the longest window change nothing.
    fn let_second_client_call(&self, vendor: &mut Vendor, now: Instant) {
        if self.habits.second_client == 0.0 {
            return;
        }
        let mut next = self.second_clients_next_call.lock().unwrap();
        // It keeps its own beat. One that counted from our call would always be just ahead of it.
        let gap = secs(1.0 / self.habits.second_client);
        let skipped = (before(now, secs(60)) - *next).div_duration_f64(gap) as u32;
        *next += gap * skipped;
        while *next <= now {
            if vendor.begin_call(*next).is_ok() {
                vendor.end_call();
            }
            *next += gap;
        }
    }

    /// Nothing, if its caller gives up first. The thread does the work all the same, unless its queue is full.
    fn time_to_answer(&self, work: Duration, now: Instant) -> Option<Duration> {
        let mut threads = self.threads.lock().unwrap();
        let Some(free_at) = threads.iter_mut().min() else { return Some(work) };
        let timeout = self.habits.callers_timeout();
        if *free_at - now < timeout * 3 {
            *free_at = now.max(*free_at) + work;
        }
        Some(*free_at - now).filter(|time| *time <= timeout)
    }

    pub(super) fn serve(self: &Arc<Self>, worker: Builder) -> Builder {
        let remote = self.clone();
        let call = move |input: Value, _| remote.clone().call(input["too_large"].as_u64());
        worker.handler(call)
    }

    /// A line for each second, with `+` for each call that was accepted and `-` for each that was not.
    pub(super) fn print_calls(&self) {
        let second = |call: &Call| (call.at - self.began).as_secs();
        for calls in self.calls.lock().unwrap().chunk_by(|one, next| second(one) == second(next)) {
            let marks = String::from_iter(calls.iter().map(|call| if call.is_accepted { '+' } else { '-' }));
            println!("{:>5} s {marks}", second(&calls[0]));
        }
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
            Self::Unknown => Failure::thrown(UNKNOWN_ERRORS[0], "", "503"),
        }
    }
}
