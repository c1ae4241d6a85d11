//! `status`, `pause` and `resume`, against `local`.

use crate::common::{Finished, Local, Process, binary, run, shell, wait_until};
use serde_json::json;

fn operate(local: &Local, arguments: &[&str]) -> Finished {
    let mut command = local.worker(arguments);
    run(command.env("WORKER_TABLE", "limits").env("WORKER_WATCH_ARNS", &local.settings["STATE_MACHINE_ARN"]), "{}")
}

/// Returns once it holds the lease, and a slow task has its only slot.
fn start_busy_holder(local: &Local) -> Process {
    let slow = local.start_execution(json!({"delay_ms": 600_000}));
    let worker = Process::start(local.worker(&["run"]).env("WORKER_TABLE", "limits").env("WORKER_CONCURRENCY", "1"));
    wait_until(|| local.history(&slow).contains("ActivityStarted"));
    worker
}

#[test]
fn a_pause_shows_in_the_status_with_what_waits_and_lasts_until_resume() {
    let local = Local::start(&["--tasks", "events/tasks.jsonl"]);
    operate(&local, &["pause", "sample"]).assert_prints(&["sample: paused until `resume`"]);
    assert_eq!(operate(&local, &["invoke", "-"]).summary()["stopped"], "paused");
    let status = operate(&local, &["status"]);
    status.assert_prints(&[
        "QUEUE   WAITING  OLDEST  RUNNING  IN/s  OUT/s  STATE\nsample        6 ",
        "paused by an operator\n\nsample: paused",
        "run `resume sample`",
        "console.aws.amazon.com/states/home?region=us-east-1#/v2/executions/details/arn:aws:states:",
        "--details shows 3 more",
    ]);
    assert!(!status.stdout.contains("lease"), "{status:?}");
    operate(&local, &["status", "--details"]).assert_prints(&["lease:   free", "blocked: paused"]);
    operate(&local, &["resume"]).assert_prints(&["resumed: ended the pause", "next scheduled invocation"]);
    operate(&local, &["resume"]).assert_prints(&["it was not paused"]);
    assert_eq!(operate(&local, &["invoke", "-"]).summary()["received"], 6);
    let status = operate(&local, &["status", "--json"]).summary()["activities"][0].take();
    assert_eq!(
        [&status["pause"], &status["waiting"]],
        [&json!(null), &json!({"tasks": 0, "longest_seconds": 0, "at_least": false, "estimate": false})]
    );
}

#[test]
fn a_worker_that_was_just_deployed_reads_as_healthy_in_one_line() {
    let status = operate(&Local::start(&[]), &["status"]).stdout;
    assert_eq!(Vec::from_iter(status.lines().skip(1)), ["sample        0       -     0/64   0.0    0.0  ok"]);
}

#[test]
fn the_settings_that_local_prints_are_enough_to_pause() {
    let local = Local::start(&[]);
    run(binary(&["pause"]).envs(&local.settings), "").assert_prints(&["sample: paused"]);
    run(binary(&["status"]).envs(&local.settings), "").assert_prints(&["paused by an operator"]);
    run(binary(&["resume"]).envs(&local.settings), "").assert_prints(&["ended the pause"]);
    run(binary(&["status"]).envs(&local.settings), "").assert_prints(&["can't be counted", "Set WORKER_WATCH_ARNS"]);
}

#[test]
fn status_names_the_holder_counts_no_task_in_hand_and_marks_an_estimate() {
    let local = Local::start(&[]);
    let _worker = start_busy_holder(&local);
    operate(&local, &["status", "--details"]).assert_prints(&["held by ", "sample        0       -     1/64"]);
    (0..250).for_each(|_| drop(local.start_execution(json!({}))));
    operate(&local, &["status"]).assert_prints(&["sample     ~2"]);
}

#[test]
fn a_command_that_is_told_to_wait_pauses_the_fleet() {
    let local = Local::start(&["--tasks", "events/tasks.jsonl"]);
    let mut worker = local.worker(&["invoke", "-"]);
    worker.envs([("WORKER_TABLE", "limits"), ("WORKER_CONCURRENCY", "1")]);
    let summary = run(worker.env("WORKER_COMMAND", shell(r#"echo '{"retry_after": 300}'; exit 75"#)), "{}").summary();
    assert_eq!([&summary["stopped"], &summary["failed"]], [&json!("paused"), &json!(1)]);
    operate(&local, &["status"]).assert_prints(&["paused for 5m more: the API asked for a wait"]);
}

#[test]
fn a_pause_needs_the_table_and_a_known_name() {
    let local = Local::start(&[]);
    run(&mut local.worker(&["pause"]), "").assert_fails(&["WORKER_TABLE names no table"]);
    operate(&local, &["pause", "other", "--seconds", "5"]).assert_fails(&["no activity \"other\"", "It has sample"]);
}

#[test]
fn resume_says_when_a_lease_stands_in_the_way_and_frees_it_by_force() {
    let local = Local::start(&[]);
    let worker = start_busy_holder(&local);
    let blocked = || operate(&local, &["status", "--json"]).summary()["activities"][0]["blocked"].take();
    wait_until(|| blocked()["reason"] == "concurrency");
    drop(worker);

    local.start_execution(json!({}));
    assert_eq!(operate(&local, &["invoke", "-"]).summary()["stopped"], "already_awake");
    operate(&local, &["resume"]).assert_prints(&["it was not paused", "holds the lease", "resume --force"]);
    operate(&local, &["resume", "--force"]).assert_prints(&["Freed the lease", "the limit may be exceeded until"]);
    assert_eq!(blocked()["reason"], "not_holder");
    assert_eq!(operate(&local, &["invoke", "-"]).summary()["succeeded"], 1);
}

#[test]
fn status_gives_the_error_that_the_last_holder_stopped_with() {
    let local = Local::start(&[]);
    let mut worker = local.worker(&["invoke", "-"]);
    run(worker.env("WORKER_TABLE", "limits").env("WORKER_RUNTIME", "true"), "{}").assert_fails(&["runtime client"]);
    operate(&local, &["status"]).assert_prints(&["the worker has stopped with an error", "runtime client"]);
}

#[test]
fn a_breaker_that_is_turned_off_while_it_is_open_is_closed() {
    let local = Local::start(&[]);
    local.start_execution(json!({"fail": {"error": "Worker.Retryable"}}));
    let with_breaker = |failures: &str, arguments: &[&str]| {
        let mut command = local.worker(arguments);
        command.envs([("WORKER_TABLE", "limits"), ("WORKER_BREAKER_FAILURES", failures)]);
        run(&mut command, r#"{"worker": {"max_tasks": 1}}"#).summary()
    };
    let is_open = || with_breaker("1", &["status", "--json"])["activities"][0]["breaker_open"] == true;
    with_breaker("1", &["invoke", "-"]);
    assert!(is_open());
    let status = with_breaker("0", &["status", "--json"])["activities"][0].take();
    assert_eq!([&status["breaker_open"], &status["pause"]], [&json!(false), &json!(null)]);
    with_breaker("0", &["invoke", "-"]);
    assert!(!is_open());
}

#[test]
fn status_shows_the_vendors_pace_and_resume_forgets_it() {
    let local = Local::start(&[]);
    for input in ["fine", "throttled"] {
        local.start_execution(json!(input));
    }
    let mut worker = local.worker(&["invoke", "-"]);
    worker.envs([("WORKER_TABLE", "limits"), ("WORKER_CONCURRENCY", "1"), ("WORKER_REQUEUE", "true")]);
    let command = shell(r#"grep -q fine || { echo '{"retry_after": "6m0s"}'; exit 75; }"#);
    let summary = run(worker.env("WORKER_COMMAND", command), "{}").summary();
    assert_eq!([&summary["succeeded"], &summary["failed"], &summary["requeued"]], [1, 1, 1]);
    operate(&local, &["status", "--details"]).assert_prints(&["paused for 6m more", "calls a second", "1 set aside"]);
    operate(&local, &["resume"]).assert_prints(&["ended the pause, reset the learned rate, ended the waits"]);
    assert!(operate(&local, &["status", "--json"]).summary()["activities"][0]["pace"].is_null());
}

const SHARED: [(&str, &str); 4] = [
    ("WORKER_TABLE", "limits"),
    ("WORKER_LIMITS", r#"{"vendor": {"concurrency": 3}}"#),
    ("WORKER_LIMIT", "vendor"),
    ("WORKER_REQUEUE", "true"),
];

#[test]
fn a_limit_shows_beside_the_deployed_value_outlasts_resume_and_ends_with_reset() {
    let local = Local::start(&["--tasks", "events/tasks.jsonl"]);
    operate(&local, &["limit", "--concurrency", " 2 "]).assert_prints(&["sample: concurrency 2 (deployed: 64)"]);
    let both = "concurrency 2 (deployed: 64), until `limit --reset`; tasks_per_second 50 (deployed: none), until";
    operate(&local, &["limit", "sample", "--tasks-per-second", "50", "--seconds", "600"]).assert_prints(&[both]);
    operate(&local, &["resume"]);
    operate(&local, &["status", "--details"]).assert_prints(&[&format!("limit:   {both} 2")]);
    let drained = operate(&local, &["invoke", "-"]);
    assert!(
        drained.summary()["received"] == 6 && drained.stderr.contains("concurrency 2 (deployed: 64)"),
        "{drained:?}"
    );
    let status = || operate(&local, &["status", "--json"]).summary()["activities"][0].take();
    assert_eq!([&status()["overridden"]["concurrency"], &status()["deployed"]["concurrency"]], [2, 64]);
    operate(&local, &["limit", "--reset"]).assert_prints(&["apply again"]);
    assert_eq!(status()["overridden"], json!(null));
}

#[test]
fn a_bad_limit_is_refused_with_its_fix_and_changes_nothing() {
    let local = Local::start(&[]);
    for (arguments, setting, parts) in [
        ("--concurrency -1", None, ["--concurrency is \"-1\"", "from 1 to"]),
        ("--concurrency 2 --tasks-per-second fast", None, ["--tasks-per-second is \"fast\"", "a number from"]),
        ("--tasks-per-second NaN", None, ["\"NaN\"", "a number from"]),
        ("other --concurrency 2", None, ["no activity \"other\"", "It has sample"]),
        ("--seconds 5", None, ["give --concurrency", "--reset"]),
        ("--concurrency 2 --units-per-minute 5", None, ["doesn't count units", "WORKER_UNITS_KEY"]),
        ("--concurrency 2", Some(("WORKER_BATCH_SIZE", "10")), ["one batch of sample has 10", "Nothing was changed"]),
        ("--concurrency 900", Some(("WORKER_FUNCTION", "theirs")), ["file descriptors", "Nothing was changed"]),
        ("--concurrency 2", Some(("WORKER_TABLE", "")), ["WORKER_TABLE names no table", "Set it to"]),
    ] {
        let mut command = local.worker(&["limit"]);
        run(command.args(arguments.split(' ')).env("WORKER_TABLE", "limits").envs(setting), "").assert_fails(&parts);
    }
    assert_eq!(operate(&local, &["status", "--json"]).summary()["activities"][0]["overridden"], json!(null));
}

#[test]
fn limit_pause_and_resume_take_a_named_limit() {
    let local = Local::start(&["--tasks", "events/tasks.jsonl"]);
    let operate = |arguments: &[&str]| run(local.worker(arguments).envs(SHARED), "{}");
    operate(&["limit", "Vendor", "--concurrency", "1"]).assert_prints(&["vendor: concurrency 1 (deployed: 3)"]);
    operate(&["pause", "vendor"]).assert_prints(&["vendor: paused"]);
    assert_eq!(operate(&["invoke", "-"]).summary()["stopped"], "paused");
    operate(&["status"]).assert_prints(&["its limit vendor is paused by an operator", "`resume vendor`"]);
    operate(&["status", "--details"]).assert_prints(&["vendor, a named limit", "concurrency 1 (deployed: 3)"]);
    operate(&["resume", "sample"]).assert_prints(&["its limit vendor is still paused"]);
    operate(&["resume"]).assert_prints(&["vendor: resumed"]);
    assert_eq!(operate(&["invoke", "-"]).summary()["received"], 6);
    operate(&["pause", "other"]).assert_fails(&["no activity or limit", "It has sample, vendor"]);
}

#[test]
fn status_lists_open_jobs_without_their_tokens_and_their_number_bounds_a_limit() {
    let folder = tempfile::tempdir().unwrap();
    let job = folder.path().join("job.asl.json");
    std::fs::write(&job, r#"{"StartAt": "A", "States": {"A": {"Type": "Wait", "Seconds": 900, "End": true}}}"#)
        .unwrap();
    let local = Local::start(&["--tasks", "events/tasks.jsonl", "--job", job.to_str().unwrap()]);
    let operate = |arguments: &[&str]| run(local.worker(arguments).env("WORKER_CONCURRENCY", "2"), "{}");
    let drained = operate(&["invoke", "-"]);
    assert_eq!([&drained.summary()["stopped"], &drained.summary()["deferred"]], [&json!("jobs_running"), &json!(2)]);
    let [text, as_json] = [operate(&["status", "--details"]), operate(&["status", "--json"])];
    text.assert_prints(&["2 open jobs are using all the slots", "2/2 ", ":execution:job:"]);
    assert_eq!(as_json.summary()["activities"][0]["jobs"].as_array().unwrap().len(), 2);
    assert!(!format!("{drained:?}{text:?}{as_json:?}").contains("AAAA"));
    operate(&["limit", "--concurrency", "1001"]).assert_fails(&["1000 open jobs", "Nothing was changed"]);
}

#[test]
fn status_shows_the_lease_and_the_pause_and_says_what_it_could_not_read() {
    let local = Local::start(&[]);
    operate(&local, &["pause"]);
    let gone = format!("{}-gone", local.settings["STATE_MACHINE_ARN"]);
    let status =
        run(local.worker(&["status", "--details"]).env("WORKER_TABLE", "limits").env("WORKER_WATCH_ARNS", gone), "");
    status.assert_fails(&["states:ListExecutions"]);
    for part in ["lease:   free", "an operator paused it", "sample        ?", "can't read what waits in sample-gone"] {
        assert!(status.stdout.contains(part), "{part} in {status:?}");
    }
}

#[test]
fn settings_that_lie_in_a_machine_are_read_and_a_variable_comes_first() {
    let local = Local::start(&["--tasks", "events/tasks.jsonl"]);
    let entry = json!({"arn": local.settings["WORKER_ACTIVITY_ARN"], "name": "stored", "concurrency": 7});
    let variables = json!({"WORKER_ACTIVITIES": [entry], "WORKER_TABLE": "limits", "WORKER_POLL_SECONDS": "bad"});
    let definition =
        json!({"StartAt": "Settings", "States": {"Settings": {"Type": "Pass", "Result": variables, "End": true}}});
    let created = local.call("CreateStateMachine", json!({"name": "settings", "definition": definition.to_string()}));
    let with = |machine: &str, arguments: &[&str]| {
        run(local.worker(arguments).env("WORKER_ACTIVITY_ARN", "").env("WORKER_SETTINGS_ARN", machine), "{}")
    };
    let machine = created["stateMachineArn"].as_str().unwrap();
    assert_eq!(with(machine, &["invoke", "-"]).summary()["activities"]["stored"]["received"], 6);
    assert_eq!(with(machine, &["status", "--json"]).summary()["activities"][0]["deployed"]["concurrency"], 7);
    with(&local.settings["STATE_MACHINE_ARN"], &["invoke", "-"])
        .assert_fails(&["WORKER_SETTINGS_ARN", "named Settings"]);
    with("settings", &["status"]).assert_fails(&["WORKER_SETTINGS_ARN", "stateMachine:NAME"]);
}

#[test]
fn a_group_is_paused_limited_and_resumed_alone_and_its_value_stays_text() {
    let local = Local::start(&[]);
    let odd = "-a \"b\"\n\u{1b}[2J";
    for tenant in [odd, "other"] {
        local.start_execution(json!({"tenant": tenant}));
    }
    let settings = [("WORKER_TABLE", "limits"), ("WORKER_GROUP_KEY", "/tenant"), ("WORKER_REQUEUE", "true")];
    let with_groups = |arguments: &[&str]| run(local.worker(arguments).envs(settings), "{}");
    with_groups(&["pause", "--group", odd]).assert_prints(&[&format!("sample, group {odd:?}: paused")]);
    with_groups(&["limit", "--group", "42", "--concurrency", "2"]).assert_prints(&["concurrency 2 (deployed: none)"]);
    let drained = with_groups(&["invoke", "-"]).summary();
    assert_eq!([&drained["succeeded"], &drained["requeued"]], [1, 1]);
    let status = with_groups(&["status"]);
    status.assert_prints(&[
        &format!("tenant {odd:?} is paused by an operator"),
        "`resume sample --group VALUE`",
        "\"42\": concurrency 2",
    ]);
    assert!(!status.stdout.contains('\u{1b}'));
    with_groups(&["resume", "--group", odd]).assert_prints(&["ended the pause"]);
    with_groups(&["pause", "--group", odd]).assert_prints(&["paused"]);
    with_groups(&["resume"]).assert_prints(&[&format!("That ended `pause --group` for {odd:?}.")]);
    with_groups(&["limit", "--group", "42", "--reset"]).assert_prints(&["apply again"]);
    assert_eq!(with_groups(&["status", "--json"]).summary()["activities"][0]["groups"], json!([]));
    operate(&local, &["pause", "--group", "42"]).assert_fails(&["WORKER_GROUP_KEY", "Nothing was changed"]);
}

#[test]
fn status_says_what_the_worker_has_taken_from_its_machine() {
    let local = Local::start(&["--tasks", "events/tasks.jsonl"]);
    operate(&local, &["status", "--details"]).assert_prints(&["requeue: off, by default", "when the first task comes"]);
    operate(&local, &["invoke", "-"]);
    operate(&local, &["status", "--details"])
        .assert_prints(&["requeue: on, from the watched state machines", "rule for States.TaskFailed"]);
}
