//! One task: its handler, its heartbeats and its report.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::network::{DENY, Effect, Op, THROTTLE};
use super::rig::{ALWAYS, Rig, assert_about, assert_mentions, secs};
use crate::handler::{Context, Failure, raw_handler};
use crate::model::ErrorKind;

#[tokio::test(start_paused = true)]
async fn heartbeats_begin_one_interval_after_receipt_and_keep_a_long_task_alive() {
    let rig = Rig::new();
    let task = rig.start(json!({"delay_ms": 45_000}));
    rig.invoke(rig.worker()).await.unwrap();
    let beats = rig.network.calls(Op::Heartbeat).into_iter().map(|call| (call.began - rig.began).as_secs());
    assert_eq!(beats.collect::<Vec<_>>(), [10, 20, 30, 40]);
    assert_mentions(rig.output(task), &["SUCCESS"]);
}

#[tokio::test(start_paused = true)]
async fn with_heartbeats_off_a_task_that_timed_out_counts_as_revoked() {
    let rig = Rig::new();
    rig.start(json!({"delay_ms": 45_000}));
    let summary = rig.invoke(rig.worker().heartbeat_interval(secs(0))).await.unwrap();
    assert_eq!((summary.revoked, summary.succeeded, rig.network.calls(Op::Heartbeat).len()), (1, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn two_bad_heartbeats_in_a_row_harm_nothing() {
    for effect in [THROTTLE, Effect::LoseRequest] {
        let rig = Rig::with_state(json!({"HeartbeatSeconds": 25}));
        rig.network.spoil(Op::Heartbeat, effect, 2);
        let task = rig.start(json!({"delay_ms": 90_000}));
        rig.invoke(rig.worker()).await.unwrap();
        assert_mentions(rig.output(task), &["SUCCESS"]);
    }
}

#[tokio::test(start_paused = true)]
async fn throttled_heartbeats_are_retried_with_backoff() {
    let rig = Rig::new();
    rig.network.spoil(Op::Heartbeat, THROTTLE, ALWAYS);
    rig.start(json!({"delay_ms": 25_000}));
    assert_eq!(rig.invoke(rig.worker()).await.unwrap().succeeded, 1);
    let heartbeats = rig.network.calls(Op::Heartbeat).len();
    assert!((5..30).contains(&heartbeats), "{heartbeats} in 15 s");
}

#[tokio::test(start_paused = true)]
async fn denied_heartbeats_stop_the_claiming_and_the_result_is_delivered() {
    let rig = Rig::with_state(json!({}));
    rig.network.spoil(Op::Heartbeat, DENY, ALWAYS);
    rig.start(json!({"delay_ms": 45_000}));
    let (result, late) = tokio::join!(rig.invoke(rig.worker()), rig.start_after(15, json!({})));
    let error = result.unwrap_err();
    assert_eq!((error.summary().unwrap().succeeded, rig.picked_up(late)), (1, None));
    assert_eq!(rig.network.calls(Op::Heartbeat).len(), 4);
    assert_mentions(error, &["states:SendTaskHeartbeat", "AccessDeniedException"]);
}

#[tokio::test(start_paused = true)]
async fn invalid_token_stops_the_heartbeats_but_not_the_report() {
    let rig = Rig::with_state(json!({}));
    rig.network.spoil(Op::Heartbeat, Effect::Refuse("InvalidToken"), ALWAYS);
    rig.start(json!({"delay_ms": 45_000}));
    assert_eq!(rig.invoke(rig.worker()).await.unwrap().succeeded, 1);
    assert_eq!(rig.network.calls(Op::Heartbeat).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_report_throttled_five_times_is_delivered_and_the_handler_runs_once() {
    let (rig, runs) = (Rig::new(), Arc::new(AtomicUsize::new(0)));
    rig.network.spoil(Op::Success, THROTTLE, 5);
    let task = rig.start(json!({}));
    let counter = runs.clone();
    let worker =
        rig.worker().handler(move |_: Value, _| std::future::ready(Ok(counter.fetch_add(1, Ordering::SeqCst))));
    assert_eq!(rig.invoke(worker).await.unwrap().succeeded, 1);
    assert_eq!((rig.output(task).as_str(), runs.load(Ordering::SeqCst)), ("0", 1));
}

#[tokio::test(start_paused = true)]
async fn heartbeats_go_on_until_the_report_is_confirmed() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, Effect::LoseRequest, 10);
    let task = rig.start(json!({}));
    rig.invoke(rig.worker()).await.unwrap();
    assert_mentions(rig.output(task), &["SUCCESS"]);
    assert!(rig.elapsed() > secs(50));
}

#[tokio::test(start_paused = true)]
async fn a_success_whose_reply_is_lost_is_never_followed_by_a_failure() {
    for effect in [Effect::LoseReply, Effect::Break] {
        let rig = Rig::new();
        rig.network.spoil(Op::Success, effect, 1);
        rig.start(json!({}));
        // Heartbeats find the task closed meanwhile, and must not decide its outcome.
        let summary = rig.invoke(rig.worker().heartbeat_interval(secs(1))).await.unwrap();
        assert_eq!((summary.succeeded, summary.revoked, rig.network.calls(Op::Failure).len()), (1, 0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_error_and_cause_are_cut_on_a_character_boundary() {
    let rig = Rig::new();
    let task = rig.start(json!({"fail": {"error": "語".repeat(300), "cause": "語".repeat(34_000)}}));
    rig.invoke(rig.worker()).await.unwrap();
    assert_eq!(rig.failure(task), ("語".repeat(85), "語".repeat(10_922)));
}

#[tokio::test(start_paused = true)]
async fn an_output_of_262_144_bytes_succeeds_and_one_more_is_too_large() {
    let rig = Rig::new();
    let (fits, too_large) = (rig.start(262_144), rig.start(262_145));
    rig.invoke(rig.worker().handler(async |bytes: usize, _| Ok("x".repeat(bytes - 2)))).await.unwrap();
    assert_eq!(rig.output(fits).len(), 262_144);
    let (error, cause) = rig.failure(too_large);
    assert_eq!(error, "Worker.OutputTooLarge");
    assert_mentions(cause, &["262145 bytes"]);
}

#[tokio::test(start_paused = true)]
async fn an_output_that_is_no_json_or_is_rejected_becomes_a_named_failure() {
    let rig = Rig::new();
    let unserializable = rig.start(json!({}));
    rig.invoke(rig.worker().handler(async |_: Value, _| Ok(BTreeMap::from([((1, 2), 3)])))).await.unwrap();
    assert_eq!(rig.failure(unserializable).0, "Worker.InvalidOutput");

    let rejected = rig.start(json!({}));
    let mut worker = rig.worker();
    worker.default_handler = Some(raw_handler(async |_, _| Ok(crate::Reply::Now("{".to_owned()))));
    assert_eq!(rig.invoke(worker).await.unwrap().failed, 1);
    assert_eq!(rig.failure(rejected).0, "Worker.InvalidOutput");
}

#[tokio::test(start_paused = true)]
async fn a_rejected_failure_is_sent_again_bare() {
    let rig = Rig::new();
    rig.network.spoil(Op::Failure, Effect::Refuse("ValidationException"), 1);
    let task = rig.start(json!({"fail": {"error": "Mine"}}));
    assert_eq!(rig.invoke(rig.worker()).await.unwrap().failed, 1);
    assert_eq!(rig.failure(task), (String::new(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn an_unusable_key_fails_the_task_bare_and_then_the_invocation() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, Effect::Refuse("KmsAccessDeniedException"), 1);
    let task = rig.start(json!({}));
    let error = rig.invoke(rig.worker()).await.unwrap_err();
    assert_eq!((rig.failure(task).0.as_str(), error.summary().unwrap().failed), ("", 1));
    assert_mentions(error, &["the state machine's KMS key", "the state machine's role"]);
}

#[tokio::test(start_paused = true)]
async fn an_unusable_key_fails_the_invocation_though_the_task_has_timed_out_meanwhile() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, Effect::Refuse("KmsAccessDeniedException"), 1);
    rig.network.spoil(Op::Failure, Effect::Refuse("TaskTimedOut"), 1);
    rig.start(json!({}));
    let error = rig.invoke(rig.worker()).await.unwrap_err();
    assert_eq!(error.summary().unwrap().revoked, 1);
    assert_mentions(error, &["the state machine's KMS key"]);
}

#[tokio::test(start_paused = true)]
async fn an_unusable_key_after_a_lost_reply_sends_no_failure() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, Effect::Break, 1);
    rig.network.spoil(Op::Success, Effect::Refuse("KmsInvalidStateException"), 1);
    rig.start(json!({}));
    assert_eq!(rig.invoke(rig.worker()).await.unwrap_err().summary().unwrap().unreported, 1);
    assert!(rig.network.calls(Op::Failure).is_empty());
}

#[tokio::test(start_paused = true)]
async fn input_that_does_not_fit_gets_one_report_with_its_json_path() {
    #[derive(Deserialize)]
    struct Order {
        lines: Vec<BTreeMap<String, u32>>,
    }
    let rig = Rig::new();
    let cases = [
        ("null", "at $:"),
        (r#""text""#, "at $:"),
        ("[1]", "at $[0]:"),
        (r#"{"lines":[{"n":-1}]}"#, "at $.lines[0].n:"),
    ];
    let tasks = cases.map(|(input, path)| (rig.start(input), path));
    rig.invoke(rig.worker().handler(async |order: Order, _| Ok(order.lines.len()))).await.unwrap();
    assert_eq!(rig.network.calls(Op::Failure).len(), cases.len());
    for (task, path) in tasks {
        assert_eq!(rig.failure(task).0, "Worker.InvalidInput");
        assert_mentions(rig.failure(task).1, &[path]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_typed_handler_keeps_every_digit_above_2_to_the_53() {
    let rig = Rig::new();
    let task = rig.start("[9007199254740993,18446744073709551615]");
    rig.invoke(rig.worker().handler(async |input: Value, _| Ok(input))).await.unwrap();
    assert_eq!(rig.output(task), "[9007199254740993,18446744073709551615]");
}

#[tokio::test(start_paused = true)]
async fn failures_get_their_stable_names() {
    #[derive(Debug, thiserror::Error)]
    #[error("outer")]
    struct Outer(#[source] std::fmt::Error);

    async fn fail(how: String, _: Context) -> Result<(), Failure> {
        match how.as_str() {
            "question mark" => Err(Outer(std::fmt::Error))?,
            "retry" => Err(Failure::retryable("busy")),
            name => Err(Failure::new(name, "why")),
        }
    }
    let rig = Rig::new();
    let cases = [
        ("question mark", "Worker.TaskFailed", "outer: an error occurred when formatting an argument"),
        ("retry", "Worker.Retryable", "busy"),
        ("Mine", "Mine", "why"),
        ("States.Timeout", "Worker.States.Timeout", "why"),
        (" ", "Worker.TaskFailed", "why"),
    ];
    let tasks = cases.map(|(how, error, cause)| (rig.start(json!(how)), error, cause));
    assert_eq!(rig.invoke(rig.worker().handler(fail)).await.unwrap().failed, 5);
    for (task, error, cause) in tasks {
        assert_eq!(rig.failure(task), (error.to_owned(), cause.to_owned()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_fails_its_own_task_and_the_others_finish() {
    async fn touchy(seconds: u32, _: Context) -> Result<u32, Failure> {
        sleep(secs(seconds)).await;
        assert!(seconds != 2, "not {seconds}");
        Ok(seconds)
    }
    let rig = Rig::new();
    let tasks = [1, 2, 3].map(|seconds| rig.start(seconds));
    let summary = rig.invoke(rig.worker().handler(touchy)).await.unwrap();
    assert_eq!((summary.succeeded, summary.failed), (2, 1));
    assert_eq!(rig.failure(tasks[1]), ("Worker.Panicked".to_owned(), "not 2".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_stopped_execution_cancels_its_handler_at_the_next_heartbeat_and_frees_the_slot() {
    async fn careful(is_long: bool, context: Context) -> Result<(), Failure> {
        if is_long {
            context.cancelled().await;
            sleep(secs(1)).await;
        }
        Ok(())
    }
    let rig = Rig::new();
    let (long, next) = (rig.start(true), rig.start(false));
    let stop = async {
        sleep(secs(12)).await;
        rig.stack.stand_in.with(|model, now| model.stop(now, long));
    };
    let (summary, ()) = tokio::join!(rig.invoke(rig.worker().concurrency(1).handler(careful)), stop);
    let summary = summary.unwrap();
    assert_eq!((summary.revoked, summary.succeeded), (1, 1));
    // The heartbeat at 20 s, and then the handler's second of cleaning up.
    assert_about(rig.picked_up(next).unwrap(), 21);
    let token = rig.network.calls(Op::Poll)[0].token.clone();
    assert!(rig.network.calls(Op::Success).iter().all(|call| call.token != token));
}

#[tokio::test(start_paused = true)]
async fn a_task_may_run_until_the_reserve_and_is_then_reported_and_dropped() {
    let (rig, alive) = (Rig::new(), Arc::new(()));
    let task = rig.start(json!({}));
    let witness = Arc::downgrade(&alive);
    let worker = rig.worker().handler(move |_: Value, context: Context| {
        let alive = witness.upgrade();
        async move {
            assert_about(context.time_left().unwrap(), 295);
            assert!(context.deadline().is_some() && !context.is_cancelled());
            pending::<()>().await;
            Ok(alive.is_some())
        }
    });
    assert_eq!(rig.invoke(worker).await.unwrap().failed, 1);
    assert_eq!((rig.failure(task).0.as_str(), Arc::strong_count(&alive)), ("Worker.DeadlineExceeded", 1));
    // The report doesn't wait for the two seconds that this handler has for cleaning up.
    assert_about(rig.network.calls(Op::Failure)[0].began - rig.began, 295);
    assert_about(rig.elapsed(), 297);
}

#[tokio::test(start_paused = true)]
async fn a_report_that_never_gets_through_ends_half_a_second_before_the_deadline() {
    for effect in [THROTTLE, Effect::LoseRequest] {
        let rig = Rig::new();
        rig.network.spoil(Op::Failure, effect, ALWAYS);
        rig.start(json!({"fail": {}}));
        let error = rig.invoke(rig.worker()).await.unwrap_err();
        assert_eq!((error.kind(), error.summary().unwrap().unreported), (ErrorKind::ReportFailed, 1));
        assert!((secs(297)..=secs(299.501)).contains(&rig.elapsed()), "{:?}", rig.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_role_without_send_task_success_claims_no_more_and_names_the_action() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, DENY, ALWAYS);
    rig.start_many(10, &json!({}));
    let error = rig.invoke(rig.worker().concurrency(1)).await.unwrap_err();
    let summary = error.summary().unwrap();
    assert_eq!((summary.received, summary.unreported, rig.network.calls(Op::Success).len()), (1, 1, 1));
    assert_mentions(error, &["states:SendTaskSuccess", "AccessDeniedException"]);
}
