"""APIs that can be overloaded, on loopback. Each speaks Lambda's protocol, so that boto3 and the worker can call it."""

import json
import random
import threading
import time
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from typing import Any

from receiver import ARN, Call

# A call of this function reaches the API directly. A call of any other stands for a handler that calls the API.
DIRECT = "direct"
HANDLERS_ERRORS = {429: "RateLimitError", 503: "GatewayError", 504: "ReadTimeout"}


@dataclass(frozen=True)
class Habits:
    seconds: float
    status: int = 503
    per_second: float | None = None
    connections: int | None = None
    # Further calls wait in a queue. A thread does the work even if its caller has timed out.
    threads: int | None = None
    timeout: float = 2.0
    random_share: float = 0.0


class Api(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, habits: Habits) -> None:
        super().__init__(("127.0.0.1", 0), ApiCall)
        self.habits = habits
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.random = random.Random(1)
        self.tokens, self.refilled = habits.per_second or 0.0, time.perf_counter()
        self.open = 0
        self.threads_free_at = [0.0] * (habits.threads or 0)
        # When each call was answered, and with which status.
        self.answers: list[tuple[float, int]] = []

    def handle_error(self, *_: Any) -> None:
        """A caller is killed with its connections open."""

    def admit(self, now: float) -> bool:
        habits = self.habits
        if self.random.random() < habits.random_share or self.open == habits.connections:
            return False
        if habits.per_second is not None:
            self.tokens = min(habits.per_second, self.tokens + (now - self.refilled) * habits.per_second)
            self.refilled = now
            if self.tokens < 1:
                return False
            self.tokens -= 1
        return True

    def time_to_answer(self, now: float) -> float:
        work = self.habits.seconds * self.random.uniform(0.75, 1.25)
        if not self.threads_free_at:
            return work
        self.threads_free_at.sort()
        # Its queue is bounded, at three timeouts' worth of work.
        if self.threads_free_at[0] < now + 3 * self.habits.timeout:
            self.threads_free_at[0] = max(self.threads_free_at[0], now) + work
        return self.threads_free_at[0] - now

    def serve_call(self) -> int:
        with self.lock:
            now = time.perf_counter()
            if not self.admit(now):
                return self.habits.status
            self.open += 1
            seconds = self.time_to_answer(now)
        time.sleep(min(seconds, self.habits.timeout))
        with self.lock:
            self.open -= 1
        return 200 if seconds <= self.habits.timeout else 504

    def settings(self) -> dict[str, str]:
        return {"WORKER_FUNCTION": ARN, "AWS_ENDPOINT_URL_LAMBDA": self.url}


class ApiCall(Call):
    server: Api  # type: ignore[assignment]

    def do_POST(self) -> None:
        if self.headers["x-amz-invocation-type"] == "DryRun":
            return self.respond(204, b"")
        payload = self.rfile.read(int(self.headers["content-length"]))
        status = self.server.serve_call()
        self.server.answers.append((time.perf_counter(), status))
        if status == 200:
            self.respond(200, payload)
        elif f"/{DIRECT}/" in self.path:
            code = "TooManyRequestsException" if status == 429 else "ServiceException"
            self.respond(status, b"{}", {"x-amzn-errortype": code})
        else:
            error = {"errorType": HANDLERS_ERRORS[status], "errorMessage": "the API did not take the call"}
            self.respond(200, json.dumps(error).encode(), {"x-amz-function-error": "Unhandled"})
