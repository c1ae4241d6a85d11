//! Tasks that are answered later, by whoever holds the token.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::time::sleep;

use super::network::{DENY, Effect, Op, THROTTLE};
use super::rig::{ALWAYS, Rig, assert_about, assert_mentions, secs};
use crate::handler::{Context, Failure, Reply};
use crate::model::{ErrorKind, TaskToken};
use crate::worker::Callbacks;

/// Defers `count` tasks through two slots, and returns their tokens as links would carry them.
async fn defer(rig: &Rig, count: usize) -> (Callbacks, Vec<TaskToken>) {
    let links = Arc::new(Mutex::new(vec![String::new(); count]));
    let outbox = links.clone();
    let worker = rig.worker().concurrency(2).handler(move |number: usize, context: Context| {
        outbox.lock().unwrap()[number] = context.token().to_url_safe();
        async { Ok(Reply::<()>::Deferred) }
    });
    (0..count).for_each(|number| assert_eq!(rig.start(number), number));
    let summary = rig.invoke(worker).await.unwrap();
    assert_eq!((summary.received, summary.deferred), (count as u64, count as u64));
    let tokens = links.lock().unwrap().iter().map(|link| TaskToken::from_url_safe(link).unwrap()).collect();
    (Callbacks::with_service(rig.network.clone(), "us-east-1"), tokens)
}

#[tokio::test(start_paused = true)]
async fn a_thousand_pass_through_two_slots_and_are_answered_months_later() {
    let rig = Rig::with_state(json!({}));
    let (callbacks, tokens) = defer(&rig, 1_000).await;
    sleep(secs(10_000_000)).await;
    assert!(rig.network.calls(Op::Heartbeat).is_empty() && (0..1_000).all(|id| rig.ending(id).is_none()));
    for (id, token) in tokens.iter().enumerate() {
        callbacks.succeed(token, id).await.unwrap();
        assert_eq!(rig.output(id), id.to_string());
    }
}

#[tokio::test(start_paused = true)]
async fn the_holder_heartbeats_and_answers_through_transient_errors_and_only_once() {
    let rig = Rig::new();
    let (callbacks, tokens) = defer(&rig, 1).await;
    rig.network.spoil(Op::Heartbeat, THROTTLE, 3);
    rig.network.spoil(Op::Failure, Effect::LoseReply, 1);
    for _ in 0..5 {
        callbacks.heartbeat(&tokens[0]).await.unwrap();
        sleep(secs(20)).await;
    }
    callbacks.fail(&tokens[0], Failure::new("Rejected", "語".repeat(50_000))).await.unwrap();
    assert_eq!(rig.failure(0).0, "Rejected");
    for token in [&tokens[0], &TaskToken::new("made up")] {
        assert_eq!(callbacks.succeed(token, 1).await.unwrap_err().kind(), ErrorKind::TaskClosed);
        assert_eq!(callbacks.heartbeat(token).await.unwrap_err().kind(), ErrorKind::TaskClosed);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unusable_output_fails_the_task_and_tells_the_caller() {
    let rig = Rig::new();
    let (callbacks, tokens) = defer(&rig, 2).await;
    let error = callbacks.succeed(&tokens[0], "x".repeat(262_143)).await.unwrap_err();
    assert_eq!((error.kind(), rig.failure(0).0.as_str()), (ErrorKind::OutputRejected, "Worker.OutputTooLarge"));
    let error = callbacks.succeed(&tokens[1], HashMap::from([((1, 2), 3)])).await.unwrap_err();
    assert_mentions(error, &["Worker.InvalidOutput"]);
}

#[tokio::test(start_paused = true)]
async fn a_callback_that_cannot_be_delivered_ends_in_its_time_and_names_the_action() {
    let rig = Rig::new();
    let (callbacks, tokens) = defer(&rig, 1).await;
    rig.network.spoil(Op::Heartbeat, DENY, ALWAYS);
    assert_mentions(callbacks.heartbeat(&tokens[0]).await.unwrap_err(), &["states:SendTaskHeartbeat"]);
    rig.network.spoil(Op::Success, Effect::LoseRequest, ALWAYS);
    let before = rig.elapsed();
    let error = callbacks.retry_time(secs(1)).succeed(&tokens[0], 1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ReportFailed);
    assert_about(rig.elapsed() - before, 1);
}

#[test]
fn a_token_survives_a_url_and_a_mail_that_wraps_it() {
    let mut random = fastrand::Rng::with_seed(1);
    for length in 1..=2_048 {
        let token = TaskToken::new(String::from_iter((0..length).map(|_| random.char('!'..='~'))));
        let link = token.to_url_safe();
        assert!(link.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)));
        let (head, tail) = link.split_at(link.len() / 2);
        assert_eq!(TaskToken::from_url_safe(&format!(" {head}\r\n{tail}==\n")).unwrap(), token);
    }
    assert_eq!(TaskToken::new("a+b/c=???>").to_url_safe(), "YStiL2M9Pz8_Pg");
    for bad in ["", "a+b/", "____", &"QUFB".repeat(700), &"A".repeat(1 << 20)] {
        assert_eq!(TaskToken::from_url_safe(bad).unwrap_err().kind(), ErrorKind::InvalidToken);
    }
}

#[test]
fn callbacks_need_a_region() {
    assert_mentions(Callbacks::new(&aws_config::SdkConfig::builder().build()).unwrap_err(), &["AWS_REGION"]);
}
