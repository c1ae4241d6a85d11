"""A Lambda function for the worker to call, which notes when each call arrives."""

import json
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeVar

from processes import Settings

ARN = "arn:aws:lambda:us-east-1:123456789012:function:receiver"


class Receiver(ThreadingHTTPServer):
    """Answers each call with its own input, after `seconds`."""

    request_queue_size = 256

    def __init__(self, seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), Call)
        self.seconds = seconds
        self.arrivals: list[float] = []

    def handle_error(self, *_: Any) -> None:
        """A worker is killed with its connections open."""

    def settings(self) -> Settings:
        return {"WORKER_FUNCTION": ARN, "AWS_ENDPOINT_URL_LAMBDA": f"http://127.0.0.1:{self.server_port}"}

    def most_within(self, seconds: float) -> int:
        arrivals = sorted(self.arrivals)
        return max(bisect_left(arrivals, at + seconds) - first for first, at in enumerate(arrivals))

    def per_second(self) -> float:
        return (len(self.arrivals) - 1) / (max(self.arrivals) - min(self.arrivals))


class Call(BaseHTTPRequestHandler):
    server: Receiver
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.respond(200, json.dumps({"FunctionArn": ARN, "Timeout": 30}).encode())

    def do_POST(self) -> None:
        if self.headers["x-amz-invocation-type"] == "DryRun":
            return self.respond(204, b"")
        self.server.arrivals.append(time.perf_counter())
        payload = self.rfile.read(int(self.headers["content-length"]))
        time.sleep(self.server.seconds)
        self.respond(200, payload)

    def respond(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.send_response_only(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


Server = TypeVar("Server", bound=ThreadingHTTPServer)


@contextmanager
def serving(server: Server) -> Iterator[Server]:
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def receiver(seconds: float) -> AbstractContextManager[Receiver]:
    return serving(Receiver(seconds))
