//! Skipping a tick while nothing runs, and waking when something starts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::network::{DENY, Effect, Op, THROTTLE};
use super::rig::{Logs, Rig, secs};
use crate::builtin::echo;
use crate::handler::{Answer, BoxFuture, Context, Handler, Scope, Starting};
use crate::model::{Error, ErrorKind, Stopped, Summary};
use crate::worker::Builder;

async fn invoke(rig: &Rig, worker: Builder, event: Value) -> Result<Summary, Error> {
    rig.invoke_with(worker, event, Some(secs(300))).await
}

fn with_second_machine(rig: &Rig) -> Builder {
    let other = rig.stack.stand_in.add_machine("other", &rig.stack.activity, json!({})).unwrap();
    rig.worker().watch_arns(format!("{other},{}", rig.stack.machine))
}

#[tokio::test(start_paused = true)]
async fn with_nothing_running_a_tick_is_one_round_trip() {
    let rig = Rig::new();
    let summary = rig.invoke(with_second_machine(&rig)).await.unwrap();
    assert_eq!((json!(summary)["stopped"].as_str(), summary.polls), (Some("nothing_running"), 0));
    assert_eq!((rig.elapsed(), rig.network.records().len()), (secs(0.02), 2));
    assert!(rig.metrics.lock().unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn one_running_machine_is_enough_to_poll() {
    let rig = Rig::new();
    rig.start(json!({}));
    assert_eq!(rig.invoke(with_second_machine(&rig)).await.unwrap().succeeded, 1);
}

#[tokio::test(start_paused = true)]
async fn any_error_means_a_poll_and_no_second_question() {
    for effect in [THROTTLE, DENY, Effect::LoseReply] {
        let rig = Rig::new();
        rig.network.spoil(Op::List, effect, 1);
        assert_eq!(rig.invoke(with_second_machine(&rig)).await.unwrap().stopped, Stopped::Idle);
        assert_eq!(rig.network.calls(Op::List).len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wake_up_and_a_long_running_worker_ask_nothing() {
    let rig = Rig::new();
    let started: Value = serde_json::from_str(include_str!("../../events/execution-started.json")).unwrap();
    let scheduled: Value = serde_json::from_str(include_str!("../../events/task-scheduled.json")).unwrap();
    for event in [scheduled, json!({"source": "aws.states"}), started] {
        assert_eq!(invoke(&rig, rig.watching_worker(), event).await.unwrap().stopped, Stopped::Idle);
    }
    rig.stop.signal();
    assert_eq!(rig.invoke_with(rig.watching_worker(), json!({}), None).await.unwrap().stopped, Stopped::Shutdown);
    assert!(rig.network.calls(Op::List).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_is_too_short_shows_while_nothing_runs() {
    let rig = Rig::new();
    let error = rig.invoke_with(rig.watching_worker(), json!({}), Some(secs(30))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimeoutTooShort);
}

#[tokio::test(start_paused = true)]
async fn a_question_that_hangs_still_leaves_time_for_a_poll() {
    let rig = Rig::new();
    rig.network.spoil(Op::List, Effect::LoseReply, 1);
    rig.start(json!({}));
    assert_eq!(rig.invoke_with(rig.watching_worker(), json!({}), Some(secs(102))).await.unwrap().succeeded, 1);
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_1300_starts_wakes_one_drain_which_alone_starts_its_handler() {
    struct CountsStarts(Arc<AtomicUsize>);
    impl Handler for CountsStarts {
        fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
            echo::handler().call(input, context)
        }

        fn start(&self, _: &Arc<Scope>) -> Option<Starting> {
            self.0.fetch_add(1, Ordering::Relaxed);
            None
        }
    }

    let (rig, starts) = (Arc::new(Rig::new()), Arc::<AtomicUsize>::default());
    let mut invocations = JoinSet::new();
    for _ in 0..1_300 {
        let (rig, mut worker) = (rig.clone(), rig.watching_worker().table("limits"));
        worker.default_handler = Some(Arc::new(CountsStarts(starts.clone())));
        rig.start(json!({}));
        invocations.spawn(async move { invoke(&rig, worker, rig.wake_event()).await.unwrap() });
    }
    let (aside, drains): (Vec<_>, Vec<_>) =
        invocations.join_all().await.into_iter().partition(|summary| summary.stopped == Stopped::AlreadyAwake);
    assert_eq!((drains.len(), drains[0].succeeded, starts.load(Ordering::Relaxed)), (1, 1_300, 1));
    assert!(aside.iter().all(|summary| summary.polls + summary.releases == 0));
}

#[tokio::test(start_paused = true)]
async fn the_release_machine_never_wakes_the_worker() {
    let rig = Rig::new();
    let event = json!({"source": "aws.states", "detail": {"stateMachineArn": rig.stack.release.as_str()}});
    assert_eq!(invoke(&rig, rig.worker(), event).await.unwrap().stopped, Stopped::AlreadyAwake);
    assert!(rig.network.records().is_empty());
}

#[tokio::test(start_paused = true)]
async fn once_the_hourly_poll_has_met_an_unlisted_machines_task_ticks_poll_and_raise_the_alarm() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    let unlisted = rig.stack.stand_in.add_machine("unlisted", &rig.stack.activity, json!({})).unwrap();
    let worker = rig.watching_worker().table("limits");
    let hourly = || invoke(&rig, worker.clone(), json!({"worker": {"always_poll": true}}));
    let tick = async |worker: &Builder| invoke(&rig, worker.clone(), json!({})).await.unwrap().stopped;
    let alarms = || rig.metrics.lock().unwrap().iter().filter(|(_, line)| line.contains(r#""Unwatched":1"#)).count();

    // This one starts just after the worker has asked what runs.
    assert_eq!(tokio::join!(hourly(), rig.start_after(0.015, json!({}))).0.unwrap().succeeded, 1);
    assert_eq!((tick(&worker).await, alarms()), (Stopped::NothingRunning, 0));

    sleep(secs(3_600)).await;
    rig.start_on(&unlisted, "{}");
    assert_eq!(hourly().await.unwrap().succeeded, 1);
    assert_eq!((logs.with("Add the task's state machine to WORKER_WATCH_ARNS").len(), alarms()), (1, 1));
    assert_eq!((tick(&worker).await, alarms()), (Stopped::Idle, 2));

    let with_both = worker.clone().watch_arns(format!("{},{unlisted}", rig.stack.machine));
    assert_eq!(tick(&with_both).await, Stopped::NothingRunning);
    sleep(secs(24 * 3_600)).await;
    assert_eq!((tick(&worker).await, alarms()), (Stopped::NothingRunning, 2));
}
