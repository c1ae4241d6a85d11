"""The examples and the shipped script, each as a function under the emulator."""

import json
import os
import re
import subprocess
import threading
from collections.abc import Callable
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest.mock import ANY

from harness import BUILD, WORKER, Function, StepFunctions, free_port, is_listening, process, run, wait_until
from ministack_stack import Ministack
from reader import matches, steps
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


def run_pipeline(
    sfn: StepFunctions, launch: Callable[..., Function], folder: Path, orders: list[Any], **settings: str
) -> tuple[list[Any], dict[str, int], list[list[int]]]:
    """Each execution's result, the most that the vendor saw, and the batches of rows that were stored."""
    entries, arns = [], {}
    for name in ["validate", "quote", "store"]:
        stack = sfn.deploy(PollEveryTick="true")
        entries.append({"name": name, "arn": stack.ids["Activity"], "release_arn": stack.ids["ReleaseMachine"]})
        arns[f"{name.title()}ActivityArn"] = stack.ids["Activity"]
    machine = sfn.create_machine(substitute(EXAMPLES / "vendor/machine.asl.json", **arns))
    settings |= {"WORKER_ACTIVITIES": json.dumps(entries), "WORKER_ACTIVITY_ARN": "", "WORKER_RELEASE_ARN": ""}
    settings |= {"ORDERS_FILE": str(folder / "orders"), "PATH": f"{EXAMPLES / 'vendor'}:{os.environ['PATH']}"}
    # The template's 128 MB would leave no room for a third process beside a debug build.
    settings |= {"AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "3008", "AWS_ENDPOINT_URL": sfn.environment["AWS_ENDPOINT_URL"]}
    executions, port = [sfn.start(machine, order) for order in orders], free_port()
    with process([EXAMPLES / "vendor/vendor.py", str(port)], folder / "vendor.log", dict(os.environ)):
        wait_until(lambda: is_listening(port))
        summary = launch(stack, BINARIES / "vendor", VENDOR=f"127.0.0.1:{port}", **settings).invoke()
        vendor = HTTPConnection("127.0.0.1", port)
        vendor.request("GET", "/")
        seen = json.load(vendor.getresponse())
    assert [own["succeeded"] for own in summary["activities"].values()] == [len(orders)] * 3
    batches = [json.loads(line) for line in (folder / "orders").read_text().splitlines()]
    return [sfn.result(execution) for execution in executions], seen, batches


def test_the_vendor_never_sees_more_than_its_limits(
    sfn: StepFunctions, launch: Callable[..., Function], tmp_path: Path
) -> None:
    orders = [json.loads(line) for line in (EXAMPLES / "vendor/tasks.jsonl").read_text().splitlines()] * 2
    results, seen, batches = run_pipeline(sfn, launch, tmp_path, orders)
    assert results == [{"cents": order["items"] * 250} for order in orders]
    assert (seen["calls"], seen["refused"], seen["most_at_once"], sum(map(len, batches))) == (32, 0, 3, 32)
    assert seen["most_per_second"] <= 5


def test_200_executions_all_succeed_against_a_vendor_that_throttles_with_no_limit_set(
    sfn: StepFunctions, launch: Callable[..., Function], tmp_path: Path
) -> None:
    template = sfn.deploy(Command=str(EXAMPLES / "vendor/quote.py"))
    # LocalStack counts a task's time in the queue against its TimeoutSeconds, which is long enough here.
    executions, port = [sfn.start(template.ids["SampleMachine"], {"items": 1}) for _ in range(200)], free_port()
    with process([EXAMPLES / "vendor/vendor.py", str(port)], tmp_path / "vendor.log", dict(os.environ)):
        wait_until(lambda: is_listening(port))
        settings = {"WORKER_WATCH_ARNS": template.ids["SampleMachine"], "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "3008"}
        function = launch(template, VENDOR=f"127.0.0.1:{port}", **settings)
        summaries = []
        wait_until(lambda: summaries.append(function.invoke()) or not any(map(sfn.is_running, executions)), 400)
    assert [sfn.result(execution)["cents"] for execution in executions] == [250] * 200
    requeued = sum(summary["requeued"] for summary in summaries)
    print(f"{requeued} requeues")
    assert 0 < requeued == sum(summary["failed"] for summary in summaries)


def test_the_vendor_demo_shows_a_line_a_second_loses_nothing_and_can_be_plotted(tmp_path: Path) -> None:
    output = run([WORKER, "demo", "--vendor"], dict(os.environ))
    rows = [line.split() for line in output.splitlines() if re.fullmatch(r"[\d .-]+", line)]
    assert [int(row[0]) for row in rows] == list(range(1, len(rows) + 1))
    assert [limit for limit, _ in groupby(row[1] for row in rows)] == ["20", "10", "20"]
    lowered = [(float(pace), int(rejected)) for _, limit, pace, _, rejected, _ in rows if limit == "10"]
    paces = [pace for pace, _ in lowered]
    assert sum(rejected for _, rejected in lowered) > 0
    assert min(paces) < 0.9 * max(paces)
    assert min(paces) < float(rows[-1][2])
    [shown] = [step.shown for step in steps("README.md") if "--vendor" in step.commands]
    assert matches(shown, output), output
    plot = tmp_path / "plot.svg"
    subprocess.run([ROOT / "scripts/plot.py", plot], input=output, text=True, check=True)
    assert "Accepted calls" in plot.read_text()


def test_the_vendor_pipeline_stores_batches_of_50_and_returns_2_mb_through_s3(
    ministack: Ministack, launch: Callable[..., Function], tmp_path: Path
) -> None:
    s3 = ministack.connect("s3")
    s3.create_bucket(Bucket="shop")
    s3.put_object(Bucket="shop", Key="tasks/order", Body=b'{"items": 2, "wants_catalogue": true}')
    orders = [{"@middy-store": "s3://shop/tasks/order"}, *[{"items": 1}] * 99]
    settings = {"WORKER_PAYLOAD_BUCKET": "s3://shop/tasks", "WORKER_BATCH_SECONDS": "90"}
    [pointer, *rest], _, batches = run_pipeline(ministack, launch, tmp_path, orders, **settings)
    assert (rest, [len(batch) for batch in batches]) == ([{"cents": 250}] * 99, [50, 50])
    stored = s3.get_object(Bucket="shop", Key=pointer["@middy-store"].removeprefix("s3://shop/"))
    assert (stored["ContentType"], json.load(stored["Body"])["cents"]) == ("application/json", 500)
    assert stored["ContentLength"] > 2_000_000


def test_traces_all_arrive_before_the_reply(sfn: StepFunctions, launch: Callable[..., Function]) -> None:
    spans: list[dict[str, Any]] = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            for resource in json.loads(self.rfile.read(int(self.headers["content-length"])))["resourceSpans"]:
                spans.extend(span for scope in resource["scopeSpans"] for span in scope["spans"])
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    template, trace, parent = sfn.deploy(), "5759e988bd862e3fe1be46a994272793", "53995c3f42cd8ad8"
    for order in [{"items": 1, "traceparent": f"00-{trace}-{parent}-01"}, {"items": 2}]:
        sfn.start(template.ids["SampleMachine"], order)
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        # With this delay, only the flush can have sent them.
        settings = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
        }
        assert launch(template, BINARIES / "traces", **settings).invoke()["succeeded"] == 2
        arrived = list(spans)
        collector.shutdown()
    names = {span["spanId"]: span["name"] for span in arrived} | {parent: "remote", "": "none"}
    assert sorted(
        (span["name"], names[span.get("parentSpanId", "")], span["traceId"] == trace) for span in arrived
    ) == [
        ("invocation", "none", False),
        ("look up the price", "task", False),
        ("look up the price", "task", True),
        ("task", "invocation", False),
        ("task", "remote", True),
    ]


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
