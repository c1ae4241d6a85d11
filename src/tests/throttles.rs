//! Throttles that are not the vendor's limit: those that come at random, and those that an input is to blame for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, STARTER, numbered};
use super::remote::{Habits, NO_LIMIT, Remote, Signal};
use super::rig::{Logs, secs};
use super::trial::Trial;
use crate::handler::{Context, Failure};
use crate::lease::Digest;
use crate::stand_in::vendor::{Limit, Vendor};

const SHARES: [f64; 4] = [0.02, 0.06, 0.1, 0.3];

fn at_random(random_share: f64, limit: impl Fn(usize) -> Limit) -> Vec<Trial> {
    Trial::all(|rate| Habits { random_share, ..Habits::new(limit(rate), Signal::ErrorName) })
}

/// With no limit, it is the slots that set the pace.
fn as_slots_allow(trial: Trial) -> Trial {
    Trial { slots: trial.rate, ..trial }
}

/// What a trial's slots give against a vendor that rejects nothing.
async fn full_pace(trial: Trial) -> f64 {
    let input = |number| json!({"number": number});
    let trial = Trial { habits: Habits::new(trial.habits.limit, trial.habits.signal), input, ..trial };
    trial.run().await.figures(secs(120)).per_second()
}

#[tokio::test(start_paused = true)]
async fn rejections_at_random_leave_most_of_the_pace() {
    let (mut misses, mut full) = (Vec::new(), BTreeMap::new());
    for share in SHARES {
        for trial in at_random(share, |_| NO_LIMIT).into_iter().map(as_slots_allow) {
            let full = match full.get(&trial.rate) {
                Some(known) => *known,
                None => *full.entry(trial.rate).or_insert(full_pace(trial).await),
            };
            let figures = trial.run().await.figures(secs(120));
            let row = trial.row(&format!("random {share}"), figures.per_second() / full, figures.rejected_share);
            misses.extend((figures.per_second() < 0.7 * full).then_some(row));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[tokio::test(start_paused = true)]
async fn a_limit_is_found_among_rejections_at_random() {
    let mut misses = Vec::new();
    for share in SHARES {
        for trial in at_random(share, |rate| Limit::TokenBucket { per_second: rate as f64 }) {
            let figures = trial.run().await.figures(secs(120));
            let used = figures.per_second() / trial.rate as f64;
            let row = trial.row(&format!("random {share} and a limit"), used, figures.rejected_share);
            // A bucket of one call saves nothing up, so evenly spaced calls lose every turn that chance rejects.
            let least = if trial.rate == 1 { 0.65 * (1.0 - share) } else { 0.8 };
            let most_beyond_random = if trial.rate == 1 { 0.18 } else { 0.12 };
            misses.extend((used < least || figures.rejected_share > share + most_beyond_random).then_some(row));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[tokio::test(start_paused = true)]
async fn inputs_that_are_always_throttled_leave_the_others_their_pace() {
    let input = |number| if number % 20 == 7 { json!({"too_large": number}) } else { json!({"number": number}) };
    let no_limit = Trial::all(|_| Habits::new(NO_LIMIT, Signal::ErrorName)).into_iter().map(as_slots_allow);
    let limit = Trial::all(|rate| Habits::new(Limit::TokenBucket { per_second: rate as f64 }, Signal::ErrorName));
    let mut misses = Vec::new();
    for trial in no_limit.chain(limit).map(|trial| Trial { input, ..trial }) {
        let name = if trial.habits.limit == NO_LIMIT { "too large" } else { "too large and a limit" };
        let figures = trial.run().await.figures(secs(120));
        let used = figures.per_second() / full_pace(trial).await;
        let row = trial.row(name, used, figures.rejected_share);
        misses.extend((used < if trial.rate == 1 { 0.7 } else { 0.8 }).then_some(row));
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

fn too_large(count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(|number| json!({"too_large": number}))
}

#[tokio::test(start_paused = true)]
async fn such_an_input_costs_at_most_20_calls_in_its_first_hour_under_the_old_rule_too() {
    let old_rule = STARTER.replace(r#""BackoffRate": 2"#, r#""BackoffRate": 1"#);
    assert_ne!(old_rule, STARTER);
    for (definition, signal) in [(STARTER, Signal::RetryAfter(1)), (&old_rule, Signal::ErrorName)] {
        let backlog = Backlog::on(definition, too_large(50).chain(numbered(0..950)));
        let remote = Remote::new(Habits::new(NO_LIMIT, signal), 1);
        backlog.drain(&remote.serve(backlog.worker()), secs(3_600)).await;
        let mut calls = [0; 50];
        let first_hour =
            remote.since(backlog.rig.began).into_iter().filter(|it| it.at < backlog.rig.began + secs(3_600));
        first_hour.filter_map(|call| call.too_large).for_each(|number| calls[number as usize] += 1);
        println!("calls in the first hour: {:?}", calls.iter().max());
        assert!(calls.iter().all(|calls| (5..=20).contains(calls)), "{calls:?}");
        assert!(backlog.executions[..50].iter().all(|execution| backlog.rig.ending(*execution).is_none()));
        assert_eq!(backlog.not_succeeded(), 50);
    }
}

#[tokio::test(start_paused = true)]
async fn more_such_inputs_than_are_remembered_in_full_stall_no_queue() {
    let mixed =
        (0..1_500).flat_map(|number| numbered(4 * number..4 * number + 4).chain([json!({"too_large": number})]));
    let backlog = Backlog::on(STARTER, mixed);
    let (rig, remote) = (&backlog.rig, Remote::new(Habits::new(NO_LIMIT, Signal::ErrorName), 1));
    let worker = remote.serve(backlog.worker());
    let later = async {
        let mut waits = Vec::new();
        for number in 0..5 {
            let execution = rig.start_after(300, json!({"late": number})).await;
            waits.push((execution, rig.elapsed()));
        }
        waits
    };
    let (started, ()) = tokio::join!(later, backlog.drain(&worker, secs(1_800)));
    assert_eq!(backlog.not_succeeded(), 1_500);
    let waits = Vec::from_iter(started.iter().map(|(execution, at)| Some(rig.picked_up(*execution)? - *at)));
    println!("beside 1,500 such inputs: {waits:?}");
    assert!(waits.iter().all(|wait| wait.is_some_and(|wait| wait < secs(120))), "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn on_a_quiet_queue_such_inputs_hold_up_no_good_task() {
    for (count, longest) in [(1, 2.0), (10, 10.0)] {
        for (signal, after) in
            [Signal::RetryAfter(1), Signal::ErrorName].into_iter().flat_map(|it| [(it, 5), (it, 90), (it, 900)])
        {
            let backlog = Backlog::on(STARTER, too_large(count));
            let (rig, remote) = (&backlog.rig, Remote::new(Habits::new(NO_LIMIT, signal), 1));
            let (ran, _) = tokio::join!(
                rig.run_for(remote.serve(backlog.worker()), after + 300),
                rig.start_after(after, json!({}))
            );
            ran.unwrap();
            let good = remote.since(rig.began).into_iter().find(|call| call.is_accepted).unwrap();
            let waited = good.at - rig.began - secs(after);
            // The first throttles of the ten are evidence, and a task that comes among them waits its turn.
            assert!(
                waited <= secs(if after == 5 && count > 1 { 120.0 } else { longest }),
                "{count}, {signal:?}, {after}: {waited:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_input_that_asks_for_a_days_wait_pauses_the_queue_once_and_the_log_names_it() {
    for resumed_after in [200, 7_200] {
        let logs = Logs::capture();
        let backlog = Backlog::on(STARTER, too_large(1));
        let (rig, remote) = (&backlog.rig, Remote::new(Habits::new(NO_LIMIT, Signal::RetryAfter(86_400)), 1));
        let operator = async {
            let held = rig.start_after(100, json!({})).await;
            sleep(secs(resumed_after)).await;
            assert_eq!(rig.picked_up(held), None, "the first wait is kept in full");
            rig.resume(rig.stack.activity.as_str());
            [held, rig.start_after(1_500, json!({"later": true})).await]
        };
        let worker = remote.serve(backlog.worker());
        let ((), good) = tokio::join!(backlog.drain(&worker, secs(resumed_after + 3_400)), operator);
        assert!(good.iter().all(|execution| backlog.has_succeeded(*execution)), "{resumed_after}");
        assert_eq!(remote.since(rig.began).iter().filter(|call| call.too_large.is_some()).count(), 2);
        let digest = Digest::of(r#"{"too_large":0}"#).to_string();
        assert!(logs.with("task requeued").iter().any(|line| line["input_digest"] == digest));
        assert!(!rig.item(rig.stack.activity.as_str()).to_string().contains("too_large"));
    }
}

/// Runs 500 tasks of a second two minutes after a first one, and returns how long they took.
async fn burst_after_one_task(is_throttled: bool) -> f64 {
    let backlog = Backlog::of(1);
    let (rig, calls, last) = (&backlog.rig, AtomicUsize::new(0), Arc::new(Mutex::new(Instant::now())));
    let ended = last.clone();
    let worker = backlog.worker().handler(move |_: Value, _| {
        let (is_stray, ended) = (is_throttled && calls.fetch_add(1, Ordering::Relaxed) == 0, ended.clone());
        async move {
            if is_stray {
                return Err(Signal::ErrorName.failure(secs(0)));
            }
            sleep(secs(1)).await;
            *ended.lock().unwrap() = Instant::now();
            Ok(())
        }
    });
    backlog.tick_until(&worker, || rig.elapsed() >= secs(120)).await;
    let (began, burst) = (Instant::now(), Vec::from_iter(numbered(1..501).map(|input| rig.start(input))));
    backlog.drain(&worker, secs(3_600)).await;
    assert!(burst.iter().all(|execution| backlog.has_succeeded(*execution)));
    (*last.lock().unwrap() - began).as_secs_f64()
}

#[tokio::test(start_paused = true)]
async fn one_stray_throttle_costs_a_later_burst_little() {
    let (plain, after_throttle) = (burst_after_one_task(false).await, burst_after_one_task(true).await);
    println!("500 tasks: {plain:.1} s, and {after_throttle:.1} s after a stray throttle");
    assert!(after_throttle <= plain + 30.0);
}

#[tokio::test(start_paused = true)]
async fn a_task_before_a_quiet_spell_does_not_lower_the_pace_of_a_burst() {
    for earlier in [0, 1] {
        let backlog = Backlog::of(earlier);
        let habits = Habits::new(Limit::TokenBucket { per_second: 20.0 }, Signal::RetryAfter(3));
        let (rig, remote) = (&backlog.rig, Remote::new(Habits { call_time: secs(0.2), ..habits }, 1));
        let burst = async {
            sleep(secs(120)).await;
            numbered(1..1_501).for_each(|input| _ = rig.start(input));
        };
        tokio::join!(rig.run_for(remote.serve(backlog.worker()), 180), burst).0.unwrap();
        let used = remote.since(rig.began + secs(120)).iter().filter(|call| call.is_accepted).count() as f64 / 1_200.0;
        println!("a burst's first minute after {earlier} task(s): {:.1}% used", used * 100.0);
        assert!(used >= 0.85);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_partly_throttled_shrinks() {
    let window = secs(1);
    for (limit, signal) in [
        (Limit::TokenBucket { per_second: 20.0 }, Signal::ErrorName),
        (Limit::TokenBucket { per_second: 20.0 }, Signal::RetryAfter(1)),
        (Limit::FixedWindow { calls: 20, window }, Signal::RetryAfter(1)),
        (Limit::SlidingWindow { calls: 20, window, counts_rejected: false }, Signal::ErrorName),
    ] {
        let backlog = Backlog::of(5_000);
        let vendor = Arc::new(Mutex::new(Vendor::new(limit, Instant::now())));
        let called = vendor.clone();
        let worker = backlog.worker().batch_size(25);
        let worker = worker.batch_handler(move |tasks: Vec<(Value, Context)>| {
            let item = |_| called.lock().unwrap().begin_call(Instant::now()).map_err(|wait| signal.failure(wait));
            let answers = Vec::from_iter(tasks.iter().map(item));
            async move {
                sleep(secs(0.2)).await;
                Ok::<_, Failure>(answers)
            }
        });
        backlog.rig.run_for(worker, 200).await.unwrap();
        let Vendor { accepted, rejected, .. } = *vendor.lock().unwrap();
        println!("batches, {limit:?}, {signal:?}: {:.1}% used, {rejected} rejected", accepted as f64 / 40.0);
        assert!(accepted >= 3_200 && rejected <= 200);
    }
}
