//! `WORKER_RUNTIME`, with Rust's own runtime client. The end-to-end tests use Python's and Node's.

use crate::common::{Local, Process, binary, is_running, run, wait_until};
use lambda_runtime::{Diagnostic, LambdaEvent, service_fn};
use serde_json::{Value, json};

/// The test runs itself again as the runtime client.
fn client() -> String {
    shlex::try_join([std::env::current_exe().unwrap().to_str().unwrap(), "--nocapture", "--quiet", "answers_throws"])
        .unwrap()
}

async fn handle(LambdaEvent { payload, .. }: LambdaEvent<Value>) -> Result<Value, Diagnostic> {
    match payload.as_str() {
        Some("throw") => Err(Diagnostic { error_type: "Mine".to_owned(), error_message: "why".to_owned() }),
        Some("traceback") => {
            println!("[ERROR] KeyError: 'a'\rTraceback:\r\u{a0}\u{a0}File \"app.py\"\u{1b}[2J\r");
            Ok(json!(null))
        }
        Some("crash") => std::process::exit(3),
        Some("hang") => {
            std::fs::write(std::env::var("FILE").unwrap(), format!("{}\n", std::process::id())).unwrap();
            std::future::pending().await
        }
        _ => {
            println!(r#"{{"level": "WARNING", "message": "mine", "order": 7}}"#);
            Ok(json!(std::process::id()))
        }
    }
}

#[test]
fn answers_throws_and_crashes_each_end_one_task_and_lines_keep_their_fields() {
    if std::env::var_os("AWS_LAMBDA_RUNTIME_API").is_some() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        panic!("the client returned {:?}", runtime.block_on(lambda_runtime::run(service_fn(handle))));
    }
    let local = Local::start(&[]);
    let executions = ["", "throw", "", "crash", ""].map(|input| local.start_execution(json!(input)));
    let mut worker = local.worker(&["invoke", "-"]);
    worker.envs([("WORKER_CONCURRENCY", "1"), ("AWS_LAMBDA_LOG_FORMAT", "JSON")]);
    let worker = run(worker.env("WORKER_RUNTIME", client()), r#"{"worker": {"max_tasks": 5}}"#);
    let [first, thrown, second, _, third] = executions.each_ref().map(|execution| local.describe(execution));
    assert!(thrown["error"] == "Mine" && local.history(&executions[3]).contains("Runtime.ExitError"), "{worker:?}");
    assert!(first["output"] == second["output"] && second["output"] != third["output"]);
    wait_until(|| !is_running(third["output"].as_str().unwrap()));

    let lines = worker.stderr.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let own = Vec::from_iter(lines.filter(|line| line["message"] == "mine"));
    assert!(own.len() == 3 && own[0]["task"] != own[1]["task"], "{own:?}");
    assert_eq!(
        [&own[0]["level"], &own[0]["order"], &own[0]["activity"]],
        [&json!("WARN"), &json!(7), &json!("sample")]
    );
}

#[test]
fn the_demo_shows_a_traceback_line_by_line() {
    let demo = run(binary(&["demo", "-"]).env("WORKER_RUNTIME", client()), "\"traceback\"");
    let errors = demo.stderr.lines().filter(|line| line.contains(" ERROR "));
    let lines = Vec::from_iter(errors.map(|line| line.split_once("}: ").unwrap().1));
    assert_eq!(lines, ["[ERROR] KeyError: 'a'", "Traceback:", "  File \"app.py\" [2J"], "{demo:?}");
    run(binary(&["demo", "-"]).env("WORKER_RUNTIME", client()), "\"throw\"").assert_prints(&["Mine: why\n"]);
}

#[test]
fn cancelling_a_task_kills_its_process() {
    let (local, file) = (Local::start(&[]), tempfile::NamedTempFile::new().unwrap());
    let execution = local.start_execution(json!("hang"));
    let mut worker = local.worker(&["run"]);
    let _worker = Process::start(
        worker.env("WORKER_RUNTIME", client()).env("FILE", file.path()).env("WORKER_HEARTBEAT_SECONDS", "0.1"),
    );
    let pid = || std::fs::read_to_string(file.path()).unwrap();
    wait_until(|| pid().ends_with('\n'));
    local.call("StopExecution", execution);
    wait_until(|| !is_running(&pid()));
    let next = local.start_execution(json!(""));
    wait_until(|| local.describe(&next)["status"] == "SUCCEEDED");
}

#[test]
fn a_program_that_is_no_runtime_client_claims_no_task() {
    let invoked = run(
        binary(&["invoke", "events/schedule.json", "--local"])
            .env("WORKER_RUNTIME", "sh -c 'echo No module named app >&2; exit 1'"),
        "",
    );
    invoked.assert_fails(&["before it asked for an invocation", "No module named app"]);
    assert_eq!(invoked.summary()["polls"], 0);
}

#[test]
fn status_names_the_call_that_holds_the_only_process() {
    let (local, file) = (Local::start(&[]), tempfile::NamedTempFile::new().unwrap());
    local.start_execution(json!("hang"));
    let mut worker = local.worker(&["run"]);
    let _worker =
        Process::start(worker.env("WORKER_RUNTIME", client()).env("FILE", file.path()).env("WORKER_TABLE", "limits"));
    let status = || run(local.worker(&["status", "--details"]).env("WORKER_TABLE", "limits"), "").stdout;
    wait_until(|| status().contains("The oldest call has been running since"));
    assert!(status().contains("If calls can hang, set WORKER_TASK_TIMEOUT_SECONDS"));
}
