//! `run`, and the signals that stop it.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::common::{BINARY, Local, Process, binary, is_running, isolated, shell, wait_until};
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

/// A slow machine only makes the drain longer, so the bound can't fail by bad luck.
#[test]
fn a_process_that_is_stopped_for_40_ms_twice_a_second_keeps_to_its_rate() {
    let local = Local::start(&[]);
    let executions = Vec::from_iter((0..400).map(|_| local.start_execution(json!({}))));
    let began = Instant::now();
    let mut worker = Process::start(local.worker(&["run"]).env("WORKER_TASKS_PER_SECOND", "50"));
    wait_until(|| {
        sleep(Duration::from_millis(450));
        signal(&mut worker, Signal::STOP);
        sleep(Duration::from_millis(40));
        signal(&mut worker, Signal::CONT);
        local.describe(&executions[399])["status"] == "SUCCEEDED"
    });
    let rate = 400.0 / began.elapsed().as_secs_f64();
    assert!(rate <= 51.0, "{rate:.0} tasks a second");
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

#[test]
#[cfg(target_os = "linux")]
fn sighup_stops_it_as_sigterm_does_except_under_nohup() {
    let local = Local::start(&[]);
    let serves = || {
        let execution = local.start_execution(json!({}));
        wait_until(|| local.describe(&execution)["status"] == "SUCCEEDED");
    };
    let mut worker =
        Process::start(isolated("env").args(["--default-signal=HUP", BINARY, "run"]).envs(&local.settings));
    serves();
    signal(&mut worker, Signal::HUP);
    worker.finish().assert_prints(&[r#""stopped":"shutdown""#]);

    let mut worker = Process::start(isolated("nohup").args([BINARY, "run"]).envs(&local.settings));
    serves();
    signal(&mut worker, Signal::HUP);
    (0..3).for_each(|_| serves());
    signal(&mut worker, Signal::TERM);
    worker.finish().assert_prints(&[r#""succeeded":4"#]);
}

#[test]
fn a_log_that_nobody_reads_stops_no_task_and_the_dropped_lines_are_counted() {
    let local = Local::start(&[]);
    let flood = shell("head -c 3000000 /dev/zero | tr '\\0' x | fold -w 3000 >&2");
    let mut worker = Process::start(local.worker(&["run"]).env("WORKER_COMMAND", flood));
    for _ in 0..3 {
        let execution = local.start_execution(json!({}));
        wait_until(|| local.describe(&execution)["status"] == "SUCCEEDED");
    }
    let lines = std::io::BufRead::lines(std::io::BufReader::new(worker.child().stderr.take().unwrap()));
    assert!(lines.map(Result::unwrap).any(|line| line.contains("log lines were dropped") && line.contains("dropped=")));
    signal(&mut worker, Signal::TERM);
    worker.finish().assert_prints(&[r#""succeeded":3"#]);
}

#[test]
fn an_error_exits_1_even_if_standard_error_is_closed() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(binary(&["run"]).stderr(writer).status().unwrap().code(), Some(1));
}

#[test]
fn credentials_that_are_refused_are_loaded_again() {
    use std::io::{BufRead, BufReader, Write};
    let (service, folder) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let file = folder.path().join("credentials");
    let save =
        |key: &str| fs::write(&file, format!("[default]\naws_access_key_id={key}\naws_secret_access_key=s\n")).unwrap();
    save("OLD");
    let mut worker = binary(&["run"]);
    worker
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY")
        .env("AWS_SHARED_CREDENTIALS_FILE", &file);
    worker.env("AWS_ENDPOINT_URL", format!("http://{}", service.local_addr().unwrap())).env("WORKER_ECHO", "true");
    let _worker = Process::start(worker.env("WORKER_ACTIVITY_ARN", "arn:aws:states:us-east-1:123456789012:activity:a"));
    for key in ["OLD", "NEW"] {
        let mut stream = service.accept().unwrap().0;
        let signed = BufReader::new(&stream).lines().map(Result::unwrap).find(|line| line.starts_with("authorization"));
        assert!(signed.unwrap().contains(&format!("Credential={key}/")));
        save("NEW");
        let body = r#"{"__type": "ExpiredTokenException"}"#;
        write!(stream, "HTTP/1.1 403 X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        std::io::copy(&mut stream, &mut std::io::sink()).unwrap();
    }
}
