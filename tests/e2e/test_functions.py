"""WORKER_FUNCTION over real connections: many calls at once, large replies, TLS and a proxy."""

import json
import socket
import ssl
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from harness import WORKER, StandIn, process, run, wait_until


class Lambda(ThreadingHTTPServer):
    """Answers no call until `calls` of them are open, and then each with as many bytes as its input says."""

    request_queue_size = 256

    def __init__(self, calls: int) -> None:
        super().__init__(("127.0.0.1", 0), Call)
        self.all_open = threading.Barrier(calls, self.look_at_connections, timeout=60)
        self.inputs: list[Any] = []
        self.traces: dict[int, str | None] = {}
        self.durable: dict[str, int] | None = None
        self.kept_alive = 0
        self.tunnels = 0

    def look_at_connections(self) -> None:
        """Linux shows a connection's keepalive timer as 02."""
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        self.kept_alive = sum(row[2].endswith(f":{self.server_port:04X}") and row[5].startswith("02:") for row in rows)


class Call(BaseHTTPRequestHandler):
    server: Lambda
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        function = {"FunctionArn": "arn:aws:lambda:us-east-1:1:function:theirs", "Timeout": 60}
        self.respond(200, json.dumps({**function, "DurableConfig": self.server.durable}))

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.headers.get("x-amz-invocation-type") == "DryRun":
            return self.respond(204, "")
        task = json.loads(body)
        self.server.inputs.append(task)
        self.server.traces[task["id"]] = self.headers.get("x-amzn-trace-id")
        self.server.all_open.wait()
        self.respond(200, json.dumps(str(task["id"]).ljust(task["bytes"])))

    def do_CONNECT(self) -> None:
        """As a proxy, it relays only to loopback."""
        self.server.tunnels += 1
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as target:
            self.respond(200, "")
            threading.Thread(target=relay, args=[target, self.connection], daemon=True).start()
            relay(self.connection, target)

    def respond(self, status: int, body: str) -> None:
        self.send_response_only(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


def relay(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65_536):
            sink.sendall(data)


@contextmanager
def serving(server: Lambda, tls_folder: Path | None = None) -> Iterator[dict[str, str]]:
    """The settings that lead a worker there. With TLS, it prefers HTTP/2 as Lambda does, but can't speak that."""
    scheme, trust = "http", {}
    if tls_folder:
        key, certificate = tls_folder / "key.pem", tls_folder / "certificate.pem"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=lambda -addext subjectAltName=IP:127.0.0.1"
        run(f"{request} -addext basicConstraints=CA:FALSE -keyout {key} -out {certificate}", {"PATH": "/usr/bin:/bin"})
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        context.set_alpn_protocols(["h2", "http/1.1"])
        server.socket = context.wrap_socket(server.socket, server_side=True)
        scheme, trust = "https", {"SSL_CERT_FILE": str(certificate)}
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            **trust,
            "AWS_ENDPOINT_URL_LAMBDA": f"{scheme}://127.0.0.1:{server.server_port}",
            "WORKER_FUNCTION": "theirs",
        }
        server.shutdown()


def test_200_calls_are_open_at_once_with_keepalive_and_each_runs_once(stand_in: StandIn, tmp_path: Path) -> None:
    server = Lambda(200)
    stand_in.start_all([{"id": number, "bytes": 1} for number in range(200)])
    with serving(server, tmp_path) as settings:
        environment = {**stand_in.environment, **settings, "WORKER_CONCURRENCY": "200"}
        assert json.loads(run([WORKER, "invoke", "events/schedule.json"], environment))["succeeded"] == 200
    assert sorted(task["id"] for task in server.inputs) == list(range(200))
    # A connection whose last bytes are not yet acknowledged shows another timer.
    assert server.kept_alive > 100


def test_a_call_goes_through_the_proxy_that_the_environment_names(stand_in: StandIn, tmp_path: Path) -> None:
    proxy, [execution] = Lambda(1), stand_in.start_all([{"id": 7, "bytes": 1}])
    with serving(Lambda(1), tmp_path) as settings, serving(proxy):
        environment = {**stand_in.environment, **settings, "HTTPS_PROXY": f"http://127.0.0.1:{proxy.server_port}"}
        run([WORKER, "invoke", "events/schedule.json"], environment)
    assert (stand_in.result(execution), proxy.tunnels > 0) == ("7", True)


def test_64_replies_of_5_mb_all_succeed_within_a_function_of_128_mb(stand_in: StandIn, tmp_path: Path) -> None:
    executions = stand_in.start_all([{"id": number, "bytes": 5_000_000} for number in range(64)])
    small = {"AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "128", "WORKER_PAYLOAD_BUCKET": "s3://shop"}
    with (
        serving(Lambda(64)) as settings,
        process([WORKER, "run"], tmp_path / "log", {**stand_in.environment, **settings, **small}) as worker,
    ):
        wait_until(lambda: not any(map(stand_in.is_running, executions)), 200)
        peak_kib = int(Path(f"/proc/{worker.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    assert len({stand_in.result(execution)["@middy-store"] for execution in executions}) == 64
    assert peak_kib < 128 * 1024


def test_a_function_gets_its_tasks_trace_and_never_the_workers(stand_in: StandIn) -> None:
    server, trace = Lambda(1), "Root=1-5759e988-bd862e3fe1be46a994272793;Parent=53995c3f42cd8ad8;Sampled=1"
    stand_in.start_all([{"id": 1, "bytes": 1, "trace": trace}, {"id": 2, "bytes": 1}])
    own = {"AWS_LAMBDA_FUNCTION_NAME": "worker", "_X_AMZN_TRACE_ID": trace.replace("Sampled=1", "Sampled=0")}
    with serving(server) as settings:
        environment = {**stand_in.environment, **settings, **own, "WORKER_TRACE_KEY": "/trace"}
        run([WORKER, "invoke", "events/schedule.json"], environment)
    assert server.traces == {1: trace, 2: None}


def test_a_durable_functions_whole_execution_must_fit_the_workers_time(stand_in: StandIn) -> None:
    server, [execution] = Lambda(1), stand_in.start_all([{"id": 1, "bytes": 1}])
    server.durable = {"ExecutionTimeout": 800}
    with serving(server) as settings:
        environment = {**stand_in.environment, **settings}
        done = subprocess.run([WORKER, "invoke", "-"], env=environment, input="{}", capture_output=True, text=True)
    assert "800 s (the timeout of theirs)" in done.stderr
    assert (server.inputs, stand_in.is_running(execution)) == ([], True)
