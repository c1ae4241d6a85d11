//! Back-pressure: the worker stops claiming while the work can't succeed.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::fleet::ticks;
use super::rig::{EPOCH, Logs, Rig, assert_mentions, secs};
use crate::cli::local::sample_state;
use crate::config::PollMode;
use crate::handler::Failure;
use crate::lease::{Pause, Request};
use crate::model::Stopped;
use crate::stand_in::execution::Ending;

#[tokio::test(start_paused = true)]
async fn a_ten_minute_outage_fails_no_execution_for_good_and_draining_resumes_within_six() {
    for (executions, seconds, mode) in [
        (40, 0.0, PollMode::Release),
        (40, 1.0, PollMode::Wait),
        (1_000, 0.0, PollMode::Release),
        (1_000, 1.0, PollMode::Release),
    ] {
        let rig = Arc::new(Rig::with_state(sample_state().unwrap()));
        let (tasks, began) = (rig.start_many(executions, &json!({})), rig.began);
        let worker =
            rig.worker().table("limits").poll_mode(mode).breaker_failures(10).handler(move |_: Value, _| async move {
                sleep(secs(seconds)).await;
                if began.elapsed() < secs(600) { Err(Failure::retryable("the vendor is down")) } else { Ok(()) }
            });
        ticks(&rig, &worker, 20).await;
        assert!(tasks.iter().all(|task| matches!(rig.ending(*task), Some(Ending::Succeeded { .. }))));
        let resumed = tasks.iter().filter_map(|task| rig.picked_up(*task)).min().unwrap() - secs(600);
        println!("{executions} executions, {mode}: draining resumed after {resumed:?}");
        assert!(resumed <= secs(360));
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_release_fails_at_most_the_concurrency_and_30_tasks_in_an_hour() {
    for (slots, seconds) in [(1, 0), (64, 0), (64, 2)] {
        let rig = Arc::new(Rig::new());
        rig.start_many(1_000, &json!({"delay_ms": seconds * 1_000, "fail": {"error": "Worker.Panicked"}}));
        let summaries = ticks(&rig, &rig.worker().table("limits").concurrency(slots).breaker_failures(10), 60).await;
        let failed: u64 = summaries.iter().map(|summary| summary.failed).sum();
        println!("{slots} slots, {seconds} s a task: {failed} failed");
        assert!((20..=slots as u64 + 30).contains(&failed));
        assert_eq!(summaries.iter().find(|it| it.stopped != Stopped::Paused), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_wait_is_sat_out_and_a_long_one_is_kept_by_the_process_and_not_billed() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    let is_first_call = std::sync::atomic::AtomicBool::new(true);
    let worker = rig.worker().concurrency(1).handler(move |seconds: u32, _| {
        std::future::ready(match seconds {
            0 => Ok(()),
            8 if !is_first_call.swap(false, std::sync::atomic::Ordering::Relaxed) => Ok(()),
            _ => Err(Failure::retry_after(secs(seconds), "slow down")),
        })
    });
    let (plan, tasks) = (worker.plan().unwrap(), [8, 100_000, 0].map(|seconds| rig.start(seconds)));
    let invoke = async || rig.invoke_plan(&plan, &json!({}), Some(secs(300))).await.unwrap();
    assert_eq!((invoke().await.stopped, rig.failure(tasks[1]).0.as_str()), (Stopped::Paused, "Worker.Retryable"));
    assert!(rig.output(tasks[0]) == "null" && (secs(8)..secs(11)).contains(&rig.elapsed()));
    assert_mentions(&logs.with("paused")[1]["cause"], &["told to wait for 90000 s"]);
    assert_eq!(logs.with("cut to 25 hours").len(), 1);
    assert!(rig.metrics.lock().unwrap().iter().any(|(_, line)| line.contains(r#""Paused":1"#)));
    sleep(secs(89_980)).await;
    assert_eq!(invoke().await.polls, 0);
    sleep(secs(15)).await;
    assert_eq!(invoke().await.succeeded, 1);
}

#[tokio::test(start_paused = true)]
async fn an_operators_pause_stops_a_running_invocation_within_10_s_and_the_next_tick_writes_nothing() {
    let rig = Rig::new();
    let tasks = rig.start_many(500, &json!({"delay_ms": 1_000}));
    let (table, id) = (&rig.stack.stand_in, rig.stack.activity.as_str());
    let pause = async {
        sleep(secs(20.1)).await;
        let mut item = Request::Read.send(table, id).await.unwrap().unwrap();
        item.back_pressure.scope.operator.pause =
            Some(Pause { cause: "as asked".to_owned(), ..Pause::by_operator(Some(EPOCH + 100_000)) });
        Request::Write(Box::new(item)).send(table, id).await.unwrap().unwrap();
    };
    let worker = rig.worker().table("limits").concurrency(3);
    assert_eq!(tokio::join!(rig.invoke(worker.clone()), pause).0.unwrap().stopped, Stopped::Paused);
    assert!(tasks.iter().filter_map(|task| rig.picked_up(*task)).max() < Some(secs(30)) && rig.open_polls() == 0);

    let calls = rig.network.records().len();
    assert_eq!(
        (rig.invoke(worker.clone()).await.unwrap().stopped, rig.network.records().len()),
        (Stopped::Paused, calls + 1)
    );
    sleep(secs(80)).await;
    assert!(rig.invoke(worker).await.unwrap().succeeded > 400);
}
