"""One handler under AWS's Runtime Interface Emulator and under WORKER_RUNTIME. Only what the docs list may differ."""

import json
import re
import shlex
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import pytest
from harness import CLIENTS, HANDLER_PATHS, WORKER, Function, StandIn
from template import ROOT

TIMEOUT = "3"
VALUES = [None, 0, "語\n\u2028", [1.5, -1e300, 2**53], {"a": {"b": []}, "": True}, "x" * 200_000]
# In order, since each may leave something behind for the next.
STEPS: dict[str, dict[str, Any]] = {
    "first": {"do": "state"},
    **{f"echo{number}": {"do": "echo", "value": value} for number, value in enumerate(VALUES)},
    **{what: {"do": what} for what in ["context", "environment", "throw", "bug", "unencodable"]},
    "warm": {"do": "state"},
    "timeout": {"do": "hang"},
    "after_timeout": {"do": "state"},
    "crash": {"do": "crash"},
    "after_crash": {"do": "state"},
}
REQUEST_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def documented_differences() -> list[str]:
    section = (ROOT / "docs/reference/handlers.md").read_text().split("### What differs from Lambda")[1].split("\n#")[0]
    rows = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    return [name for row in rows for name in re.findall(r"`(.+?)`", row)]


def flatten(step: str, result: Any) -> dict[str, str]:
    """Each field under a name like `context.function_name`. Every call has a request id of its own."""
    fields = {f"{step}.{name}": value for name, value in result.items()} if isinstance(result, dict) else {step: result}
    return {name: REQUEST_ID.sub("ID", json.dumps(value)) for name, value in fields.items()}


def as_error(body: dict[str, Any]) -> dict[str, Any]:
    return {"error": body.get("errorType"), "message": body.get("errorMessage")}


def in_lambda(function: Function, event: Any) -> Any:
    reply = function.call(json.dumps(event))
    # The emulator reports a timeout as plain text, where Lambda has this name for it.
    result = {"errorType": "Sandbox.Timedout", "errorMessage": reply} if reply.startswith("Task") else json.loads(reply)
    return as_error(result) if isinstance(result, dict) and "errorType" in result else result


def in_worker(stand_in: StandIn, execution: str) -> Any:
    result = stand_in.result(execution)
    if not isinstance(result, tuple):
        return result
    error, cause = result
    return {"error": error, "message": json.loads(cause)["errorMessage"] if cause.startswith("{") else cause}


@pytest.fixture
def both(stand_in: StandIn, emulate: Callable[..., Function], tmp_path: Path) -> Callable[..., list[Function]]:
    """The handler as a function, and the worker as a function with that handler as its runtime."""

    def start(language: str, handler: str) -> list[Function]:
        command = [*CLIENTS[language], handler]
        shared = {**stand_in.environment, **HANDLER_PATHS, "TMPDIR": str(tmp_path), "OWN_SETTING": "kept"}
        worker = {
            "WORKER_RUNTIME": shlex.join(command),
            "WORKER_PROCESSES": "1",
            "WORKER_TASK_TIMEOUT_SECONDS": TIMEOUT,
        }
        shared = {name: value for name, value in shared.items() if not name.startswith("WORKER_")}
        return [
            emulate(command, {**shared, "AWS_LAMBDA_FUNCTION_TIMEOUT": TIMEOUT, "_HANDLER": handler}),
            emulate([WORKER], {**stand_in.environment, **shared, **worker, "_HANDLER": "bootstrap"}),
        ]

    return start


@pytest.mark.parametrize("language", CLIENTS)
def test_only_the_documented_things_differ(
    stand_in: StandIn, both: Callable[..., list[Function]], language: str
) -> None:
    function, worker = both(language, "parity.handler")
    executions = stand_in.start_all(list(STEPS.values()))
    assert worker.invoke()["received"] == len(STEPS)
    theirs: dict[str, str] = {}
    ours: dict[str, str] = {}
    for (step, event), execution in zip(STEPS.items(), executions, strict=True):
        theirs |= flatten(step, in_lambda(function, event))
        ours |= flatten(step, in_worker(stand_in, execution))
    assert (ours["throw.error"], ours["context.seconds_left"], ours["warm.calls"]) == ('"OutOfStock"', TIMEOUT, "13")
    # These tell the two emulators apart: one's own setting, and a port of each.
    for name in ["environment.AWS_LAMBDA_FUNCTION_TIMEOUT", "environment.AWS_LAMBDA_METADATA_API"]:
        theirs.pop(name, None)
        ours.pop(name, None)

    differing = {
        name: (theirs.get(name), ours.get(name)) for name in theirs | ours if theirs.get(name) != ours.get(name)
    }
    documented = documented_differences()
    assert not {name: pair for name, pair in differing.items() if not any(fnmatch(name, it) for it in documented)}
    assert not [listed for listed in documented if not any(fnmatch(name, listed) for name in differing)]


@pytest.mark.parametrize("language", CLIENTS)
def test_a_failed_import_gives_the_same_error_and_takes_no_task(
    stand_in: StandIn, both: Callable[..., list[Function]], language: str
) -> None:
    function, worker = both(language, "missing.handler")
    [execution] = stand_in.start_all([{}])
    theirs, ours = in_lambda(function, {}), json.loads(worker.call("{}"))
    assert theirs["error"] == "Runtime.ImportModuleError"
    assert f"{theirs['error']}: {theirs['message']}" in ours["errorMessage"]
    assert not stand_in.events(execution, "ActivityStarted")
