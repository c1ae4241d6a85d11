//! The time between an invocation's last poll and its end, in which a poll that is still open may bring a task.

use serde_json::json;
use tokio::time::sleep;

use super::calls::Calls;
use super::queues::Queues;
use super::rig::{Rig, secs};
use crate::config::PollMode;
use crate::lease::Pause;

/// A poll and its task need 100 s, so this leaves 2 s in which to open polls.
pub(super) const SHORT_TIMEOUT: u32 = 102;

#[tokio::test(start_paused = true)]
async fn a_pause_that_comes_after_the_last_poll_has_opened_holds_back_its_task() {
    let (rig, calls) = (Rig::new(), Calls::new());
    let worker = calls.serve(rig.worker().table("limits").requeue(true).poll_mode(PollMode::Wait));
    let operator = async {
        sleep(secs(10)).await;
        let pause = Some(Pause::by_operator(None));
        rig.edit_item(rig.stack.activity.as_str(), |item| item.back_pressure.scope.operator.pause = pause);
        rig.start_after(11, json!({})).await
    };
    let (summary, execution) = tokio::join!(rig.invoke_with(worker, json!({}), Some(secs(SHORT_TIMEOUT))), operator);
    assert_eq!((summary.unwrap().received, calls.all().len()), (1, 0));
    assert_eq!(rig.failure(execution).0, "Worker.Requeued");
}

#[tokio::test(start_paused = true)]
async fn a_named_limit_that_nobody_waits_for_is_kept_for_the_last_polls() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 3}), &[1]), Calls::new());
    let worker = calls.serve(queues.worker.clone().poll_mode(PollMode::Wait));
    let arrival = async {
        sleep(secs(30)).await;
        queues.start(0, 1.0);
    };
    let (summary, ()) = tokio::join!(queues.rig.invoke_with(worker, json!({}), Some(secs(SHORT_TIMEOUT))), arrival);
    assert_eq!(summary.unwrap().succeeded, 1);
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_has_had_its_max_tasks_is_served_by_the_next_tick_though_it_shares_a_limit() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 3}), &[1, 1]), Calls::new());
    // The long call keeps the first invocation going, and with it the polls of the second queue.
    queues.start(0, 190.0);
    queues.start(0, 1.0);
    let worker = calls.serve(queues.worker.clone());
    let first = queues.rig.invoke_with(worker.clone(), json!({"worker": {"max_tasks": 1}}), Some(secs(300)));
    let ticks = async {
        sleep(secs(60)).await;
        queues.tick(&worker, secs(240)).await;
    };
    tokio::join!(first, ticks).0.unwrap();
    assert_eq!(calls.within(0..70).len(), 2, "{:?}", calls.all());
}

#[tokio::test(start_paused = true)]
async fn no_sweep_of_jobs_begins_so_late_that_the_deadline_fails_it() {
    // The second sweep is due a little after 180 s, and a sweep has to end a second before the deadline.
    for step in 0..20 {
        let (rig, calls) = (Rig::new(), Calls::new());
        rig.start(json!({"seconds": 900}));
        let worker = calls.serve(rig.worker().table("limits").count_deferred(true).reserve_time(secs(1)));
        let timeout = secs(181.0 + 0.02 * f64::from(step));
        assert_eq!(rig.invoke_with(worker, json!({}), Some(timeout)).await.unwrap().received, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_from_a_last_poll_does_not_make_way_for_a_queue_that_is_empty() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 3}), &[1, 1]), Calls::new());
    let worker = calls.serve(queues.worker.clone().poll_mode(PollMode::Wait));
    // After this one it is the other queue's turn.
    queues.start(0, 0.1);
    let arrival = async {
        sleep(secs(30)).await;
        queues.start(0, 0.1);
    };
    let (summary, ()) = tokio::join!(queues.rig.invoke_with(worker, json!({}), Some(secs(SHORT_TIMEOUT))), arrival);
    assert_eq!(summary.unwrap().succeeded, 2);
}
