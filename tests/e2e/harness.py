"""Processes on loopback: an emulator of AWS, and a function under the emulator."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import boto3
from reader import steps
from template import ROOT, Template

BUILD = ROOT / ".aws-sam/build"
TOOLS = Path(os.environ["TOOLS_CACHE"])
WORKER = BUILD / "Worker/bootstrap"
HANDLERS = Path(__file__).parent / "handlers"
CLIENTS = {
    "python": [str(TOOLS / "python-handler/bin/python"), "-m", "awslambdaric"],
    "node": [str(TOOLS / "node/bin/node"), str(TOOLS / "node/ric/node_modules/aws-lambda-ric/index.mjs")],
}
# What the clients need to find those handlers.
HANDLER_PATHS = {"LAMBDA_TASK_ROOT": str(HANDLERS), "PYTHONPATH": str(HANDLERS), "PYTHONDONTWRITEBYTECODE": "1"}
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "local",
    "AWS_SECRET_ACCESS_KEY": "local",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition: Callable[[], Any], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"it did not happen in {seconds} s"
        time.sleep(0.2)


@contextmanager
def process(command: list[Any], log: Path, env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` in a process group of its own, which is killed at the end."""
    with log.open("wb") as output:
        child = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        # pytest shows this if the test fails.
        print(log.read_text()[-10_000:])


@contextmanager
def building() -> Iterator[None]:
    """Waits for the turn to compile in `target`, which `.ci/run` takes for the package's test too."""
    (ROOT / "target").mkdir(exist_ok=True)
    with (ROOT / "target/build.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run(command: list[Any] | str, env: dict[str, str], cwd: Path = ROOT) -> str:
    """The output of a command that must succeed. Text is a shell script."""
    arguments = ["bash", "-euc", command] if isinstance(command, str) else command
    done = subprocess.run(arguments, env=env, cwd=cwd, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def shell_blocks(page: Path) -> list[str]:
    return [step.commands for step in steps(page)]


def most_at_once(spans: list[tuple[float, float]]) -> int:
    return max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans)


class StepFunctions:
    def __init__(self, port: int) -> None:
        self.environment = {**CREDENTIALS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "PATH": os.environ["PATH"]}
        self.client = self.connect("stepfunctions")
        # For a user's own tools, which need more of the environment than the worker does.
        self.shell = {**os.environ, **self.environment}

    def connect(self, service: str) -> Any:
        session = boto3.Session("local", "local", region_name="us-east-1")
        return session.client(service, endpoint_url=self.environment["AWS_ENDPOINT_URL"])

    def create_machine(self, definition: str) -> str:
        role = "arn:aws:iam::000000000000:role/machine"
        created = self.client.create_state_machine(name=uuid.uuid4().hex, definition=definition, roleArn=role)
        return created["stateMachineArn"]

    def new_table(self) -> str:
        """LocalStack would have to download its DynamoDB."""
        return "off"

    def deploy(self, **parameters: str) -> Template:
        """Creates the template's activity and state machines afresh."""
        template = Template(**parameters)
        template.ids["Table"] = self.new_table()
        template.ids["Activity"] = self.client.create_activity(name=uuid.uuid4().hex)["activityArn"]
        for name, resource in template.source["Resources"].items():
            if resource["Type"] == "AWS::Serverless::StateMachine" and template.exists(name):
                template.ids[name] = self.create_machine(template.definition(name))
        return template

    def start(self, machine: str, task: Any) -> str:
        return self.client.start_execution(stateMachineArn=machine, input=json.dumps(task))["executionArn"]

    def describe(self, execution: str) -> dict[str, Any]:
        return self.client.describe_execution(executionArn=execution)

    def is_running(self, execution: str) -> bool:
        return self.describe(execution)["status"] == "RUNNING"

    def result(self, execution: str) -> Any:
        """The output, or the error's name and the cause."""
        wait_until(lambda: not self.is_running(execution))
        ended = self.describe(execution)
        return json.loads(ended["output"]) if ended["status"] == "SUCCEEDED" else (ended["error"], ended.get("cause"))

    def events(self, execution: str, kind: str) -> list[dict[str, Any]]:
        history = self.client.get_execution_history(executionArn=execution, maxResults=1000)["events"]
        return [event for event in history if event["type"] == kind]


class StandIn(StepFunctions):
    """The binary's own Step Functions and S3, which start at once. Its one machine has no `Retry`."""

    def __init__(self, printed: str) -> None:
        settings = dict(line.split("=", 1) for line in printed.splitlines() if "=" in line)
        # A test that wants a table says so.
        del settings["WORKER_TABLE"]
        super().__init__(int(settings["AWS_ENDPOINT_URL"].rpartition(":")[2]))
        self.machine = settings["STATE_MACHINE_ARN"]
        self.environment |= {**settings, "WORKER_POLL_SECONDS": "0.2"}

    def start_all(self, tasks: list[Any]) -> list[str]:
        return [self.start(self.machine, task) for task in tasks]


class Function:
    def __init__(self, port: int, log: Path) -> None:
        self.port, self.log = port, log

    def call(self, body: str, headers: dict[str, str] | None = None) -> str:
        """The reply's body, whether that is an output or an error."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=320)) as connection:
            connection.request("POST", "/2015-03-31/functions/function/invocations", body.encode(), headers or {})
            return connection.getresponse().read().decode()

    def invoke(self, event: Any = None) -> dict[str, Any]:
        summary = json.loads(
            self.call((ROOT / "events/schedule.json").read_text() if event is None else json.dumps(event))
        )
        assert "stopped" in summary, summary
        return summary
