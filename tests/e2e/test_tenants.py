"""Groups with real processes: examples/tenants on ministack, and the memory that they take."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

import pytest
from harness import CLIENTS, CREDENTIALS, WORKER, StandIn, free_port, is_listening, process, run, wait_until
from ministack_stack import Ministack
from template import ROOT, substitute

EXAMPLE = ROOT / "examples/tenants"


def test_small_tenants_pass_a_large_one_and_a_revoked_key_holds_only_its_own(
    ministack: Ministack, tmp_path: Path
) -> None:
    ministack.create_table("limits")
    activity, port = ministack.client.create_activity(name="sync")["activityArn"], free_port()
    machine = ministack.create_machine(substitute(ROOT / "statemachines/recommended.asl.json", ActivityArn=activity))
    settings = {**ministack.environment, "VENDOR": f"127.0.0.1:{port}", "PYTHONPATH": str(EXAMPLE)}
    settings |= {"WORKER_ACTIVITY_ARN": activity, "WORKER_WATCH_ARNS": machine, "WORKER_TABLE": "limits"}
    settings |= {"WORKER_RUNTIME": shlex.join([*CLIENTS["python"], "sync.handler"]), "PYTHONDONTWRITEBYTECODE": "1"}
    settings |= {"WORKER_GROUP_KEY": "/customer_id"}

    def start(customer: str, count: int) -> list[str]:
        return [ministack.start(machine, {"customer_id": customer, "number": number}) for number in range(count)]

    def read_status() -> Any:
        return json.loads(run([WORKER, "status", "--json"], settings))["activities"][0]

    large, revoked = start("large", 100), start("gone", 12)
    small = [execution for customer in "abc" for execution in start(customer, 3)]
    with process([EXAMPLE / "keyed_vendor.py", str(port)], tmp_path / "vendor.log", dict(os.environ)):
        wait_until(lambda: is_listening(port))
        with process([WORKER, "run"], tmp_path / "worker.log", settings):
            wait_until(lambda: not any(map(ministack.is_running, large + small)), 240)
            # What holds a group back is written with the lease's next renewal.
            wait_until(lambda: any(group["breaker_open"] for group in read_status()["groups"]))
            status = read_status()
    [of_large, of_small] = [sorted(ministack.result(it)["synced_at"] for it in each) for each in [large, small]]
    assert of_small[-1] < of_large[50]
    assert all(map(ministack.is_running, revoked))
    held = {group["value"]: group for group in status["groups"]}
    assert (held.keys(), held["gone"]["breaker_open"], status["breaker_open"]) == ({"gone", "large"}, True, False)
    assert held["large"]["pace"] is not None
    assert status["pace"] is None


def test_the_demo_shows_a_small_tenant_passing_a_large_one() -> None:
    output = run([WORKER, "demo", "--groups"], dict(os.environ))
    [without, with_groups] = [int(count) for count in re.findall(r"(\d+) of the large", output)]
    assert with_groups < without / 2


@pytest.mark.parametrize(("groups", "tasks", "padding"), [(100_000, 100_000, 0), (4, 600, 250_000)])
def test_many_groups_and_large_inputs_fit_128_mb(groups: int, tasks: int, padding: int, tmp_path: Path) -> None:
    inputs: list[Any] = [{"key": number} for number in range(groups)]
    inputs = [{**it, "delay_ms": 100, "pad": "x" * padding} for it in inputs] if padding else inputs
    (tmp_path / "tasks").write_text("".join(json.dumps(it) + "\n" for it in inputs))
    log = tmp_path / "stand-in.log"
    with process(
        [WORKER, "local", "--port", "0", "--tasks", tmp_path / "tasks", "--repeat", str(tasks // groups)],
        log,
        CREDENTIALS,
    ):
        wait_until(lambda: "The stand-in serves" in log.read_text())
        settings = StandIn(log.read_text()).environment | {"WORKER_TABLE": "limits", "AWS_LAMBDA_LOG_LEVEL": "ERROR"}
        settings |= {"WORKER_GROUP_KEY": "/key", "WORKER_GROUP_CONCURRENCY": "1", "WORKER_POLL_SECONDS": "2"}
        settings |= {"WORKER_REQUEUE": "true"}
        # A child of this process would start with this process's peak.
        measured = ["/usr/bin/env", "python3", "-c", PEAK, WORKER, "invoke", ROOT / "events/schedule.json"]
        lines = subprocess.check_output([*measured, "--timeout", "900"], env=settings, text=True).splitlines()
    summary, kibibytes = json.loads(lines[-2]), int(lines[-1])
    print(f"{kibibytes / 1024:.0f} MiB, {summary}")
    assert summary["received"] >= tasks
    assert summary["failed"] == summary["requeued"]
    assert kibibytes < 128 * 1024


PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
