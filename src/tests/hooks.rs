//! Middleware, the calls at a task's end and before the reply, and what a handler adds to logs and metrics.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;
use tower::limit::ConcurrencyLimitLayer;
use tower::timeout::TimeoutLayer;
use tower::util::{MapRequestLayer, MapResponseLayer};
use tracing::Instrument;

use super::network::{DENY, Effect, Op};
use super::rig::{Logs, Rig, assert_about, assert_mentions, secs};
use crate::TaskRequest;
use crate::handler::{Context, Failure, NamedError, Reply, ResultExt};
use crate::model::{Stopped, TaskOutcome, TaskToken};
use crate::stand_in::http::Server;
use crate::telemetry::Unit;

#[tokio::test(start_paused = true)]
async fn towers_layers_work_as_they_are_in_order_and_a_failure_keeps_its_name() {
    let rig = Rig::new();
    let tasks = [json!({"VALUE": 1}), json!({"fail": {"error": "mine"}}), json!({"delay_ms": 9_000})]
        .map(|input| rig.start(input));
    let tag = |name: &'static str| {
        MapResponseLayer::new(move |reply| match reply {
            Reply::Now(output) => Reply::Now(format!(r#"{{"{name}":{output}}}"#)),
            Reply::Deferred => Reply::Deferred,
        })
    };
    let lower = MapRequestLayer::new(|task: TaskRequest| TaskRequest { input: task.input.to_lowercase(), ..task });
    let worker =
        rig.worker().layer(tag("outer")).layer(ConcurrencyLimitLayer::new(1)).layer(TimeoutLayer::new(secs(2)));
    rig.invoke(worker.layer(lower).layer(tag("inner"))).await.unwrap();
    assert_eq!(rig.output(tasks[0]), r#"{"outer":{"inner":{"result":"SUCCESS","echo":1}}}"#);
    assert_eq!([rig.failure(tasks[1]).0, rig.failure(tasks[2]).1], ["mine", "request timed out"]);
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_task_says_whether_its_report_arrived() {
    for (effect, expected) in [
        (Effect::Pass, (TaskOutcome::Succeeded, true)),
        (Effect::Break, (TaskOutcome::Succeeded, false)),
        (DENY, (TaskOutcome::Unreported, false)),
    ] {
        let (rig, ends) = (Rig::new(), Arc::new(Mutex::new(Vec::new())));
        rig.network.spoil(Op::Success, effect, 1);
        rig.start(json!({}));
        let record = ends.clone();
        let worker =
            rig.worker().on_task_end(move |end| record.lock().unwrap().push((end.outcome, end.report_arrived)));
        assert_eq!(rig.invoke(worker).await.is_ok(), effect != DENY);
        assert_eq!(*ends.lock().unwrap(), [expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_before_the_reply_is_awaited_but_not_past_the_deadline() {
    for (seconds, took) in [(3, 3.0), (1_000, 299.7)] {
        let rig = Rig::new();
        let (plan, host) =
            (rig.worker().before_reply(move |_| sleep(secs(seconds))).plan().unwrap(), rig.host(Some(secs(300))));
        plan.before_reply(&host, &Ok(crate::Summary::empty(Stopped::Idle))).await;
        assert_about(rig.elapsed(), took);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_adds_log_fields_and_metrics_and_sees_its_trace() {
    async fn work(_: Value, context: Context) -> Result<(), Failure> {
        context.log_field("customer", 7);
        context.log_field("task", "forged");
        for (name, value) in [("Rows", 2.0), ("Rows", 3.0), ("Succeeded", 9.0), ("Odd", f64::NAN)] {
            context.metric(name, value, Unit::Count);
        }
        Err(Failure::new("Mine", context.trace().unwrap().xray_header()))
    }
    let (rig, logs) = (Rig::new(), Logs::capture());
    let task = rig.start(json!({"trace": "00-5759e988bd862e3fe1be46a994272793-53995c3f42cd8ad8-01"}));
    rig.invoke(rig.worker().handler(work).trace_key("/trace")).await.unwrap();
    let line = &logs.with("task failed")[0];
    assert!(
        line["customer"] == 7 && line["task"] != "forged" && line["trace_id"] == "5759e988bd862e3fe1be46a994272793",
        "{line}"
    );
    assert_mentions(rig.failure(task).1, &["Root=1-5759e988-"]);
    let metrics: Value = serde_json::from_str(&rig.metrics.lock().unwrap()[0].1).unwrap();
    assert_eq!(
        [&metrics["Rows"], &metrics["Succeeded"], &metrics["Odd"]],
        [&json!([2.0, 3.0]), &Value::Null, &Value::Null]
    );
    assert_mentions(&metrics["_aws"], &[r#"{"Name":"Rows","Unit":"Count"}"#]);
}

#[tokio::test]
async fn an_invocation_that_is_told_to_stop_reports_its_task_first_and_its_spans_are_the_callers_children() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    let server = Server::start(rig.stack.stand_in.clone(), 0, Duration::ZERO).await.unwrap();
    let task = rig.start(json!({"delay_ms": 300, "fail": {}}));
    let worker =
        rig.worker().metrics_namespace("off").poll_time(secs(200)).sdk_config(server.sdk_config()).build().unwrap();
    let stop = async {
        while rig.picked_up(task).is_none() {
            sleep(secs(0.01)).await;
        }
    };
    let summary =
        worker.invoke_until(json!({}), secs(300), stop).instrument(tracing::info_span!("mine", job = 1)).await.unwrap();
    assert_eq!((summary.stopped, summary.failed, rig.open_polls()), (Stopped::Shutdown, 1, 0));
    assert_eq!(logs.with("task failed")[0]["span"]["job"], 1);
}

#[test]
fn errors_compose_and_a_token_is_serialised_as_its_text() {
    #[derive(Debug, thiserror::Error)]
    #[error("declined")]
    struct Declined(#[source] tower::BoxError);
    impl NamedError for Declined {
        fn name(&self) -> &str {
            "Payment.Declined"
        }
    }
    let failure = Failure::retry_after(secs(3), "busy");
    let wrapped = |source: tower::BoxError| Err::<(), _>(Declined(source));
    assert_eq!(wrapped(failure.clone().into()).or_failure(), Err(failure));
    assert_eq!(wrapped("no funds".into()).or_named(), Err(Failure::new("Payment.Declined", "declined: no funds")));
    assert_eq!(Err::<(), tower::BoxError>("busy".into()).or_retry(), Err(Failure::retryable("busy")));
    assert_eq!(serde_json::from_value::<TaskToken>(json!(TaskToken::new("a+b"))).unwrap().as_str(), "a+b");
}
