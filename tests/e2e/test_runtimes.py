"""What a handler may do in Lambda, it may do under WORKER_RUNTIME, on AWS's own runtime clients."""

import json
import shlex
import signal
import subprocess
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import pytest
from harness import CLIENTS, HANDLER_PATHS, HANDLERS, WORKER, StandIn, process, run, shell_blocks, wait_until

TRACE = "Root=1-5759e988-bd862e3fe1be46a994272793;Parent=53995c3f42cd8ad8;Sampled=1"
INVOCATIONS_TRACE = TRACE.replace("5759e988", "11111111")


def settings_for(stand_in: StandIn, handler: str, language: str = "python") -> dict[str, str]:
    return {**stand_in.environment, **HANDLER_PATHS, "WORKER_RUNTIME": shlex.join([*CLIENTS[language], handler])}


def drain(stand_in: StandIn, handler: str, tasks: list[Any], **settings: str) -> tuple[list[Any], str]:
    """The results of one invocation, and its log."""
    executions = stand_in.start_all(tasks)
    environment = {**settings_for(stand_in, handler, settings.pop("language", "python")), **settings}
    done = subprocess.run([WORKER, "invoke", "-"], env=environment, input="{}", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [stand_in.result(execution) for execution in executions], done.stderr


def test_processes_have_their_own_temporary_folders(stand_in: StandIn) -> None:
    customers = [str(number) for number in range(100)]
    results, _ = drain(
        stand_in, "habits.scratch_file", [{"customer": customer} for customer in customers], WORKER_PROCESSES="8"
    )
    assert [result["sent"] for result in results] == customers
    assert len({result["pid"] for result in results}) > 1
    assert not any(Path(result["folder"]).exists() for result in results)


def test_by_default_tasks_at_a_fixed_path_keep_their_own_data_and_the_log_says_what_holds_them_back(
    stand_in: StandIn, tmp_path: Path
) -> None:
    pages = [f"page {number}" for number in range(20)]
    results, log = drain(stand_in, "fixed_path.handler", pages, PAGE=str(tmp_path / "page.html"))
    assert results == pages
    assert "WORKER_PROCESSES is 1, and every runtime process is busy" in log


def test_a_project_from_init_keeps_tasks_apart_that_write_to_a_literal_path(stand_in: StandIn, tmp_path: Path) -> None:
    project = tmp_path / "project"
    run([WORKER, "init", project, "--language", "python"], stand_in.environment)
    (project / "handler/app.py").write_text((HANDLERS / "habits.py").read_text() + "\nhandler = scratch_file\n")
    tasks = [json.dumps({"customer": f"customer {number}", "folder": str(tmp_path)}) for number in range(12)]
    (project / "tasks.jsonl").write_text("\n".join(tasks))
    [block] = [block for block in shell_blocks(project / "README.md") if "WORKER_RUNTIME" in block]
    command = block[block.index("WORKER_") :].strip() + " 2>&1"
    printed = run(
        command.replace("sfn-activity-worker", str(WORKER)),
        {"PATH": str(Path(CLIENTS["python"][0]).parent) + ":/bin"},
        project,
    )
    assert [printed.count(f'"sent": "customer {number}"') for number in range(12)] == [1] * 12
    assert len({line.split('"pid": ')[1].split(",")[0] for line in printed.splitlines() if '"pid"' in line}) == 1


def test_a_start_that_hangs_is_made_again(stand_in: StandIn, tmp_path: Path) -> None:
    results, log = drain(stand_in, "habits.naps", [{}] * 3, STARTS=str(tmp_path / "starts"), HANGING_START="1")
    assert all(isinstance(result, int) for result in results)
    assert "is started again" in log


def test_a_second_process_that_fails_to_start_stops_nothing_and_is_tried_again(
    stand_in: StandIn, tmp_path: Path
) -> None:
    starts = {"STARTS": str(tmp_path / "starts"), "FAILING_START": "2"}
    results, log = drain(stand_in, "habits.naps", [{}] * 60, WORKER_PROCESSES="2", **starts)
    assert all(isinstance(result, int) for result in results)
    assert len(set(results)) == 2
    assert log.count("an additional runtime process failed to initialize: RuntimeError: ThrottlingException") == 1


def test_a_process_that_leaks_is_replaced_before_the_functions_memory_is_full(stand_in: StandIn) -> None:
    small = {"AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "256", "WORKER_PROCESSES": "1"}
    leaked_mib, log = drain(stand_in, "habits.leaks", [{}] * 80, **small)
    assert 64 < max(leaked_mib) < 220
    assert "is replaced: it has grown" in log


@pytest.mark.parametrize("kind", ["orphan", "child"])
def test_children_that_have_ended_do_not_pile_up(stand_in: StandIn, kind: str) -> None:
    zombies, _ = drain(stand_in, "habits.leaves_children", [kind] * 250, WORKER_PROCESSES="1")
    assert 0 < max(zombies) < 125


def test_a_line_keeps_its_level_and_all_its_fields_in_either_format(stand_in: StandIn) -> None:
    own = {"level": "WARN", "task": "mine", "activity": "ours", "big": 2**70, "text": "a\nb"}
    _, text = drain(stand_in, "habits.logs", [{}], AWS_LAMBDA_LOG_LEVEL="WARN")
    assert [line.split()[1] for line in text.splitlines() if "the ledger refused" in line] == ["ERROR"]
    assert json.dumps(own) in text

    _, log = drain(stand_in, "habits.logs", [{}], AWS_LAMBDA_LOG_LEVEL="WARN", AWS_LAMBDA_LOG_FORMAT="JSON")
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["level"] for line in lines if line.get("message") == "the ledger refused order 7"] == ["ERROR"]
    [line] = [line for line in lines if "big" in line]
    assert [line[name] for name in ["level", "handler_task", "handler_activity", "big", "text"]] == list(own.values())
    assert (line["activity"], len(line["task"])) == ("sample", 10)


def test_a_line_of_nodes_console_keeps_its_level(stand_in: StandIn) -> None:
    _, log = drain(stand_in, "app.handler", [{"do": "price"}], language="node", AWS_LAMBDA_LOG_LEVEL="WARN")
    assert [line.split()[1] for line in log.splitlines() if "priced" in line] == ["WARN"]


def test_a_stream_that_fails_midway_fails_its_task_with_that_error(stand_in: StandIn) -> None:
    [(error, cause)], _ = drain(stand_in, "streaming.handler", [{}], language="node")
    assert (error, json.loads(cause)["errorMessage"]) == ("CursorLost", "the cursor closed")


def test_a_batchs_reply_that_is_too_large_names_its_size_and_the_setting(stand_in: StandIn) -> None:
    [(error, cause), _], _ = drain(stand_in, "habits.long_answers", [1, 2], WORKER_BATCH_SIZE="2")
    assert error == "Worker.OutputTooLarge"
    assert "14000032 bytes" in cause
    assert "lower WORKER_BATCH_SIZE" in cause


class TracedInvocations(BaseHTTPRequestHandler):
    """Lambda's runtime API for a function with tracing on, which the emulator has no setting for."""

    def do_GET(self) -> None:
        self.send_response_only(200)
        self.send_header("lambda-runtime-aws-request-id", "1")
        self.send_header("lambda-runtime-deadline-ms", str(int(time.time() + 300) * 1000))
        self.send_header("lambda-runtime-trace-id", INVOCATIONS_TRACE)
        self.end_headers()
        self.wfile.write(b"{}")


def test_a_runtime_gets_the_tasks_trace_or_else_the_invocations(stand_in: StandIn, tmp_path: Path) -> None:
    executions = stand_in.start_all([{"trace": TRACE}, {}])
    with HTTPServer(("127.0.0.1", 0), TracedInvocations) as api:
        function = {f"AWS_LAMBDA_FUNCTION_{name}": "512" for name in ["NAME", "VERSION", "MEMORY_SIZE"]}
        function |= {"AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{api.server_port}", "WORKER_TRACE_KEY": "/trace"}
        with process([WORKER], tmp_path / "log", {**settings_for(stand_in, "habits.logs"), **function}):
            api.timeout = 60
            api.handle_request()
            assert [stand_in.result(execution) for execution in executions] == [TRACE, INVOCATIONS_TRACE]


def test_sigterm_blames_no_process(stand_in: StandIn, tmp_path: Path) -> None:
    log, [execution] = tmp_path / "log", stand_in.start_all([{}])
    with process([WORKER, "run"], log, {**settings_for(stand_in, "habits.naps"), "WORKER_PROCESSES": "1"}) as worker:
        wait_until(lambda: not stand_in.is_running(execution))
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(60) == 0
    assert "WARN" not in log.read_text()
