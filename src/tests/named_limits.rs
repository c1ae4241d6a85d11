//! How queues share a named limit. The simulation holds it against faults.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};

use super::calls::{Call, Calls, shortest_gap};
use super::overrides::set_at;
use super::queues::{LIMIT_ID, Queues};
use super::remote::{Habits, Remote, Signal};
use super::rig::{Rig, assert_mentions, secs};
use crate::config::{Limits, PollMode};
use crate::handler::Context;
use crate::lease::Pause;
use crate::model::Resource;
use crate::stand_in::arn;
use crate::stand_in::vendor::Limit;
use crate::worker::Activity;

fn of_queue(calls: &[Call], queue: usize) -> Vec<Call> {
    calls.iter().filter(|call| call.input["queue"] == queue).cloned().collect()
}

/// Each kind of limit, with the time of a call and the calls a second that it allows the first queue.
fn kinds() -> [(Value, f64, f64); 4] {
    [
        (json!({"concurrency": 3}), 1.0, 3.0),
        (json!({"concurrency": 8}), 20.0, 0.4),
        (json!({"concurrency": 3, "tasks_per_second": 5}), 0.2, 5.0),
        (json!({"units_per_minute": 12_000}), 1.0, 2.0),
    ]
}

#[tokio::test(start_paused = true)]
async fn busy_queues_get_their_weights_shares_within_a_tenth() {
    for (limit, seconds, _) in kinds() {
        for weights in [&[10, 1][..], &[1, 1], &[1, 2, 5]] {
            let (queues, calls) = (Queues::new(&limit, weights), Calls::new());
            (0..weights.len()).for_each(|queue| queues.fill(queue, 3_500, seconds));
            queues.tick(&calls.serve(queues.worker.clone().units_key("/tokens")), secs(500)).await;
            let cost = |queue: usize| if limit["units_per_minute"].is_null() { 1 } else { queue + 1 };
            let used =
                Vec::from_iter((0..weights.len()).map(|it| of_queue(&calls.within(0..600), it).len() * cost(it)));
            println!("{limit}, weights {weights:?}: {used:?}");
            for (own, weight) in used.iter().zip(weights) {
                let share = *own as f64 / used.iter().sum::<usize>() as f64;
                let due = f64::from(*weight) / f64::from(weights.iter().sum::<u32>());
                assert!((share / due - 1.0).abs() <= 0.1);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn while_one_queue_is_idle_the_other_uses_90_percent_of_the_limit() {
    for (limit, seconds, per_second) in kinds() {
        for mode in [PollMode::Release, PollMode::Wait] {
            let (queues, calls) = (Queues::new(&limit, &[1, 100]), Calls::new());
            queues.fill(0, 2_600, seconds);
            queues.tick(&calls.serve(queues.worker.clone().units_key("/tokens").poll_mode(mode)), secs(400)).await;
            let used = calls.within(0..500).len() as f64 / 500.0 / per_second;
            println!("{limit}, {mode}: {:.1}% used", used * 100.0);
            assert!((0.9..=1.01).contains(&used));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_on_an_idle_queue_of_weight_100_starts_when_the_next_slot_is_free() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 3}), &[1, 1, 100]), Calls::new());
    for number in 0..400 {
        queues.start(number % 2, 4.0 + (number % 7) as f64);
    }
    let arrivals = Vec::from_iter((1..60).map(|number| secs(11.3 * f64::from(number))));
    let checkout = async {
        for at in &arrivals {
            sleep_until(queues.rig.began + *at).await;
            queues.start(2, 0.5);
        }
    };
    let worker = calls.serve(queues.worker.clone());
    tokio::join!(queues.tick(&worker, secs(700)), checkout);
    let all = calls.all();
    assert_eq!(of_queue(&all, 2).len(), arrivals.len());
    // It takes a poll's reply to reach the worker.
    let went_first = |(arrived, own): (&Duration, Call)| {
        all.iter().filter(|other| other.began > *arrived + secs(0.05) && other.began < own.began).count()
    };
    let passed_by = Vec::from_iter(arrivals.iter().zip(of_queue(&all, 2)).map(went_first));
    assert_eq!(passed_by, vec![0; arrivals.len()]);
}

#[tokio::test(start_paused = true)]
async fn a_light_queue_is_requeued_while_it_waits_and_still_gets_its_turns() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 1}), &[100, 1]), Calls::new());
    queues.fill(0, 1_000, 5.0);
    queues.fill(1, 10, 5.0);
    queues.tick(&calls.serve(queues.worker.clone()), secs(1_500)).await;
    assert_eq!(of_queue(&calls.within(0..1_600), 1).len(), 4);
    assert!(queues.rig.metrics.lock().unwrap().iter().any(|(_, line)| line.contains(r#""Requeued":"#)));
}

#[tokio::test(start_paused = true)]
async fn a_queues_own_limits_hold_too_and_what_it_cannot_use_goes_to_the_other() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 4}), &[100, 1]), Calls::new());
    (0..2).for_each(|queue| queues.fill(queue, 2_000, 1.0));
    let worker = queues.worker.clone().activity(Activity::new("queue-0").tasks_per_second(0.5));
    queues.tick(&calls.serve(worker), secs(300)).await;
    assert!(shortest_gap(&of_queue(&calls.all(), 0)) >= secs(2) && of_queue(&calls.within(0..400), 0).len() > 130);
    assert!(calls.most_at_once() == 4 && calls.within(0..400).len() > 1_440, "{}", calls.within(0..400).len());
}

#[tokio::test(start_paused = true)]
async fn a_batch_counts_as_one_call() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 2}), &[1, 1]), Calls::new());
    (0..2).for_each(|queue| queues.fill(queue, 200, 3.0));
    let record = calls.clone();
    let worker = queues.worker.clone().batch_size(10).batch_handler(move |tasks: Vec<(Value, Context)>| {
        let time = record.record(&tasks[0].0);
        async move {
            sleep(time).await;
            Ok(vec![Ok(()); tasks.len()])
        }
    });
    assert_eq!(queues.rig.invoke(worker).await.unwrap().succeeded, 400);
    assert_eq!((calls.most_at_once(), calls.all().len()), (2, 40));
}

#[tokio::test(start_paused = true)]
async fn a_throttle_slows_all_its_queues() {
    for signal in [Signal::RetryAfter(1), Signal::ErrorName] {
        let queues = Queues::new(&json!({"concurrency": 50}), &[1, 1, 1]);
        (0..3).for_each(|queue| queues.fill(queue, 1_500, 0.0));
        let remote = Remote::new(Habits::new(Limit::TokenBucket { per_second: 5.0 }, signal), 1);
        queues.tick(&remote.serve(queues.worker.clone()), secs(500)).await;
        let mut calls = remote.calls.lock().unwrap().clone();
        calls.retain(|call| (secs(60)..secs(600)).contains(&(call.at - queues.rig.began)));
        let accepted = calls.iter().filter(|call| call.is_accepted).count() as f64;
        assert!(accepted / 540.0 >= 4.5 && accepted / calls.len() as f64 >= 0.95, "{accepted} of {}", calls.len());
        let item = queues.rig.stack.stand_in.with(|model, _| model.table.get(LIMIT_ID));
        assert!(item["pace"]["per_second"].is_number());
    }
}

#[tokio::test(start_paused = true)]
async fn an_operators_limit_and_pause_reach_all_its_queues() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 4}), &[1, 1]), Calls::new());
    (0..2).for_each(|queue| queues.fill(queue, 2_000, 3.0));
    let rig = &queues.rig;
    let operator = async {
        for (second, concurrency) in [(50, 1), (300, 9)] {
            set_at(rig, LIMIT_ID, second, Limits { concurrency: Some(concurrency), ..Limits::default() }, None).await;
        }
        sleep(secs(50)).await;
        rig.edit_item(LIMIT_ID, |item| item.back_pressure.scope.operator.pause = Some(Pause::by_operator(None)));
        sleep(secs(150)).await;
        rig.resume(LIMIT_ID);
    };
    let worker = calls.serve(queues.worker.clone());
    tokio::join!(queues.tick(&worker, secs(600)), operator);
    let most = [0..50, 60..300, 300..310, 360..500, 500..600].map(|seconds| calls.most_at_a_start(seconds));
    assert_eq!(most, [4, 1, 9, 0, 9]);
}

#[tokio::test(start_paused = true)]
async fn it_holds_within_one_worker_without_a_table_and_a_wake_up_polls_all_its_queues() {
    for table in ["", "limits"] {
        let (queues, calls) = (Queues::new(&json!({"concurrency": 2, "tasks_per_second": 4}), &[1, 1]), Calls::new());
        (0..2).for_each(|queue| queues.fill(queue, 20, 0.6));
        let event = json!({"source": "sfn-activity-worker", "detail": {"activity": arn(Resource::Activity, "queue-0").unwrap().as_str()}});
        let summary =
            queues.rig.invoke_with(calls.serve(queues.worker.clone().table(table)), event, Some(secs(300))).await;
        assert_eq!((summary.unwrap().succeeded, calls.most_at_once()), (40, 2));
        assert!(shortest_gap(&calls.all()) >= secs(0.25));
    }
}

#[tokio::test(start_paused = true)]
async fn bad_limits_are_refused_with_their_cause_and_fix() {
    let rig = Rig::new();
    let worker = || rig.worker().requeue(true).limit("Vendor");
    for (worker, parts) in [
        (worker().limits_json(r#"{"vendor": {"concurrency": -1}}"#), ["\"concurrency\" of \"vendor\" is -1", "from 1"]),
        (worker().limits_json(r#"{"vendor": {"tasks_per_second": "fast"}}"#), ["is \"fast\"", "a number from"]),
        (worker().limits_json(r#"{"vendor": {"rate": 5}}"#), ["\"rate\" of", "the keys are concurrency"]),
        (worker().limits_json(r#"{"vendor": {}, "VENDOR": {}}"#), ["\"vendor\" twice", "keep one"]),
        (worker().limits_json(r#"{"vendor": 3}"#), ["can't be read", "write a JSON object"]),
        (worker().limits_json(r#"{"other": {}}"#), ["is \"vendor\"", "no such name"]),
        (worker().limits_json(r#"{"vendor": {}, "sample": {}}"#), ["also an activity's name", "a different name"]),
        (worker().limits_json(r#"{"vendor": {}}"#).requeue(false), ["named limit", "WORKER_REQUEUE=true"]),
        (worker().limits_json(r#"{"vendor": {}}"#).weight(0), ["WORKER_WEIGHT", "from 1"]),
        (rig.worker().units_per_minute(-9.0).units_key("/a"), ["WORKER_UNITS_PER_MINUTE is \"-9\"", "a number from"]),
        (rig.worker().units_per_minute(9.0).units_key("usage.tokens"), ["WORKER_UNITS_KEY", "starts with a slash"]),
        (rig.worker().function("theirs").task_timeout(secs(5)), ["WORKER_TASK_TIMEOUT_SECONDS", "timeout of its own"]),
    ] {
        assert_mentions(worker.build().unwrap_err(), &parts);
    }
    worker()
        .limits_json("\u{feff} {\r\n\" VENDOR \": {\"Concurrency\": \" 3 \", \"tasks_per_second\": null}}\r\n")
        .build()
        .unwrap();
}
