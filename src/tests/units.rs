//! The limit on units a minute, such as tokens.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, STARTER};
use super::calls::{Call, Calls, shortest_gap};
use super::overrides::set_at;
use super::rig::{Logs, Rig, secs};
use crate::config::Limits;
use crate::handler::{Context, Failure};
use crate::worker::Builder;

fn counting(worker: Builder, per_minute: f64) -> Builder {
    worker.units_per_minute(per_minute).units_key("/tokens")
}

fn tokens(calls: &[Call]) -> f64 {
    calls.iter().map(|call| call.input["tokens"].as_f64().unwrap()).sum()
}

fn worst_minute(calls: &[Call]) -> f64 {
    let minute_from = |first: usize| {
        let length = calls[first..].partition_point(|call| call.began < calls[first].began + secs(60));
        tokens(&calls[first..first + length])
    };
    (0..calls.len()).map(minute_from).fold(0.0, f64::max)
}

/// Over an hour's worth, at 100 to 2,000 tokens a task. With a step, those of the second half hour cost ten times that.
fn inputs(per_minute: f64, seconds: f64, has_step: bool) -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut inputs = Vec::new();
    let mut total = 0.0;
    while total < per_minute * 66.0 {
        let factor = if has_step && total > per_minute * 30.0 { 10.0 } else { 1.0 };
        let tokens = factor * (100.0 * 20_f64.powf(random.f64())).round();
        inputs.push(json!({"tokens": tokens, "seconds": seconds * (0.5 + random.f64())}));
        total += tokens;
    }
    inputs
}

#[tokio::test(start_paused = true)]
async fn an_hour_uses_90_to_101_percent_with_costs_that_vary_twentyfold_and_a_mean_that_steps_up_tenfold() {
    for (per_minute, seconds) in [(30_000.0, 1.0), (30_000.0, 10.0), (200_000.0, 5.0)] {
        for has_step in [false, true] {
            let (backlog, calls) = (Backlog::on(STARTER, inputs(per_minute, seconds, has_step)), Calls::new());
            backlog.drain(&calls.serve(counting(backlog.worker(), per_minute)), secs(3_600)).await;
            let hour = calls.within(0..3_600);
            let (used, worst) = (tokens(&hour) / 60.0 / per_minute, worst_minute(&hour) / per_minute);
            println!(
                "{per_minute} a minute, calls of {seconds} s, step {has_step}: {:.1}% used, {:.0}% in the worst minute",
                used * 100.0,
                worst * 100.0
            );
            assert!((0.9..=1.01).contains(&used));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_execution_fails_against_a_vendor_that_enforces_the_limit() {
    let per_minute = 30_000.0;
    let (backlog, calls) = (Backlog::on(STARTER, inputs(per_minute, 3.0, true)), Calls::new());
    let taken = calls.clone();
    let began = Instant::now();
    let worker = counting(backlog.worker(), per_minute).handler(move |input: Value, _| {
        let mut last_minute = taken.all();
        last_minute.retain(|call| call.began + secs(60) > began.elapsed());
        let fits = tokens(&last_minute) + input["tokens"].as_f64().unwrap() <= per_minute;
        let time = fits.then(|| taken.record(&input));
        async move {
            sleep(time.ok_or_else(|| Failure::retry_after(secs(2), "429"))?).await;
            Ok(input)
        }
    });
    backlog.drain(&worker, secs(4 * 3_600)).await;
    let used = tokens(&calls.within(0..3_600)) / 60.0 / per_minute;
    println!("enforced: {:.1}% used, requeues {:?}", used * 100.0, backlog.requeues());
    assert!(backlog.not_succeeded() == 0 && backlog.requeues().1 > 0);
}

#[tokio::test(start_paused = true)]
async fn one_task_runs_until_there_is_a_mean_and_an_output_without_a_cost_is_charged_that() {
    let (rig, calls, logs) = (Rig::new(), Calls::new(), Logs::capture());
    rig.start(json!({"tokens": 20, "seconds": 5}));
    rig.start_many(5, &json!({"tokens": "many", "seconds": 5}));
    assert_eq!(rig.invoke(calls.serve(counting(rig.worker(), 600.0))).await.unwrap().succeeded, 6);
    let starts = Vec::from_iter(calls.all().iter().map(|call| call.began.as_secs()));
    assert_eq!(starts, [0, 7, 9, 11, 13, 15]);
    assert_eq!(logs.with("charged the average").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_debt_passes_to_the_next_holder_and_an_absurd_cost_holds_the_queue_for_ten_minutes() {
    for (cost, gap) in [(300.0, 300), (1e30, 600)] {
        let (backlog, calls) = (Backlog::on(STARTER, [json!({"tokens": cost}), json!({"tokens": 1})]), Calls::new());
        backlog.drain(&calls.serve(counting(backlog.worker(), 60.0)), secs(3_600)).await;
        assert_eq!((backlog.not_succeeded(), backlog.requeues().1), (0, 0));
        assert!((secs(gap - 1)..secs(gap + 2)).contains(&shortest_gap(&calls.all())), "{:?}", calls.all());
    }
}

#[tokio::test(start_paused = true)]
async fn batches_and_outputs_that_go_to_s3_are_counted_and_an_operator_can_change_the_limit() {
    let backlog = Backlog::on(STARTER, vec![json!({"tokens": 10}); 1_500]);
    let (rig, calls) = (&backlog.rig, Calls::new());
    let (record, padding) = (calls.clone(), Arc::new(Mutex::new(300_000)));
    let worker = counting(backlog.worker(), 600.0).batch_size(5).payload_bucket("s3://shop");
    let worker = worker.batch_handler(move |tasks: Vec<(Value, Context)>| {
        // Only the first call's outputs are large. Without their cost there would be no mean.
        let padding = "x".repeat(std::mem::take(&mut *padding.lock().unwrap()));
        let answer = |(input, _): &(Value, Context)| {
            record.record(input);
            Ok(if padding.is_empty() { json!({}) } else { json!({"tokens": 10, "padding": padding}) })
        };
        std::future::ready(Ok(tasks.iter().map(answer).collect()))
    });
    let doubled = Limits { units_per_minute: Some(1_200.0), ..Limits::default() };
    tokio::join!(backlog.drain(&worker, secs(700)), set_at(rig, rig.stack.activity.as_str(), 300, doubled, None));
    let per_minute = [0..300, 310..610].map(|seconds| tokens(&calls.within(seconds)) / 5.0);
    assert!((570.0..=610.0).contains(&per_minute[0]) && (1_140.0..=1_220.0).contains(&per_minute[1]), "{per_minute:?}");
}

#[tokio::test(start_paused = true)]
async fn no_cost_makes_a_number_that_the_table_refuses() {
    let free = (0..3_200).map(|_| json!({"tokens": 0, "more": 0}));
    let one_then_free = [json!({"tokens": 1_000, "more": 0})].into_iter().chain(free).collect();
    let huge = [1e300, 1.7e308, 1e-300].map(|cost| json!({"tokens": cost, "more": cost})).to_vec();
    for inputs in [one_then_free, huge] {
        let backlog = Backlog::on(STARTER, inputs);
        let worker = backlog.worker().units_key("/tokens,/more").handler(async |input: Value, _| Ok(input));
        backlog.drain(&worker, secs(600)).await;
        let item = backlog.rig.item(backlog.rig.stack.activity.as_str());
        assert_eq!(backlog.not_succeeded(), 0);
        assert_eq!((&item["holder"], &item["mean_units"]["units"]), (&Value::Null, &json!(0.0)));
    }
}
