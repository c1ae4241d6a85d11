//! The Lambda host, against a small Lambda runtime API on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::common::{Finished, Local, Process, isolated};
use serde_json::{Value, json};
use sfn_activity_worker::Worker;

struct Function {
    api: TcpListener,
    process: Process,
}

impl Function {
    fn start(command: &mut Command) -> Self {
        let api = TcpListener::bind("127.0.0.1:0").unwrap();
        command.env("AWS_LAMBDA_RUNTIME_API", api.local_addr().unwrap().to_string()).envs([
            ("AWS_LAMBDA_FUNCTION_NAME", "worker"),
            ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "128"),
            ("AWS_LAMBDA_FUNCTION_VERSION", "1"),
        ]);
        Self { api, process: Process::start(command) }
    }

    /// The reply, or the error that the function posted.
    fn invoke(&self, event: impl ToString, deadline_ms: u128) -> Result<Value, Value> {
        let respond = |mut stream: TcpStream, headers: &str, body: String| {
            let head = format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}", body.len());
            write!(stream, "{head}\r\n{headers}\r\n{body}").unwrap();
        };
        let headers =
            format!("lambda-runtime-aws-request-id: request-1\r\nlambda-runtime-deadline-ms: {deadline_ms}\r\n");
        respond(next_request(&self.api).0, &headers, event.to_string());
        let (stream, line, body) = next_request(&self.api);
        respond(stream, "", String::new());
        let body = serde_json::from_slice(&body).unwrap();
        if line.contains("/request-1/response") { Ok(body) } else { Err(body) }
    }

    fn kill(mut self) -> Finished {
        self.process.child().kill().unwrap();
        self.process.finish()
    }
}

/// Its connection, first line and body.
fn next_request(server: &TcpListener) -> (TcpStream, String, Vec<u8>) {
    let mut reader = BufReader::new(server.accept().unwrap().0);
    let head: Vec<_> = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).unwrap();
    (reader.into_inner(), head[0].clone(), body)
}

fn in_seconds(seconds: u64) -> u128 {
    (SystemTime::now() + Duration::from_secs(seconds)).duration_since(UNIX_EPOCH).unwrap().as_millis()
}

#[test]
fn a_failed_invocation_names_its_error_and_the_next_one_works() {
    let local = Local::start(&[]);
    let function = Function::start(&mut local.worker(&[]));
    let execution = local.start_execution(json!({}));
    assert_eq!(function.invoke(json!({}), in_seconds(3)).unwrap_err()["errorType"], "TimeoutTooShort");

    let mut summary = function.invoke(json!({}), in_seconds(300)).unwrap();
    assert!(summary["polls"].take().as_u64() >= Some(2) && summary["releases"].take().as_u64() >= Some(1));
    assert_eq!(summary["activities"].take()["sample"]["succeeded"], 1);
    let counts = json!({
        "stopped": "idle", "polls": null, "releases": null,
        "received": 1, "succeeded": 1, "failed": 0, "revoked": 0, "unreported": 0, "deferred": 0,
        "unconfirmed": 0, "requeued": 0, "lost_polls": 0, "jobs_ended": 0, "activities": null,
    });
    assert_eq!(summary, counts);
    assert!(local.history(&execution).contains(r#""workerName":"worker-request-1""#));
}

#[test]
fn the_deadline_of_cargo_lambda_watch_is_taken_for_600_s() {
    let local = Local::start(&[]);
    let function = Function::start(&mut local.worker(&[]));
    assert_eq!(function.invoke(r#"{"a": 1e999, "b": "\ud800"}"#, 600_000).unwrap()["stopped"], "idle");
    assert!(function.kill().stdout.contains("assuming 600 s"));
}

#[test]
fn a_limit_without_a_table_is_refused() {
    let local = Local::start(&[]);
    let function = Function::start(local.worker(&[]).env("WORKER_CONCURRENCY", "3"));
    let Finished { code, stdout, stderr } = function.process.finish();
    assert!(code == Some(1) && (stdout + &stderr).contains("WORKER_TABLE=off"));
}

#[cfg(unix)]
#[test]
fn with_a_table_no_runtime_starts_before_the_lease_is_held() {
    for (table, is_started) in [("limits", false), ("off", true)] {
        let (local, folder) = (Local::start(&[]), tempfile::tempdir().unwrap());
        let mark = folder.path().join("started");
        let runtime = crate::common::shell(&format!("touch {}", mark.display()));
        let function = Function::start(local.worker(&[]).env("WORKER_RUNTIME", runtime).env("WORKER_TABLE", table));
        // Its first request ends the init phase.
        let _open = next_request(&function.api);
        assert_eq!(mark.exists(), is_started);
    }
}

#[test]
fn a_start_outlasts_a_long_throttle_of_the_settings_machine() {
    let (local, service) = (Local::start(&[]), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut worker = local.worker(&[]);
    worker.env("AWS_ENDPOINT_URL", format!("http://{}", service.local_addr().unwrap()));
    worker.env("WORKER_SETTINGS_ARN", "arn:aws:states:us-east-1:123456789012:stateMachine:settings");
    let mut function = Function::start(&mut worker);
    let throttle_ends = Instant::now() + Duration::from_secs(13);
    std::thread::spawn(move || {
        let definition = json!({"States": {"Settings": {"Result": {}}}}).to_string();
        loop {
            let (mut stream, ..) = next_request(&service);
            let (status, body) = match Instant::now() < throttle_ends {
                true => (400, json!({"__type": "ThrottlingException"}).to_string()),
                false => (200, json!({"definition": definition, "type": "STANDARD"}).to_string()),
            };
            write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                .unwrap();
        }
    });
    std::thread::sleep(throttle_ends - Instant::now());
    assert_eq!(function.process.child().try_wait().unwrap(), None);
    assert!(next_request(&function.api).1.contains("/invocation/next"));
}

fn logs_at(level: &str) -> Vec<Value> {
    let local = Local::start(&[]);
    let function =
        Function::start(local.worker(&[]).envs([("AWS_LAMBDA_LOG_FORMAT", "JSON"), ("AWS_LAMBDA_LOG_LEVEL", level)]));
    local.start_execution(json!({"value": "SECRET"}));
    local.start_execution(json!({"fail": {"error": "Two\nlines", "cause": "SECRET"}}));
    function.invoke(json!({"detail": "SECRET"}), in_seconds(300)).unwrap();
    let Finished { stdout, stderr, .. } = function.kill();
    assert!(stderr.is_empty() && !stdout.contains("SECRET") && !stdout.contains("AAAAAAAA"), "{stdout}{stderr}");
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn logs_follow_lambdas_level_and_format_and_hold_no_token_or_payload() {
    let all = logs_at("TRACE");
    assert!(all.iter().all(|line| line["timestamp"].is_string() && line["level"].is_string()), "{all:?}");
    assert!(all.iter().any(|line| line["level"] == "DEBUG"));
    assert!(all.iter().any(|line| line["message"] == "summary" && line["span"]["requestId"] == "request-1"));

    let warnings = logs_at("warn");
    assert!(warnings.iter().any(|line| line["_aws"].is_object() && line["Succeeded"] == 1), "{warnings:?}");
    assert!(warnings.iter().all(|line| line["level"] == "WARN"), "{warnings:?}");
    assert!(warnings.iter().any(|line| line["error"] == "Two\nlines"));
}

/// The test runs itself again as the function, since only a process of its own can exit.
#[test]
fn a_blocked_handler_is_reported_and_then_ends_the_process() {
    if std::env::var_os("AWS_LAMBDA_RUNTIME_API").is_some() {
        let worker = Worker::from_env().handler(|_: Value, _| {
            std::thread::sleep(Duration::from_secs(600));
            std::future::ready(Ok(()))
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        panic!("the function returned {:?}", runtime.block_on(worker.build().unwrap().serve_lambda()));
    }
    let local = Local::start(&[]);
    let execution = local.start_execution(json!({}));
    let mut command = isolated(std::env::current_exe().unwrap());
    command.arg("a_blocked_handler_is_reported").envs(&local.settings).envs([
        ("WORKER_POLL_MODE", "hang-up"),
        ("WORKER_POLL_SECONDS", "0.1"),
        ("WORKER_TASK_SECONDS", "0.1"),
        ("WORKER_RESERVE_SECONDS", "3"),
        ("WORKER_CONCURRENCY", "1"),
        ("WORKER_TABLE", "off"),
    ]);
    let function = Function::start(&mut command);
    assert_eq!(function.invoke(json!({}), in_seconds(7)).unwrap_err()["errorType"], "HandlerBlocked");
    assert_eq!(function.process.finish().code, Some(1));
    assert!(local.history(&execution).contains("Worker.DeadlineExceeded"));
}
