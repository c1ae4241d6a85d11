//! `run`, and the signals that stop it.

#![cfg(all(feature = "cli", unix))]

mod common;

use std::fs;

use common::{Local, Process, is_running, shell, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

fn signal(worker: &mut Process, signal: Signal) {
    kill_process(Pid::from_child(worker.child()), signal).unwrap();
}

#[test]
fn sigterm_in_mid_poll_releases_the_poll_reports_what_cannot_finish_and_exits_0() {
    let local = Local::start(&[]);
    let slow = local.start_execution(json!({"delay_ms": 600_000}));
    let mut worker = Process::start(local.worker(&["run"]).env("WORKER_TASK_SECONDS", "0.5"));
    wait_until(|| local.history(&slow).contains("ActivityStarted"));
    let quick = local.start_execution(json!({}));
    wait_until(|| local.describe(&quick)["status"] == "SUCCEEDED");
    signal(&mut worker, Signal::TERM);
    worker.finish().assert_prints(&[r#""stopped":"shutdown""#, r#""succeeded":1,"failed":1"#]);
    assert!(local.history(&slow).contains("Worker.Shutdown"));
    assert!(!local.history(&local.start_execution(json!({}))).contains("ActivityStarted"));
}

#[test]
fn a_second_signal_exits_at_once_and_leaves_no_command() {
    let (local, folder) = (Local::start(&[]), tempfile::tempdir().unwrap());
    let file = folder.path().join("task");
    local.start_execution(json!({}));
    let mut worker = local.worker(&["run"]);
    let script = r#"echo "$$ $TASK_DIR ${TASK_DEADLINE_MS-none}" > "$FILE"; sleep 600"#;
    let mut worker = Process::start(worker.env("FILE", &file).env("WORKER_COMMAND", shell(script)));
    let task = || fs::read_to_string(&file).unwrap_or_default();
    wait_until(|| task().ends_with(" none\n"));
    signal(&mut worker, Signal::INT);
    signal(&mut worker, Signal::TERM);
    assert_eq!(worker.finish().code, Some(130));
    let task = Vec::from_iter(task().split(' ').map(str::to_owned));
    wait_until(|| !is_running(&task[0]));
    assert!(!fs::exists(&task[1]).unwrap());
}
