//! Each activity on its own: its settings, its handler, its budget and its fate.

use serde_json::{Value, json};

use super::rig::{Logs, Rig, assert_about, assert_mentions, secs};
use crate::config::Config;
use crate::handler::{Context, Failure};
use crate::model::{Error, ErrorKind, Stopped};
use crate::worker::{Activity, Builder, Worker};

const ARN: &str = "arn:aws:states:eu-west-1:123456789012:activity:";

async fn nothing(_: Value, _: Context) -> Result<(), Failure> {
    Ok(())
}

fn read(list: impl ToString, more: impl FnOnce(Builder) -> Builder) -> Result<Config, Error> {
    Ok(more(Worker::builder().activities_json(list.to_string()).handler(nothing)).plan()?.config.clone())
}

#[test]
fn a_key_comes_before_its_variable_and_rust_before_both() {
    let list = json!([
        {"arn": format!("{ARN}a"), "name": "quote", " Concurrency": " 3", "tasks_per_second": 5, "task_seconds": 120},
        {"arn": format!("{ARN}b"), "concurrency": null, "task_seconds": "", "name": ""},
    ]);
    let more = |worker: Builder| {
        let added = Activity::new("third").arn(format!("{ARN}c")).concurrency(1);
        worker.concurrency(9).activity(Activity::new("quote").task_time(secs(7))).activity(added)
    };
    let specs = read(format!("\u{feff}{list:#}\r\n"), more).unwrap().activities;
    let seen =
        Vec::from_iter(specs.iter().map(|it| (it.name.as_str(), it.concurrency, it.tasks_per_second, it.task_time)));
    assert_eq!(seen, [("quote", 3, Some(5.0), secs(7)), ("b", 9, None, secs(30)), ("third", 1, None, secs(30))]);
}

#[test]
fn a_bad_entry_is_named_with_its_fix() {
    let (a, b) = (format!("{ARN}a"), format!("{ARN}b"));
    for (list, parts) in [
        (json!([{"arn": a}, {"arn": b, "concurency": 1}]), ["entry 2 (\"b\")", "unknown key \"concurency\""]),
        (json!([{"arn": a, "concurrency": 0}]), ["entry 1 (\"a\"): \"concurrency\" is \"0\"", "from 1"]),
        (json!([{"arn": a, "concurrency": [1]}]), ["entry 1", "text or a number"]),
        (json!([{"arn": a, "concurrency": 1, "CONCURRENCY": 2}]), ["entry 1", "twice"]),
        (json!([{"name": "x"}]), ["entry 1 (\"x\")", "\"arn\" is not set"]),
        (json!([{"arn": a}, {"arn": a}]), ["entry 2", "only once"]),
        (json!([{"arn": a}, {"arn": b, "name": "a"}]), ["entry 2", "repeats the name"]),
        (json!([{"arn": a, "log_key": "id"}]), ["log_key", "slash"]),
        (json!({"arn": a}), ["WORKER_ACTIVITIES", "JSON list"]),
        (json!([]), ["WORKER_ACTIVITIES", "no activity"]),
    ] {
        assert_mentions(read(list, |worker| worker).unwrap_err(), &parts);
    }
    assert_mentions(read(json!([{"arn": a}]), |worker| worker.activity_arn(&b)).unwrap_err(), &["unset one of them"]);
    let two = read(json!([{"arn": a, "command": "cat"}]), |worker| worker.handler_for("a", nothing));
    assert_mentions(two.unwrap_err(), &["has a Rust handler too"]);
}

#[test]
fn seven_activities_fit_in_lambda_and_two_regions_may_share_a_name() {
    let arns = Vec::from_iter((0..7).map(|n| format!("arn:aws:states:region-{n}:123456789012:activity:same")));
    let plan = Worker::builder().activity_arn(arns.join(",")).command("cat").plan().unwrap();
    plan.require_fit_in_lambda().unwrap();
    assert_eq!([&plan.config.activities[0].name, &plan.config.activities[6].name], ["same", &arns[6]]);
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_one_activity_does_not_slow_another() {
    let rig = Rig::new();
    let [other, machine, release] = rig.add_activity("other");
    let slow = rig.start_many(10, &json!({}));
    let quick = Vec::from_iter((0..100).map(|_| rig.start_on(&machine, "{}")));
    let worker = rig.worker().activity(Activity::new("sample").tasks_per_second(1.0));
    let summary =
        rig.invoke(worker.activity(Activity::new(other.as_str()).release_arn(release.as_str()))).await.unwrap();
    assert!(rig.picked_up(quick[99]).unwrap() < secs(1) && rig.picked_up(slow[9]).unwrap() > secs(9));
    let counts = json!(summary.activities);
    assert_eq!(
        [&counts["sample"]["succeeded"], &counts["other"]["succeeded"], &json!(summary.succeeded)],
        [10, 100, 110]
    );
}

#[tokio::test(start_paused = true)]
async fn a_deleted_activity_or_one_without_time_fails_the_invocation_after_the_other_has_drained() {
    let missing = Activity::new(format!("{ARN}gone"));
    for (broken, kind) in
        [(missing.clone(), ErrorKind::PollFailed), (missing.task_time(secs(400)), ErrorKind::TimeoutTooShort)]
    {
        let (rig, logs) = (Rig::new(), Logs::capture());
        rig.start_many(200, &json!({"delay_ms": 1_000}));
        let error = rig.invoke(rig.worker().activity(broken)).await.unwrap_err();
        let each = &error.summary().unwrap().activities;
        assert_eq!((error.kind(), each["sample"].succeeded), (kind, 200));
        assert_eq!((each["sample"].stopped, each["gone"].stopped), (Stopped::Idle, Stopped::Error));
        assert_eq!(logs.with("the worker has stopped taking tasks")[0]["activity"], "gone");
    }
}

#[tokio::test(start_paused = true)]
async fn each_activity_has_its_own_budget() {
    let rig = Rig::new();
    let [other, machine, _] = rig.add_activity("other");
    let job = json!({"delay_ms": 10_000});
    rig.start_many(30, &job);
    for _ in 0..30 {
        rig.start_on(&machine, &job);
    }
    let worker = rig.worker().concurrency(1).activity(Activity::new(other.as_str()).task_time(secs(180)));
    let each = rig.invoke(worker).await.unwrap().activities;
    assert_eq!((each["sample"].received, each["other"].received), (20, 5));
    assert_about(rig.elapsed(), 200.8);
}

#[tokio::test(start_paused = true)]
async fn every_line_about_a_task_names_it_the_handlers_own_too() {
    async fn talk(_: Value, _: Context) -> Result<(), Failure> {
        tracing::info_span!("mine", step = 1).in_scope(|| tracing::info!("from the handler"));
        Err(Failure::new("Mine", "why"))
    }
    let (rig, logs) = (Rig::new(), Logs::capture());
    rig.start(json!({"id": "order-1"}));
    rig.start(json!({"id": {"secret": 1}}));
    let invocation = rig.invoke(rig.worker().handler(talk).log_key("/id"));
    tracing::Instrument::instrument(invocation, tracing::error_span!("invocation", requestId = "r")).await.unwrap();
    let (own, failed) = (logs.with("from the handler"), logs.with("task failed"));
    for (lines, key) in own.iter().zip(&failed).zip([json!("order-1"), Value::Null]) {
        for line in [lines.0, lines.1] {
            assert_eq!([&line["activity"], &line["key"], &line["task"]], [&json!("sample"), &key, &lines.0["task"]]);
            assert_eq!([&line["requestId"], &line["span"]["requestId"]], ["r", "r"]);
        }
    }
    assert!(
        own[0]["task"] != own[1]["task"] && own[0]["task"].as_str().unwrap().len() == 10 && own[0]["span"]["step"] == 1
    );
}
