"""examples/model: two queues under one named limit, with two workers that share ministack's DynamoDB."""

import json
import os
import time
from http.client import HTTPConnection
from pathlib import Path

from harness import CLIENTS, WORKER, free_port, is_listening, process, run, wait_until
from ministack_stack import Ministack
from template import ROOT, substitute

EXAMPLE = ROOT / "examples/model"


def test_checkout_goes_first_the_limit_can_be_changed_and_no_execution_fails(
    ministack: Ministack, tmp_path: Path
) -> None:
    ministack.create_table("limits")
    arns = {name: ministack.client.create_activity(name=name)["activityArn"] for name in ["CHECKOUT", "BACKFILL"]}
    checkout, backfill = (
        ministack.create_machine(substitute(EXAMPLE / "machine.asl.json", ActivityArn=arn)) for arn in arns.values()
    )
    port = free_port()
    environment = {**ministack.environment, **arns, "MODEL": f"127.0.0.1:{port}", "PYTHONPATH": str(EXAMPLE)}
    environment |= {"PATH": f"{Path(CLIENTS['python'][0]).parent}:/usr/bin:/bin", "PYTHONDONTWRITEBYTECODE": "1"}

    def command(arguments: str) -> list[str]:
        return ["bash", "-euc", f"source {EXAMPLE}/settings.sh; exec {WORKER} {arguments}"]

    def seen() -> dict[str, int]:
        model = HTTPConnection("127.0.0.1", port)
        model.request("GET", "/")
        return json.load(model.getresponse())

    def seconds_for(tokens: int) -> float:
        began, before = time.monotonic(), seen()["tokens"]
        wait_until(lambda: seen()["tokens"] >= before + tokens)
        return time.monotonic() - began

    run(command(f"check {EXAMPLE}/machine.asl.json"), environment)
    executions = [ministack.start(backfill, {"words": 15 * (1 + number % 20)}) for number in range(200)]
    with (
        process([EXAMPLE / "model.py", str(port)], tmp_path / "model.log", dict(os.environ)),
        process(command("run"), tmp_path / "one.log", environment),
        process(command("run"), tmp_path / "other.log", environment),
    ):
        wait_until(lambda: is_listening(port) and seen()["calls"] > 5)
        urgent = [ministack.start(checkout, {"words": 30}) for _ in range(5)]
        assert [ministack.result(execution)["usage"]["total_tokens"] for execution in urgent] == [60] * 5
        assert sum(map(ministack.is_running, executions)) > 100

        assert "(deployed: 54000)" in run(command("limit model --units-per-minute 27000"), environment)
        wait_until(lambda: any("an operator has set" in log.read_text() for log in tmp_path.glob("o*.log")))
        # At 450 tokens a second. A slow machine only makes it longer.
        assert seconds_for(6_000) > 9
        assert seen()["refused"] == 0

        run(command("limit model --units-per-minute 600000"), environment)
        wait_until(lambda: not any(map(ministack.is_running, executions)), 300)
        at_the_end = seen()
    assert sum(ministack.result(execution)["usage"]["total_tokens"] for execution in executions) == 46_000
    assert at_the_end["refused"] > 0
    assert at_the_end["most_at_once"] <= 3
