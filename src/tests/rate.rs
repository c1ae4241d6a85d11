//! The rate limit.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::network::Op;
use super::rig::{Rig, assert_about, assert_mentions, secs};
use crate::config::PollMode;
use crate::handler::Context;
use crate::model::Stopped;
use crate::worker::Builder;

/// When each handler started, and the time that it had.
type Starts = Arc<Mutex<Vec<(Instant, Duration)>>>;

fn paced(rig: &Rig, rate: f64) -> (Builder, Starts) {
    let starts = Starts::default();
    let record = starts.clone();
    let worker = rig.worker().tasks_per_second(rate).handler(move |_: serde_json::Value, context: Context| {
        record.lock().unwrap().push((Instant::now(), context.time_left().unwrap()));
        async { Ok(()) }
    });
    (worker, starts)
}

fn gaps(starts: &Starts) -> Vec<Duration> {
    starts.lock().unwrap().windows(2).map(|pair| pair[1].0 - pair[0].0).collect()
}

#[tokio::test(start_paused = true)]
async fn a_quiet_spell_earns_no_burst() {
    let rig = Rig::new();
    let (worker, starts) = paced(&rig, 10.0);
    let burst = async {
        sleep(secs(20)).await;
        rig.start_many(100, &json!({}));
    };
    let (summary, ()) = tokio::join!(rig.invoke(worker.min_pollers(50).poll_time(secs(30))), burst);
    assert_eq!(summary.unwrap().succeeded, 100);
    assert_eq!(gaps(&starts), [secs(0.1); 99]);
}

#[tokio::test(start_paused = true)]
async fn open_polls_and_waiting_tasks_are_at_most_a_seconds_worth() {
    let rig = Rig::new();
    rig.start_many(50, &json!({}));
    let (worker, starts) = paced(&rig, 5.0);
    rig.invoke(worker.min_pollers(50)).await.unwrap();
    let starts = starts.lock().unwrap();
    for (poll, opened) in rig.network.calls(Op::Poll).iter().zip(1..) {
        let started = starts.iter().filter(|(at, _)| *at <= poll.began).count();
        assert!(opened - started <= 5, "{opened} polls opened and {started} handlers started");
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_on_a_slow_rate_is_not_idleness() {
    let rig = Rig::new();
    rig.start_many(3, &json!({}));
    let (worker, starts) = paced(&rig, 0.05);
    assert_eq!(rig.invoke(worker).await.unwrap().succeeded, 3);
    gaps(&starts).into_iter().for_each(|gap| assert_about(gap, 20));
    assert_about(rig.elapsed(), 65);
}

#[tokio::test(start_paused = true)]
async fn a_slow_rate_holds_from_one_invocation_to_the_next() {
    let rig = Rig::new();
    rig.start_many(6, &json!({}));
    let (worker, starts) = paced(&rig, 1.0 / 80.0);
    for _ in 0..2 {
        assert_eq!(rig.invoke(worker.clone()).await.unwrap().stopped, Stopped::Budget);
    }
    assert!(gaps(&starts).len() == 5 && gaps(&starts).iter().all(|gap| *gap >= secs(80)), "{:?}", gaps(&starts));
}

#[tokio::test(start_paused = true)]
async fn max_tasks_does_not_sit_out_the_rate() {
    let rig = Rig::new();
    rig.start(json!({}));
    rig.invoke_with(paced(&rig, 0.01).0, json!({"worker": {"max_tasks": 1}}), Some(secs(300))).await.unwrap();
    assert_about(rig.elapsed(), 0);
}

#[tokio::test(start_paused = true)]
async fn tasks_that_wait_on_the_rate_keep_their_guaranteed_time() {
    let rig = Rig::new();
    let (worker, starts) = paced(&rig, 10.0);
    let worker = worker.poll_mode(PollMode::HangUp).poll_time(secs(10)).min_pollers(10);
    // The nine come together, just before the polls are closed.
    let arrivals = async {
        rig.start_after(3, json!({})).await;
        sleep(secs(10.05) - rig.elapsed()).await;
        rig.start_many(9, &json!({}));
    };
    let (summary, ()) = tokio::join!(rig.invoke_with(worker.clone(), json!({}), Some(secs(46))), arrivals);
    assert_eq!(summary.unwrap().succeeded, 10);
    assert!(starts.lock().unwrap().iter().all(|(_, left)| *left >= secs(30)));

    let error = rig.invoke_with(worker, json!({}), Some(secs(45.5))).await.unwrap_err();
    assert_mentions(error, &["needs 45.9 s", "0.9 s (waiting for WORKER_TASKS_PER_SECOND"]);
}
