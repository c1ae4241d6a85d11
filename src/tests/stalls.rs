//! No queue stalls in silence: what a dead holder, a table outage or a passing fault costs.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::fleet::ticks;
use super::network::{ERROR_500, Effect, Network, Op};
use super::rig::{ALWAYS, Logs, Rig, assert_mentions, secs};
use crate::drain::Host;
use crate::handler::{Context, Failure};
use crate::model::{Stop, Stopped};
use crate::worker::{Activity, Builder};

fn shared(rig: &Rig) -> Builder {
    rig.worker().table("limits").concurrency(3)
}

fn is_table_call(op: Op) -> bool {
    matches!(op, Op::TableRead | Op::TableWrite)
}

/// The longest time in which no task was picked up, between the first pick-up and the last.
fn longest_gap(rig: &Rig, tasks: &[usize]) -> Duration {
    let mut pick_ups = Vec::from_iter(tasks.iter().filter_map(|task| rig.picked_up(*task)));
    pick_ups.sort();
    pick_ups.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
}

/// A tick a minute with this timeout. They may fail.
async fn ticks_with_timeout(rig: &Arc<Rig>, worker: &Builder, minutes: u32, seconds: u32) {
    let mut invocations = tokio::task::JoinSet::new();
    for _ in 0..minutes {
        let (rig, worker) = (rig.clone(), worker.clone());
        invocations.spawn(async move { rig.invoke_with(worker, json!({}), Some(secs(seconds))).await });
        sleep(secs(60)).await;
    }
    invocations.join_all().await;
}

#[tokio::test(start_paused = true)]
async fn a_killed_holder_costs_two_minutes_and_its_task_time_whatever_the_timeout() {
    for (function_timeout, task_seconds) in [(300, 30), (900, 30), (900, 600)] {
        let rig = Arc::new(Rig::with_state(json!({})));
        let tasks = rig.start_many(3_000, &json!({"delay_ms": 1_000}));
        let worker = shared(&rig).task_time(secs(task_seconds));
        let holder = rig.invoke_with(worker.clone(), json!({}), Some(secs(function_timeout)));
        assert!(timeout(secs(10), holder).await.is_err());
        ticks_with_timeout(&rig, &worker, 16, function_timeout).await;
        let gap = longest_gap(&rig, &tasks);
        assert!((secs(task_seconds)..secs(120 + task_seconds + 5)).contains(&gap), "{gap:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_table_outage_of_20_s_costs_little_more_than_itself() {
    let rig = Arc::new(Rig::new());
    let tasks = rig.start_many(2_000, &json!({"delay_ms": 1_000}));
    let began = rig.began;
    rig.network.follow(move |op| {
        let is_down = is_table_call(op) && (secs(10)..secs(30)).contains(&began.elapsed());
        if is_down { ERROR_500 } else { Effect::Pass }
    });
    ticks_with_timeout(&rig, &shared(&rig), 8, 300).await;
    let gap = longest_gap(&rig, &tasks);
    assert!(gap < secs(25), "{gap:?}");
}

#[tokio::test(start_paused = true)]
async fn a_holder_whose_polls_all_fail_makes_way_for_a_spare_within_90_s() {
    for (fault, spare_is_a_tick) in [(ERROR_500, false), (ERROR_500, true), (Effect::LoseRequest, false)] {
        let rig = Arc::new(Rig::new());
        let broken = Network::new(rig.stack.stand_in.clone(), secs(0.02));
        broken.spoil(Op::Poll, fault, ALWAYS);
        let host = Host { service: broken.clone(), table: Some(broken), stop: Stop::default(), ..rig.host(None) };
        let plan = shared(&rig).plan().unwrap();
        let task = rig.start(json!({}));
        let spare = async {
            sleep(secs(1)).await;
            match spare_is_a_tick {
                true => drop(ticks(&rig, &shared(&rig), 3).await),
                false => drop(rig.run_for(shared(&rig), 180).await.unwrap()),
            }
        };
        // The broken worker never returns.
        tokio::select! {
            result = plan.invoke(&host, "{}") => panic!("{result:?}"),
            () = spare => {}
        }
        assert!(rig.picked_up(task).is_some_and(|at| at <= secs(90)), "{fault:?}: {:?}", rig.picked_up(task));
    }
}

#[tokio::test(start_paused = true)]
async fn a_faster_rate_applies_at_once() {
    let rig = Rig::new();
    let tasks = rig.start_many(20, &json!({}));
    assert_eq!(rig.invoke(shared(&rig).tasks_per_second(0.0005)).await.unwrap().received, 1);
    let deployed = rig.elapsed();
    rig.invoke(shared(&rig).tasks_per_second(10.0)).await.unwrap();
    assert!(rig.picked_up(tasks[19]).is_some_and(|at| at < deployed + secs(5)));
}

#[tokio::test(start_paused = true)]
async fn a_slow_rate_is_kept_to_the_second_and_its_gaps_are_not_billed() {
    let rig = Rig::new();
    let tasks = rig.start_many(4, &json!({}));
    let mut billed = Duration::ZERO;
    for minute in 0..55 {
        tokio::time::sleep_until(rig.began + secs(minute * 60)).await;
        let began = rig.elapsed();
        rig.invoke(shared(&rig).tasks_per_second(0.001)).await.unwrap();
        billed += rig.elapsed() - began;
    }
    assert!(billed < secs(4 * 60), "{billed:?}");
    assert!((secs(1_000)..secs(1_003)).contains(&longest_gap(&rig, &tasks)));
}

#[tokio::test(start_paused = true)]
async fn a_long_running_worker_with_a_table_retries_a_report_with_new_credentials() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, Effect::Refuse("UnrecognizedClientException"), 3);
    rig.start(json!({}));
    assert_eq!(rig.run_for(shared(&rig), 100).await.unwrap().succeeded, 1);
}

#[tokio::test(start_paused = true)]
async fn a_long_running_worker_that_thaws_after_its_lease_reports_what_it_has_and_goes_on() {
    let rig = Rig::with_state(json!({}));
    let finished = rig.start(json!({"delay_ms": 20_000}));
    let unfinished = rig.start(json!({"delay_ms": 2_000_000}));
    let freeze = async {
        sleep(secs(10)).await;
        // Nothing runs while the clock jumps.
        tokio::time::advance(secs(600)).await;
        rig.start_after(100, json!({})).await
    };
    let (summary, later) = tokio::join!(rig.run_for(shared(&rig), 1_000), freeze);
    assert_eq!(summary.unwrap().unreported, 0);
    assert!(rig.ending(finished).is_some() && rig.output(later).contains("SUCCESS"));
    assert_eq!(rig.failure(unfinished).0, "Worker.Shutdown");
}

#[tokio::test(start_paused = true)]
async fn a_table_that_loses_every_second_reply_is_not_flooded() {
    for function_timeout in [Some(secs(300)), None] {
        for loses_first in [false, true] {
            let rig = Rig::new();
            rig.start_many(1_000, &json!({"delay_ms": 1_000}));
            let mut is_lost = !loses_first;
            rig.network.follow(move |op| {
                is_lost ^= is_table_call(op);
                if is_lost && is_table_call(op) { Effect::Break } else { Effect::Pass }
            });
            let _ = timeout(secs(200), rig.invoke_with(shared(&rig), json!({}), function_timeout)).await;
            let calls = rig.network.records().iter().filter(|call| is_table_call(call.op)).count();
            assert!(calls < 400, "{calls} calls");
            assert!(rig.network.calls(Op::Success).len() > 400, "{function_timeout:?}, {loses_first}");
        }
    }
}

async fn count(tasks: Vec<(Value, Context)>) -> Result<Vec<Result<usize, Failure>>, Failure> {
    Ok(vec![Ok(tasks.len()); tasks.len()])
}

#[tokio::test(start_paused = true)]
async fn a_batch_whose_tasks_are_revoked_while_it_waits_leaves_no_lease_behind() {
    let rig = Rig::with_state(json!({"TimeoutSeconds": 3}));
    rig.start(json!({}));
    // The second task falls into a poll that was opened for the first one's batch, and waits 20 s for its start.
    let late = rig.start_after(0.5, json!({}));
    let worker = shared(&rig).batch_handler(count).batch_size(2).batch_time(secs(0.1)).min_pollers(2);
    let worker = worker.tasks_per_second(0.05).heartbeat_interval(secs(1));
    let event = json!({"worker": {"max_tasks": 2}});
    let (summary, _) = tokio::join!(rig.invoke_with(worker, event, Some(secs(300))), late);
    assert_eq!(summary.unwrap().revoked, 1);
    let item = rig.stack.stand_in.with(|model, _| model.table.get(rig.stack.activity.as_str()));
    assert!(item["holder"].is_null(), "{item:?}");
}

#[tokio::test(start_paused = true)]
async fn a_large_batch_at_a_slow_rate_fits_the_budget_and_large_inputs_still_get_their_time() {
    let worker = |rig: &Rig| {
        let checked = async |tasks: Vec<(Value, Context)>| {
            assert!(tasks[0].1.time_left() >= Some(secs(30)));
            count(tasks).await
        };
        rig.worker().batch_handler(checked).concurrency(1_000).batch_size(500).tasks_per_second(0.1).batch_time(secs(5))
    };
    let rig = Rig::new();
    let tasks = rig.start_many(1_000, &json!({}));
    assert_eq!(rig.invoke(worker(&rig)).await.unwrap().succeeded, 1_000);
    assert_eq!(rig.output(tasks[0]), "500");

    let rig = Rig::new();
    rig.start_many(600, &json!("x".repeat(250_000)));
    let summary = rig.invoke(worker(&rig)).await.unwrap();
    assert_eq!((summary.stopped, summary.failed), (Stopped::Budget, 0));
}

#[tokio::test(start_paused = true)]
async fn a_wake_up_polls_only_the_activity_that_it_names() {
    let rig = Rig::new();
    let [other, machine, release] = rig.add_activity("other");
    let worker = shared(&rig).activity(Activity::new(other.as_str()).release_arn(release.as_str()));
    rig.start_on(&machine, json!({}));
    let event = json!({"source": "sfn-activity-worker", "detail": {"activity": other.as_str()}});
    let summary = rig.invoke_with(worker, event, Some(secs(300))).await.unwrap();
    assert_eq!((summary.succeeded, summary.activities.len()), (1, 2));
    assert!(rig.network.records().iter().all(|call| call.resource.as_ref() != Some(&rig.stack.activity)));
}

#[tokio::test(start_paused = true)]
async fn the_log_says_why_no_task_is_claimed_when_that_changes_and_names_the_way_out_of_a_dead_holders_slots() {
    let rig = Rig::with_state(json!({}));
    let logs = Logs::capture();
    let reasons =
        || Vec::from_iter(logs.with("the worker is not taking tasks").iter().map(|line| line["reason"].clone()));
    rig.start_many(100, &json!({"delay_ms": 5_000}));
    let worker = shared(&rig).task_time(secs(600));
    let invoke = || rig.invoke_with(worker.clone(), json!({}), Some(secs(900)));
    assert!(timeout(secs(50), invoke()).await.is_err());
    assert_eq!(reasons(), ["concurrency"]);

    assert_eq!(invoke().await.unwrap().stopped, Stopped::AlreadyAwake);
    sleep(secs(120)).await;
    let began = rig.elapsed();
    assert_eq!(invoke().await.unwrap().stopped, Stopped::Budget);
    assert!(rig.elapsed() - began < secs(1));
    assert_eq!(reasons(), ["concurrency", "not_holder", "concurrency"]);
    let message = &logs.with("the worker is not taking tasks")[2]["message"];
    assert_mentions(message, &["its 3 slots stay taken until 2027-01-15T08:12:", "resume --force"]);
}

#[tokio::test(start_paused = true)]
async fn a_task_runs_to_the_deadline_while_renewals_succeed_and_ends_with_the_lease_when_they_fail() {
    for (table_fails, error) in [(false, None), (true, Some("Worker.Shutdown"))] {
        let rig = Rig::new();
        let task = rig.start(json!({"delay_ms": 800_000}));
        let began = rig.began;
        rig.network.follow(move |op| {
            let is_down = table_fails && is_table_call(op) && began.elapsed() > secs(5);
            if is_down { ERROR_500 } else { Effect::Pass }
        });
        let result = rig.invoke_with(shared(&rig), json!({}), Some(secs(900))).await;
        assert_eq!(result.is_err().then(|| rig.failure(task).0).as_deref(), error);
        assert!(rig.elapsed() < secs(if table_fails { 151 } else { 806 }), "{:?}", rig.elapsed());
    }
}
