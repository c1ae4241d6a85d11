"""Unchanged Python and Node.js handlers: on AWS's runtime clients, under the layer's wrapper, and as a function."""

import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from harness import CLIENTS, HANDLER_PATHS, HANDLERS, WORKER, Function, StepFunctions, run, wait_until
from ministack_stack import Ministack
from template import ROOT

ANSWER = {"text": "語", "has_time": True, "region": "us-east-1"}


def machine_on(sfn: StepFunctions, activity: str, seconds: int = 60) -> str:
    catch = [{"ErrorEquals": ["OutOfStock"], "Next": "Caught"}]
    work = {"Type": "Task", "Resource": activity, "TimeoutSeconds": seconds, "Catch": catch, "End": True}
    return sfn.create_machine(json.dumps({"StartAt": "Work", "States": {"Work": work, "Caught": {"Type": "Succeed"}}}))


def assert_caught(result: Any) -> None:
    assert (result["Error"], json.loads(result["Cause"])["errorMessage"]) == ("OutOfStock", "none left")


@pytest.fixture
def wrapped(launch: Callable[..., Function], tmp_path: Path) -> Callable[..., Function]:
    """Starts a runtime client as a managed runtime does when AWS_LAMBDA_EXEC_WRAPPER names the layer's script."""
    run(["unzip", "-q", ROOT / "dist/layer-x86_64.zip", "-d", tmp_path / "opt"], {"PATH": "/usr/bin:/bin"})

    def start(template: Any, language: str, handler: str = "app.handler", **settings: str) -> Function:
        settings |= {**HANDLER_PATHS, "_HANDLER": handler, "AWS_DEFAULT_REGION": "us-east-1"}
        return launch(template, tmp_path / "opt/sfn-activity-worker/wrapper", *CLIENTS[language], handler, **settings)

    return start


@pytest.mark.parametrize("language", CLIENTS)
def test_a_result_an_exception_a_crash_a_deferral_a_pause_and_logs(
    sfn: StepFunctions, wrapped: Callable[..., Function], tmp_path: Path, language: str
) -> None:
    template = sfn.deploy(PollEveryTick="true", PassToken="true")
    machine, token = machine_on(sfn, template.ids["Activity"]), tmp_path / "token"
    tasks = [{"do": what, "text": "語", "file": str(token)} for what in ["price", "throw", "crash", "defer", "price"]]
    first, thrown, crashed, deferred, last = (sfn.start(machine, task) for task in tasks)
    function = wrapped(template, language)
    summary = function.invoke()
    assert (summary["succeeded"], summary["failed"], summary["deferred"]) == (2, 2, 1)
    assert [sfn.result(first), sfn.result(last), sfn.result(crashed)[0]] == [ANSWER, ANSWER, "Runtime.ExitError"]
    assert_caught(sfn.result(thrown))
    sfn.client.send_task_success(taskToken=token.read_text(), output="7")
    assert sfn.result(deferred) == 7

    lines = [json.loads(line) for line in function.log.read_text().splitlines() if line.startswith("{")]
    own = [line for line in lines if line.get("message") == "priced"]
    assert [(line["level"], len(line["task"])) for line in own] == [("WARN", 10)] * 2
    if language == "python":
        assert own[0]["order"] == 7
        assert [line["Priced"] for line in lines if "Priced" in line and "_aws" in line] == [[1.0], [1.0]]

    waiting = sfn.start(machine, {"do": "wait"})
    assert (function.invoke()["stopped"], sfn.result(waiting)[0]) == ("paused", "Worker.Retryable")


@pytest.mark.parametrize("language", CLIENTS)
def test_a_broken_import_claims_no_task(sfn: StepFunctions, wrapped: Callable[..., Function], language: str) -> None:
    template = sfn.deploy(PollEveryTick="true")
    execution = sfn.start(machine_on(sfn, template.ids["Activity"]), {})
    with pytest.raises(AssertionError, match=r"(?s)(?=.*HandlerUnavailable)(?=.*ImportModuleError)"):
        wrapped(template, language, "missing.handler").invoke()
    assert not sfn.events(execution, "ActivityStarted")


@pytest.mark.parametrize("language", CLIENTS)
def test_a_task_that_runs_out_of_time_has_its_process_killed(
    sfn: StepFunctions, wrapped: Callable[..., Function], tmp_path: Path, language: str
) -> None:
    template, pid = (
        sfn.deploy(PollEveryTick="true", PollMode="hang-up", Timeout="25", TaskSeconds="1"),
        tmp_path / "pid",
    )
    execution = sfn.start(machine_on(sfn, template.ids["Activity"]), {"do": "hang", "file": str(pid)})
    assert wrapped(template, language).invoke()["failed"] == 1
    assert sfn.result(execution)[0] == "Worker.DeadlineExceeded"
    state = ["ps", "-o", "stat=", "-p", pid.read_text()]
    wait_until(lambda: subprocess.run(state, capture_output=True).stdout[:1] in [b"", b"Z"])


def test_the_same_python_handler_runs_as_a_real_function(ministack: Ministack, tmp_path: Path) -> None:
    code = Path(shutil.make_archive(str(tmp_path / "code"), "zip", HANDLERS)).read_bytes()
    role = "arn:aws:iam::000000000000:role/handler"
    ministack.functions.create_function(
        FunctionName="theirs",
        Runtime="python3.13",
        Handler="app.handler",
        Role=role,
        Code={"ZipFile": code},
        Timeout=30,
    )
    template = ministack.deploy(PollEveryTick="true", Function="theirs")
    machine = machine_on(ministack, template.ids["Activity"])
    priced, thrown = (ministack.start(machine, {"do": what, "text": "語"}) for what in ["price", "throw"])
    invoke, settings = [WORKER, "invoke", "events/schedule.json"], {**ministack.environment, **template.environment()}
    with pytest.raises(AssertionError, match="ResourceNotFoundException"):
        run(invoke, {**settings, "WORKER_FUNCTION": "missing"})
    assert json.loads(run(invoke, settings))["received"] == 2
    assert ministack.result(priced) == ANSWER
    assert_caught(ministack.result(thrown))
