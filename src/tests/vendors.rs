//! The pace that the worker finds against each kind of vendor, with no limit set.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, SAMPLE};
use super::rig::secs;
use crate::handler::Failure;
use crate::stand_in::vendor::{Limit, Vendor};
use crate::worker::Builder;

const DAY: Duration = Duration::from_secs(86_400);

/// How the handler passes a 429 on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Signal {
    RetryAfter,
    /// As an error that `WORKER_THROTTLE_ERRORS` lists, which gives no wait.
    ErrorName,
}

/// A vendor on the simulated network, and a record of its calls.
pub(super) struct Remote {
    pub(super) vendor: Mutex<Vendor>,
    /// When each call came, and whether it was accepted.
    pub(super) calls: Mutex<Vec<(Instant, bool)>>,
    random: Mutex<fastrand::Rng>,
    signal: Signal,
    call_time: Duration,
}

impl Remote {
    pub(super) fn new(limit: Limit, signal: Signal, call_time: Duration) -> Arc<Self> {
        let vendor = Mutex::new(Vendor::new(limit, Instant::now()));
        Arc::new(Self {
            vendor,
            calls: Mutex::default(),
            random: Mutex::new(fastrand::Rng::with_seed(1)),
            signal,
            call_time,
        })
    }

    /// It arrives after 10 to 30 ms, and an accepted call takes its time give or take a quarter.
    pub(super) async fn call(self: Arc<Self>) -> Result<(), Failure> {
        let [travel, work] = [(); 2].map(|()| self.random.lock().unwrap().f64());
        sleep(secs(0.01 + 0.02 * travel)).await;
        let began = self.vendor.lock().unwrap().begin_call(Instant::now());
        self.calls.lock().unwrap().push((Instant::now(), began.is_ok()));
        match (began, self.signal) {
            (Ok(()), _) => {}
            (Err(wait), Signal::RetryAfter) => return Err(Failure::retry_after(wait, "429")),
            (Err(_), Signal::ErrorName) => return Err(Failure::thrown("RateLimitError", "", "429")),
        }
        let _end = super::network::OnDrop(|| self.vendor.lock().unwrap().end_call());
        sleep(self.call_time.mul_f64(0.75 + 0.5 * work)).await;
        Ok(())
    }

    pub(super) fn serve(self: &Arc<Self>, worker: Builder) -> Builder {
        let remote = self.clone();
        worker.throttle_errors("RateLimitError").handler(move |_: Value, _| remote.clone().call())
    }
}

/// What happened from the end of the first minute until all but the last ten executions had succeeded.
struct Measured {
    rejected_share: f64,
    accepted: f64,
    from: Duration,
    to: Duration,
}

async fn measure(backlog: &Backlog, remote: &Arc<Remote>) -> Measured {
    backlog.drain(&remote.serve(backlog.worker()), secs(7_200)).await;
    assert_eq!(backlog.not_succeeded(), 0);
    let calls = Vec::from_iter(remote.calls.lock().unwrap().iter().map(|(at, ok)| (*at - backlog.rig.began, *ok)));
    // The last few wait for their `Retry`, and not for the vendor.
    let to = calls.iter().rev().filter(|(_, is_accepted)| *is_accepted).nth(10).unwrap().0;
    let from = secs(60);
    let calls = Vec::from_iter(calls.into_iter().filter(|(at, _)| (from..to).contains(at)));
    let accepted = calls.iter().filter(|(_, is_accepted)| *is_accepted).count() as f64;
    Measured { rejected_share: 1.0 - accepted / calls.len() as f64, accepted, from, to }
}

/// The vendors' calls a second. Ten minutes at 50 take long to simulate, so `SIMULATION_RATES=1,5,50` asks for that.
fn rates() -> Vec<usize> {
    let text = std::env::var("SIMULATION_RATES").unwrap_or("1,5".to_owned());
    text.split(',').map(|rate| rate.trim().parse().expect("SIMULATION_RATES should be like 1,5,50")).collect()
}

fn backlog_for(rate: usize) -> Backlog {
    Backlog::of((rate * 600).max(1_000))
}

/// Prints a row for each rate and signal, and requires this share of the vendor's pace.
async fn assert_pace(name: &str, least_used: f64, limit: impl Fn(usize) -> Limit) {
    let mut misses = Vec::new();
    for rate in rates() {
        for signal in [Signal::RetryAfter, Signal::ErrorName] {
            let backlog = backlog_for(rate);
            let remote = Remote::new(limit(rate), signal, secs(1));
            let Measured { rejected_share, accepted, from, to } = measure(&backlog, &remote).await;
            let used = accepted / (to - from).as_secs_f64() / rate as f64;
            let row = row(name, rate, signal, used, rejected_share);
            misses.extend((used < least_used || rejected_share > 0.05).then_some(row));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

fn row(name: &str, rate: usize, signal: Signal, used: f64, rejected: f64) -> String {
    let row =
        format!("{name}, {rate} a second, {signal:?}: {:.1}% used, {:.1}% rejected", used * 100.0, rejected * 100.0);
    println!("{row}");
    row
}

#[tokio::test(start_paused = true)]
async fn a_token_bucket() {
    assert_pace("token bucket", 0.9, |rate| Limit::TokenBucket { per_second: rate as f64 }).await;
}

#[tokio::test(start_paused = true)]
async fn a_fixed_window_of_a_second() {
    assert_pace("fixed second", 0.9, |calls| Limit::FixedWindow { calls, window: secs(1) }).await;
}

#[tokio::test(start_paused = true)]
async fn a_fixed_window_of_a_minute() {
    assert_pace("fixed minute", 0.9, |rate| Limit::FixedWindow { calls: rate * 60, window: secs(60) }).await;
}

#[tokio::test(start_paused = true)]
async fn a_sliding_window() {
    assert_pace("sliding second", 0.9, |calls| Limit::SlidingWindow { calls, window: secs(1), counts_rejected: false })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_sliding_window_that_counts_rejected_calls() {
    assert_pace("counts rejected", 0.9, |calls| Limit::SlidingWindow { calls, window: secs(1), counts_rejected: true })
        .await;
}

/// A call takes a second, so its pace is its concurrency.
#[tokio::test(start_paused = true)]
async fn a_cap_on_concurrency() {
    assert_pace("concurrency", 0.7, |calls| Limit::Concurrency { calls }).await;
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_halves_for_three_minutes() {
    let mut misses = Vec::new();
    for rate in rates() {
        for signal in [Signal::RetryAfter, Signal::ErrorName] {
            let backlog = backlog_for(rate);
            let limit = |share: f64| Limit::TokenBucket { per_second: rate as f64 * share };
            let remote = Remote::new(limit(1.0), signal, secs(1));
            let step = async {
                for share in [0.5, 1.0] {
                    sleep(secs(180)).await;
                    remote.vendor.lock().unwrap().limit = limit(share);
                }
            };
            let (Measured { rejected_share, accepted, from, to }, ()) = tokio::join!(measure(&backlog, &remote), step);
            let used = accepted / ((to - from).as_secs_f64() - 90.0) / rate as f64;
            let row = row("step", rate, signal, used, rejected_share);
            misses.extend((used < 0.85 || rejected_share > 0.05).then_some(row));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[tokio::test(start_paused = true)]
async fn under_a_daily_quota_two_days_backlog_succeeds_and_work_goes_on_within_6_minutes_of_each_reset() {
    for signal in [Signal::RetryAfter, Signal::ErrorName] {
        // The third day's start shows the second reset.
        let backlog = Backlog::on(SAMPLE, vec![json!({}); 2_050]);
        let remote = Remote::new(Limit::FixedWindow { calls: 1_000, window: DAY }, signal, secs(1));
        backlog.drain(&remote.serve(backlog.worker()), DAY * 3).await;
        assert_eq!(backlog.not_succeeded(), 0);
        let calls = remote.calls.lock().unwrap();
        for reset in [1, 2].map(|days| backlog.rig.began + DAY * days) {
            let (first, _) = calls.iter().find(|(at, is_accepted)| *is_accepted && *at >= reset).unwrap();
            println!("daily quota, {signal:?}: on after {:?}, requeues {:?}", *first - reset, backlog.requeues());
            assert!(*first - reset <= secs(360));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_requeue_the_pace_alone_saves_every_execution_of_the_sample_machine() {
    for signal in [Signal::RetryAfter, Signal::ErrorName] {
        for slots in [3, 64] {
            let backlog = Backlog::on(SAMPLE, vec![json!({}); 1_000]);
            let remote = Remote::new(Limit::TokenBucket { per_second: 5.0 }, signal, secs(0.05));
            backlog.drain(&remote.serve(backlog.worker().requeue(false).concurrency(slots)), secs(3_600)).await;
            assert_eq!((backlog.not_succeeded(), backlog.requeues().1), (0, 0), "{signal:?}, {slots} slots");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_pace_stays_below_the_rate_and_is_kept_in_the_table_and_the_metrics() {
    let backlog = Backlog::of(2_000);
    let remote = Remote::new(Limit::TokenBucket { per_second: 2.0 }, Signal::RetryAfter, secs(0.1));
    let lift = async {
        sleep(secs(100)).await;
        remote.vendor.lock().unwrap().limit = Limit::TokenBucket { per_second: 100.0 };
    };
    let worker = remote.serve(backlog.worker().tasks_per_second(5.0));
    tokio::join!(backlog.drain(&worker, secs(3_600)), lift);
    let calls = remote.calls.lock().unwrap();
    assert!(calls.windows(51).all(|run| run[50].0 - run[0].0 >= secs(9.9)));
    let rig = &backlog.rig;
    assert_eq!(
        rig.stack.stand_in.with(|model, _| model.table.get(rig.stack.activity.as_str()))["pace"]["per_second"],
        5.0
    );

    let metrics = rig.metrics.lock().unwrap();
    let lines = Vec::from_iter(metrics.iter().map(|(_, line)| serde_json::from_str::<Value>(line).unwrap()));
    let sum = |name: &str| lines.iter().filter_map(|line| line[name].as_u64()).sum::<u64>() as usize;
    assert!(lines.iter().any(|line| line["VendorPace"].as_f64().is_some_and(|pace| pace < 2.5)));
    assert_eq!([sum("Requeued"), sum("Failed"), sum("Paused")], [backlog.requeues().1, 0, 0]);
    assert!(sum("Requeued") > 0);
}
