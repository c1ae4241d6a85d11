//! A Lambda function as the handler, with Lambda itself scripted.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::rig::{Logs, Rig, assert_about, assert_mentions, secs};
use crate::cli::local::sample_state;
use crate::drain::Host;
use crate::handler::LambdaInvocation;
use crate::model::{Error, ErrorKind, Summary};
use crate::service::functions::{Description, FunctionRef, Functions, Invocation, Returned};
use crate::service::{Call, ServiceError};
use crate::worker::Builder;

const ARN: &str = "arn:aws:lambda:us-east-1:123456789012:function:theirs";

/// A function that does as its input says.
#[derive(Default)]
struct Scripted {
    timeout: Duration,
    throttles_until: Option<Instant>,
    denies_dry_run: bool,
    isolates_tenants: bool,
    outruns_timeout: bool,
    batch_answer: Option<Value>,
    /// Until then every call meets this error, from Lambda or from the function's runtime.
    unavailable: Option<(&'static str, Instant)>,
    /// While GetFunctionConfiguration is throttled.
    throttles_describe: Option<Range<Instant>>,
    calls: Mutex<Vec<(Instant, Option<String>)>>,
}

impl Functions for Scripted {
    fn describe<'a>(&'a self, _: &'a FunctionRef) -> Call<'a, Description> {
        Box::pin(async {
            if self.throttles_describe.as_ref().is_some_and(|span| span.contains(&Instant::now())) {
                return Err(ServiceError::refused(429, "TooManyRequestsException", ""));
            }
            Ok(Description {
                arn: format!("{ARN}:live"),
                timeout: self.timeout,
                isolates_tenants: self.isolates_tenants,
                outruns_timeout: self.outruns_timeout,
                ..Description::default()
            })
        })
    }

    fn dry_run<'a>(&'a self, _: &'a FunctionRef) -> Call<'a, ()> {
        Box::pin(async {
            if self.denies_dry_run { Err(ServiceError::refused(403, "AccessDeniedException", "")) } else { Ok(()) }
        })
    }

    fn invoke<'a>(&'a self, _: &'a FunctionRef, invocation: &'a Invocation<'a>) -> Call<'a, Returned> {
        Box::pin(async move {
            self.calls.lock().unwrap().push((Instant::now(), invocation.client_context.map(str::to_owned)));
            if self.throttles_until > Some(Instant::now()) {
                sleep(secs(0.005)).await;
                return Err(ServiceError::refused(429, "TooManyRequestsException", ""));
            }
            if let Some((error, _)) = self.unavailable.filter(|(_, until)| *until > Instant::now()) {
                sleep(secs(0.02)).await;
                let payload = json!({"errorType": error, "errorMessage": "the reason"}).to_string().into();
                return match error.starts_with("Runtime.") {
                    true => Ok(Returned { payload, is_error: true, request_id: None }),
                    false => Err(ServiceError::refused(502, error, "the reason")),
                };
            }
            if let Some(answer) = &self.batch_answer {
                return Ok(Returned { payload: answer.to_string().into(), is_error: false, request_id: None });
            }
            let input: Value = serde_json::from_slice(invocation.payload).unwrap();
            sleep(secs(input["seconds"].as_f64().unwrap_or(0.0))).await;
            match input["refuse"].as_str() {
                Some("") => Err(ServiceError::no_reply("connection reset")),
                Some(code) => Err(ServiceError::refused(500, code, "")),
                None => Ok(Returned {
                    request_id: input["id"].as_str().map(str::to_owned),
                    payload: input["return"].to_string().into(),
                    is_error: input["return"]["errorType"].is_string(),
                }),
            }
        })
    }
}

fn function(timeout: u32) -> Scripted {
    Scripted { timeout: secs(timeout), ..Scripted::default() }
}

async fn invoke(
    rig: &Rig,
    lambda: &Arc<Scripted>,
    own: &str,
    more: impl FnOnce(Builder) -> Builder,
) -> Result<Summary, Error> {
    let (mut worker, mut host) = (rig.worker().function("theirs:live"), rig.host(Some(secs(300))));
    worker.default_handler = None;
    host.backends.functions = Some(lambda.clone());
    host.invocation =
        Some(LambdaInvocation { request_id: String::new(), function_arn: own.to_owned(), xray_header: None });
    more(worker).plan()?.invoke(&host, "{}").await
}

#[tokio::test(start_paused = true)]
async fn results_errors_and_deferrals_are_as_for_a_lambda_task_and_no_call_is_repeated() {
    let (rig, lambda) = (Rig::new(), Arc::new(function(20)));
    let error = json!({"errorType": "KeyError", "errorMessage": "'id'"});
    let inputs = [
        json!({"return": [1]}),
        json!({"return": error}),
        json!({"refuse": "ServiceException"}),
        json!({"refuse": ""}),
    ];
    let tasks = inputs.map(|input| rig.start(input));
    rig.start(json!({"return": {"sfn-activity-worker:deferred": true}}));
    assert_eq!(invoke(&rig, &lambda, "", |worker| worker.pass_token(true)).await.unwrap().deferred, 1);
    assert_eq!(
        (rig.output(tasks[0]), rig.failure(tasks[1])),
        ("[1]".to_owned(), ("KeyError".to_owned(), error.to_string()))
    );
    assert_eq!(
        [rig.failure(tasks[2]).0, rig.failure(tasks[3]).0],
        ["Lambda.ServiceException", "Lambda.SdkClientException"]
    );
    // The call whose connection broke kept its slot for the function's timeout.
    assert_about(rig.elapsed(), 25);
    let calls = lambda.calls.lock().unwrap();
    assert!(calls.len() == 5 && calls[0].1.as_ref().unwrap().starts_with(r#"{"custom":{"taskToken":"0+1/"#));
}

#[tokio::test(start_paused = true)]
async fn a_throttled_call_is_retried_in_place_while_it_could_still_end_in_time_and_claims_nothing() {
    for (throttled, succeeded) in [(100, 20), (1_000, 0)] {
        let rig = Rig::new();
        let lambda = Arc::new(Scripted { throttles_until: Some(rig.began + secs(throttled)), ..function(60) });
        let tasks = rig.start_many(20, &json!({}));
        assert_eq!(invoke(&rig, &lambda, "", |worker| worker).await.unwrap().succeeded, succeeded);
        assert!(rig.picked_up(tasks[2]).is_none_or(|at| at >= secs(100)));
        let (last, token) = lambda.calls.lock().unwrap().pop().unwrap();
        assert!(last - rig.began <= secs(239.5) && token.is_none());
        assert!(succeeded > 0 || rig.failure(tasks[0]).0 == "Lambda.TooManyRequestsException");
    }
}

#[tokio::test(start_paused = true)]
async fn a_revoked_call_keeps_its_slot_and_the_functions_timeout_sets_the_budget() {
    let (rig, lambda) = (Rig::new(), Arc::new(function(120)));
    let tasks = rig.start_many(5, &json!({"seconds": 60}));
    let stop = async {
        sleep(secs(1)).await;
        rig.stack.stand_in.with(|model, now| model.stop(now, tasks[0]));
    };
    let summary = tokio::join!(invoke(&rig, &lambda, "", |worker| worker.concurrency(1)), stop).0.unwrap();
    assert_eq!((summary.revoked, summary.succeeded), (1, 1));
    assert_about(rig.picked_up(tasks[1]).unwrap(), 60);
}

#[tokio::test(start_paused = true)]
async fn a_function_that_cannot_serve_claims_no_task() {
    for (lambda, own, task_seconds, kind, part) in [
        (
            Scripted { denies_dry_run: true, ..function(3) },
            "",
            "",
            ErrorKind::HandlerUnavailable,
            "lambda:InvokeFunction",
        ),
        (function(3), ARN, "", ErrorKind::InvalidSettings, "own function"),
        (function(60), "", "30", ErrorKind::InvalidSettings, "its timeout is 60 s"),
        (function(900), "", "", ErrorKind::TimeoutTooShort, "needs 970 s"),
    ] {
        let rig = Rig::new();
        let error = invoke(&rig, &Arc::new(lambda), own, |worker| worker.set("WORKER_TASK_SECONDS", task_seconds))
            .await
            .unwrap_err();
        assert_eq!((error.kind(), error.summary().unwrap().polls), (kind, 0));
        assert_mentions(error, &[part]);
    }
    let (rig, lambda) = (Rig::new(), Arc::new(function(3)));
    rig.start_many(10, &json!({"refuse": "ResourceNotFoundException"}));
    let error = invoke(&rig, &lambda, "", |worker| worker.concurrency(1)).await.unwrap_err();
    assert_eq!((error.kind(), error.summary().unwrap().failed), (ErrorKind::HandlerUnavailable, 1));
    assert_mentions(invoke(&rig, &lambda, "", |worker| worker.command("cat")).await.unwrap_err(), &["has one handler"]);
}

fn host(rig: &Rig, lambda: &Arc<Scripted>, timeout: Option<Duration>) -> Host {
    let mut host = rig.host(timeout);
    host.backends.functions = Some(lambda.clone());
    host.table = Some(rig.network.clone());
    host
}

fn calling_worker(rig: &Rig) -> Builder {
    let mut worker = rig.worker().function("theirs:live").table("limits");
    worker.default_handler = None;
    worker
}

#[tokio::test(start_paused = true)]
async fn a_throttled_description_is_tried_again_and_one_that_was_read_before_is_used() {
    let rig = Rig::new();
    let throttles_describe = Some(rig.began + secs(100)..rig.began + secs(125));
    let lambda = Arc::new(Scripted { throttles_describe, ..function(3) });
    let warm = calling_worker(&rig).plan().unwrap();
    warm.invoke(&host(&rig, &lambda, Some(secs(300))), "{}").await.unwrap();
    tokio::time::sleep_until(rig.began + secs(100)).await;
    let task = rig.start(json!({}));
    warm.invoke(&host(&rig, &lambda, Some(secs(300))), "{}").await.unwrap();
    assert_about(rig.picked_up(task).unwrap(), 100);

    for (throttled, timeout) in [(25, Some(secs(300))), (25, None), (400, None)] {
        let rig = Rig::new();
        let throttles_describe = Some(rig.began..rig.began + secs(throttled));
        let lambda = Arc::new(Scripted { throttles_describe, ..function(3) });
        let task = rig.start(json!({}));
        let cold = calling_worker(&rig).plan().unwrap();
        let host = host(&rig, &lambda, timeout);
        let ended = tokio::time::timeout(secs(600), cold.invoke(&host, "{}")).await;
        assert!(!matches!(ended, Ok(Err(_))) && rig.ending(task).is_some(), "{throttled} s: {ended:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_holder_whose_handler_cannot_start_makes_way_after_30_s() {
    let rig = Rig::new();
    let throttled = Arc::new(Scripted { throttles_describe: Some(rig.began..rig.began + secs(999)), ..function(3) });
    let task = rig.start(json!({}));
    let run = async |delay, lambda| {
        sleep(secs(delay)).await;
        let plan = calling_worker(&rig).plan().unwrap();
        assert!(tokio::time::timeout(secs(60), plan.invoke(&host(&rig, &lambda, None), "{}")).await.is_err());
    };
    tokio::join!(run(0, throttled), run(1, Arc::new(function(3))));
    assert!((secs(30)..secs(32)).contains(&rig.picked_up(task).unwrap()));
}

#[tokio::test(start_paused = true)]
async fn one_line_joins_the_functions_request_id_to_the_tasks_key() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    rig.start(json!({"id": "request-7", "order": "order-42"}));
    let plan = calling_worker(&rig).log_key("/order").plan().unwrap();
    plan.invoke(&host(&rig, &Arc::new(function(3)), Some(secs(300))), "{}").await.unwrap();
    let line = &logs.with("the function has answered")[0];
    assert_eq!([&line["function_request_id"], &line["key"]], ["request-7", "order-42"]);
}

#[tokio::test(start_paused = true)]
async fn the_budget_and_its_advice_go_by_the_functions_timeout() {
    let rig = Rig::new();
    let logs = Logs::capture();
    let invoke = async |function_timeout, seconds| {
        let host = host(&rig, &Arc::new(function(function_timeout)), Some(secs(seconds)));
        calling_worker(&rig).plan().unwrap().invoke(&host, "{}").await
    };
    rig.start(json!({}));
    assert_eq!(invoke(3, 90).await.unwrap().succeeded, 1);
    assert_eq!(logs.with("Raise the timeout by 48 s").len(), 1);
    invoke(3, 140).await.unwrap();
    assert_eq!(logs.with("Raise the timeout by").len(), 1);

    let refusal = invoke(60, 120).await.unwrap_err().to_string();
    assert_mentions(&refusal, &["needs 130 s", "lower the timeout of theirs:live"]);
    assert!(!refusal.contains("WORKER_TASK_SECONDS"));
}

#[tokio::test(start_paused = true)]
async fn a_function_that_cannot_be_called_fails_no_execution_and_is_tried_by_one_task_at_a_time() {
    for (error, seconds, requeues) in [
        ("CodeArtifactUserPendingException", 120, false),
        ("ENINotReadyException", 120, true),
        ("SnapStartNotReadyException", 20, false),
        ("ResourceConflictException", 120, false),
        ("KMSAccessDeniedException", 3_000, true),
        ("Runtime.ImportModuleError", 3_000, true),
    ] {
        let rig = Rig::with_state(if requeues { sample_state().unwrap() } else { json!({"HeartbeatSeconds": 30}) });
        let logs = Logs::capture();
        let lambda = Arc::new(Scripted { unavailable: Some((error, rig.began + secs(seconds))), ..function(3) });
        let tasks = rig.start_many(500, &json!({"return": 1}));
        while rig.elapsed() < secs(seconds + 400) {
            let plan = calling_worker(&rig).requeue(requeues).plan().unwrap();
            plan.invoke(&host(&rig, &lambda, Some(secs(300))), "{}").await.unwrap();
            sleep(secs(60)).await;
        }
        assert!(tasks.iter().all(|task| rig.output(*task) == "1"));
        let calls = lambda.calls.lock().unwrap().len();
        assert!(calls < 500 + 25, "{error}: {calls} calls");
        assert_mentions(&logs.with("paused")[0]["cause"], &[error, "the reason"]);
        let item = rig.stack.stand_in.with(|model, _| model.table.get(rig.stack.activity.as_str()));
        assert!(item["handler_wait"].is_null());
    }
}

#[tokio::test(start_paused = true)]
async fn the_items_of_a_batch_count_by_their_names() {
    let throttled = json!([{"output": 1}, {"error": "RetryAfter", "cause": "30"}]);
    let caught = json!([{"error": "KeyError"}, {"error": "ValueError"}]);
    let mixed = json!([{"error": "KeyError"}, {"output": 1}]);
    for (answer, cause) in
        [(throttled, Some("wait for 30 s")), (caught, Some("opened the circuit breaker")), (mixed, None)]
    {
        let rig = Rig::new();
        let logs = Logs::capture();
        let lambda = Arc::new(Scripted { batch_answer: Some(answer), ..function(3) });
        rig.start_many(1_000, &json!({}));
        let plan = calling_worker(&rig).batch_size(2).concurrency(2).breaker_failures(3).plan().unwrap();
        let summary = plan.invoke(&host(&rig, &lambda, Some(secs(300))), "{}").await.unwrap();
        assert_eq!(summary.received < 20, cause.is_some());
        cause.inspect(|cause| assert_mentions(&logs.with("paused")[0]["cause"], &[cause]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_function_that_the_worker_cannot_call_within_its_limits_is_refused_before_any_task() {
    for (lambda, why) in [
        (Scripted { isolates_tenants: true, ..function(3) }, "it isolates tenants"),
        (Scripted { outruns_timeout: true, ..function(3) }, "on Managed Instances"),
        (function(901), "ExecutionTimeout"),
    ] {
        let rig = Rig::new();
        let execution = rig.start(json!({}));
        assert_mentions(invoke(&rig, &Arc::new(lambda), "", |worker| worker.concurrency(3)).await.unwrap_err(), &[why]);
        assert_eq!(rig.picked_up(execution), None);
    }
    let (rig, lambda) = (Rig::new(), Arc::new(Scripted { outruns_timeout: true, ..function(3) }));
    rig.start(json!({}));
    assert_eq!(invoke(&rig, &lambda, "", |worker| worker).await.unwrap().succeeded, 1, "it has no limit to pass");
}

#[tokio::test(start_paused = true)]
async fn a_parameter_that_lambda_refuses_stops_the_claiming_with_its_message() {
    let rig = Rig::new();
    let unavailable = Some(("InvalidParameterValueException", Instant::now() + secs(900)));
    rig.start_many(20, &json!({}));
    let lambda = Arc::new(Scripted { unavailable, ..function(3) });
    let error = invoke(&rig, &lambda, "", |worker| worker.concurrency(1).requeue(true)).await.unwrap_err();
    assert_mentions(&error, &["InvalidParameterValueException: the reason"]);
    assert_eq!(error.summary().unwrap().received, 1);
}
