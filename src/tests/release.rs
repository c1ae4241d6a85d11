//! Ending polls with markers.

use serde_json::json;
use tokio::time::sleep;

use super::network::{DENY, Effect, Op, THROTTLE};
use super::rig::{ALWAYS, Rig, assert_about, assert_mentions, secs};
use crate::config::PollMode;
use crate::drain::marker;
use crate::model::{ErrorKind, Stopped};
use crate::service::Service;

async fn send_marker(rig: &Rig) {
    let input = marker(&rig.stack.activity).to_string();
    rig.stack.stand_in.start_execution(&rig.stack.release, None, &input).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_marker_is_answered_and_is_no_task() {
    let rig = Rig::new();
    let summary = rig.invoke(rig.worker()).await.unwrap();
    assert_eq!((summary.polls, summary.releases, summary.received, summary.succeeded), (1, 1, 0, 0));
    assert_eq!(rig.output(0), "{}");
}

#[tokio::test(start_paused = true)]
async fn a_stale_marker_is_answered_in_every_mode_and_polling_goes_on() {
    for mode in [PollMode::Release, PollMode::Wait, PollMode::HangUp] {
        let rig = Rig::new();
        send_marker(&rig).await;
        let (summary, task) = tokio::join!(rig.invoke(rig.worker().poll_mode(mode)), rig.start_after(3, json!({})));
        assert_eq!((summary.unwrap().received, rig.output(0).as_str()), (1, "{}"));
        assert_about(rig.picked_up(task).unwrap(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_whole_marker_is_one_whichever_activity_it_names() {
    let rig = Rig::new();
    let exact = marker(&rig.stack.activity);
    let mut larger = exact.clone();
    larger["value"] = json!(1);
    let foreign = exact.to_string().replace(":sample", ":other");
    for input in [larger.to_string(), foreign, json!({"value": exact}).to_string(), format!("{exact:#}")] {
        rig.start(input);
    }
    assert_eq!(rig.invoke(rig.worker()).await.unwrap().received, 2);
    assert_eq!(exact, json!({"sfn-activity-worker:release": rig.stack.activity.as_str()}));
}

#[tokio::test(start_paused = true)]
async fn a_real_task_that_beats_the_marker_is_run_and_ends_the_idleness() {
    let rig = Rig::new();
    rig.network.spoil(Op::Start, Effect::Late(secs(1)), 1);
    let (summary, first, second) =
        tokio::join!(rig.invoke(rig.worker()), rig.start_after(5.5, json!({})), rig.start_after(9, json!({})));
    assert_eq!((summary.unwrap().succeeded, rig.open_polls()), (2, 0));
    assert!(rig.ending(first).is_some() && rig.ending(second).is_some());
    assert_about(rig.elapsed(), 14);
}

#[tokio::test(start_paused = true)]
async fn each_return_to_idleness_gets_fresh_rounds_at_once() {
    let rig = Rig::new();
    rig.network.spoil(Op::Start, Effect::Late(secs(0.5)), ALWAYS);
    // Each of these beats a marker, so three rounds are gone before the last idle spell.
    let tasks = async {
        for _ in 0..3 {
            rig.start_after(1.25, json!({})).await;
        }
    };
    let summary = tokio::join!(rig.invoke(rig.worker().poll_time(secs(1))), tasks).0.unwrap();
    assert_eq!((summary.succeeded, summary.releases), (3, 4));
    assert_about(rig.elapsed(), 3.0 * 1.25 + 1.0 + 0.5);
}

#[tokio::test(start_paused = true)]
async fn a_stolen_marker_is_sent_again() {
    let rig = Rig::new();
    let thief = rig.stack.stand_in.poll(&rig.stack.activity, "thief");
    let (stolen, summary) = tokio::join!(thief, rig.invoke(rig.worker()));
    assert!(stolen.unwrap().is_some());
    assert_eq!((summary.unwrap().releases, rig.open_polls()), (2, 0));
    assert_about(rig.elapsed(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_release_that_keeps_failing_is_given_up_and_the_poll_waited_out() {
    for (effect, attempts) in [(THROTTLE, 3), (Effect::LoseRequest, 3), (DENY, 1)] {
        let rig = Rig::new();
        rig.network.spoil(Op::Start, effect, ALWAYS);
        let summary = rig.invoke(rig.worker()).await.unwrap();
        assert_eq!((summary.stopped, summary.releases, rig.open_polls()), (Stopped::Idle, 0, 0));
        assert_eq!(rig.network.calls(Op::Start).len(), attempts);
        assert_about(rig.elapsed(), 60);
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_ends_open_polls_by_release_too() {
    let rig = Rig::new();
    rig.network.spoil(Op::Failure, DENY, ALWAYS);
    rig.start(json!({"fail": {}}));
    let error = rig.invoke(rig.worker().min_pollers(3)).await.unwrap_err();
    assert_eq!((error.summary().unwrap().releases, rig.open_polls()), (3, 0));
    assert_about(rig.elapsed(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_idle_worker_that_may_not_report_says_so() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, DENY, ALWAYS);
    let error = rig.invoke(rig.worker()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ReportFailed);
    assert_mentions(error, &["states:SendTaskSuccess"]);
}

#[tokio::test(start_paused = true)]
async fn a_marker_whose_answer_is_throttled_does_not_hold_the_invocation_or_fail_it() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, THROTTLE, ALWAYS);
    assert_eq!(rig.invoke(rig.worker()).await.unwrap().stopped, Stopped::Idle);
    assert!(rig.elapsed() < secs(9.2));
}

#[tokio::test(start_paused = true)]
async fn overlapping_invocations_both_end_soon() {
    let rig = Rig::new();
    let later = async {
        sleep(secs(2)).await;
        rig.invoke(rig.worker()).await
    };
    let (first, second) = tokio::join!(rig.invoke(rig.worker().poll_time(secs(8))), later);
    assert_eq!((first.unwrap().received, second.unwrap().received, rig.open_polls()), (0, 0, 0));
    assert!(rig.elapsed() < secs(12), "{:?}", rig.elapsed());
}
