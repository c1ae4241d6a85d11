//! Limits that hold across overlapping invocations, and what they leave of the throughput and the latency.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::network::{DENY, ERROR_500, Effect, OnDrop, Op};
use super::rig::{ALWAYS, Logs, Rig, assert_mentions, secs};
use super::simulation::most_at_once;
use crate::handler::{Context, Failure};
use crate::model::{ErrorKind, Stopped, Summary};
use crate::worker::Builder;

/// When each handler began and ended.
type Runs = Arc<Mutex<Vec<(Instant, Instant)>>>;

/// Its handler takes as many seconds as its input says.
fn timed(rig: &Rig) -> (Builder, Runs) {
    let runs = Runs::default();
    let record = runs.clone();
    let worker = rig.worker().table("limits").handler(move |seconds: f64, _| {
        let (began, record) = (Instant::now(), record.clone());
        async move {
            let _end = OnDrop(|| record.lock().unwrap().push((began, Instant::now())));
            sleep(secs(seconds)).await;
            Ok(())
        }
    });
    (worker, runs)
}

/// A tick a minute, each in a process of its own.
pub(super) async fn ticks(rig: &Arc<Rig>, worker: &Builder, minutes: u32) -> Vec<Summary> {
    let (mut invocations, began) = (JoinSet::new(), Instant::now());
    for minute in 0..minutes {
        sleep_until(began + secs(minute * 60)).await;
        let (rig, worker) = (rig.clone(), worker.clone());
        invocations.spawn(async move { rig.invoke(worker).await.unwrap() });
    }
    invocations.join_all().await
}

async fn wake(rig: &Rig, worker: &Builder) -> Summary {
    rig.invoke_with(worker.clone(), rig.wake_event(), Some(secs(300))).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_hours_backlog_uses_its_limit_and_never_passes_it() {
    for (slots, rate, slow_one_in, least) in
        [(3, None, 0, 0.95), (3, None, 500, 0.90), (64, Some(5.0), 0, 0.95), (64, Some(5.0), 500, 0.90)]
    {
        let rig = Arc::new(Rig::new());
        for number in 1..=20_000 {
            rig.start(if number % slow_one_in.max(1) == 0 && slow_one_in > 0 { 90 } else { 1 });
        }
        let (worker, runs) = timed(&rig);
        ticks(&rig, &rate.into_iter().fold(worker.concurrency(slots), Builder::tasks_per_second), 60).await;
        let (mut runs, end) = (runs.lock().unwrap().clone(), rig.began + secs(3_600));
        runs.sort();
        runs.retain(|(began, _)| *began < end);
        let busy: Duration = runs.iter().map(|(began, ended)| *ended.min(&end) - *began).sum();
        let used = rate.map_or(busy.as_secs_f64() / slots as f64, |rate| runs.len() as f64 / rate) / 3_600.0;
        println!("{slots} slots, rate {rate:?}, one slow task in {slow_one_in}: {:.1}% used", used * 100.0);
        assert!(used >= least && most_at_once(runs.iter().copied()) <= slots, "{used}");
        assert!(rate.is_none() || runs.windows(2).all(|pair| pair[1].0 - pair[0].0 >= secs(0.199)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_wakes_the_worker_is_picked_up_within_3_s_at_any_moment_of_a_holders_life() {
    // A holder that goes idle and closes, and one that a slow task keeps until after its last poll.
    let closing = (0..150).map(|step| (0.0, 4.0 + f64::from(step) * 0.01));
    let busy = (0..580).map(|step| (280.0, f64::from(step) * 0.5 + 0.003));
    let mut longest = Duration::ZERO;
    for (first_task, at) in closing.chain(busy) {
        // The wake-up comes a second after its task, or a second before.
        for (task_delay, wake_delay) in [(0.0, 1.0), (1.0, 0.0)] {
            let rig = Rig::with_state(json!({}));
            let worker = timed(&rig).0.concurrency(3).heartbeat_interval(secs(0));
            rig.start(first_task);
            let woken = async {
                sleep(secs(at + wake_delay)).await;
                wake(&rig, &worker).await
            };
            let tasks = async { [rig.start_after(at + task_delay, json!(0)).await, rig.start(0)] };
            let (_, _, tasks) = tokio::join!(wake(&rig, &worker), woken, tasks);
            let picked_up = rig.picked_up(tasks[1]).unwrap_or_else(|| panic!("the wake-up at {at} s was lost"));
            longest = longest.max(picked_up.saturating_sub(secs(at + task_delay)));
        }
    }
    println!("the longest wait was {longest:?}");
    assert!(longest <= secs(3));
}

#[tokio::test(start_paused = true)]
async fn those_who_are_turned_away_read_the_lease_once_and_an_idle_tick_hardly_any() {
    let rig = Rig::new();
    let worker = timed(&rig).0.watch_arns(rig.stack.machine.as_str());
    let warm = worker.clone().plan().unwrap();
    for _ in 0..5 {
        assert_eq!(rig.invoke_plan(&warm, &json!({}), Some(secs(300))).await.unwrap().stopped, Stopped::NothingRunning);
        sleep(secs(59)).await;
    }
    let table_calls = || rig.network.calls(Op::TableRead).len() + rig.network.calls(Op::TableWrite).len();
    assert_eq!(table_calls(), 1);
    rig.start(20);
    let others = async {
        sleep(secs(1)).await;
        let before = table_calls();
        let stopped = [rig.invoke(worker.clone()).await.unwrap().stopped, wake(&rig, &worker).await.stopped];
        // The wake-up also adds to the count of wake-ups.
        assert_eq!((stopped, table_calls() - before), ([Stopped::AlreadyAwake; 2], 3));
    };
    assert_eq!(tokio::join!(rig.invoke(worker.clone()), others).0.unwrap().succeeded, 1);
}

#[tokio::test(start_paused = true)]
async fn a_table_that_cannot_be_reached_or_read_means_no_poll() {
    for (op, effect) in [
        (Op::TableRead, DENY),
        (Op::TableWrite, DENY),
        (Op::TableWrite, ERROR_500),
        (Op::TableRead, Effect::LoseRequest),
    ] {
        let rig = Rig::new();
        rig.network.spoil(op, effect, ALWAYS);
        let error = rig.invoke(timed(&rig).0).await.unwrap_err();
        assert_eq!((error.kind(), error.summary().unwrap().polls), (ErrorKind::LeaseFailed, 0));
        assert!(rig.elapsed() < secs(20));
        assert_mentions(error, &["dynamodb:", "limits"]);
    }
    let rig = Rig::new();
    let newer = json!({"format": 2, "revision": 1}).as_object().unwrap().clone();
    rig.stack.stand_in.with(|model, _| model.table.by_id.insert(rig.stack.activity.to_string(), newer));
    assert_mentions(rig.invoke(timed(&rig).0).await.unwrap_err(), &["format 2", "upgrade"]);
    assert!(rig.network.calls(Op::Poll).is_empty());
}

#[tokio::test(start_paused = true)]
async fn reads_that_fail_now_and_then_do_not_hide_that_every_write_fails() {
    let (rig, mut reads) = (Rig::new(), [Effect::Pass, ERROR_500].into_iter().cycle());
    rig.network.follow(move |op| if op == Op::TableRead { reads.next().unwrap() } else { ERROR_500 });
    assert_eq!(rig.invoke(timed(&rig).0).await.unwrap_err().kind(), ErrorKind::LeaseFailed);
    assert!(rig.elapsed() < secs(20), "it took {:?}", rig.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_could_not_read_the_table_polls_again_as_soon_as_it_can() {
    let rig = Rig::new();
    let (began, tasks) = (rig.began, rig.start_many(100, &json!(0.1)));
    let is_down = move |op| op == Op::TableRead && (secs(1)..secs(10)).contains(&began.elapsed());
    rig.network.follow(move |op| if is_down(op) { ERROR_500 } else { Effect::Pass });
    rig.invoke(timed(&rig).0.concurrency(1)).await.unwrap();
    let back = rig
        .network
        .calls(Op::TableRead)
        .iter()
        .find_map(|read| read.replied.filter(|_| read.began >= began + secs(10)));
    let back = back.unwrap() - began;
    let pick_ups = || tasks.iter().map(|task| rig.picked_up(*task).unwrap());
    assert!(!pick_ups().any(|at| (secs(8)..back).contains(&at)), "it polled while it could not see a pause");
    assert!(pick_ups().any(|at| (back..back + secs(0.2)).contains(&at)));
}

#[tokio::test(start_paused = true)]
async fn a_long_running_worker_renews_and_ends_its_work_before_an_expiry_that_it_cannot_put_off() {
    async fn endless(_: Value, context: Context) -> Result<(), Failure> {
        assert!(context.deadline().is_none());
        std::future::pending().await
    }
    let rig = Rig::new();
    let (task, began) = (rig.start(0), rig.began);
    let is_down =
        move |op| matches!(op, Op::TableRead | Op::TableWrite) && (secs(1_000)..secs(2_000)).contains(&began.elapsed());
    rig.network.follow(move |op| if is_down(op) { ERROR_500 } else { Effect::Pass });
    let watch = async {
        sleep(secs(990)).await;
        assert!(rig.ending(task).is_none());
        assert_eq!(rig.invoke(timed(&rig).0).await.unwrap().stopped, Stopped::AlreadyAwake);
        sleep(secs(170)).await;
        assert_mentions(rig.failure(task).1, &["could not renew"]);
        rig.start(0)
    };
    let (summary, queued) = tokio::join!(rig.run_for(rig.worker().table("limits").handler(endless), 2_100), watch);
    assert!(summary.unwrap().received == 2 && rig.picked_up(queued) >= Some(secs(2_000)));
    assert!(rig.stack.stand_in.with(|model, _| model.table.get(rig.stack.activity.as_str()))["holder"].is_null());
}

#[tokio::test(start_paused = true)]
async fn a_timeout_too_short_for_a_hand_over_gets_a_warning() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    for (timeout, warnings) in [(165, 0), (150, 1)] {
        rig.invoke_with(timed(&rig).0, json!({}), Some(secs(timeout))).await.unwrap();
        assert_eq!(logs.with("Raise the timeout by 15 s").len(), warnings);
    }
}
