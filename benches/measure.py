"""The measurements. Each ratio compares neighbouring turns, since a machine's speed drifts."""

import socket
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Any

from processes import BARE, COMMANDS, NODE, OURS, behind_tls, has_execution, service, worker

SMALL = {"value": "x" * 1000}
ROUNDS = 11


@dataclass
class Drained:
    microseconds: float
    peak_mib: float
    seconds: float


def drain(name: str, task: Any, count: int, *, tls: bool = False, latency_ms: int = 0) -> Drained:
    with (
        service(task, count, latency_ms) as plain,
        behind_tls(plain) if tls else nullcontext(plain) as settings,
        worker(name, settings) as (running, _),
    ):
        while has_execution(plain, "RUNNING"):
            assert running.child.poll() is None, f"{name} exited"
            time.sleep(0.05)
        drained = Drained(running.cpu_seconds() / count * 1e6, running.peak_mib(), time.perf_counter() - running.began)
        assert not has_execution(plain, "FAILED"), f"{name} failed a task"
        return drained


def launch_ms(name: str) -> float:
    with service(SMALL, 0) as settings, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        settings["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with worker(name, settings) as (running, _), listener.accept()[0] as connection:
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
        turns = [{name: drain(name, SMALL, 20_000, tls=tls) for name in COMMANDS} for _ in range(ROUNDS)]
        compare(
            f"CPU per task, {scheme}", "µs", [{name: it.microseconds for name, it in turn.items()} for turn in turns]
        )
        compare(f"Peak memory, {scheme}", "MiB", [{name: it.peak_mib for name, it in turn.items()} for turn in turns])
    compare("Launch to first poll", "ms", [{name: launch_ms(name) for name in COMMANDS} for _ in range(ROUNDS)])


def scale() -> None:
    turns = [(drain(OURS, SMALL, 10_000), drain(OURS, SMALL, 100_000)) for _ in range(5)]
    row("CPU per task, 100,000 tasks to 10,000", spread([many.microseconds / few.microseconds for few, many in turns]))
    row("Peak memory, 100,000 tasks to 10,000", spread([many.peak_mib / few.peak_mib for few, many in turns]))
    largest = drain(OURS, {"value": "x" * 262_000, "delay_ms": 500}, 1_280, tls=True)
    row("Peak memory, 64 slots of 256 KB tasks, HTTPS", f"{largest.peak_mib:.0f} MiB")


def throughput() -> None:
    count, ideal = 6_400, 64 / (0.2 + 2 * 0.02)
    rate = count / drain(OURS, {**SMALL, "delay_ms": 200}, count, latency_ms=20).seconds
    row("64 slots, 200 ms tasks, 20 ms latency", f"{rate:.0f} tasks a second, {rate / ideal:.0%} of the ideal")


def idle() -> None:
    ticks = 500
    with service(SMALL, 0) as plain, behind_tls(plain) as settings:
        settings["WORKER_WATCH_ARNS"] = settings["STATE_MACHINE_ARN"]
        with worker(OURS, settings, ticks) as (running, api):
            while len(api.replies) < ticks:
                assert running.child.poll() is None, "the worker exited"
                time.sleep(0.05)
            assert all(reply["stopped"] == "nothing_running" for reply in api.replies)
            row("CPU for a tick with nothing running, HTTPS", f"{running.cpu_seconds() / ticks * 1000:.1f} ms")


def main() -> None:
    parts: dict[str, Callable[[], None]] = {part.__name__: part for part in [peers, scale, throughput, idle]}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"there is no part {', '.join(unknown)}: name any of {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
