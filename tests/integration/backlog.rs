//! How `status` counts a backlog, and what that costs.

use crate::common::canned::Canned;
use crate::common::{Local, binary, call, run};
use serde_json::{Value, json};

const ACTIVITY: &str = "arn:aws:states:us-east-1:123456789012:activity:sample";
const MACHINE: &str = "arn:aws:states:us-east-1:123456789012:stateMachine:";

/// The tasks that wait, whether that is an estimate, and whether there may be more.
fn waiting(service: &Canned, machines: &str) -> Value {
    let mut status = binary(&["status", "--json"]);
    status.envs([
        ("AWS_ENDPOINT_URL", &*service.url),
        ("WORKER_ACTIVITY_ARN", ACTIVITY),
        ("WORKER_WATCH_ARNS", machines),
    ]);
    let waiting = run(&mut status, "").summary()["activities"][0]["waiting"].take();
    // These are the smallest quotas' bursts.
    assert!(service.calls("ListExecutions") < 100 && service.calls("GetExecutionHistory") < 400);
    json!([waiting["tasks"], waiting["estimate"], waiting["at_least"]])
}

fn running(count: usize, kind: &str) -> Value {
    let each = |number| {
        json!({"executionArn": format!("{kind}-{number}"), "stateMachineArn": "", "name": "", "status": "RUNNING",
            "startDate": 1})
    };
    json!({"executions": Vec::from_iter((0..count).map(each))})
}

fn history(mut event: Value) -> Value {
    (event["id"], event["previousEventId"], event["timestamp"]) = (json!(2), json!(1), json!(1));
    json!({"events": [event]})
}

fn scheduled() -> Value {
    history(json!({"type": "ActivityScheduled", "activityScheduledEventDetails": {"resource": ACTIVITY}}))
}

#[test]
fn a_small_backlog_is_counted_and_a_large_one_is_estimated_within_the_quotas() {
    let folder = tempfile::tempdir().unwrap();
    let tasks = folder.path().join("tasks.jsonl");
    std::fs::write(&tasks, "{}\n").unwrap();
    for (size, is_estimate) in [(50, false), (5_000, true), (50_000, true)] {
        let local = Local::start(&["--tasks", tasks.to_str().unwrap(), "--repeat", &size.to_string()]);
        let behind = local.settings["AWS_ENDPOINT_URL"].clone();
        let service = Canned::start(move |operation, request| call(&behind, operation, request));
        assert_eq!(waiting(&service, &local.settings["STATE_MACHINE_ARN"]), json!([size, is_estimate, false]));
    }
}

#[test]
fn a_backlog_in_one_of_thirty_machines_is_counted_whole() {
    let service = Canned::start(|operation, request| match operation {
        "ListExecutions" if request["stateMachineArn"] == format!("{MACHINE}m17") => running(150, "task"),
        "ListExecutions" => running(0, "task"),
        _ => scheduled(),
    });
    let machines = Vec::from_iter((0..30).map(|number| format!("{MACHINE}m{number}")));
    assert_eq!(waiting(&service, &machines.join(",")), json!([150, false, false]));
}

#[test]
fn a_distributed_maps_tasks_are_counted_or_else_not_called_none() {
    let with_map = |may_describe: bool| {
        let counts = json!({"pending": 950, "running": 50, "succeeded": 0, "failed": 0, "timedOut": 0, "aborted": 0,
            "total": 1_000, "resultsWritten": 0});
        let service = Canned::start(move |operation, request| match operation {
            "ListExecutions" if request["mapRunArn"] == "run" => running(50, "child"),
            "ListExecutions" => running(1, "parent"),
            "DescribeMapRun" if may_describe => json!({"executionCounts": counts}),
            "DescribeMapRun" => json!({"__type": "AccessDeniedException"}),
            _ if request["executionArn"] == "parent-0" => {
                history(json!({"type": "MapRunStarted", "mapRunStartedEventDetails": {"mapRunArn": "run"}}))
            }
            _ => scheduled(),
        });
        waiting(&service, &format!("{MACHINE}map"))
    };
    assert_eq!(with_map(true), json!([1_000, true, false]));
    assert_eq!(with_map(false), json!([0, false, true]));
}
