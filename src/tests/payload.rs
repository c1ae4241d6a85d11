//! Payloads in S3.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::network::{Effect, Op, THROTTLE};
use super::rig::{ALWAYS, Logs, Rig, assert_mentions, secs};
use super::simulation::most_at_once;
use crate::model::ErrorKind;
use crate::worker::Builder;

fn store(rig: &Rig, path: &str, json: impl ToString) -> Value {
    rig.stack.stand_in.with(|model, _| model.objects.insert(path.to_owned(), json.to_string().into()));
    json!({"@middy-store": format!("s3://{path}")})
}

fn worker(rig: &Rig) -> Builder {
    rig.worker().payload_bucket("s3://shop/tasks").handler(async |input: Value, _| Ok(input))
}

#[tokio::test(start_paused = true)]
async fn a_stored_pointer_is_replaced_anywhere_and_one_outside_the_prefix_is_left() {
    let rig = Rig::new();
    let stored: Value = serde_json::from_str(include_str!("../../tests/stored/pointer-1.json")).unwrap();
    store(&rig, &stored["@middy-store"].as_str().unwrap()[5..], "[1]");
    let foreign = [store(&rig, "shop/tasks2/a", 2), store(&rig, "shop/tasks/../a", 3)];
    let tasks = [json!({"a": [0, {"b": stored}], "c": stored, "d": foreign}), stored]
        .map(|input| rig.start(format!(" {input:#}")));
    rig.invoke(worker(&rig)).await.unwrap();
    assert_eq!(
        tasks.map(|task| rig.output(task)),
        [json!({"a": [0, {"b": [1]}], "c": [1], "d": foreign}).to_string(), "[1]".to_owned()]
    );
}

#[tokio::test(start_paused = true)]
async fn a_pointer_that_release_f683321_wrote_is_loaded() {
    let rig = Rig::new();
    let pointer = include_str!("../../tests/stored/f683321/pointer.json");
    store(&rig, "shop/tasks/9cda723bdeb6ab7e4f7d39a740370cb752d2fa3296fbe419fffbe0cc02d3ae1c", "[1]");
    let task = rig.start(pointer);
    rig.invoke(worker(&rig)).await.unwrap();
    assert_eq!(rig.output(task), "[1]");
}

#[tokio::test(start_paused = true)]
async fn only_an_output_over_the_limit_is_stored_and_under_its_hash() {
    let rig = Rig::new();
    let tasks = [262_144, 262_145, 262_145].map(|bytes| rig.start(bytes));
    rig.network.spoil(Op::Upload, THROTTLE, 2);
    rig.invoke(worker(&rig).handler(async |bytes: usize, _| Ok("x".repeat(bytes - 2)))).await.unwrap();
    let [(path, object)] =
        Vec::from_iter(rig.stack.stand_in.with(|model, _| model.objects.clone())).try_into().unwrap();
    assert_eq!((rig.output(tasks[0]).len(), object.len(), path.len()), (262_144, 262_145, "shop/tasks/".len() + 64));
    assert_eq!(
        [rig.output(tasks[1]), rig.output(tasks[2])],
        [0, 0].map(|_| json!({"@middy-store": format!("s3://{path}")}).to_string())
    );
}

#[tokio::test(start_paused = true)]
async fn a_payload_that_is_missing_broken_or_too_large_is_invalid_input_and_an_outage_is_retryable() {
    let rig = Rig::new();
    let huge = store(&rig, "shop/tasks/huge", "1".repeat((50 << 20) + 1));
    let tasks = [json!({"@middy-store": "s3://shop/tasks/none"}), store(&rig, "shop/tasks/cut", "{"), huge]
        .map(|input| rig.start(input));
    rig.invoke(worker(&rig)).await.unwrap();
    assert_eq!(tasks.map(|task| rig.failure(task).0), ["Worker.InvalidInput"; 3]);
    assert_eq!(rig.network.calls(Op::Download).len(), 1);

    rig.network.spoil(Op::Download, THROTTLE, ALWAYS);
    let task = rig.start(store(&rig, "shop/tasks/a", 1));
    rig.invoke(worker(&rig)).await.unwrap();
    assert_eq!(rig.failure(task).0, "Worker.Retryable");
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_takes_no_output_stops_the_claiming() {
    let rig = Rig::new();
    rig.network.spoil(Op::Upload, Effect::Refuse("AccessDenied"), ALWAYS);
    rig.start_many(5, &json!(null));
    let error =
        rig.invoke(worker(&rig).concurrency(1).handler(async |(): (), _| Ok("x".repeat(300_000)))).await.unwrap_err();
    assert_eq!((error.kind(), error.summary().unwrap().failed), (ErrorKind::HandlerUnavailable, 1));
    assert_mentions(error, &["s3:PutObject"]);
}

#[tokio::test(start_paused = true)]
async fn payloads_in_hand_share_a_bound_and_a_task_waits_for_room_with_its_heartbeats() {
    let (rig, runs) = (Rig::new(), Arc::new(Mutex::new(Vec::new())));
    // Outside Lambda the bound is 256 MiB, which holds five of these.
    rig.start_many(7, &store(&rig, "shop/tasks/a", format!("\"{}\"", "a".repeat(49 << 20))));
    let record = runs.clone();
    let worker = worker(&rig).handler(move |_: serde::de::IgnoredAny, _| {
        record.lock().unwrap().push((Instant::now(), Instant::now() + secs(40)));
        async {
            sleep(secs(40)).await;
            Ok(())
        }
    });
    assert_eq!(rig.invoke(worker).await.unwrap().succeeded, 7);
    assert_eq!(most_at_once(runs.lock().unwrap().iter().copied()), 5);
}

#[tokio::test(start_paused = true)]
async fn keys_beside_a_pointer_are_laid_over_its_object_and_each_form_of_an_address_is_loaded() {
    let rig = Rig::new();
    let url = store(&rig, "shop/tasks/a", r#"{"id": 1, "price": 1.10}"#)["@middy-store"].clone();
    let loaded = json!({"id": 1, "price": 1.1});
    let address = json!({"store": "s3", "bucket": "shop", "key": "tasks/a", "region": "us-east-1"});
    let cases = [
        (json!({"@middy-store": "arn:aws:s3:::shop/tasks/a"}), loaded.clone()),
        (json!([{"@middy-store": address}]), json!([loaded])),
        (
            json!({"@middy-store": url, "id": 2, "also": {"@middy-store": url}}),
            json!({"id": 2, "price": 1.1, "also": loaded}),
        ),
    ];
    let tasks = cases.each_ref().map(|(input, _)| rig.start(input));
    rig.invoke(worker(&rig)).await.unwrap();
    assert_eq!(tasks.map(|task| rig.output(task)), cases.map(|(_, output)| output.to_string()));
}

#[tokio::test(start_paused = true)]
async fn the_sample_machines_key_does_not_keep_a_pointer_from_being_loaded() {
    let backlog = super::backlog::Backlog::on(super::backlog::SAMPLE, [json!({"@middy-store": "s3://shop/tasks/a"})]);
    store(&backlog.rig, "shop/tasks/a", r#"{"id": 1}"#);
    backlog.rig.invoke(worker(&backlog.rig)).await.unwrap();
    let output: Value = serde_json::from_str(&backlog.rig.output(backlog.executions[0])).unwrap();
    assert!(output["id"] == 1 && output["idempotency_key"].is_string(), "{output}");
}

#[tokio::test(start_paused = true)]
async fn a_pointer_that_is_not_loaded_gets_a_warning_with_the_reason() {
    let rig = Rig::new();
    let list = store(&rig, "shop/tasks/list", "[1]");
    for (bucket, input, reason) in [
        ("s3://shop/tasks", store(&rig, "shop/other/a", 1), "under the configured prefix"),
        (
            "s3://shop/tasks",
            json!({"@middy-store": {"bucket": "shop/tasks", "key": "list"}}),
            "under the configured prefix",
        ),
        ("s3://shop/tasks", json!({"@middy-store": 7}), "under the configured prefix"),
        ("s3://shop/tasks", store(&rig, "shop/tasks/outer", &list), "inside another stored payload"),
        ("s3://shop/tasks", json!({"@middy-store": list["@middy-store"], "more": 1}), "is not a JSON object"),
        ("", list.clone(), "WORKER_PAYLOAD_BUCKET is not set"),
    ] {
        let logs = Logs::capture();
        let task = rig.start(&input);
        rig.invoke(worker(&rig).payload_bucket(bucket)).await.unwrap();
        assert!(rig.output(task).contains("@middy-store"));
        let warnings = logs.with("not loaded");
        assert_eq!(warnings.len(), 1, "{input}");
        assert_mentions(&warnings[0], &[reason, "WARN", r#""task":"#]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_pointers_are_loaded_side_by_side_and_a_call_that_hangs_is_made_again() {
    let rig = Rig::new();
    rig.network.spoil(Op::Describe, Effect::LoseReply, 1);
    let task = rig.start(Value::from_iter((0..1_000).map(|n| store(&rig, &format!("shop/tasks/{n}"), n))));
    let began = rig.began;
    let worker = worker(&rig).handler(move |numbers: Vec<u32>, _| async move {
        assert!(numbers.into_iter().eq(0..1_000));
        Ok(began.elapsed().as_secs())
    });
    rig.invoke(worker).await.unwrap();
    assert_eq!(rig.output(task), "10");
}

#[tokio::test(start_paused = true)]
async fn a_denied_download_stops_the_claiming_and_loses_no_task() {
    let input = json!({"@middy-store": "s3://shop/tasks/a"});
    let backlog = super::backlog::Backlog::on(super::backlog::SAMPLE, vec![input; 500]);
    let (rig, logs) = (&backlog.rig, Logs::capture());
    store(rig, "shop/tasks/a", "{}");
    let worker = backlog.worker().breaker_failures(0).payload_bucket("s3://shop/tasks");
    rig.network.spoil(Op::Download, Effect::Refuse("AccessDenied"), ALWAYS);
    backlog.drain(&worker, secs(600)).await;
    assert!(backlog.requeues().1 < 80 && !logs.with("s3:GetObject").is_empty(), "{:?}", backlog.requeues());

    rig.network.follow(|_| Effect::Pass);
    backlog.drain(&worker, secs(3_600)).await;
    assert_eq!(backlog.not_succeeded(), 0);
}
