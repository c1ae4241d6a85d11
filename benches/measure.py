"""The measurements. Each ratio compares neighbouring turns, since a machine's speed drifts."""

import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from confined import large_payloads, small_function
from processes import BARE, COMMANDS, NODE, OURS, PYTHON, TOOLS, behind_tls, has_execution, service, worker

SMALL = {"value": "x" * 1000}
ROUNDS = int(os.environ.get("ROUNDS", "5"))


@dataclass
class Drained:
    microseconds: float
    peak_mib: float
    seconds: float


def drain(
    command: Sequence[str | Path], task: Any, count: int, *, tls: bool = False, latency_ms: int = 0, **more: str
) -> Drained:
    with (
        service(task, count, latency_ms) as plain,
        behind_tls(plain) if tls else nullcontext(plain) as settings,
        worker(command, {**settings, **more}) as (running, _),
    ):
        while has_execution(plain, "RUNNING"):
            assert running.child.poll() is None, f"{command} exited"
            time.sleep(0.05)
        drained = Drained(running.cpu_seconds() / count * 1e6, running.peak_mib(), time.perf_counter() - running.began)
        assert not has_execution(plain, "FAILED"), f"{command} failed a task"
        return drained


def launch_ms(name: str) -> float:
    with service(SMALL, 0) as settings, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        settings["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with worker(COMMANDS[name], settings) as (running, _), listener.accept()[0] as connection:
            assert b"GetActivityTask" in connection.recv(65536)
            return (time.perf_counter() - running.began) * 1000


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(title: str, unit: str, turns: list[dict[str, float]]) -> None:
    figures = (f"{median(turn[name] for turn in turns):.0f} {unit}" for name in [OURS, BARE, NODE])
    row(title, *figures, *(spread([turn[OURS] / turn[peer] for turn in turns]) for peer in [BARE, NODE]))


def peers() -> None:
    row("", OURS, BARE, NODE, "To the loop", "To the npm package")
    row("---", *["---:"] * 5)
    for scheme, tls in [("HTTP", False), ("HTTPS", True)]:
        turns = [{name: drain(COMMANDS[name], SMALL, 20_000, tls=tls) for name in COMMANDS} for _ in range(ROUNDS)]
        compare(
            f"CPU per task, {scheme}", "µs", [{name: it.microseconds for name, it in turn.items()} for turn in turns]
        )
        compare(f"Peak memory, {scheme}", "MiB", [{name: it.peak_mib for name, it in turn.items()} for turn in turns])
    compare("Launch to first poll", "ms", [{name: launch_ms(name) for name in COMMANDS} for _ in range(ROUNDS)])


def headers() -> None:
    """An application's name turns the SDK's own headers back on."""
    turns = [
        [drain(COMMANDS[OURS], SMALL, 20_000, AWS_SDK_UA_APP_ID=name) for name in ["", "bench"]] for _ in range(ROUNDS)
    ]
    row(
        "CPU per task, without the SDK's headers to with them",
        spread([lean.microseconds / full.microseconds for lean, full in turns]),
    )


def handlers() -> None:
    ours, node = COMMANDS[OURS], f"{TOOLS}/node/bin/node {TOOLS}/node/ric/node_modules/aws-lambda-ric/index.mjs"
    ways: dict[str, Callable[[], Drained]] = {
        "Python with boto3, warm": lambda: drain(
            ours, SMALL, 10_000, WORKER_RUNTIME=f"{PYTHON} -m awslambdaric handler.handler"
        ),
        "stefuna": lambda: drain([PYTHON, "-m", "stefuna.stefuna", "--config", "stefuna_worker.config"], SMALL, 10_000),
        "Python with boto3, as a command": lambda: drain(ours, SMALL, 10, WORKER_COMMAND=f"{PYTHON} handler.py"),
        "Node.js, warm": lambda: drain(ours, SMALL, 10_000, WORKER_RUNTIME=f"{node} node_handler.handler"),
        NODE: lambda: drain(COMMANDS[NODE], SMALL, 10_000),
    }
    turns = [{name: way().microseconds for name, way in ways.items()} for _ in range(min(ROUNDS, 3))]
    for name in ways:
        row(f"CPU per task, {name}", f"{median(turn[name] for turn in turns):.0f} µs")
    warm, stefuna, command, warm_node, _ = ways
    for one, other in [(warm, stefuna), (warm_node, NODE)]:
        row(f"{one}, to {other}", spread([turn[one] / turn[other] for turn in turns]))
    row(f"{command}, to warm", spread([turn[command] / turn[warm] for turn in turns]))


def first() -> None:
    def milliseconds() -> tuple[float, float]:
        with service(SMALL, 1) as plain, behind_tls(plain) as settings:
            settings["WORKER_POLL_SECONDS"] = "0.1"
            with worker(COMMANDS[OURS], settings, 0) as (running, api):
                api.asked.wait()
                init = running.cpu_seconds()
                api.events.release()
                while not api.replies:
                    time.sleep(0.05)
                assert api.replies[0]["succeeded"] == 1
                return init * 1000, (running.cpu_seconds() - init) * 1000

    init, invocation = zip(*(milliseconds() for _ in range(ROUNDS)), strict=True)
    row("CPU for Lambda's init phase", f"{median(init):.1f} ms")
    row("CPU for the first invocation, with one task, HTTPS", f"{median(invocation):.1f} ms")


def scale() -> None:
    turns = [(drain(COMMANDS[OURS], SMALL, 10_000), drain(COMMANDS[OURS], SMALL, 100_000)) for _ in range(ROUNDS)]
    row("CPU per task, 100,000 tasks to 10,000", spread([many.microseconds / few.microseconds for few, many in turns]))
    row("Peak memory, 100,000 tasks to 10,000", spread([many.peak_mib / few.peak_mib for few, many in turns]))
    largest = drain(COMMANDS[OURS], {"value": "x" * 262_000, "delay_ms": 500}, 1_280, tls=True)
    row("Peak memory, 64 slots of 256 KB tasks, HTTPS", f"{largest.peak_mib:.0f} MiB")


def throughput() -> None:
    count, ideal = 6_400, 64 / (0.2 + 2 * 0.02)
    rate = count / drain(COMMANDS[OURS], {**SMALL, "delay_ms": 200}, count, latency_ms=20).seconds
    row("64 slots, 200 ms tasks, 20 ms latency", f"{rate:.0f} tasks a second, {rate / ideal:.0%} of the ideal")


def idle() -> None:
    ticks = 500
    with service(SMALL, 0) as plain, behind_tls(plain) as settings:
        settings["WORKER_WATCH_ARNS"] = settings["STATE_MACHINE_ARN"]
        with worker(COMMANDS[OURS], settings, ticks) as (running, api):
            while len(api.replies) < ticks:
                assert running.child.poll() is None, "the worker exited"
                time.sleep(0.05)
            assert all(reply["stopped"] == "nothing_running" for reply in api.replies)
            row("CPU for a tick with nothing running, HTTPS", f"{running.cpu_seconds() / ticks * 1000:.1f} ms")


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        part.__name__: part
        for part in [peers, headers, handlers, first, scale, throughput, idle, small_function, large_payloads]
    }
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"there is no part {', '.join(unknown)}: name any of {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
