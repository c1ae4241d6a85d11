//! When polls start, how many there are, and why a drain stops.

use serde_json::{Value, json};
use tokio::time::sleep;

use super::network::{DENY, ERROR_500, Effect, Op, THROTTLE};
use super::rig::{ALWAYS, Rig, assert_about, assert_mentions, secs};
use crate::config::PollMode;
use crate::handler::Context;
use crate::model::{ErrorKind, Resource, Stopped};
use crate::stand_in::arn;

#[tokio::test(start_paused = true)]
async fn a_task_scheduled_just_after_an_idle_invocation_is_run_by_the_next() {
    for (mode, idle_seconds) in [(PollMode::Release, 5), (PollMode::Wait, 60)] {
        let rig = Rig::new();
        let summary = rig.invoke(rig.worker().poll_mode(mode)).await.unwrap();
        assert_eq!((summary.stopped, summary.polls, summary.received, rig.open_polls()), (Stopped::Idle, 1, 0, 0));
        assert_about(rig.elapsed(), idle_seconds);

        let task = rig.start_after(0.1, json!({"value": 7})).await;
        sleep(secs(55)).await;
        rig.invoke(rig.worker().poll_mode(mode)).await.unwrap();
        assert_eq!(rig.output(task), r#"{"result":"SUCCESS","echo":7}"#);
    }
}

#[tokio::test(start_paused = true)]
async fn hanging_up_is_quick_and_strands_the_next_task() {
    let rig = Rig::new();
    let worker = rig.worker().poll_mode(PollMode::HangUp);
    let summary = rig.invoke(worker.clone()).await.unwrap();
    assert_eq!((summary.stopped, summary.releases), (Stopped::Idle, 0));
    assert_about(rig.elapsed(), 5);

    let task = rig.start_after(1, json!({})).await;
    sleep(secs(54)).await;
    assert_eq!(rig.invoke(worker).await.unwrap().received, 0);
    assert_eq!(rig.failure(task).0, "States.Timeout");
}

#[tokio::test(start_paused = true)]
async fn hang_up_closes_its_polls_when_only_a_tasks_time_and_the_reserve_are_left() {
    let rig = Rig::new();
    rig.start(json!({"delay_ms": 25_000}));
    let invocation = rig.invoke_with(rig.worker().poll_mode(PollMode::HangUp), json!({}), Some(secs(50)));
    let (summary, in_time, too_late) =
        tokio::join!(invocation, rig.start_after(9, json!({})), rig.start_after(15.5, json!({})));
    assert_eq!(summary.unwrap().succeeded, 2);
    assert!(rig.ending(in_time).is_some() && rig.ending(too_late).is_none());
}

#[tokio::test(start_paused = true)]
async fn a_task_that_arrives_59_s_into_the_last_poll_gets_its_full_time() {
    let rig = Rig::new();
    let invocation = rig.invoke_with(rig.worker().poll_mode(PollMode::Wait), json!({}), Some(secs(100)));
    let (summary, task) = tokio::join!(invocation, rig.start_after(59, json!({"delay_ms": 30_000})));
    let summary = summary.unwrap();
    assert_eq!((summary.stopped, summary.polls, summary.succeeded), (Stopped::Budget, 1, 1));
    assert_mentions(rig.output(task), &["SUCCESS"]);
    assert_about(rig.elapsed(), 89);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_is_claimed_only_while_the_budget_lasts() {
    let rig = Rig::new();
    rig.start_many(100, &json!({"delay_ms": 9_000}));
    let summary = rig.invoke(rig.worker().concurrency(1)).await.unwrap();
    // Polls start at 0, 9, … 198 s, and none after 300 - 65 - 30 - 5.
    assert_eq!((summary.stopped, summary.received, summary.succeeded), (Stopped::Budget, 23, 23));
}

#[tokio::test(start_paused = true)]
async fn an_invocation_too_short_for_one_poll_gives_the_sum_and_the_fix() {
    let rig = Rig::new();
    let error = rig.invoke_with(rig.worker(), json!({}), Some(secs(99.9))).await.unwrap_err();
    assert_eq!((error.kind(), rig.network.records().len()), (ErrorKind::TimeoutTooShort, 0));
    assert_mentions(
        error,
        &["99.9 s left", "needs 100 s", "65 s (the longest poll) + 30 s (WORKER_TASK_SECONDS)", "Raise"],
    );

    let error = rig.invoke_with(rig.worker().poll_mode(PollMode::HangUp), json!({}), Some(secs(30))).await.unwrap_err();
    assert_mentions(error, &["needs 40 s", "5 s (WORKER_POLL_SECONDS)"]);
}

#[tokio::test(start_paused = true)]
async fn one_500_does_not_stop_polling_or_count_as_idle_time() {
    let rig = Rig::new();
    rig.network.spoil(Op::Poll, ERROR_500, 1);
    let task = rig.start(json!({}));
    assert_eq!(rig.invoke(rig.worker()).await.unwrap().stopped, Stopped::Idle);
    assert_mentions(rig.output(task), &["SUCCESS"]);
}

#[tokio::test(start_paused = true)]
async fn backoff_is_not_idleness() {
    let rig = Rig::new();
    rig.network.spoil(Op::Poll, THROTTLE, 12);
    assert_eq!(rig.invoke(rig.worker()).await.unwrap().stopped, Stopped::Idle);
    let healthy_since = rig.network.calls(Op::Poll)[12].began;
    assert!(healthy_since - rig.began > secs(6));
    assert_about(healthy_since.elapsed(), 5);
}

#[tokio::test(start_paused = true)]
async fn polls_that_all_fail_back_off_and_then_fail_the_invocation() {
    let rig = Rig::new();
    rig.network.spoil(Op::Poll, ERROR_500, ALWAYS);
    let error = rig.invoke(rig.worker().min_pollers(8)).await.unwrap_err();
    assert_eq!((error.kind(), error.summary().unwrap().stopped), (ErrorKind::PollFailed, Stopped::Error));
    assert!((secs(30)..secs(33)).contains(&rig.elapsed()), "{:?}", rig.elapsed());
    assert!((20..45).contains(&error.summary().unwrap().polls), "{:?}", error.summary());
    assert_mentions(error, &["InternalFailure", "30 s", "activity:sample"]);
}

#[tokio::test(start_paused = true)]
async fn a_short_budget_does_not_hide_polls_that_all_fail() {
    for effect in [ERROR_500, Effect::LoseRequest] {
        let rig = Rig::new();
        rig.network.spoil(Op::Poll, effect, ALWAYS);
        let error = rig.invoke_with(rig.worker(), json!({}), Some(secs(103))).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PollFailed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_denied_poll_names_the_action_once_running_tasks_are_reported() {
    let rig = Rig::new();
    let task = rig.start(json!({"delay_ms": 20_000}));
    let mut polls = 0;
    rig.network.follow(move |op| {
        polls += usize::from(op == Op::Poll);
        if op == Op::Poll && polls > 1 { DENY } else { Effect::Pass }
    });
    let error = rig.invoke(rig.worker()).await.unwrap_err();
    assert_eq!((error.kind(), error.summary().unwrap().polls), (ErrorKind::PollFailed, 2));
    assert_mentions(error, &["states:GetActivityTask", "AccessDeniedException"]);
    assert_mentions(rig.output(task), &["SUCCESS"]);
}

#[tokio::test(start_paused = true)]
async fn a_missing_activity_is_named() {
    let rig = Rig::new();
    let missing = arn(Resource::Activity, "missing").unwrap();
    let error = rig.invoke(rig.worker().activity_arn(missing.as_str())).await.unwrap_err();
    assert_mentions(error, &["ActivityDoesNotExist", missing.as_str()]);
    assert_about(rig.elapsed(), 0);
}

#[tokio::test(start_paused = true)]
async fn early_empty_replies_are_no_hot_loop_and_end_in_idleness() {
    let rig = Rig::new();
    rig.network.spoil(Op::Poll, Effect::Empty, ALWAYS);
    let summary = rig.invoke(rig.worker()).await.unwrap();
    assert_eq!((summary.stopped, summary.polls), (Stopped::Idle, 20));
    assert_about(rig.elapsed(), 5);
}

#[tokio::test(start_paused = true)]
async fn one_slot_claims_three_queued_tasks_one_at_a_time() {
    let rig = Rig::new();
    let tasks = rig.start_many(3, &json!({"delay_ms": 20_000}));
    assert_eq!(rig.invoke(rig.worker().concurrency(1).min_pollers(4)).await.unwrap().succeeded, 3);
    for (task, seconds) in tasks.into_iter().zip([0, 20, 40]) {
        assert_about(rig.picked_up(task).unwrap(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn polls_stay_open_while_a_task_runs_and_idleness_counts_from_its_end() {
    let rig = Rig::new();
    rig.start(json!({"delay_ms": 80_000}));
    let (summary, late) = tokio::join!(rig.invoke(rig.worker()), rig.start_after(70, json!({})));
    assert_eq!(summary.unwrap().releases, 1);
    assert_about(rig.picked_up(late).unwrap(), 70);
    assert_about(rig.elapsed(), 85);
}

#[tokio::test(start_paused = true)]
async fn pollers_grow_only_with_a_backlog() {
    for (tasks, releases) in [(4, 1), (500, 16)] {
        let rig = Rig::new();
        rig.start_many(tasks, &json!({}));
        let summary = rig.invoke(rig.worker()).await.unwrap();
        assert_eq!((summary.succeeded, summary.releases), (tasks as u64, releases));
        assert!(rig.elapsed() < secs(6.1), "{:?}", rig.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn tasks_that_trickle_in_are_no_backlog() {
    let rig = Rig::new();
    let trickle = async {
        for _ in 0..20 {
            rig.start_after(2, json!({})).await;
        }
    };
    let summary = tokio::join!(rig.invoke(rig.worker()), trickle).0.unwrap();
    assert_eq!((summary.succeeded, summary.releases), (20, 1));
}

#[tokio::test(start_paused = true)]
async fn pollers_shrink_as_polls_come_back_empty() {
    let rig = Rig::new();
    rig.start(json!({"delay_ms": 130_000}));
    rig.start_many(200, &json!({}));
    assert_eq!(rig.invoke(rig.worker().min_pollers(2)).await.unwrap().releases, 2);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_pollers_are_all_released() {
    let rig = Rig::new();
    let summary = rig.invoke(rig.worker().min_pollers(100).concurrency(100)).await.unwrap();
    assert_eq!((summary.polls, summary.releases, rig.open_polls()), (100, 100, 0));
    assert_about(rig.elapsed(), 5);
}

#[tokio::test(start_paused = true)]
async fn max_tasks_counts_open_polls() {
    let rig = Rig::new();
    let tasks = rig.start_many(10, &json!({}));
    let event = json!({"worker": {"max_tasks": 3}});
    let summary = rig.invoke_with(rig.worker().min_pollers(8), event, Some(secs(300))).await.unwrap();
    assert_eq!((summary.stopped, summary.polls, summary.succeeded, summary.releases), (Stopped::MaxTasks, 3, 3, 0));
    assert_eq!(tasks.iter().filter_map(|task| rig.picked_up(*task)).count(), 3);
    assert_about(rig.elapsed(), 0);
}

#[tokio::test(start_paused = true)]
async fn any_json_starts_a_drain_and_bad_options_are_refused() {
    let rig = Rig::new();
    let samples = [include_str!("../../events/schedule.json"), include_str!("../../events/scheduler.json")];
    for event in samples.into_iter().chain(["null", "7", r#""worker""#, "[]", r#"{"worker": null}"#]) {
        let summary = rig.invoke_with(rig.worker(), serde_json::from_str(event).unwrap(), Some(secs(300))).await;
        assert_eq!(summary.unwrap().stopped, Stopped::Idle, "{event}");
    }
    rig.start_many(3, &json!({}));
    let as_a_float = rig.invoke_with(rig.worker(), json!({"worker": {"max_tasks": 2.0}}), Some(secs(300))).await;
    assert_eq!(as_a_float.unwrap().received, 2);

    let polls = rig.network.calls(Op::Poll).len();
    for (event, named) in [
        (json!({"worker": {"max_tasks": 1.5}}), "whole number"),
        (json!({"worker": {"max_tasks": "2"}}), "without quotes"),
        (json!({"worker": {"maxTasks": 1}}), "maxTasks"),
        (json!({"worker": {"max_tasks": 0}}), "worker.max_tasks"),
        (json!({"worker": {"always_poll": "yes"}}), "worker.always_poll"),
        (json!({"worker": [1]}), "not an object"),
        (json!({"max_tasks": 1}), "is at the top level"),
        (json!({"Worker": {}}), "is at the top level"),
    ] {
        let error = rig.invoke_with(rig.worker(), event, Some(secs(300))).await.unwrap_err();
        assert_eq!((error.kind(), rig.network.calls(Op::Poll).len()), (ErrorKind::InvalidEvent, polls));
        assert_mentions(error, &[named]);
    }
}

#[tokio::test(start_paused = true)]
async fn each_activity_has_its_own_handler_slots_and_release_machine() {
    let rig = Rig::new();
    let stand_in = &rig.stack.stand_in;
    let other = arn(Resource::Activity, "other").unwrap();
    let machine = stand_in.add_machine("other", &other, json!({})).unwrap();
    let release = stand_in.add_release_machine("other-release", &other).unwrap();
    let slow = rig.start(json!({"delay_ms": 10_000}));
    let quick = stand_in.with(|model, now| model.start(now, &machine, None, "{}".into())).unwrap();

    let worker = rig
        .worker()
        .activity_arn(format!("{},{other}", rig.stack.activity))
        .release_arn(format!("{},{release}", rig.stack.release))
        .concurrency(1)
        .handler_for("other", async |_: Value, context: Context| Ok(context.activity_arn().to_owned()));
    let summary = rig.invoke(worker).await.unwrap();
    assert_eq!((summary.succeeded, summary.releases, rig.open_polls()), (2, 2, 0));
    assert_mentions(rig.output(slow), &["SUCCESS"]);
    assert_eq!(rig.output(quick), json!(other.as_str()).to_string());
    assert_about(rig.picked_up(quick).unwrap(), 0);
    assert_about(rig.elapsed(), 15);
}

#[tokio::test(start_paused = true)]
async fn an_activity_that_the_budget_left_unpolled_is_not_called_idle() {
    let rig = Rig::new();
    let other = arn(Resource::Activity, "other").unwrap();
    rig.stack.stand_in.add_machine("other", &other, json!({})).unwrap();
    let release = rig.stack.stand_in.add_release_machine("other-release", &other).unwrap();
    rig.network.spoil(Op::Poll, Effect::Empty, 1);
    let worker = rig
        .worker()
        .activity_arn(format!("{},{other}", rig.stack.activity))
        .release_arn(format!("{},{release}", rig.stack.release));
    let summary = rig.invoke_with(worker, json!({}), Some(secs(100.1))).await.unwrap();
    assert_eq!((summary.stopped, summary.polls, summary.releases), (Stopped::Budget, 2, 1));
    assert_about(rig.elapsed(), 5);
}
