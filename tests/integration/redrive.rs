//! `redrive`, against the stand-in.

use crate::common::canned::Canned;
use crate::common::{Finished, Local, call, run};
use serde_json::{Value, json};

/// With an execution that has failed for each of these errors.
fn with_failures(arguments: &[&str], errors: &[&str]) -> (Local, Vec<Value>) {
    let local = Local::start(arguments);
    let executions =
        Vec::from_iter(errors.iter().map(|error| local.start_execution(json!({"fail": {"error": error}}))));
    assert_eq!(run(&mut local.worker(&["invoke", "-"]), "{}").summary()["failed"], errors.len());
    (local, executions)
}

fn redrive(local: &Local, arguments: &[&str], answer: &str) -> Finished {
    run(
        local.worker(&["redrive"]).args(arguments).env("WORKER_WATCH_ARNS", &local.settings["STATE_MACHINE_ARN"]),
        answer,
    )
}

fn statuses(local: &Local, executions: &[Value]) -> Vec<Value> {
    executions.iter().map(|execution| local.describe(execution)["status"].take()).collect()
}

#[test]
fn nothing_is_redriven_without_a_yes_and_a_second_run_finds_only_what_is_left() {
    let (local, executions) = with_failures(&[], &["KeyError", "KeyError", "ValueError"]);
    redrive(&local, &["--dry-run"], "yes\n").assert_prints(&["2  KeyError", "3 execution(s) would be redriven"]);
    for answer in ["", "\n", "n\n", "yes please\n"] {
        redrive(&local, &[], answer).assert_fails(&["nothing was redriven", "--yes"]);
    }
    redrive(&local, &["--yes", "--since", "0s"], "").assert_prints(&["nothing to redrive"]);
    assert_eq!(statuses(&local, &executions), ["FAILED"; 3]);

    let only_one_error = ["--error", "KeyError", "--since", "2h"];
    redrive(&local, &only_one_error, " Yes\r\n").assert_prints(&["ValueError: skipped", "Redrove 2 of 2"]);
    redrive(&local, &only_one_error, "y\n").assert_prints(&["nothing to redrive"]);
    assert_eq!(statuses(&local, &executions), ["RUNNING", "RUNNING", "FAILED"]);
    let fixed = run(local.worker(&["invoke", "-"]).env("WORKER_COMMAND", "cat"), "{}");
    assert_eq!(fixed.summary()["succeeded"], 2);
    assert_eq!(statuses(&local, &executions), ["SUCCEEDED", "SUCCEEDED", "FAILED"]);
}

#[test]
fn an_error_that_the_state_blames_on_the_input_is_left_unless_it_is_named() {
    let machine = ["--machine", "statemachines/recommended.asl.json"];
    let (local, executions) = with_failures(&machine, &["InvalidOrder"]);
    redrive(&local, &["--yes"], "").assert_prints(&["blames this error on the input", "nothing to redrive"]);
    assert_eq!(statuses(&local, &executions), ["FAILED"]);
    redrive(&local, &["--yes", "--error", "InvalidOrder"], "").assert_prints(&["Redrove 1 of 1"]);
}

/// Each event is its type, the name of its details, and those. It links to the one before it.
fn history(events: &[(&str, &str, Value)]) -> Value {
    let events = events.iter().zip(1..events.len() + 1).map(|((kind, name, details), id)| {
        json!({"type": kind, format!("{name}EventDetails"): details, "id": id, "previousEventId": id - 1, "timestamp": 1})
    });
    json!({"events": Vec::from_iter(events.rev())})
}

#[test]
fn a_distributed_maps_parent_is_found_by_its_childs_error_and_is_the_one_to_be_redriven() {
    let local = Local::start(&[]);
    let behind = local.settings["AWS_ENDPOINT_URL"].clone();
    let listed = |name: &str| {
        json!({"executions": [{"executionArn": name, "stateMachineArn": "", "name": "", "status": "FAILED",
            "startDate": 1, "stopDate": 4_000_000_000_u64}]})
    };
    let failed = |error: &str| ("ExecutionFailed", "executionFailed", json!({"error": error}));
    let service = Canned::start(move |operation, request| match operation {
        "ListExecutions" if request["statusFilter"] != "FAILED" => json!({"executions": []}),
        "ListExecutions" if request["mapRunArn"] == "run" => listed("child"),
        "ListExecutions" => listed("parent"),
        "GetExecutionHistory" if request["executionArn"] == "child" => history(&[failed("KeyError")]),
        "GetExecutionHistory" => history(&[
            ("MapRunStarted", "mapRunStarted", json!({"mapRunArn": "run"})),
            ("MapRunFailed", "mapRunFailed", json!({})),
            ("MapStateFailed", "none", json!({})),
            failed("States.ExceedToleratedFailureThreshold"),
        ]),
        "RedriveExecution" if request["executionArn"] == "parent" => json!({"redriveDate": 1}),
        _ => call(&behind, operation, request),
    });
    let with_error = |error: &str| {
        let mut command = local.worker(&["redrive", "--yes", "--error", error]);
        command.envs([("WORKER_WATCH_ARNS", &local.settings["STATE_MACHINE_ARN"]), ("AWS_ENDPOINT_URL", &service.url)]);
        run(&mut command, "")
    };
    with_error("ValueError").assert_prints(&["nothing to redrive"]);
    with_error("KeyError").assert_prints(&["KeyError, in the children of a distributed Map", "Redrove 1 of 1"]);
    with_error("States.ExceedToleratedFailureThreshold").assert_prints(&["Redrove 1 of 1"]);
}

#[test]
fn one_refusal_stops_no_other() {
    let (local, executions) = with_failures(&[], &["KeyError"; 3]);
    let (behind, refused) = (local.settings["AWS_ENDPOINT_URL"].clone(), executions[0]["executionArn"].clone());
    let service = Canned::start(move |operation, request| match operation {
        "RedriveExecution" if request["executionArn"] == refused => json!({"__type": "ExecutionNotRedrivable"}),
        _ => call(&behind, operation, request),
    });
    let mut command = local.worker(&["redrive", "--yes"]);
    command.envs([("WORKER_WATCH_ARNS", &local.settings["STATE_MACHINE_ARN"]), ("AWS_ENDPOINT_URL", &service.url)]);
    let redriven = run(&mut command, "");
    redriven.assert_fails(&["1 time(s): Step Functions can't redrive"]);
    assert!(redriven.stdout.contains("Redrove 2 of 3"), "{redriven:?}");
    assert_eq!(statuses(&local, &executions), ["FAILED", "RUNNING", "RUNNING"]);
}

#[test]
fn one_that_would_enter_the_same_fail_state_is_left() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("machine.asl.json");
    let catch = json!([{"ErrorEquals": ["Declined"], "Next": "GiveUp"}]);
    let task = json!({"Type": "Task", "Resource": "${ActivityArn}", "Catch": catch, "End": true});
    let machine = json!({"StartAt": "A", "States": {"A": task, "GiveUp": {"Type": "Fail", "Error": "GaveUp"}}});
    std::fs::write(&file, machine.to_string()).unwrap();
    let (local, _) = with_failures(&["--machine", file.to_str().unwrap()], &["Declined", "KeyError"]);
    redrive(&local, &["--yes"], "")
        .assert_prints(&["skipped, because a redrive would enter the same Fail", "Redrove 1 of 1"]);
}

#[test]
fn with_no_machine_or_a_time_without_its_unit_it_says_what_to_give() {
    let local = Local::start(&[]);
    run(&mut local.worker(&["redrive"]), "").assert_fails(&["WORKER_WATCH_ARNS", "--stack"]);
    assert!(redrive(&local, &["--since", "2"], "").stderr.contains("like 30m, 2h or 3d"));
}
