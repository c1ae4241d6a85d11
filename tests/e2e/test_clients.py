"""Real clients in unchanged handlers, with no setting for requeue, the breaker or errors."""

import json
import shlex
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from deploying import as_a_user
from harness import CLIENTS, HANDLER_PATHS, TOOLS, WORKER, StandIn, process, run, shell_blocks, wait_until
from ministack_stack import Ministack

# The status, the text and AWS's code of each answer.
ANSWERS = {
    "throttle": (429, "You are going too fast for us.", "ThrottlingException"),
    "overloaded": (529, "Busy.", ""),
    "empty": (429, "You exceeded your current quota, please check your plan and billing details.", ""),
    "too-large": (429, "Request too large for m: Limit 30000, Requested 41000.", ""),
    "missing": (404, "Order 429 was not found, which is no rate limit.", "ResourceNotFoundException"),
    "down": (500, "Sorry.", ""),
    "fine": (200, "", ""),
}


class Vendor(ThreadingHTTPServer):
    """Gives each path the answer that it begins with, once, and then takes it. `trouble` meets every call."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Call)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths: list[str] = []
        self.trouble = "fine"


class Call(BaseHTTPRequestHandler):
    server: Vendor

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("content-length", 0)))
        wanted = self.path.split("/")[1]
        is_first = wanted in ANSWERS and self.path not in self.server.paths
        self.server.paths.append(self.path)
        status, text, code = ANSWERS[wanted if is_first else self.server.trouble]
        body = json.dumps({"error": {"message": text}, "__type": code, "message": text}).encode()
        self.send_response_only(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def vendor() -> Iterator[Vendor]:
    with Vendor() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("language", "others"), [("python", ["requests", "httpx", "boto3"]), ("node", ["axios"])], ids=["python", "node"]
)
def test_throttles_are_requeued_and_other_errors_are_not(
    language: str, others: list[str], stand_in: StandIn, vendor: Vendor, tmp_path: Path
) -> None:
    rule = {"ErrorEquals": ["Worker.Requeued"], "IntervalSeconds": 1}
    work = {"Type": "Task", "Resource": stand_in.environment["WORKER_ACTIVITY_ARN"], "Retry": [rule], "End": True}
    machine = stand_in.create_machine(json.dumps({"StartAt": "Work", "States": {"Work": work}}))
    clients = ["openai", "anthropic", *others]
    requeued = [*((client, "throttle") for client in clients), ("anthropic", "overloaded"), ("openai", "empty")]
    failed = [*((client, "missing") for client in clients), ("openai", "too-large")]
    executions = {
        (client, answer): stand_in.start(machine, {"client": client, "url": f"{vendor.url}/{answer}/{client}"})
        for client, answer in failed + requeued
    }
    settings = {
        "WORKER_RUNTIME": shlex.join([*CLIENTS[language], "clients.handler"]),
        "WORKER_WATCH_ARNS": machine,
        "CLIENTS_FOLDER": str(TOOLS / "node/clients"),
    }
    with process([WORKER, "run"], tmp_path / "log", {**stand_in.environment, **HANDLER_PATHS, **settings}):
        wait_until(lambda: not any(map(stand_in.is_running, executions.values())), 240)

    def errors(case: tuple[str, str]) -> set[str]:
        return {it["activityFailedEventDetails"]["error"] for it in stand_in.events(executions[case], "ActivityFailed")}

    for case in requeued:
        assert (errors(case), stand_in.result(executions[case])) == ({"Worker.Requeued"}, "done"), case
    for client, answer in failed:
        assert stand_in.describe(executions[client, answer])["error"] != "Worker.Requeued", (client, answer)
        assert sum(path.startswith(f"/{answer}/{client}") for path in vendor.paths) == 1


# The same step in each language: an ordinary call of the vendor, which a bad release gets wrong.
CALLS = {
    "python": (
        "handler/app.py",
        '    if event["items"]',
        '    import urllib.request\n    urllib.request.urlopen("URL/quote", b"{}").close()\n',
    ),
    "node": (
        "handler/app.mjs",
        "  if (!(event.items",
        '  const reply = await fetch("URL/quote", { method: "POST" });\n'
        "  if (!reply.ok) throw new Error(`${reply.status} ${reply.status === 429 ? 'Too Many Requests' : ''}`);\n",
    ),
}


@pytest.mark.parametrize("language", CALLS)
def test_a_starter_loses_nothing_to_a_bad_release_an_outage_or_throttles(
    language: str, ministack: Ministack, vendor: Vendor, tmp_path: Path
) -> None:
    user, project = as_a_user(ministack.shell, tmp_path), tmp_path / "quotes"
    run(["sfn-activity-worker", "init", project, "--language", language], user)
    assert not any(word in (project / "template.yaml").read_text() for word in ["Requeue:", "Breaker", "Throttle"])
    file, before, call = CALLS[language]
    good = (project / file).read_text().replace(before, call.replace("URL", vendor.url) + before)
    # The rule's own pauses would make this take minutes.
    machine = project / "machine.asl.json"
    machine.write_text(machine.read_text().replace('"MaxDelaySeconds": 600', '"MaxDelaySeconds": 5'))

    def release(source: str) -> None:
        (project / file).write_text(source)
        run(shell_blocks(project / "README.md")[1], user, project)

    def is_breaker_open() -> bool:
        status = json.loads(ministack.operate("status", "--json", "--no-search", "--worker", worker))
        return status["activities"][0]["breaker_open"]

    release(good.replace("urlopen", "opn").replace("await fetch", "await ftch"))
    outputs = ministack.outputs("quotes")
    worker = outputs["WorkerName"]
    executions = [ministack.start(outputs["MachineArn"], {"items": items}) for items in range(1, 21)]
    with ministack.ticking(worker):
        wait_until(is_breaker_open, 120)
        vendor.trouble = "down"
        release(good)
        for trouble in ["throttle", "fine"]:
            calls = len(vendor.paths)
            wait_until(lambda calls=calls: len(vendor.paths) > calls, 120)
            vendor.trouble = trouble
        wait_until(lambda: not any(map(ministack.is_running, executions)), 240)
    assert [ministack.result(execution) for execution in executions] == [{"cents": n * 250} for n in range(1, 21)]
