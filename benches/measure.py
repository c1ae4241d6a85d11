"""The measurements. Each ratio compares neighbouring turns, since a machine's speed drifts."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from command_times import commands
from confined import large_inputs, large_payloads, rates, small_function
from floor import client_microseconds
from overload import overload
from processes import BARE, COMMANDS, NODE, OURS, PYTHON, TOOLS, behind_tls, has_execution, put_object, service, worker
from receiver import receiver

SMALL = {"value": "x" * 1000}
TENANTS = [{**SMALL, "tenant": number} for number in range(100)]
BY_TENANT = {"WORKER_GROUP_KEY": "/tenant", "WORKER_REQUEUE": "true"}
POINTER = {"@middy-store": "s3://bench/small"}
ROUNDS = int(os.environ.get("ROUNDS", "5"))


@dataclass
class Drained:
    microseconds: float
    own_microseconds: float
    peak_mib: float
    seconds: float


def drain(
    command: Sequence[str | Path], task: Any, count: int, *, tls: bool = False, latency_ms: int = 0, **more: str
) -> Drained:
    with ExitStack() as stack:
        plain = stack.enter_context(service(task, count, latency_ms))
        if task == POINTER:
            put_object(plain, "/bench/small", json.dumps(SMALL))
        settings = stack.enter_context(behind_tls(plain)) if tls else plain
        running, _ = stack.enter_context(worker(command, {**settings, "WORKER_TABLE": "local", **more}))
        while has_execution(plain, "RUNNING"):
            assert running.child.poll() is None, f"{command} exited"
            time.sleep(0.05)
        total, own = running.cpu_seconds() / count * 1e6, running.own_cpu_seconds() / count * 1e6
        drained = Drained(total, own, running.peak_mib(), time.perf_counter() - running.began)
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
    return f"{median(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"


def compare(title: str, unit: str, turns: list[dict[str, float]]) -> None:
    figures = (f"{median(turn[name] for turn in turns):.0f} {unit}" for name in [OURS, BARE, NODE])
    row(title, *figures, *(spread([turn[OURS] / turn[peer] for turn in turns]) for peer in [BARE, NODE]))


def peers() -> None:
    row("", OURS, BARE, NODE, "To the loop", "To the npm package")
    row("---", *["---:"] * 5)
    cases: dict[str, Callable[[Sequence[str | Path]], Drained]] = {
        "HTTP": lambda command: drain(command, SMALL, 20_000),
        "HTTPS": lambda command: drain(command, SMALL, 20_000, tls=True),
        "HTTPS, 100 groups": lambda command: drain(command, TENANTS, 20_000, tls=True, latency_ms=0, **BY_TENANT),
    }
    for case, run in cases.items():
        turns = [{name: run(command) for name, command in COMMANDS.items()} for _ in range(ROUNDS)]
        compare(f"CPU per task, {case}", "µs", [{name: it.microseconds for name, it in turn.items()} for turn in turns])
        compare(f"Peak memory, {case}", "MiB", [{name: it.peak_mib for name, it in turn.items()} for turn in turns])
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


def baseline() -> None:
    """Beside another build, whose binary BASELINE names."""
    if "BASELINE" not in os.environ:
        return row("To another build", "not measured: set BASELINE to its binary")
    builds: list[Sequence[str | Path]] = [COMMANDS[OURS], [os.environ["BASELINE"]]]

    def by_function(build: Sequence[str | Path]) -> Drained:
        with receiver(0) as function:
            return drain(build, SMALL, 10_000, tls=False, latency_ms=0, **function.settings())

    cases: dict[str, Callable[[Sequence[str | Path]], Drained]] = {
        "HTTP": lambda build: drain(build, SMALL, 20_000),
        "HTTPS": lambda build: drain(build, SMALL, 20_000, tls=True),
        "by a function": by_function,
        "from S3": lambda build: drain(build, POINTER, 10_000, WORKER_PAYLOAD_BUCKET="s3://bench"),
    }
    for case, run in cases.items():
        turns = [[run(build) for build in builds] for _ in range(ROUNDS)]
        row(f"CPU per task, {case}, to BASELINE", spread([new.microseconds / old.microseconds for new, old in turns]))
        row(f"Peak memory, {case}, to BASELINE", spread([new.peak_mib / old.peak_mib for new, old in turns]))


def handlers() -> None:
    ours, count = COMMANDS[OURS], 10_000
    node: list[str | Path] = [
        TOOLS / "node/bin/node",
        TOOLS / "node/ric/node_modules/aws-lambda-ric/index.mjs",
        "node_handler.handler",
    ]
    runtimes = {"Python": f"{PYTHON} -m awslambdaric handler.handler", "Node.js": " ".join(map(str, node))}
    stefuna: list[str | Path] = [PYTHON, "-m", "stefuna.stefuna", "--config", "stefuna_worker.config"]

    def turn() -> dict[str, float]:
        figures = {"Rust": drain(ours, SMALL, count).microseconds}
        # A runtime's one process takes tasks in turn, and the worker sleeps meanwhile. This does the same in Rust.
        waiting = drain(ours, {**SMALL, "delay_ms": 1}, 2_000, WORKER_CONCURRENCY="1")
        figures["Rust, in turn"] = waiting.microseconds
        for language, runtime in runtimes.items():
            drained = drain(ours, SMALL, count, WORKER_RUNTIME=runtime)
            figures[language] = drained.microseconds
            figures[f"the worker's own beside {language}"] = drained.own_microseconds
        figures["Node.js's floor"] = client_microseconds(node, SMALL, count)
        figures[NODE] = drain(COMMANDS[NODE], SMALL, count).microseconds
        figures["stefuna"] = drain(stefuna, SMALL, count).microseconds
        figures["Python as a command"] = drain(ours, SMALL, 10, WORKER_COMMAND=f"{PYTHON} handler.py").microseconds
        return figures

    turns = [turn() for _ in range(min(ROUNDS, 3))]
    for name in turns[0]:
        row(f"CPU per task, {name}", f"{median(turn[name] for turn in turns):.0f} µs")
    for one, other in [
        ("the worker's own beside Python", "Rust"),
        ("the worker's own beside Node.js", "Rust"),
        ("the worker's own beside Python", "Rust, in turn"),
        ("Python", "stefuna"),
        ("Node.js", NODE),
        ("Node.js", "Node.js's floor"),
        ("Python as a command", "Python"),
    ]:
        row(f"{one}, to {other}", spread([turn[one] / turn[other] for turn in turns]))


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
    timed = [peers, baseline, headers, handlers, first, scale, throughput, idle, overload, commands]
    confined = [small_function, large_payloads, large_inputs, rates]
    parts: dict[str, Callable[[], None]] = {part.__name__: part for part in timed + confined}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"there is no part {', '.join(unknown)}: name any of {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
