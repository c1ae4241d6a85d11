//! `demo`, `invoke` and `local`, as a user runs them.

use crate::common::{Local, binary, run};
use serde_json::json;

#[test]
fn with_no_command_outside_lambda_it_prints_the_help() {
    run(&mut binary(&[]), "").assert_prints(&["Usage:", "demo", "invoke", "local"]);
}

#[test]
fn the_demo_shows_quick_slow_and_failing_tasks_whatever_the_environment_says() {
    let settings = [("WORKER_ACTIVITY_ARN", "nonsense"), ("HTTP_PROXY", "http://127.0.0.1:0")];
    let demo = run(binary(&["demo"]).envs(settings), "");
    demo.assert_prints(&[
        r#"{"result":"SUCCESS","echo":{"order": 12345678901234567890, "total": 19.90}}"#,
        "(heartbeats: ",
        "Payment.Declined: the card has expired",
        "Worker.InvalidInput: at $.delay_ms",
    ]);
    assert!(
        demo.stdout.ends_with("4 succeeded, 2 failed.\nThe worker stopped because the queue was empty.\n"),
        "{demo:?}"
    );
}

#[test]
fn a_tasks_file_may_have_a_bom_crlf_and_blank_lines() {
    let demo = run(&mut binary(&["demo", "-"]), "\u{feff}{\"value\": 1}\r\n\r\n  {\"value\": 2} ");
    demo.assert_prints(&[r#""echo":1}"#, r#""echo":2}"#, "2 tasks in "]);
}

#[test]
fn a_bad_tasks_file_is_refused_with_its_cause() {
    let demo = |input: &[u8]| run(&mut binary(&["demo", "-"]), input);
    demo(b"{}\n\n{oops}").assert_fails(&["line 3 is not JSON", "one JSON input on each line"]);
    demo(b"{}\r{}\r").assert_fails(&["not CR alone"]);
    demo(b" \n").assert_fails(&["has no tasks"]);
    demo(b"\xff\xfe{\0}\0").assert_fails(&["Save it as UTF-8"]);
    demo("1".repeat(262_145).as_bytes()).assert_fails(&["262145 bytes"]);
    demo("1\n".repeat(100_001).as_bytes()).assert_fails(&["more than 100000 tasks"]);
    run(&mut binary(&["demo", "/dev/zero"]), "").assert_fails(&["limit of 64 MiB"]);
    run(&mut binary(&["demo", "missing.jsonl"]), "").assert_fails(&["can't read \"missing.jsonl\""]);
}

#[test]
fn the_demo_says_that_it_has_no_function_to_invoke() {
    let demo = run(binary(&["demo"]).env("WORKER_FUNCTION", "quotes"), "");
    demo.assert_fails(&["the stand-in has no Lambda functions, so run the handler's code with WORKER_RUNTIME"]);
}

#[test]
fn invoke_drains_local_with_each_sample_event() {
    let local = Local::start(&["--tasks", "events/tasks.jsonl"]);
    let invoke = |event| run(&mut local.worker(&["invoke", event]), "").summary();
    let first = invoke("events/max-tasks.json");
    assert_eq!([&first["stopped"], &first["received"]], [&json!("max_tasks"), &json!(2)]);
    assert_eq!(invoke("events/schedule.json")["received"], 4);

    let execution = local.start_execution(json!({"value": "again"}));
    assert_eq!(invoke("events/scheduler.json")["succeeded"], 1);
    assert_eq!(local.describe(&execution)["output"], r#"{"result":"SUCCESS","echo":"again"}"#);
}

#[test]
fn invoke_fails_with_the_cause() {
    let local = Local::start(&[]);
    run(&mut binary(&["invoke", "-"]), "{}").assert_fails(&["WORKER_ACTIVITY_ARN is not set", "add --local"]);
    run(&mut local.worker(&["invoke", "-"]), "{").assert_fails(&["is not JSON"]);
    run(&mut local.worker(&["invoke", "-", "--timeout", "30"]), "{}").assert_fails(&["needs 100 s"]);
    let missing = "arn:aws:states:us-east-1:123456789012:activity:missing";
    let failed = run(local.worker(&["invoke", "-"]).env("WORKER_ACTIVITY_ARN", missing), "{}");
    failed.assert_fails(&["ActivityDoesNotExist", missing]);
    assert_eq!(failed.summary()["stopped"], "error");
}

#[test]
fn the_sample_environment_is_what_local_prints() {
    let local = Local::start(&[]);
    let mut sample = std::collections::BTreeMap::from_iter(
        include_str!("../../events/local.env").lines().filter_map(|line| line.split_once('=')),
    );
    let endpoint = sample.insert("AWS_ENDPOINT_URL", &local.settings["AWS_ENDPOINT_URL"]);
    assert_eq!((json!(sample), endpoint), (json!(local.settings), Some("http://127.0.0.1:8083")));
}

#[test]
fn local_says_when_its_port_is_taken() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    run(&mut binary(&["local", "--port", &port]), "").assert_fails(&["Choose another --port"]);
}

#[test]
fn local_creates_lists_and_stops_and_points_to_localstack_for_more() {
    let local = Local::start(&["--tasks", "events/tasks.jsonl", "--repeat", "2"]);
    let activity = local.call("CreateActivity", json!({"name": "mine"}))["activityArn"].clone();
    let definition = json!({"StartAt": "A", "States": {"A": {"Type": "Task", "Resource": activity, "End": true}}});
    let machine = local.call("CreateStateMachine", json!({"name": "mine", "definition": definition.to_string()}));
    assert_eq!(local.call("DescribeStateMachine", machine.clone())["definition"], definition.to_string());
    assert_eq!(local.call("ListActivities", json!({}))["activities"][0]["activityArn"], activity);

    let execution = local.call("StartExecution", machine);
    local.call("StopExecution", execution.clone());
    assert_eq!(local.describe(&execution)["status"], "ABORTED");
    assert!(local.history(&execution).contains("ExecutionAborted"));

    let mut request = json!({"stateMachineArn": local.settings["STATE_MACHINE_ARN"], "maxResults": 10});
    request["nextToken"] = local.call("ListExecutions", request.clone())["nextToken"].clone();
    let rest = local.call("ListExecutions", request);
    assert_eq!((rest["executions"].as_array().unwrap().len(), rest["nextToken"].is_null()), (2, true));
    assert!(local.call("StartSyncExecution", json!({}))["message"].as_str().unwrap().contains("LocalStack"));
}

#[test]
fn init_writes_a_short_template_says_what_comes_next_and_overwrites_nothing() {
    for (language, next) in [("Python", "python3 local.py"), ("node", "node local.mjs"), ("rust", "cargo test")] {
        let folder = tempfile::tempdir().unwrap();
        let init = || run(binary(&["init", "my project", "--language", language]).current_dir(&folder), "");
        let file = |name| folder.path().join("my project").join(name);
        init().assert_prints(&["cd 'my project'", next]);
        let template = std::fs::read_to_string(file("template.yaml")).unwrap();
        assert!(!template.contains('@'));
        assert!(std::fs::read_to_string(file("README.md")).unwrap().contains("--stack-name my-project "));
        std::fs::write(file("README.md"), "mine").unwrap();
        std::fs::remove_file(file("tasks.jsonl")).unwrap();
        init().assert_fails(&["README.md", "nothing was written"]);
        assert!(std::fs::read(file("README.md")).unwrap() == b"mine" && !file("tasks.jsonl").exists());
    }
}

#[test]
fn local_runs_the_sample_machine_with_its_key_and_its_catch() {
    let local = Local::start(&["--machine", "statemachines/sample.asl.json"]);
    let [good, bad] = [json!({"n": 1}), json!({"bad": 1})].map(|input| local.start_execution(input));
    let script = crate::common::shell(
        r#"input=$(cat); case $input in *bad*) echo '{"error": "Payment.Declined"}'; exit 1; esac; echo "$input""#,
    );
    run(local.worker(&["invoke", "-"]).env("WORKER_COMMAND", script), "{}");
    let key = format!(r#"{{"idempotency_key":"{}/"#, good["executionArn"].as_str().unwrap());
    assert!(local.describe(&good)["output"].as_str().unwrap().starts_with(&key));
    assert_eq!(local.describe(&bad)["error"], "Payment.Declined");
}

#[test]
fn the_demo_runs_a_machines_jobs_to_their_ends() {
    let mut demo = binary(&["demo", "-"]);
    demo.env("WORKER_STATE_MACHINE", "arn:aws:states:eu-west-1:123456789012:stateMachine:restore");
    let finished = run(demo.env("WORKER_CONCURRENCY", "1"), "\"a\"\n\"b\"");
    finished.assert_prints(&["-> \"a\"", "-> \"b\"", "2 succeeded."]);
}

#[test]
fn local_makes_each_activity_that_it_is_given() {
    let local = Local::start(&["--activity", "quote", "--activity", "buy", "--tasks", "events/tasks.jsonl"]);
    let activities = run(&mut local.worker(&["invoke", "-"]), "{}").summary()["activities"].take();
    assert_eq!([&activities["quote"]["received"], &activities["buy"]["received"]], [6, 0]);
}

#[test]
fn init_puts_only_the_worker_into_an_existing_project() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("template.yaml"), "mine").unwrap();
    let init = || run(binary(&["init", "--worker-only"]).arg(folder.path()), "");
    init().assert_prints(&["Location: worker/template.yaml"]);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
    assert_eq!(std::fs::read_to_string(folder.path().join("template.yaml")).unwrap(), "mine");
    init().assert_fails(&["worker/template.yaml", "nothing was written"]);
}
