"""The worker against overloaded APIs, beside what people use instead. Nobody is told a limit."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from apis import DIRECT, Api, Habits
from processes import COMMANDS, OURS, PYTHON, ROOT, executions, process, service, worker
from receiver import serving

SECONDS = float(os.environ.get("SECONDS_OF_OVERLOAD", "180"))
APIS = {
    "20 calls a second, then 429": Habits(0.1, status=429, per_second=20),
    "20 calls a second, then 503": Habits(0.1, per_second=20),
    "4 connections": Habits(0.2, connections=4),
    "20 connections": Habits(1.0, connections=20),
    "4 threads and a queue": Habits(0.25, threads=4),
    "30% fail at random": Habits(1.0, random_share=0.3),
}
LOOPBACK = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass
class Counts:
    succeeded: int
    rejected: int
    lost: int


def wait_for_run(server: Api) -> None:
    """The time counts from the first answer, so that nobody pays for starting up."""
    gives_up = time.perf_counter() + 60
    while not server.answers:
        assert time.perf_counter() < gives_up, "the API was never called"
        time.sleep(0.05)
    time.sleep(SECONDS)


def run_worker(server: Api) -> int:
    # More than 64 slots can finish.
    tasks = [{"number": number} for number in range(int(64 * SECONDS))]
    with service(
        tasks, len(tasks), more_options=["--machine", str(ROOT / "statemachines/recommended.asl.json")]
    ) as settings:
        recommended = {"WORKER_TABLE": "local", "WORKER_WATCH_ARNS": settings["STATE_MACHINE_ARN"]}
        with worker(COMMANDS[OURS], {**settings, **recommended, **server.settings()}, invocations=100):
            wait_for_run(server)
            return executions(settings, "FAILED", 1_000)


def run_callers(mode: str, server: Api) -> int:
    settings = {**LOOPBACK, "AWS_ENDPOINT_URL": server.url}
    with tempfile.TemporaryFile() as lost:
        with process([PYTHON, "callers.py", mode, DIRECT], settings, lost):
            wait_for_run(server)
        lost.seek(0)
        return lost.read().count(b"lost")


def measure(run: Callable[[Api], int], habits: Habits) -> Counts:
    with serving(Api(habits)) as server:
        lost = run(server)
        statuses = [status for at, status in server.answers if at < server.answers[0][0] + SECONDS]
    return Counts(statuses.count(200), len(statuses) - statuses.count(200), lost)


def overload() -> None:
    clients: dict[str, Callable[[Api], int]] = {
        OURS: run_worker,
        "adaptive": partial(run_callers, "adaptive"),
        "backoff": partial(run_callers, "standard"),
    }
    print("| The API | Client | Succeeded | Rejected | Lost |\n| --- | --- | ---: | ---: | ---: |")
    # Each client has an API to itself. They mostly wait, so two kinds of API can run at once.
    with ThreadPoolExecutor(2 * len(clients)) as pool:
        runs = {(kind, name): pool.submit(measure, run, APIS[kind]) for kind in APIS for name, run in clients.items()}
        for (kind, name), future in runs.items():
            counts = future.result()
            print(f"| {kind} | {name} | {counts.succeeded} | {counts.rejected} | {counts.lost} |", flush=True)
