//! `invoke --local`: one invocation in one terminal, which can't reach AWS.

use std::io::ErrorKind;
use std::net::TcpListener;

use crate::common::{binary, run, shell};
use serde_json::json;

#[test]
fn each_sample_event_works_with_no_settings() {
    for (event, stopped, received) in [
        ("schedule", "idle", 6),
        ("scheduler", "idle", 6),
        ("execution-started", "idle", 6),
        ("task-scheduled", "idle", 6),
        ("max-tasks", "max_tasks", 2),
    ] {
        let invoked = run(&mut binary(&["invoke", &format!("events/{event}.json"), "--local"]), "");
        assert_eq!((invoked.code, invoked.stdout.lines().count()), (Some(0), 1), "{invoked:?}");
        let summary = invoked.summary();
        assert_eq!((&summary["stopped"], &summary["received"]), (&json!(stopped), &json!(received)), "{event}");
        assert!(invoked.stderr.contains(r#"-> {"result":"SUCCESS","echo":"hello"}"#), "{invoked:?}");
    }
}

#[test]
fn it_keeps_to_a_limit_and_to_lambdas_timeout_and_reads_standard_input() {
    let invoke = |arguments: &[&str], event| {
        run(binary(&["invoke", "-", "--local"]).args(arguments).env("WORKER_CONCURRENCY", "2"), event)
    };
    let limited = invoke(&[], r#"{"worker": {"max_tasks": 1}}"#);
    assert!(limited.stderr.contains("1 succeeded, 5 not run."), "{limited:?}");
    invoke(&["--timeout", "30"], "{}").assert_fails(&["needs 100 s"]);
    invoke(&[], "{").assert_fails(&["is not JSON"]);
    invoke(&["--tasks", "-"], "{}").assert_fails(&["can't both come from standard input"]);
}

#[test]
fn in_a_project_it_takes_the_projects_tasks_and_says_if_echo_answers_them() {
    let project = tempfile::tempdir().unwrap();
    std::fs::write(project.path().join("tasks.jsonl"), "41").unwrap();
    let invoke =
        |handler| run(binary(&["invoke", "-", "--local"]).current_dir(&project).env("WORKER_COMMAND", handler), "{}");
    let (with_handler, without) = (invoke("cat"), invoke(""));
    assert!(with_handler.stderr.contains("-> 41") && !with_handler.stderr.contains("warning"), "{with_handler:?}");
    assert!(without.stderr.contains("no handler is set, so the echo handler answers"), "{without:?}");
}

/// A listener on loopback plays AWS and a proxy. Nothing may connect to it.
#[test]
fn neither_the_worker_nor_its_handler_gets_the_environments_account() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let endpoints = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_SFN", "AWS_ENDPOINT_URL_DYNAMODB", "HTTP_PROXY"];
    let invoke = || {
        let mut invoke = binary(&["invoke", "events/schedule.json", "--local", "--tasks", "-"]);
        invoke.envs(endpoints.map(|name| (name, &url))).envs([
            ("AWS_ACCESS_KEY_ID", "real"),
            ("AWS_PROFILE", "real"),
            ("WORKER_ENVIRONMENT", r#"{"AWS_SESSION_TOKEN": "real", "COLOUR": "red"}"#),
            ("WORKER_ACTIVITY_ARN", "arn:aws:states:eu-west-1:111111111111:activity:real"),
            ("WORKER_WATCH_ARNS", "arn:aws:states:eu-west-1:111111111111:stateMachine:real"),
            ("WORKER_SETTINGS_ARN", "arn:aws:states:eu-west-1:111111111111:stateMachine:settings"),
            ("WORKER_TABLE", "arn:aws:dynamodb:eu-west-1:111111111111:table/real"),
        ]);
        invoke
    };
    let seen = "$AWS_ACCESS_KEY_ID $AWS_ENDPOINT_URL [$AWS_PROFILE$AWS_SESSION_TOKEN$AWS_ENDPOINT_URL_SFN] $COLOUR";
    let invoked = run(invoke().env("WORKER_COMMAND", shell(&format!(r#"echo "\"{seen}\"""#))), "{}");
    assert!(invoked.stderr.contains(r#"-> "local http://127.0.0.1:0 [] red""#), "{invoked:?}");
    run(invoke().env("WORKER_FUNCTION", "real"), "{}").assert_fails(&["the stand-in has no Lambda functions"]);

    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().map(drop).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
}
