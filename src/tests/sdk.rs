//! The worker through the real SDK and its own I/O thread. These tests use sockets and real time.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use aws_config::{AppName, SdkConfig};
use aws_sdk_sfn::config::retry::RetryConfig;
use aws_sdk_sfn::config::timeout::TimeoutConfig;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::contract::{skip, until_polled};
use super::rig::{Rig, assert_mentions, secs};
use crate::config::PollMode;
use crate::model::{ErrorKind, Lifetime, Stop, Stopped};
use crate::service::aws::Aws;
use crate::service::{Executions, Sdk, Service, ServiceError, ServiceFault};
use crate::stand_in::http::Server;
use crate::worker::Builder;

/// A real worker's metrics would go to the test run's own standard error.
fn quiet_worker(rig: &Rig) -> Builder {
    rig.worker().metrics_namespace("off")
}

async fn serve(rig: &Rig, port: u16) -> Server {
    Server::start(rig.stack.stand_in.clone(), port, Duration::ZERO).await.unwrap()
}

#[tokio::test]
async fn a_poll_silent_for_60_s_is_idleness_whatever_timeouts_the_user_has_set() {
    let rig = Rig::new();
    let server = serve(&rig, 0).await;
    let timeouts =
        TimeoutConfig::builder().read_timeout(secs(20)).operation_timeout(secs(20)).operation_attempt_timeout(secs(20));
    let sdk = server.sdk_config().into_builder().timeout_config(timeouts.build()).build();
    let worker = quiet_worker(&rig).poll_mode(PollMode::Wait).sdk_config(sdk).build().unwrap();
    let (event, lifetime) = ("{}", Lifetime::from_now(Some(secs(300))));
    // On this runtime, so that skipping ahead moves the worker's and the SDK's timers too.
    let host = worker.host(Handle::current(), "test".to_owned(), lifetime, Stop::default()).await;
    let drain = worker.plan().invoke(&host, event);
    let wait = async {
        until_polled(&rig).await;
        skip(59.8).await;
    };
    let summary = tokio::join!(drain, wait).0.unwrap();
    assert_eq!((summary.stopped, summary.polls), (Stopped::Idle, 1));
    assert!(rig.elapsed() >= secs(60));
}

/// A configuration for a server that gives one reply, and the request that it got. A retry would
/// find the port closed.
async fn one_reply(rig: &Rig, status: u16, body: &str) -> (SdkConfig, JoinHandle<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sdk = serve(rig, 0).await.sdk_config().into_builder().retry_config(RetryConfig::standard());
    let sdk = sdk.endpoint_url(format!("http://{}", listener.local_addr().unwrap())).build();
    let reply = format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}", body.len());
    let request = tokio::spawn(async move {
        let (mut stream, mut request) = (listener.accept().await.unwrap().0, String::new());
        drop(listener);
        while !request.ends_with('}') {
            request.push(stream.read_u8().await.unwrap().into());
        }
        stream.write_all(reply.as_bytes()).await.unwrap();
        request
    });
    (sdk, request)
}

async fn poll_answered_with(status: u16, body: &str) -> Result<bool, ServiceError> {
    let rig = Rig::new();
    let (sdk, _) = one_reply(&rig, status, body).await;
    Aws::new(Sdk::given(sdk)).poll(&rig.stack.activity, "test").await.map(|task| task.is_some())
}

#[tokio::test]
async fn a_call_is_signed_and_has_a_short_user_agent_unless_the_application_has_a_name() {
    let request = async |name| {
        let rig = Rig::new();
        let (sdk, request) = one_reply(&rig, 200, "{}").await;
        let mut sdk = sdk.into_builder();
        sdk.set_app_name(name);
        Aws::new(Sdk::given(sdk.build())).poll(&rig.stack.activity, "test").await.unwrap();
        request.await.unwrap()
    };
    let lean = request(None).await;
    assert_mentions(&lean, &["authorization: AWS4-HMAC-SHA256", "user-agent: sfn-activity-worker/"]);
    assert!(!lean.contains("amz-sdk-") && !lean.contains("x-amz-user-agent"), "{lean}");
    assert_mentions(request(AppName::new("mine").ok()).await, &["app/mine"]);
}

#[tokio::test]
async fn only_an_empty_last_page_means_that_nothing_runs() {
    for (page, may_run) in [(r#"{"executions":[]}"#, false), (r#"{"executions":[],"nextToken":"more"}"#, true)] {
        let rig = Rig::new();
        let (sdk, request) = one_reply(&rig, 200, page).await;
        assert_eq!(Aws::new(Sdk::given(sdk)).has_running_execution(&rig.stack.machine).await.unwrap(), may_run);
        assert_mentions(request.await.unwrap(), &[r#""statusFilter":"RUNNING""#, r#""maxResults":1"#]);
    }
}

#[tokio::test]
async fn run_until_serves_tasks_and_releases_its_poll_when_told_to_stop() {
    let rig = Rig::new();
    let server = serve(&rig, 0).await;
    let (worker, task) = (quiet_worker(&rig).sdk_config(server.sdk_config()).build().unwrap(), rig.start(json!({})));
    let done = async {
        while rig.ending(task).is_none() || rig.open_polls() == 0 {
            tokio::time::sleep(secs(0.01)).await;
        }
    };
    let summary = worker.run_until(done).await.unwrap();
    assert_eq!((summary.stopped, summary.succeeded, rig.open_polls()), (Stopped::Shutdown, 1, 0));
}

#[tokio::test]
async fn an_absent_null_or_empty_token_is_no_task() {
    for body in ["{}", r#"{"taskToken":null}"#, r#"{"taskToken":""}"#] {
        assert!(!poll_answered_with(200, body).await.unwrap());
    }
    assert!(poll_answered_with(200, r#"{"taskToken":"t","input":"{}"}"#).await.unwrap());
}

#[tokio::test]
async fn errors_are_classified_by_code_and_the_sdk_retries_none() {
    for (status, code, fault) in [
        (400, "ThrottlingException", ServiceFault::Throttled),
        (400, "com.amazonaws.swf.service.v2.model#ActivityWorkerLimitExceeded", ServiceFault::Throttled),
        (400, "KmsThrottlingException", ServiceFault::Throttled),
        (400, "KmsAccessDeniedException", ServiceFault::KeyUnusable),
        (400, "AccessDeniedException", ServiceFault::Permanent),
        (403, "ExpiredTokenException", ServiceFault::Refused),
        (503, "ServiceUnavailable", ServiceFault::Uncertain),
        (500, "InternalFailure", ServiceFault::Uncertain),
    ] {
        let error = poll_answered_with(status, &json!({"__type": code}).to_string()).await.unwrap_err();
        assert_eq!((error.fault, code.ends_with(&error.to_string())), (fault, true), "{error}");
    }
    assert_mentions(poll_answered_with(503, "<html>").await.unwrap_err(), &["503"]);
}

#[tokio::test]
async fn a_message_that_may_quote_a_token_is_left_out() {
    let body = json!({"__type": "ValidationException", "message": "Value 'SECRET' at 'taskToken'"}).to_string();
    assert_eq!(poll_answered_with(400, &body).await.unwrap_err().to_string(), "ValidationException");
}

#[tokio::test]
async fn connections_closed_between_invocations_do_no_harm() {
    let rig = Rig::new();
    let mut server = serve(&rig, 0).await;
    let worker = quiet_worker(&rig).poll_time(secs(0.05)).sdk_config(server.sdk_config()).build().unwrap();
    for _ in 0..2 {
        let task = rig.start(json!({}));
        worker.invoke(json!({}), secs(300)).await.unwrap();
        assert_mentions(rig.output(task), &["SUCCESS"]);
        let port = server.port;
        drop(server);
        tokio::task::yield_now().await;
        server = serve(&rig, port).await;
    }
}

#[tokio::test]
async fn heartbeats_and_the_deadlines_report_go_out_while_the_handler_blocks_its_only_thread() {
    let rig = Rig::with_state(json!({}));
    let server = serve(&rig, 0).await;
    let task = rig.start(json!({}));
    let (unblock, blocked) = mpsc::channel::<()>();
    let blocked = Arc::new(Mutex::new(blocked));
    let worker = quiet_worker(&rig).poll_mode(PollMode::HangUp).poll_time(secs(0.1)).task_time(secs(0.1));
    let worker = worker.reserve_time(secs(3)).heartbeat_interval(secs(0.2)).sdk_config(server.sdk_config());
    let worker = worker.handler(move |_: Value, _| std::future::ready(Ok(blocked.lock().unwrap().recv().is_ok())));
    let worker = worker.build().unwrap();

    let handlers = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (runtime, lifetime) = (handlers.handle().clone(), Lifetime::from_now(Some(secs(6))));
    let drain = async move || {
        worker.plan().invoke(&worker.host(runtime, "test".to_owned(), lifetime, Stop::default()).await, "{}").await
    };
    let result = crate::worker::on_io_thread(drain).await;
    drop(unblock);
    handlers.shutdown_background();

    assert_eq!(result.unwrap_err().kind(), ErrorKind::HandlerBlocked);
    assert_eq!(rig.failure(task).0, "Worker.DeadlineExceeded");
    assert!(rig.stack.stand_in.with(|model, _| model.executions[task].heartbeats) >= 2);
}

#[tokio::test]
async fn invoke_heartbeats_while_its_callers_runtime_is_blocked() {
    let rig = Rig::with_state(json!({}));
    let server = serve(&rig, 0).await;
    let (task, stand_in) = (rig.start(json!({})), rig.stack.stand_in.clone());
    let block_until_heartbeats = move |_: Value, _| {
        let heartbeats = || stand_in.with(|model, _| model.executions[task].heartbeats);
        let arrived = (0..2_000).inspect(|_| std::thread::sleep(secs(0.01))).any(|_| heartbeats() >= 3);
        std::future::ready(Ok(arrived))
    };
    let worker =
        quiet_worker(&rig).poll_time(secs(0.05)).heartbeat_interval(secs(0.05)).sdk_config(server.sdk_config());
    let worker = worker.handler(block_until_heartbeats).build().unwrap();
    let caller = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(worker.invoke(json!({}), secs(300)))
    };
    tokio::task::spawn_blocking(caller).await.unwrap().unwrap();
    assert_eq!(rig.output(task), "true");
}

#[tokio::test]
async fn dropping_an_invocation_releases_its_poll() {
    let rig = Rig::new();
    let server = serve(&rig, 0).await;
    let worker = quiet_worker(&rig).poll_time(secs(200)).sdk_config(server.sdk_config()).build().unwrap();
    // Dropping the invocation is the point.
    tokio::select! {
        _ = worker.invoke(json!({}), secs(300)) => unreachable!("it is not idle yet"),
        () = until_polled(&rig) => {}
    }
    while rig.stack.stand_in.with(|model, _| model.executions.first().is_none_or(|marker| marker.ending().is_none())) {
        assert!(rig.elapsed() < secs(50), "no marker was answered");
        tokio::time::sleep(secs(0.01)).await;
    }
    assert_eq!((rig.output(0).as_str(), rig.open_polls()), ("{}", 0));
}

#[tokio::test]
async fn a_refused_connection_has_not_landed_and_a_reply_that_is_cut_short_is_lost() {
    let rig = Rig::new();
    let sdk = serve(&rig, 0).await.sdk_config().into_builder().endpoint_url("http://127.0.0.1:0").build();
    let refused = Aws::new(Sdk::given(sdk)).poll(&rig.stack.activity, "test").await.err().unwrap();
    assert_eq!(refused.fault, ServiceFault::Refused);
    assert_eq!(poll_answered_with(200, r#"{"taskToken":"t","inp"#).await.unwrap_err().fault, ServiceFault::NoReply);
}

#[tokio::test]
async fn a_bad_signature_gives_the_explanation_and_the_clock_and_not_the_request() {
    let message =
        "Signature expired: 20260101T000000Z is now earlier than 20260101T001000Z\nx-amz-security-token:SECRET";
    let body = json!({"__type": "InvalidSignatureException", "message": message}).to_string();
    let error = poll_answered_with(400, &body).await.unwrap_err().to_string();
    assert!(error.contains("is now earlier than") && error.contains("clock") && !error.contains("SECRET"), "{error}");
}

#[tokio::test]
async fn an_execution_that_was_redriven_or_has_just_ended_counts_as_recent_however_old_its_start() {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    for (status, stopped, is_recent) in [("RUNNING", 1_000, true), ("SUCCEEDED", now, true), ("FAILED", 1_000, false)] {
        let newest = json!({"executionArn": "e", "stateMachineArn": "m", "name": "e", "status": status, "startDate": 1, "stopDate": stopped});
        let rig = Rig::new();
        let (sdk, _) = one_reply(&rig, 200, &json!({"executions": [newest]}).to_string()).await;
        let age = Aws::new(Sdk::given(sdk)).time_since_last_run(&rig.stack.machine).await.unwrap().unwrap();
        assert_eq!(age < secs(3_600), is_recent, "{status}");
    }
}

#[test]
fn the_advice_on_a_key_names_whoever_needs_the_grant() {
    let error = ServiceError::refused(400, "KmsAccessDeniedException", "");
    for action in ["StartExecution", "StopExecution", "SendTaskSuccess"] {
        assert_mentions(error.advice(&format!("states:{action}")), &["the state machine's role"]);
    }
    for action in ["DescribeExecution", "DescribeStateMachine", "GetActivityTask"] {
        assert_mentions(error.advice(&format!("states:{action}")), &["allows the worker kms:Decrypt"]);
    }
}
