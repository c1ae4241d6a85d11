"""How long the commands take on a small input, and on one that is a hundred times as large."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from processes import COMMANDS, OURS, Settings, service

LATENCY_MS = 20
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "local",
    "AWS_SECRET_ACCESS_KEY": "local",
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def seconds(arguments: list[str | Path], settings: Settings, expected: str) -> float:
    began = time.perf_counter()
    environment = {"PATH": os.environ["PATH"], **settings}
    done = subprocess.run([*COMMANDS[OURS], *arguments], env=environment, input="{}", capture_output=True, text=True)
    took = time.perf_counter() - began
    assert expected in done.stdout, f"{arguments}: {done.stdout[-500:]}{done.stderr[-500:]}"
    return took


def watching(settings: Settings) -> Settings:
    return {**settings, "WORKER_TABLE": "local", "WORKER_WATCH_ARNS": settings["STATE_MACHINE_ARN"]}


def write_template(folder: Path, states: int) -> Path:
    """A SAM template in YAML, whose state machine calls a function in each of its states."""
    lines = ["Transform: AWS::Serverless-2016-10-31", "Resources:"]
    for number in range(3):
        lines += [f"  Function{number}:", "    Type: AWS::Serverless::Function"]
        lines += ["    Properties: {Runtime: python3.13, Handler: app.handler, CodeUri: .}"]
    lines += ["  Machine:", "    Type: AWS::Serverless::StateMachine", "    Properties:", "      Definition:"]
    lines += ["        StartAt: Step0", "        States:"]
    for number in range(states):
        fields = [f"Comment: {'Some words. ' * 20}", "Type: Task", "Resource: arn:aws:states:::lambda:invoke"]
        fields += ["Parameters:", f"  FunctionName: !GetAtt Function{number % 3}.Arn", "  Payload.$: $"]
        fields += ["OutputPath: $.Payload", f"Next: Step{number + 1}" if number + 1 < states else "End: true"]
        lines += [f"          Step{number}:", *(f"            {field}" for field in fields)]
    (folder / "template.yaml").write_text("\n".join(lines) + "\n")
    return folder / "template.yaml"


def status(executions: int, _: Path) -> float:
    with service({}, executions, LATENCY_MS) as settings:
        return seconds(["status"], watching(settings), f"{executions:,}")


def check(states: int, folder: Path) -> float:
    task: dict[str, Any] = {"Type": "Task", "Resource": "${ActivityArn}", "Comment": "Some words. " * 30}
    steps = {f"Step{number}": {**task, "Next": f"Step{number + 1}"} for number in range(states)}
    definition = {"StartAt": "Step0", "States": {**steps, f"Step{states}": {"Type": "Succeed"}}}
    (folder / "machine.json").write_text(json.dumps(definition))
    return seconds(["check", folder / "machine.json"], OFFLINE, f"{states} activity Task")


def adopt(states: int, folder: Path) -> float:
    chosen = [word for number in range(3) for word in ["--state", f"Step{number}"]]
    return seconds(["adopt", write_template(folder, states), *chosen, "--write"], OFFLINE, "Wrote")


def redrive(executions: int, _: Path) -> float:
    with service({"fail": {"error": "KeyError"}}, executions, LATENCY_MS) as settings:
        seconds(["invoke", "-"], {**settings, "WORKER_POLL_SECONDS": "0.3"}, f'"failed":{executions}')
        return seconds(["redrive", "--yes"], watching(settings), f"Redrove {executions} of")


def demo(tasks: int, folder: Path) -> float:
    (folder / "tasks.jsonl").write_text("".join(f'{{"value": {number}}}\n' for number in range(tasks)))
    return seconds(["demo", folder / "tasks.jsonl"], OFFLINE, f"{tasks} succeeded")


def commands() -> None:
    cases: list[tuple[Callable[[int, Path], float], int, str]] = [
        (status, 500, "waiting executions"),
        (check, 20, "states"),
        (adopt, 20, "states, of which it converts 3"),
        (redrive, 10, "failed executions"),
        (demo, 500, "tasks"),
    ]
    print("\n| Command | The small input | Its time | The time for 100 times as much |\n| --- | --- | ---: | ---: |")
    for command, size, unit in cases:
        times = []
        for scale in [1, 100]:
            with tempfile.TemporaryDirectory() as folder:
                times.append(command(size * scale, Path(folder)))
        print(f"| `{command.__name__}` | {size} {unit} | {times[0]:.2f} s | {times[1]:.2f} s |", flush=True)
