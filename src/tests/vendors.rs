//! The pace that the worker finds against each kind of real limit.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::backlog::{Backlog, SAMPLE, numbered};
use super::remote::{Habits, NO_LIMIT, Outages, Remote, Signal};
use super::rig::secs;
use super::trial::Trial;
use crate::stand_in::vendor::Limit;

const DAY: Duration = Duration::from_secs(86_400);
const SIGNALS: [Signal; 2] = [Signal::RetryAfter(1), Signal::ErrorName];

fn bucket(rate: usize) -> Limit {
    Limit::TokenBucket { per_second: rate as f64 }
}

fn sliding(calls: usize, counts_rejected: bool) -> Limit {
    Limit::SlidingWindow { calls, window: secs(1), counts_rejected }
}

fn trials(signals: &[Signal], limit: fn(usize) -> Limit) -> impl Iterator<Item = Trial> {
    signals.iter().flat_map(move |signal| Trial::all(|rate| Habits::new(limit(rate), *signal)))
}

/// Requires, from the second minute, this share of the vendor's pace and at most that share of calls rejected.
async fn assert_pace(name: &str, [least_used, most_rejected]: [f64; 2], trials: impl Iterator<Item = Trial>) {
    let mut misses = Vec::new();
    for trial in trials {
        let record = trial.run().await;
        let figures = record.figures(secs(60));
        let used = figures.per_second() / trial.rate as f64;
        let row = trial.row(name, used, figures.rejected_share);
        let counts_by_the_second = !matches!(trial.habits.limit, Limit::FixedWindow { window, .. } if window > secs(1));
        let has_short_wait = !matches!(trial.habits.signal, Signal::RetryAfter(4..));
        if counts_by_the_second && has_short_wait && record.rate_after_first_throttle() < trial.rate as f64 / 2.0 {
            misses.push(format!("{row}, and not half its limit within 15 s"));
        }
        misses.extend((used < least_used || figures.rejected_share > most_rejected).then_some(row));
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[tokio::test(start_paused = true)]
async fn a_token_bucket() {
    assert_pace("token bucket", [0.89, 0.03], trials(&SIGNALS, bucket)).await;
}

#[tokio::test(start_paused = true)]
async fn a_fixed_window_of_a_second() {
    let trials = trials(&SIGNALS, |calls| Limit::FixedWindow { calls, window: secs(1) });
    assert_pace("fixed second", [0.85, 0.03], trials).await;
}

#[tokio::test(start_paused = true)]
async fn a_fixed_window_of_a_minute() {
    let trials = trials(&SIGNALS, |rate| Limit::FixedWindow { calls: rate * 60, window: secs(60) });
    assert_pace("fixed minute", [0.94, 0.03], trials).await;
}

#[tokio::test(start_paused = true)]
async fn a_sliding_window() {
    assert_pace("sliding second", [0.87, 0.03], trials(&SIGNALS, |calls| sliding(calls, false))).await;
}

#[tokio::test(start_paused = true)]
async fn a_sliding_window_that_counts_rejected_calls() {
    assert_pace("counts rejected", [0.87, 0.03], trials(&SIGNALS, |calls| sliding(calls, true))).await;
}

/// A call takes a second, so its pace is its concurrency.
#[tokio::test(start_paused = true)]
async fn a_cap_on_concurrency() {
    assert_pace("concurrency", [0.8, 0.04], trials(&SIGNALS, |calls| Limit::Concurrency { calls })).await;
}

#[tokio::test(start_paused = true)]
async fn a_vendor_that_asks_for_a_longer_wait_than_it_needs() {
    let limits: [fn(usize) -> Limit; 2] = [bucket, |calls| sliding(calls, false)];
    assert_pace("waits 3 s", [0.87, 0.015], limits.into_iter().flat_map(|it| trials(&[Signal::RetryAfter(3)], it)))
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_vendor_that_asks_for_half_a_minute() {
    let limits: [fn(usize) -> Limit; 2] = [bucket, |calls| sliding(calls, false)];
    assert_pace("waits 30 s", [0.75, 0.01], limits.into_iter().flat_map(|it| trials(&[Signal::RetryAfter(30)], it)))
        .await;
}

#[tokio::test(start_paused = true)]
async fn executions_that_all_have_the_same_input_find_the_limit_too() {
    let trials = trials(&SIGNALS, bucket).map(|trial| Trial { input: |_| json!({}), ..trial });
    assert_pace("same input", [0.89, 0.03], trials).await;
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_halves_for_three_minutes() {
    let mut misses = Vec::new();
    for trial in trials(&SIGNALS, bucket) {
        let record = trial.run_beside(async |remote| {
            for share in [0.5, 1.0] {
                sleep(secs(180)).await;
                remote.vendor.lock().unwrap().limit = Limit::TokenBucket { per_second: trial.rate as f64 * share };
            }
        });
        let figures = record.await.figures(secs(60));
        let used = figures.accepted / (figures.seconds - 90.0) / trial.rate as f64;
        let row = trial.row("step", used, figures.rejected_share);
        misses.extend((used < 0.82 || figures.rejected_share > 0.06).then_some(row));
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[tokio::test(start_paused = true)]
async fn a_vendor_that_refuses_every_call_for_10_seconds_in_each_50_does_not_wear_the_pace_down() {
    let outages = Some(Outages { length: secs(10), period: secs(50) });
    let mut misses = Vec::new();
    // With no limit of its own, its capacity is that of the slots.
    for (limit, slots) in [(bucket(2), 64), (NO_LIMIT, 3)] {
        for signal in SIGNALS {
            let habits = Habits { outages, ..Habits::new(limit, signal) };
            let (capacity, remote) = (habits.capacity(slots), Remote::new(habits, 1));
            let backlog = Backlog::of((capacity * 3_600.0) as usize);
            backlog.drain(&remote.serve(backlog.worker().concurrency(slots)), secs(3_000)).await;
            for minutes in [0..10, 40..50] {
                let span = backlog.rig.began + secs(60 * minutes.start)..backlog.rig.began + secs(60 * minutes.end);
                let accepted =
                    remote.since(span.start).into_iter().filter(|it| it.is_accepted && span.contains(&it.at));
                let used = accepted.count() as f64 / (capacity * 600.0);
                let row =
                    format!("down 10 s in 50, {limit:?}, {signal:?}, minutes {minutes:?}: {:.0}% used", used * 100.0);
                println!("{row}");
                misses.extend((used < 0.6).then_some(row));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[tokio::test(start_paused = true)]
async fn under_a_daily_quota_two_days_backlog_succeeds_and_work_goes_on_within_6_minutes_of_each_reset() {
    for signal in SIGNALS {
        // The third day's start shows the second reset.
        let backlog = Backlog::on(SAMPLE, numbered(0..105));
        let remote = Remote::new(Habits::new(Limit::FixedWindow { calls: 50, window: DAY }, signal), 1);
        backlog.drain(&remote.serve(backlog.worker()), DAY * 3).await;
        assert_eq!(backlog.not_succeeded(), 0);
        for reset in [1, 2].map(|days| backlog.rig.began + DAY * days) {
            let first = remote.since(reset).iter().find(|call| call.is_accepted).unwrap().at;
            println!("daily quota, {signal:?}: on after {:?}, requeues {:?}", first - reset, backlog.requeues());
            assert!(first - reset <= secs(360));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_requeue_the_pace_alone_saves_every_execution_of_the_sample_machine() {
    for signal in SIGNALS {
        for slots in [3, 64] {
            let backlog = Backlog::on(SAMPLE, numbered(0..1_000));
            let remote = Remote::new(Habits { call_time: secs(0.05), ..Habits::new(bucket(5), signal) }, 1);
            backlog.drain(&remote.serve(backlog.worker().requeue(false).concurrency(slots)), secs(3_600)).await;
            assert_eq!((backlog.not_succeeded(), backlog.requeues().1), (0, 0), "{signal:?}, {slots} slots");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_pace_stays_below_the_rate_and_is_kept_in_the_table_and_the_metrics() {
    let backlog = Backlog::of(2_000);
    let remote = Remote::new(Habits { call_time: secs(0.1), ..Habits::new(bucket(2), Signal::RetryAfter(1)) }, 1);
    let lift = async {
        sleep(secs(100)).await;
        remote.vendor.lock().unwrap().limit = Limit::TokenBucket { per_second: 100.0 };
    };
    let worker = remote.serve(backlog.worker().tasks_per_second(5.0));
    tokio::join!(backlog.drain(&worker, secs(3_600)), lift);
    let calls = remote.calls.lock().unwrap();
    assert!(calls.windows(51).all(|run| run[50].at - run[0].at >= secs(9.9)));
    let rig = &backlog.rig;
    assert!((5.0..6.0).contains(&rig.item(rig.stack.activity.as_str())["pace"]["per_second"].as_f64().unwrap()));

    let metrics = rig.metrics.lock().unwrap();
    let lines = Vec::from_iter(metrics.iter().map(|(_, line)| serde_json::from_str::<Value>(line).unwrap()));
    let sum = |name: &str| lines.iter().filter_map(|line| line[name].as_u64()).sum::<u64>() as usize;
    assert!(lines.iter().any(|line| line["VendorPace"].as_f64().is_some_and(|pace| pace < 2.5)));
    assert_eq!([sum("Requeued"), sum("Failed"), sum("Paused")], [backlog.requeues().1, 0, 0]);
    assert!(sum("Requeued") > 0);
}
