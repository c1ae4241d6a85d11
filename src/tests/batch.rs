//! Batches: how they form, and that each task stays one of its own.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::network::Op;
use super::rig::{Rig, assert_about, assert_mentions, secs};
use crate::handler::{Context, Failure};
use crate::model::Stopped;
use crate::worker::Builder;

/// When each call began, and its size.
type Calls = Arc<Mutex<Vec<(Instant, usize)>>>;

/// Each call takes `length`. A task of `"fail"` fails, and one of `"panic"` or `"short"` spoils its call.
fn batched(rig: &Rig, size: usize, length: Duration) -> (Builder, Calls) {
    let calls = Calls::default();
    let record = calls.clone();
    let worker = rig.worker().batch_size(size).batch_handler(move |tasks: Vec<(String, Context)>| {
        record.lock().unwrap().push((Instant::now(), tasks.len()));
        async move {
            sleep(length).await;
            assert!(tasks.iter().all(|(input, _)| input != "panic"), "as asked");
            let answered = tasks.iter().filter(|(input, _)| input != "short");
            Ok(answered
                .map(|(input, _)| if input == "fail" { Err(Failure::retryable("")) } else { Ok(input.len()) })
                .collect::<Vec<_>>())
        }
    });
    (worker, calls)
}

fn sizes(calls: &Calls) -> Vec<usize> {
    calls.lock().unwrap().iter().map(|(_, size)| *size).collect()
}

#[tokio::test(start_paused = true)]
async fn a_batch_leaves_when_it_is_full_or_has_waited_and_is_cut_short_of_6_mb() {
    let rig = Rig::new();
    let (worker, calls) = batched(&rig, 50, secs(0));
    rig.start_many(53, &json!("a"));
    assert_eq!(rig.invoke(worker.clone().batch_time(secs(3))).await.unwrap().succeeded, 53);
    assert_eq!(sizes(&calls), [50, 3]);
    let [full, rest] = [0, 1].map(|index| calls.lock().unwrap()[index].0 - rig.began);
    assert_about(full, 0.2);
    assert_about(rest, 3.2);

    rig.start_many(50, &json!("a".repeat(250_000)));
    rig.invoke(worker).await.unwrap();
    assert_eq!(sizes(&calls)[2..], [23, 23, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_fails_is_malformed_or_is_revoked_spoils_no_other_and_each_has_its_heartbeats() {
    let rig = Rig::new();
    let tasks = [json!("ab"), json!("fail"), json!(7), json!("revoked"), json!("abc")].map(|input| rig.start(input));
    let stop = async {
        sleep(secs(5)).await;
        rig.stack.stand_in.with(|model, now| model.stop(now, tasks[3]));
    };
    let summary = tokio::join!(rig.invoke(batched(&rig, 5, secs(45)).0), stop).0.unwrap();
    assert_eq!(
        [rig.output(tasks[0]), rig.failure(tasks[1]).0, rig.failure(tasks[2]).0, rig.output(tasks[4])],
        ["2", "Worker.Retryable", "Worker.InvalidInput", "3"]
    );
    assert_eq!((summary.revoked, rig.network.calls(Op::Heartbeat).len()), (1, 4 * 4 + 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_panics_or_gives_too_few_results_fails_each_of_its_tasks() {
    for (input, error) in [("panic", "Worker.Panicked"), ("short", "Worker.InvalidOutput")] {
        let rig = Rig::new();
        let tasks = ["a", input].map(|input| rig.start(json!(input)));
        rig.invoke(batched(&rig, 2, secs(0)).0).await.unwrap();
        assert_eq!(tasks.map(|task| rig.failure(task).0), [error; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_breaker_counts_calls_in_which_every_task_failed() {
    for (second, stopped) in [("ok", Stopped::Idle), ("fail", Stopped::Paused)] {
        let rig = Rig::new();
        (0..40).for_each(|n| assert_eq!(rig.start(json!(if n % 4 == 3 { second } else { "fail" })), n));
        let (worker, calls) = batched(&rig, 4, secs(1));
        assert_eq!(rig.invoke(worker.concurrency(4).breaker_failures(3)).await.unwrap().stopped, stopped);
        assert!(stopped == Stopped::Idle || sizes(&calls) == [4, 4, 4, 1, 1], "{:?}", sizes(&calls));
    }
}

#[tokio::test(start_paused = true)]
async fn the_rate_counts_calls_so_batches_of_50_drain_at_least_20_times_as_fast() {
    let mut rates = Vec::new();
    for (size, count) in [(1, 200), (50, 5_000)] {
        let rig = Rig::new();
        rig.start_many(count, &json!("a"));
        let (worker, calls) = batched(&rig, size, secs(0.2));
        assert_eq!(rig.invoke(worker.tasks_per_second(5.0)).await.unwrap().succeeded, count as u64);
        let calls = calls.lock().unwrap();
        assert!(calls.windows(2).all(|pair| pair[1].0 - pair[0].0 >= secs(0.199)));
        rates.push(count as f64 / (calls[calls.len() - 1].0 + secs(0.2) - rig.began).as_secs_f64());
    }
    println!("tasks a second, single and in batches: {rates:.1?}");
    assert!(rates[1] >= 20.0 * rates[0]);
}

#[tokio::test(start_paused = true)]
async fn settings_that_do_not_go_with_a_batch_are_refused_and_its_wait_counts_in_the_budget() {
    let rig = Rig::new();
    let worker = || batched(&rig, 50, secs(0)).0;
    for (wrong, part) in [
        (worker().concurrency(49), "raise WORKER_CONCURRENCY to 50"),
        (worker().pass_token(true), "no single token"),
        (worker().batch_size(0), "has a batch handler"),
        (worker().handler(async |_: Value, _| Ok(())), "takes one task"),
        (worker().batch_time(secs(250)), "needs 350 s"),
    ] {
        assert_mentions(rig.invoke(wrong).await.unwrap_err(), &[part]);
    }
}
