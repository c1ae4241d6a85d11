//! `WORKER_COMMAND`, with real processes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::common::{Finished, Local, Process, binary, is_running, run, shell, wait_until};
use serde_json::{Value, json};

/// The execution as it stands after one invocation, and the worker's own output.
fn serve(command: &str, input: Value) -> (Value, Finished) {
    let local = Local::start(&[]);
    let execution = local.start_execution(input);
    let mut worker = local.worker(&["invoke", "-"]);
    let worker = run(worker.env("WORKER_COMMAND", command), r#"{"worker": {"max_tasks": 1}}"#);
    assert_eq!(worker.code, Some(0), "{worker:?}");
    (local.describe(&execution), worker)
}

#[track_caller]
fn output(script: &str, input: Value) -> Value {
    let (execution, _) = serve(&shell(script), input);
    serde_json::from_str(execution["output"].as_str().unwrap_or_else(|| panic!("{execution}"))).unwrap()
}

#[track_caller]
fn assert_fails_as(script: &str, error: &str, cause: &str) {
    let (execution, _) = serve(&shell(script), json!({}));
    assert!(execution["error"] == error && execution["cause"].as_str().unwrap().contains(cause), "{execution}");
}

#[test]
fn the_largest_input_and_output_pass_whole() {
    let largest = json!("語".repeat(87_380) + "ab");
    assert_eq!(largest.to_string().len(), 262_144);
    assert!(output("cat; echo", largest.clone()) == largest);
}

#[test]
fn the_input_arrives_byte_for_byte_and_is_never_run() {
    let input = r#"{ "a":1.10,  "b": "$(exit 3) `exit 3`" }"#;
    run(binary(&["demo", "-"]).env("WORKER_COMMAND", "cat"), input).assert_prints(&[&format!("-> {input}")]);
}

#[test]
fn no_output_is_an_empty_object_even_if_the_input_is_never_read() {
    assert_eq!(output("true", json!("x".repeat(200_000))), json!({}));
    assert_eq!(output(r"printf '\357\273\277 [1]\r\n'", json!({})), json!([1]));
}

#[test]
fn the_environment_describes_the_task_and_its_folder_is_removed() {
    let script =
        r#"touch "$TASK_DIR/file"; echo "[\"$TASK_ACTIVITY_ARN\", \"$TASK_DIR\", $TASK_DEADLINE_MS, \"$AWS_REGION\"]""#;
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
    let (before, seen) = (now(), output(&format!("set -e; {script}"), json!({})));
    assert_eq!([&seen[0], &seen[3]], ["arn:aws:states:us-east-1:123456789012:activity:sample", "us-east-1"]);
    assert!(!Path::new(seen[1].as_str().unwrap()).exists());
    assert!((before..=now()).contains(&(seen[2].as_u64().unwrap() - 295_000)));
}

#[test]
fn each_way_to_fail_has_its_name() {
    assert_fails_as("seq 9999 >&2; echo the end >&2; exit 3", "Command.Failed", "9999\nthe end");
    assert_fails_as(r"printf 'bad \377' >&2; echo '[\42a\42]'; exit 3", "Command.Failed", "3: bad \u{fffd}");
    assert_fails_as(r#"echo '{"error": "Mine", "cause": "why"}'; exit 1"#, "Mine", "why");
    assert_fails_as(r#"echo '{"error": "States.X", "cause": {"n": 1}}'; exit 1"#, "Worker.States.X", r#"{"n":1}"#);
    assert_fails_as("kill -KILL $$", "Command.Killed", "SIGKILL");
    assert_fails_as("echo done", "Worker.InvalidOutput", "write logs to standard error");
    assert_fails_as(r#"printf '"\377"'"#, "Worker.InvalidOutput", "not UTF-8");
    assert_fails_as("head -c 2000000 /dev/zero", "Worker.OutputTooLarge", "2000000 bytes");
    assert_fails_as("yes", "Worker.OutputTooLarge", "more than");
    let retry = run(binary(&["demo", "-"]).env("WORKER_COMMAND", shell("echo busy >&2; exit 75")), "{}");
    retry.assert_prints(&["Worker.Retryable: exit status: 75: busy"]);
    assert!(retry.stderr.contains("busy"));
}

#[test]
fn standard_error_is_logged_as_text_and_a_flood_of_it_is_cut() {
    let forged = r#"{"_aws": {}}"#;
    let (execution, worker) = serve(&shell(&format!("yes '{forged}' | head -n 2000000 >&2")), json!({}));
    assert_eq!(execution["status"], "SUCCEEDED");
    assert_eq!(worker.stderr.matches(&format!("{forged:?}")).count(), 1_000);
    assert!(
        worker.stderr.contains("only the first 1000 lines of stderr are logged") && !worker.stderr.contains(forged)
    );
}

#[test]
fn children_that_are_left_behind_are_killed() {
    let child = output("sleep 600 & echo $!", json!({}));
    wait_until(|| !is_running(&child.to_string()));
}

#[test]
fn exit_79_defers_and_the_token_answers_later() {
    let (local, folder) = (Local::start(&[]), tempfile::tempdir().unwrap());
    let (execution, file) = (local.start_execution(json!({})), folder.path().join("token"));
    let mut worker = local.worker(&["invoke", "-"]);
    worker.env("FILE", &file).env("WORKER_COMMAND", shell(r#"printf %s "$TASK_TOKEN" > "$FILE"; exit 79"#));
    assert_eq!(run(&mut worker, "{}").summary()["deferred"], 1);
    local.call("SendTaskSuccess", json!({"taskToken": fs::read_to_string(file).unwrap(), "output": "7"}));
    assert_eq!(local.describe(&execution)["output"], "7");
}

#[test]
fn a_cancelled_command_may_clean_up_and_one_that_ignores_sigterm_is_killed_with_its_children() {
    let (local, folder) = (Local::start(&[]), tempfile::tempdir().unwrap());
    let script = r#"
        cd "$FOLDER"
        (trap 'sleep 0.6; touch cleaned; exit' TERM; touch ready; while :; do sleep 0.1; done) >/dev/null 2>&1 &
        (trap '' TERM; sleep 600 & echo $! > child; wait) &
        wait"#;
    let execution = local.start_execution(json!({}));
    let mut worker = local.worker(&["invoke", "events/schedule.json"]);
    worker.env("FOLDER", folder.path()).env("WORKER_COMMAND", shell(script)).env("WORKER_HEARTBEAT_SECONDS", "0.1");
    let worker = Process::start(&mut worker);
    let child = || fs::read_to_string(folder.path().join("child")).unwrap_or_default();
    wait_until(|| child().ends_with('\n') && folder.path().join("ready").exists());
    assert!(is_running(&child()));
    local.call("StopExecution", execution);
    assert_eq!(worker.finish().summary()["revoked"], 1);
    assert!(folder.path().join("cleaned").exists());
    wait_until(|| !is_running(&child()));
}

#[test]
fn a_command_that_cannot_run_is_refused_before_any_task_is_claimed() {
    let (local, folder) = (Local::start(&[]), tempfile::tempdir().unwrap());
    let execution = local.start_execution(json!({}));
    let script = |name: &str, text: &str, mode| {
        let path = folder.path().join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        format!("./{name}")
    };
    for (command, cause) in [
        ("no-such-program --flag".to_owned(), "there is no program \"no-such-program\""),
        ("echo 'open".to_owned(), "close its quotes"),
        (script("plain", "#!/bin/sh\n", 0o644), "chmod +x"),
        ("plain".to_owned(), "write it as \"./plain\""),
        (script("crlf", "#!/bin/sh\r\n", 0o755), "LF line endings"),
        (script("bom", "\u{feff}#!/bin/sh\n", 0o755), "byte-order mark"),
        (script("bare", "echo 1\n", 0o755), "no #! line"),
        (script("foreign", "#!/usr/bin/env no-such-language\n", 0o755), "needs \"no-such-language\""),
    ] {
        let mut worker = local.worker(&["invoke", "-"]);
        run(worker.current_dir(&folder).env("WORKER_COMMAND", command), "{}").assert_fails(&["WORKER_COMMAND", cause]);
    }
    assert!(!local.history(&execution).contains("ActivityStarted"));
}

#[test]
fn a_program_that_vanishes_after_the_start_is_not_found() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("sh");
    std::os::unix::fs::symlink("/bin/sh", &link).unwrap();
    let command = format!("{link:?} -c 'rm \"$0\"' {link:?}");
    let demo = run(binary(&["demo", "-"]).env("WORKER_COMMAND", command).env("WORKER_CONCURRENCY", "1"), "1\n2");
    demo.assert_prints(&["Command.NotFound", "1 succeeded"]);
}

#[test]
fn more_open_polls_than_lambda_has_descriptors_are_refused_and_any_concurrency_fits() {
    let local = Local::start(&[]);
    let invoke = |polls| {
        let settings = [("WORKER_CONCURRENCY", "5000"), ("WORKER_MAX_POLLERS", polls), ("WORKER_COMMAND", "cat")];
        run(local.worker(&["invoke", "-"]).envs(settings), "{}")
    };
    invoke("705").assert_fails(&["1024", "lower WORKER_MAX_POLLERS by 1"]);
    invoke("704").assert_prints(&["idle"]);
}

#[test]
fn output_that_a_child_passes_on_late_is_whole_and_output_that_is_cut_off_is_a_failure() {
    assert_eq!(output(r#"echo '{"total":42}' | (sleep 1.2; cat) &"#, json!({})), json!({"total": 42}));
    assert_eq!(output("printf 4; (sleep 0.7; printf 2) &", json!({})), json!(42));
    let mut demo = binary(&["demo", "-"]);
    demo.env("WORKER_TASK_SECONDS", "0.5").env("WORKER_COMMAND", shell("sleep 600 &"));
    run(&mut demo, "{}").assert_prints(&["Worker.InvalidOutput", "still held standard output open"]);
}

#[test]
fn the_first_empty_output_points_to_the_runtime_setting_and_a_failure_logs_its_last_lines() {
    let demo = |script| {
        run(binary(&["demo", "-"]).env("AWS_LAMBDA_LOG_LEVEL", "WARN").env("WORKER_COMMAND", shell(script)), "1\n2")
    };
    assert_eq!(demo("true").stderr.matches("WORKER_RUNTIME").count(), 1);
    assert_eq!(demo("echo it broke >&2; exit 1").stderr.matches(r#"stderr="it broke""#).count(), 2);
}

#[test]
fn an_error_keeps_its_name_whatever_its_cause_holds() {
    let long = r#"printf '{"error": "Mine", "cause": "'; head -c 300000 /dev/zero | tr '\0' x; echo '"}'; exit 1"#;
    assert_fails_as(long, "Mine", "xxx");
    assert_fails_as(r#"printf %s '{"cause": "a \ud800", "error": "Mine"}'; exit 1"#, "Mine", "a \u{fffd}");
}

#[test]
fn a_temporary_folder_that_is_unusable_is_refused_at_start_and_stops_the_claiming_later() {
    let (local, folder) = (Local::start(&["--tasks", "events/tasks.jsonl"]), tempfile::tempdir().unwrap());
    let invoke = || {
        let mut worker = local.worker(&["invoke", "-"]);
        worker.env("TMPDIR", folder.path()).env("WORKER_CONCURRENCY", "1");
        run(worker.env("WORKER_COMMAND", shell(r#"rm -r "$TMPDIR"; echo 1"#)), "{}")
    };
    let later = invoke();
    later.assert_fails(&["set TMPDIR"]);
    assert!(later.stderr.contains("Worker.Retryable") && later.summary()["received"] == 2, "{later:?}");
    invoke().assert_fails(&["invalid settings", "set TMPDIR"]);
}

#[test]
fn temporary_files_go_with_their_task_and_so_does_a_read_only_folder() {
    let file = output(r#"mkdir -p "$TMPDIR/a/b"; file=$(mktemp); chmod -R a-w "$TMPDIR"; echo "\"$file\"""#, json!({}));
    assert!(!Path::new(file.as_str().unwrap()).parent().unwrap().exists(), "{file}");
}

#[test]
fn in_lambda_a_layers_script_comes_before_the_systems_and_a_dead_workers_folders_are_removed() {
    let folder = tempfile::tempdir().unwrap();
    let (script, leftover) = (folder.path().join("opt/bin/sync"), folder.path().join("sfn-task-4000000000-abc"));
    [script.parent().unwrap(), &leftover].iter().for_each(|path| fs::create_dir_all(path).unwrap());
    std::os::unix::fs::symlink(Path::new(env!("CARGO_MANIFEST_DIR")).join("commands/bin/hello"), &script).unwrap();
    let mut demo = binary(&["demo", "-"]);
    demo.envs([
        ("AWS_LAMBDA_RUNTIME_API", "127.0.0.1:0"),
        ("AWS_LAMBDA_LOG_LEVEL", "INFO"),
        ("WORKER_COMMAND", "sync"),
    ]);
    demo.env("TMPDIR", folder.path()).env("PATH", format!("/usr/bin:/bin:{}/opt/bin", folder.path().display()));
    run(&mut demo, "{}").assert_prints(&["greeting", script.to_str().unwrap()]);
    assert!(!leftover.exists());
}

#[test]
#[cfg(target_os = "linux")]
fn work_that_left_the_process_group_is_ended_when_its_task_is_cancelled() {
    let (local, folder) = (Local::start(&[]), tempfile::tempdir().unwrap());
    let script = r#"cd "$FOLDER"; (setsid sh -c 'echo $$ > a; exec sleep 600' &); timeout 600 sh -c 'echo $$ > b; exec sleep 600'; :"#;
    let execution = local.start_execution(json!({}));
    let mut worker = local.worker(&["invoke", "events/schedule.json"]);
    worker.env("FOLDER", folder.path()).env("WORKER_COMMAND", shell(script)).env("WORKER_HEARTBEAT_SECONDS", "0.1");
    let worker = Process::start(&mut worker);
    let pids = || ["a", "b"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap_or_default());
    wait_until(|| pids().iter().all(|pid| pid.ends_with('\n')));
    local.call("StopExecution", execution);
    assert_eq!(worker.finish().summary()["revoked"], 1);
    wait_until(|| !pids().iter().any(|pid| is_running(pid)));
}

#[test]
#[cfg(target_os = "linux")]
fn orphans_are_adopted_and_do_not_pile_up() {
    let script = r#"orphan=$(sleep 5 >/dev/null 2>&1 & echo $!); [ $(ps -o ppid= -p $orphan) = $PPID ] || exit 1
        [ $(ps -o stat= --ppid $PPID | grep -c Z) -le 16 ]"#;
    let mut demo = binary(&["demo", "-"]);
    demo.env("WORKER_CONCURRENCY", "1").env("WORKER_COMMAND", shell(script));
    run(&mut demo, "1\n".repeat(40)).assert_prints(&[": 40 succeeded."]);
}

#[test]
#[cfg(target_os = "linux")]
fn light_commands_get_every_slot_and_heavy_ones_what_the_memory_holds() {
    let folder = tempfile::tempdir().unwrap();
    let meet = shell(r#"touch "$FOLDER/$$"; until [ $(ls "$FOLDER" | wc -l) -ge 8 ]; do sleep 1; done"#);
    let mut demo = binary(&["demo", "-"]);
    demo.env("FOLDER", folder.path()).env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "2048").env("WORKER_COMMAND", meet);
    run(&mut demo, "1\n".repeat(8)).assert_prints(&[": 8 succeeded."]);

    let alone = r#"mkdir "$FOLDER/lock" || exit 1; sleep 1.5; rmdir "$FOLDER/lock""#;
    demo.env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "1")
        .env("AWS_LAMBDA_LOG_LEVEL", "INFO")
        .env("WORKER_COMMAND", shell(alone));
    let tight = run(&mut demo, "1\n2");
    tight.assert_prints(&[": 2 succeeded."]);
    assert!(tight.stderr.contains(r#"held_back_by="memory""#), "{tight:?}");
}

#[test]
fn the_adapter_runs_a_program_that_was_written_for_sfncli() {
    let demo = |heavy, input| {
        let command = "commands/bin/sfncli-adapter sh tests/inputs/last-line-answer.sh";
        run(binary(&["demo", "-"]).env("WORKER_COMMAND", command).env("TOO_HEAVY", heavy), input)
    };
    let light = demo("", "{}\n{\"_EXECUTION_NAME\": \"run-1\"}");
    light.assert_prints(&[r#"-> {"kg": 3}"#, r#"-> {"_EXECUTION_NAME": "run-1", "kg": 3}"#]);
    assert!(light.stderr.contains("weighing the parcel"));
    demo("yes", "{}").assert_prints(&["Parcel.TooHeavy: 31 kg"]);
}

#[test]
fn the_handlers_environment_reaches_the_command_and_a_bad_one_is_refused_unquoted() {
    let demo = |variables| {
        run(binary(&["demo", "-"]).env("WORKER_ENVIRONMENT", variables).env("WORKER_COMMAND", "printenv N"), "{}")
    };
    demo(r#"{"N": "[1, 2]"}"#).assert_prints(&["-> [1, 2]"]);
    let refused = demo("N=secret");
    refused.assert_fails(&["WORKER_ENVIRONMENT", "JSON object of strings"]);
    assert!(!refused.stderr.contains("secret"));
}

#[test]
fn a_command_gets_a_batch_as_a_list_and_the_trace_of_its_first_task() {
    let demo = |script| {
        let mut demo = binary(&["demo", "-"]);
        demo.envs([("WORKER_BATCH_SIZE", "3"), ("WORKER_BATCH_SECONDS", "30"), ("WORKER_TRACE_KEY", "/0")]);
        run(demo.env("WORKER_COMMAND", shell(script)), "[\"Root=1-5759e988-bd862e3fe1be46a994272793\"]\n2\n3")
    };
    let answers = r#"echo "[{\"output\": $(cat)}, {\"error\": \"Mine\", \"cause\": \"$TRACEPARENT\"}, 3]""#;
    demo(answers).assert_prints(&[
        "793\"],2,3]",
        "Mine: 00-5759e988bd862e3fe1be46a994272793-",
        "neither an output nor",
    ]);
    assert_eq!(demo("echo '[]'").stdout.matches("0 results for a batch of 3").count(), 3);
}

#[test]
fn a_large_output_goes_to_s3_and_comes_back_as_the_next_input() {
    let local = Local::start(&[]);
    let step = |script, input| {
        let (execution, mut worker) = (local.start_execution(input), local.worker(&["invoke", "-"]));
        run(worker.env("WORKER_PAYLOAD_BUCKET", "s3://shop/tasks").env("WORKER_COMMAND", shell(script)), "{}");
        let ended = local.describe(&execution);
        serde_json::from_str::<Value>(ended["output"].as_str().unwrap_or("null"))
            .map(|output| (output, ended["error"].clone()))
            .unwrap()
    };
    let (pointer, _) = step(r"head -c 2000000 /dev/zero | tr '\0' 1", json!({}));
    assert_eq!(step("wc -c", json!([pointer])).0, 2_000_002);
    assert_eq!(step("cat", json!({"@middy-store": "s3://shop/tasks/none"})).1, "Worker.InvalidInput");
}
