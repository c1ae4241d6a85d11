"""The worker within a small function's CPU and memory. These parts need root, for a cgroup of their own."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from processes import COMMANDS, OURS, PYTHON, Process, Settings, put_object, service, worker
from receiver import receiver

CGROUPS = Path("/sys/fs/cgroup")


@contextmanager
def seven_percent_of_a_core() -> Iterator[list[str]]:
    """The start of a command line that runs the rest under that quota."""
    is_unified = (CGROUPS / "cgroup.controllers").exists()
    group = (CGROUPS if is_unified else CGROUPS / "cpu") / f"sfn-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("cpu.max" if is_unified else "cpu.cfs_quota_us")).write_text("7000")
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "sh"]
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        group.rmdir()


def pss_mib(running: Process) -> float:
    total = 0
    for member in running.family():
        try:
            total += int((member / "smaps_rollup").read_text().split("\nPss:")[1].split()[0])
        except (OSError, IndexError):
            continue
    return total / 1024


def invoke(title: str, start: list[str], settings: Settings) -> None:
    """One invocation, with the most memory that the worker and its processes took together."""
    with worker([*start, *COMMANDS[OURS]], settings) as (running, api):
        peak = 0.0
        while not api.replies:
            peak = max(peak, pss_mib(running))
            time.sleep(0.05)
        summary: dict[str, Any] = api.replies[0]
        counts = f"{summary['succeeded']} of {summary['received']} claimed tasks succeeded"
        print(
            f"| {title} | {counts} in {time.perf_counter() - running.began:.0f} s, within {peak:.0f} MiB |", flush=True
        )


def small_function() -> None:
    for title, count, handler in [
        ("200 tasks, boto3 warm", 200, {"WORKER_RUNTIME": f"{PYTHON} -m awslambdaric handler.handler"}),
        ("15 tasks, boto3 as a command", 15, {"WORKER_COMMAND": f"{PYTHON} handler.py"}),
    ]:
        with service({"value": 1}, count, 20) as settings, seven_percent_of_a_core() as quota:
            invoke(f"7% of a core, 128 MB: {title}", quota, {**settings, **handler})
    with service({}, 64, 20) as settings:
        invoke(
            "128 MB: 64 Python scripts that sleep",
            [],
            {**settings, "WORKER_COMMAND": f"{PYTHON} -c 'import time; time.sleep(3)'"},
        )
    with service({}, 64, 20) as settings:
        settings |= {"WORKER_COMMAND": "sleep 60", "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "2048"}
        with worker(COMMANDS[OURS], settings) as (running, _):
            while len(running.family()) <= 64:
                time.sleep(0.05)
            print(
                f"| 2 GB: 64 light commands all run after | {time.perf_counter() - running.began:.1f} s |", flush=True
            )


def large_payloads() -> None:
    with service({"@middy-store": "s3://bench/large"}, 100, 20) as settings:
        put_object(settings, "/bench/large", '{"delay_ms": 100, "rest": "' + "x" * (10 << 20) + '"}')
        invoke("128 MB: 100 inputs of 10 MiB", [], {**settings, "WORKER_PAYLOAD_BUCKET": "s3://bench"})


def large_inputs() -> None:
    """The largest inputs that Step Functions carries itself, with every slot in use."""
    task = {"delay_ms": 1_000, "rest": "x" * 250_000}
    with service(task, 600, 20) as settings:
        invoke("128 MB: 600 inputs of 250 KB, echoed", [], settings)
    with service(task, 600, 20) as settings, receiver(1) as function:
        invoke("128 MB: the same, by a function", [], {**settings, **function.settings()})


def rates() -> None:
    """Half a minute at each rate, as the function that gets the calls counts them."""
    for rate in [5, 25, 50]:
        with service({}, 30 * rate, 20) as settings, receiver(0.02) as function, seven_percent_of_a_core() as quota:
            limit = {"WORKER_TASKS_PER_SECOND": str(rate), "WORKER_TABLE": "limits"}
            invoke(f"7% of a core, {rate} a second", quota, {**settings, **function.settings(), **limit})
        most = f"at most {function.most_within(1)} in a second and {function.most_within(10)} in ten"
        print(f"| As they arrived | {most}, {function.per_second() / rate:.0%} of the rate used |", flush=True)
