//! No bad outcome is called fine, and a fault that would hit every task stops the claiming.

use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::time::sleep;

use super::network::{ERROR_500, Effect, Op};
use super::rig::{ALWAYS, Logs, Rig, assert_mentions, secs};
use crate::config::PollMode;
use crate::handler::{Context, Failure, Reply};
use crate::model::{ErrorKind, Stopped};
use crate::service::Service;

const EXPIRED: Effect = Effect::Refuse("ExpiredTokenException");
const KMS_DENIED: Effect = Effect::Refuse("KmsAccessDeniedException");

#[tokio::test(start_paused = true)]
async fn a_report_that_is_refused_until_the_task_times_out_is_revoked_and_an_unclear_one_unconfirmed() {
    for (effect, counts) in [(EXPIRED, (0, 1, 0)), (ERROR_500, (1, 0, 1)), (Effect::LoseRequest, (1, 0, 1))] {
        let (rig, logs) = (Rig::with_state(json!({"TimeoutSeconds": 20})), Logs::capture());
        let began = rig.began;
        rig.network
            .follow(move |op| if op == Op::Success && began.elapsed() < secs(25) { effect } else { Effect::Pass });
        rig.start(json!({}));
        let summary = rig.invoke(rig.worker()).await.unwrap();
        assert_eq!((summary.succeeded, summary.revoked, summary.unconfirmed), counts);
        assert_eq!(logs.with("got no clear reply").len() as u64, summary.unconfirmed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_poll_whose_reply_is_lost_is_counted_with_a_warning() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    rig.network.spoil(Op::Poll, Effect::Break, 1);
    rig.network.spoil(Op::Poll, ERROR_500, 1);
    rig.start(json!({}));
    let summary = rig.invoke(rig.worker()).await.unwrap();
    assert_eq!(
        (summary.lost_polls, summary.received, logs.with("stays unanswered until its state's timeout").len()),
        (1, 0, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn ten_refused_reports_in_a_row_stop_the_claiming_and_the_log_has_the_reply() {
    for (effect, code) in [(Effect::Refuse("InvalidToken"), "InvalidToken"), (KMS_DENIED, "KmsAccessDenied")] {
        let (rig, logs) = (Rig::new(), Logs::capture());
        rig.network.spoil(Op::Success, effect, ALWAYS);
        rig.start_many(200, &json!({}));
        let error = rig.invoke(rig.worker().concurrency(1)).await.unwrap_err();
        assert_eq!((error.kind(), error.summary().unwrap().received), (ErrorKind::ReportFailed, 10));
        assert_mentions(error, &["10 times in a row", code]);
        assert_mentions(&logs.with("SendTaskSuccess")[0], &[code]);
    }
}

#[tokio::test(start_paused = true)]
async fn reports_that_meet_an_unusable_key_now_and_then_stop_no_other() {
    let rig = Rig::new();
    let mut reports = 0;
    rig.network.follow(move |op| {
        reports += usize::from(op == Op::Success);
        if op == Op::Success && reports % 40 == 0 { KMS_DENIED } else { Effect::Pass }
    });
    rig.start_many(500, &json!({}));
    let error = rig.invoke(rig.worker()).await.unwrap_err();
    assert_eq!(error.summary().map(|summary| (summary.succeeded, summary.failed)), Some((488, 12)));
}

#[tokio::test(start_paused = true)]
async fn release_machines_in_the_wrong_order_are_reported_and_reach_no_handler() {
    let rig = Rig::new();
    let [other, _, release] = rig.add_activity("other");
    let worker = rig.worker().activity_arn(format!("{},{other}", rig.stack.activity));
    let error = rig.invoke(worker.release_arn(format!("{release},{}", rig.stack.release))).await.unwrap_err();
    assert_eq!((error.kind(), error.summary().unwrap().received), (ErrorKind::InvalidSettings, 0));
    assert_mentions(error, &["sends its no-op tasks to", "same order"]);
}

#[tokio::test(start_paused = true)]
async fn markers_that_another_worker_keeps_taking_get_a_warning() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    let thief = || rig.stack.stand_in.poll(&rig.stack.activity, "thief");
    let summary = tokio::join!(thief(), thief(), thief(), rig.invoke(rig.worker())).3.unwrap();
    assert_eq!((summary.releases, logs.with("Another worker probably took those tasks").len()), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn a_long_running_worker_gives_refused_credentials_a_minute_and_warns_of_any_outage_each_minute() {
    for (op, code) in
        [(Op::Poll, "ExpiredTokenException"), (Op::Poll, "UnrecognizedClientException"), (Op::Success, "ExpiredToken")]
    {
        let rig = Rig::new();
        rig.start(json!({}));
        rig.network.spoil(op, Effect::Refuse(code), ALWAYS);
        assert_mentions(rig.run_for(rig.worker().concurrency(1), 1_000).await.unwrap_err(), &[code, "credentials"]);
        assert!((secs(60)..secs(63)).contains(&rig.elapsed()), "{:?}", rig.elapsed());
    }
    let (rig, logs) = (Rig::new(), Logs::capture());
    rig.network.spoil(Op::Poll, ERROR_500, ALWAYS);
    rig.run_for(rig.worker().poll_mode(PollMode::Wait), 590).await.unwrap();
    assert_eq!(logs.with("failed, and is retried").len(), 10);
}

#[tokio::test(start_paused = true)]
async fn json_that_no_parser_likes_drains_and_options_in_the_wrong_place_are_refused() {
    let rig = Rig::new();
    let plan = rig.worker().plan().unwrap();
    let invoke = async |event: &str| plan.invoke(&rig.host(Some(secs(300))), event).await;
    let odd = format!(r#""a": 1e999, "\ud800": "\udc00", "deep": {}{}"#, "[".repeat(200), "]".repeat(200));
    let wake_up = r#"{"source": "aws.states", "detail": {"input": "{\"worker\": {\"max_tasks\": 1}}"}}"#;
    for event in [&format!("{{{odd}}}"), "1e999", r#"{"detail": {"worker": "Ada"}, "plan": {"max_tasks": 1}}"#, wake_up]
    {
        assert_eq!(invoke(event).await.unwrap().stopped, Stopped::Idle, "{event}");
    }
    rig.start_many(2, &json!({}));
    assert_eq!(invoke(&format!(r#"{{{odd}, "worker": {{"max_tasks": 1}}}}"#)).await.unwrap().received, 1);
    let options = json!({"worker": {"max_tasks": 1}});
    for event in [
        serde_json::from_str(include_str!("../../tests/inputs/options-under-detail.json")).unwrap(),
        json!(options.to_string()),
        json!([options]),
        json!({"detail": options.to_string()}),
        json!({"detail": {"max_tasks": 1}}),
        json!({"Records": [{"body": options.to_string()}]}),
        json!({"maxTasks": 1}),
        json!({"worker.max_tasks": 1}),
    ] {
        assert_eq!(invoke(&event.to_string()).await.unwrap_err().kind(), ErrorKind::InvalidEvent, "{event}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_context_is_cancelled_when_its_task_ends_unless_it_was_deferred() {
    let (rig, contexts) = (Rig::new(), Arc::new(Mutex::new(Vec::new())));
    let kept = contexts.clone();
    let worker = rig.worker().concurrency(1).handler(move |how: u8, context: Context| {
        kept.lock().unwrap().push(context);
        async move {
            sleep(secs(1)).await;
            assert!(how != 2, "as asked");
            if how == 1 {
                Err(Failure::new("Mine", ""))
            } else {
                Ok(if how == 3 { Reply::Deferred } else { Reply::Now(()) })
            }
        }
    });
    (0..4).for_each(|how| assert_eq!(rig.start(how), how));
    rig.invoke(worker).await.unwrap();
    assert_eq!(Vec::from_iter(contexts.lock().unwrap().iter().map(Context::is_cancelled)), [true, true, true, false]);
}
