//! Throttles as real clients throw them, and as a handler passes them on.

use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, numbered};
use super::remote::{Habits, Remote, Signal};
use super::rig::{Rig, assert_mentions, secs};
use crate::admission::{Fault, Outcome};
use crate::config::{Policy, Settings, default_activity};
use crate::handler::Failure;
use crate::stand_in::vendor::Limit;
use crate::worker::Builder;

fn thrown(name: &str, message: &str) -> Failure {
    Failure::thrown(name, message, &json!({"errorType": name, "errorMessage": message}).to_string())
}

/// `settings` are variables without `WORKER_`.
fn outcome(failure: &Failure, settings: &[(&str, &str)]) -> Outcome {
    let settings = settings.iter().map(|(name, value)| (format!("WORKER_{name}"), value.to_string()));
    let spec = default_activity(&Settings::from_iter(settings));
    failure.outcome(&spec, &Policy::new(&spec, None))
}

fn meaning(failure: &Failure, settings: &[(&str, &str)]) -> &'static str {
    match outcome(failure, settings) {
        Outcome::Throttled { .. } => "throttle",
        Outcome::Failed { fault: Fault::NoCredit, .. } => "account",
        Outcome::Nothing => "input",
        Outcome::Declined => "ignored",
        _ => "nothing",
    }
}

#[test]
fn each_clients_error_means_what_its_line_says_unless_the_table_is_off() {
    for line in include_str!("../../tests/inputs/errors.jsonl").lines() {
        let error: Value = serde_json::from_str(line).unwrap();
        let [means, name, message] = ["means", "errorType", "errorMessage"].map(|key| error[key].as_str().unwrap());
        let failure = thrown(name, message);
        assert_eq!(meaning(&failure, &[]), means, "{line}");
        assert_eq!(meaning(&failure, &[("THROTTLE_ERRORS", " Off ")]), "nothing", "{line}");
        if means != "nothing" {
            assert_eq!(meaning(&failure, &[("THROTTLE_ERRORS", name), ("BREAKER_IGNORE", name)]), means, "{line}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_execution_outlasts_an_outage_that_its_client_reports_as_503() {
    for (status, survives) in [(503, true), (500, false)] {
        let (backlog, recovery) = (Backlog::of(1), Instant::now() + secs(3 * 3_600));
        let message = format!("{status} Server Error: No for url: https://vendor.test/");
        let worker = backlog.worker().handler(move |_: Value, _| {
            ready(if Instant::now() < recovery { Err(thrown("HTTPError", &message)) } else { Ok(()) })
        });
        backlog.drain(&worker, secs(4 * 3_600)).await;
        assert_eq!(backlog.has_succeeded(backlog.executions[0]), survives, "{status}");
    }
}

#[test]
fn a_wait_is_taken_from_the_vendors_sentence() {
    for (name, message, seconds) in [
        ("RateLimitError", "Error code: 429 - Slow down. Please try again in 8s.", Some(8.0)),
        ("Error", "429 Limit reached: Used 5. Please try again in 1m2.5s. Visit us.", Some(62.5)),
        ("RateLimitError", "Error code: 429 - Please try again in 100000h", Some(90_000.0)),
        ("HTTPError", "429 Client Error: Too Many Requests for url: https://vendor.test/30", None),
        ("RetryAfter", "429 Client Error: Too Many Requests for url: https://vendor.test/", None),
    ] {
        assert_eq!(outcome(&thrown(name, message), &[]), Outcome::Throttled { wait: seconds.map(secs) }, "{message}");
    }
}

#[test]
fn an_error_that_merely_mentions_429_or_a_rate_limit_is_left_alone() {
    let names =
        ["Error", "ValueError", "KeyError", "HTTPError", "ClientError", "AxiosError", "APIError", "Worker.TaskFailed"];
    let starts = [
        "",
        "row ",
        "order 429 ",
        "404 Client Error: Not Found for url: https://vendor.test/",
        "HTTP Error 500: ",
        "Request failed with status code 404 ",
        "An error occurred (NoSuchKey) when calling the GetObject operation: ",
        "429 rows ",
        "4290 ",
    ];
    let words = [
        "429",
        "529",
        "rate limit",
        "Too Many Requests",
        "ThrottlingException",
        "overloaded_error",
        "insufficient_quota",
        "429 Client Error: ",
        "HTTP Error 429: ",
        "status code 429",
        "Your credit balance is too low",
        "Request too large",
        "é\n",
    ];
    let random = &mut fastrand::Rng::with_seed(1);
    for _ in 0..5_000 {
        let (name, start) = (random.choice(names).unwrap(), random.choice(starts).unwrap());
        let mentions = Vec::from_iter((0..random.u8(1..5)).map(|_| random.choice(words).unwrap())).join(" ");
        let message = format!("{start}has {mentions}");
        assert_eq!(meaning(&thrown(name, &message), &[]), "nothing", "{name}: {message}");
    }
}

#[test]
fn a_name_matches_with_or_without_its_package_on_either_side() {
    for (listed, name, matches) in [
        ("vendor.Busy", "Busy", true),
        ("Busy", "com.vendor.Busy", true),
        ("Vendor::Busy", "Function<Vendor::Busy>", true),
        ("Busy", "Function<Busy>", true),
        ("Busy", "com.vendor.Client$Busy", true),
        ("vendor.Busy", "shop.Busy", false),
        ("Busy", "NotBusy", false),
        (".", "Busy", false),
    ] {
        let found = ["THROTTLE_ERRORS", "BREAKER_IGNORE"].map(|list| meaning(&thrown(name, ""), &[(list, listed)]));
        assert_eq!(found, if matches { ["throttle", "ignored"] } else { ["nothing"; 2] }, "{listed} and {name}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_account_holds_the_queue_and_says_so_though_its_name_is_ignored_or_the_breaker_off() {
    for (executions, breaker) in [(40, 10), (40, 0), (1, 10)] {
        let backlog = Backlog::of(executions);
        let paid = backlog.rig.began + secs(7_200);
        let worker = backlog.worker().breaker_ignore("BadRequestError").breaker_failures(breaker);
        let worker = worker.handler(move |_: Value, _| async move {
            let empty = thrown("BadRequestError", "400 Your credit balance is too low (type: invalid_request_error)");
            if Instant::now() < paid { Err(empty) } else { Ok(()) }
        });
        backlog.drain(&worker, secs(9_000)).await;
        assert_eq!(backlog.not_succeeded(), 0);
        let metrics = backlog.rig.metrics.lock().unwrap();
        let paused = metrics.iter().find(|(_, line)| line.contains("PauseCause")).expect("the alarm's metric");
        assert_mentions(&paused.1, &["BadRequestError", "no credit left"]);
    }
}

/// The handler always fails so. Returns the seconds at which it was called, and how the execution ended.
async fn calls_without_requeue(rig: Rig, worker: fn(Builder) -> Builder, failure: Failure) -> (Vec<u64>, String) {
    let (execution, calls, began) = (rig.start(json!({})), Arc::new(Mutex::new(Vec::new())), rig.began);
    let noted = calls.clone();
    let worker = worker(rig.watching_worker()).handler(move |_: Value, _| {
        noted.lock().unwrap().push(began.elapsed().as_secs());
        let failure = failure.clone();
        async move { Err::<(), _>((sleep(secs(0.01)).await, failure).1) }
    });
    rig.invoke(worker).await.unwrap();
    (calls.lock().unwrap().clone(), rig.failure(execution).0)
}

#[tokio::test(start_paused = true)]
async fn without_requeue_only_a_handler_that_asks_for_it_is_called_again_and_within_bounds() {
    let wait = |seconds: u32| Failure::retry_after(secs(seconds), "429");
    let retryable = || "Worker.Retryable".to_owned();
    let seen = thrown("RateLimitError", "Error code: 429 - Please try again in 2s.");
    assert_eq!(calls_without_requeue(Rig::new(), |it| it, seen).await, (vec![0], "RateLimitError".to_owned()));
    assert_eq!(calls_without_requeue(Rig::new(), |it| it, wait(61)).await, (vec![0], retryable()));
    let (calls, error) = calls_without_requeue(Rig::new(), |it| it, wait(5)).await;
    assert!(calls.len() == 10 && calls.windows(2).all(|pair| pair[1] - pair[0] >= 5), "{calls:?}");
    assert_eq!(error, retryable());
    // The last call still has its 30 s before the invocation's end, or before the state's.
    assert_eq!(calls_without_requeue(Rig::new(), |it| it, wait(60)).await, (vec![0, 60, 120, 180, 240], retryable()));
    let brief = Rig::with_state(json!({"TimeoutSeconds": 100}));
    assert_eq!(calls_without_requeue(brief, |it| it, wait(30)).await, (vec![0, 30, 60], retryable()));
    // Each call has the whole of a task's own timeout.
    let timed = |worker: Builder| worker.task_timeout(Duration::from_secs(3));
    assert_eq!(calls_without_requeue(Rig::new(), timed, wait(5)).await.0.len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_state_with_no_retry_at_all_outlasts_short_throttles() {
    let work = json!({"Type": "Task", "Resource": "${ActivityArn}", "HeartbeatSeconds": 30, "End": true});
    let definition = json!({"StartAt": "Work", "States": {"Work": work}}).to_string();
    for per_second in [1.0, 5.0, 50.0] {
        let backlog = Backlog::on(&definition, numbered(0..300));
        let remote = Remote::new(Habits::new(Limit::TokenBucket { per_second }, Signal::RetryAfter(1)), 1);
        backlog.drain(&remote.serve(backlog.worker()), secs(3_600)).await;
        println!("no Retry, {per_second} a second: {} of 300 failed", backlog.not_succeeded());
        assert_eq!(backlog.not_succeeded(), 0);
    }
}
