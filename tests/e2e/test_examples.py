"""The three examples and the shipped script, each as a function under the emulator."""

import json
import os
import subprocess
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import ANY

from harness import BUILD, Function, StepFunctions, free_port, is_listening, process, wait_until
from template import ROOT, Template, substitute

EXAMPLES = ROOT / "examples"
BINARIES = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/examples"


def deploy(sfn: StepFunctions, example: str, **parameters: str) -> tuple[Template, str]:
    template = sfn.deploy(PollEveryTick="true", **parameters)
    machine = sfn.create_machine(
        substitute(EXAMPLES / example / "machine.asl.json", ActivityArn=template.ids["Activity"])
    )
    return template, machine


def test_sam_build_packs_the_script_and_the_function_runs_it(
    sfn: StepFunctions, launch: Callable[..., Function]
) -> None:
    template = sfn.deploy(Command="hello")
    assert template.properties("Worker")["Layers"] == ["Commands"]
    execution = sfn.start(template.ids["SampleMachine"], {"name": "語"})
    # In Lambda the layer's bin folder is /opt/bin.
    launch(template, PATH=f"/usr/bin:/bin:{BUILD / 'Commands/bin'}").invoke()
    assert sfn.result(execution) == {"greeting": "hello", "input": {"name": "語", "idempotency_key": ANY}}


def test_the_vendor_never_sees_more_than_its_limits_and_the_rest_of_the_pipeline_keeps_its_own(
    sfn: StepFunctions, launch: Callable[..., Function], tmp_path: Path
) -> None:
    entries, arns = [], {}
    for name in ["validate", "quote", "store"]:
        stack = sfn.deploy(PollEveryTick="true")
        entries.append({"name": name, "arn": stack.ids["Activity"], "release_arn": stack.ids["ReleaseMachine"]})
        arns[f"{name.title()}ActivityArn"] = stack.ids["Activity"]
    machine = sfn.create_machine(substitute(EXAMPLES / "vendor/machine.asl.json", **arns))
    settings = {"WORKER_ACTIVITIES": json.dumps(entries), "WORKER_ACTIVITY_ARN": "", "WORKER_RELEASE_ARN": ""}
    settings |= {"ORDERS_FILE": str(tmp_path / "orders"), "PATH": f"{EXAMPLES / 'vendor'}:{os.environ['PATH']}"}
    orders = [json.loads(line) for line in (EXAMPLES / "vendor/tasks.jsonl").read_text().splitlines()] * 2
    executions = [sfn.start(machine, order) for order in orders]
    port = free_port()
    with process([EXAMPLES / "vendor/vendor.py", str(port)], tmp_path / "vendor.log", dict(os.environ)):
        wait_until(lambda: is_listening(port))
        summary = launch(stack, BINARIES / "vendor", VENDOR=f"127.0.0.1:{port}", **settings).invoke()
        vendor = HTTPConnection("127.0.0.1", port)
        vendor.request("GET", "/")
        seen = json.load(vendor.getresponse())
    assert {name: own["succeeded"] for name, own in summary["activities"].items()} == dict.fromkeys(
        ["validate", "quote", "store"], len(orders)
    )
    assert [sfn.result(execution) for execution in executions] == [{"cents": order["items"] * 250} for order in orders]
    assert len((tmp_path / "orders").read_text().splitlines()) == len(orders)
    assert (seen["calls"], seen["refused"], seen["most_at_once"]) == (len(orders), 0, 3)
    assert seen["most_per_second"] <= 5


def test_an_approval_is_answered_after_its_invocation_has_ended(
    sfn: StepFunctions, launch: Callable[..., Function], tmp_path: Path
) -> None:
    template, machine = deploy(sfn, "approval")
    executions = [sfn.start(machine, {"id": n, "summary": "a new laptop"}) for n in range(2)]
    summary = launch(template, BINARIES / "approval", OUTBOX=str(tmp_path)).invoke()
    assert (summary["deferred"], [sfn.is_running(execution) for execution in executions]) == (2, [True, True])
    for n, verb in enumerate(["approve", "reject"]):
        link = (tmp_path / f"{n}.txt").read_text().splitlines()[-1]
        subprocess.run([BINARIES / "approval", verb, link], env=sfn.environment, check=True)
    assert [sfn.result(execution) for execution in executions] == [{"approved": True}, {"approved": False}]


def test_an_export_takes_three_invocations_and_writes_every_row_once(
    sfn: StepFunctions, launch: Callable[..., Function], tmp_path: Path
) -> None:
    # The shortest timeout that leaves a lossless mode time to poll. A slice is then about 68 s, or 680 rows.
    template, machine = deploy(sfn, "export", Timeout="70", TaskSeconds="2")
    function = launch(template, BINARIES / "export", EXPORT_DIR=str(tmp_path), WORKER_RESERVE_SECONDS="1")
    execution, slices = sfn.start(machine, {"id": 1, "rows": 1400}), []
    wait_until(lambda: slices.append(function.invoke()["succeeded"]) or not sfn.is_running(execution), 400)
    assert len([count for count in slices if count]) >= 3
    assert sfn.result(execution)["done"]
    assert not sfn.events(execution, "ActivityFailed") + sfn.events(execution, "ActivityTimedOut")
    assert (tmp_path / "1.csv").read_text().splitlines() == [f"{n},customer-{n}" for n in range(1400)]
