"""The benchmark's processes: the service, a TLS front for it, a Lambda runtime API, and the workers."""

import asyncio
import json
import os
import signal
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
OURS, BARE, NODE = "sfn-activity-worker", "bare SDK loop", "step-function-worker"
COMMANDS: dict[str, list[str | Path]] = {
    OURS: [RELEASE / "sfn-activity-worker"],
    BARE: [RELEASE / "examples/bare-loop"],
    NODE: ["node", ROOT / "benches/node_worker.js"],
}
TOOLS = Path(os.environ["TOOLS_CACHE"])
PYTHON = TOOLS / "python-handler/bin/python"
Settings = dict[str, str]


def stat(process: Path) -> list[str]:
    """The fields after its name, or none if it has ended."""
    with suppress(OSError):
        return (process / "stat").read_text().rpartition(")")[2].split()
    return []


def threads_seconds(process: Path) -> float:
    return sum(int(thread.read_text().split()[0]) for thread in process.glob("task/*/schedstat")) / 1e9


@dataclass
class Process:
    child: subprocess.Popen[bytes]
    began: float

    def cpu_seconds(self) -> float:
        """Of the process and all that it has started, living or not."""
        total = 0.0
        for process in self.family():
            total += threads_seconds(process)
            total += sum(map(int, stat(process)[13:15])) / os.sysconf("SC_CLK_TCK")
        return total

    def own_cpu_seconds(self) -> float:
        return threads_seconds(Path(f"/proc/{self.child.pid}"))

    def family(self) -> list[Path]:
        parents = {path: Path("/proc", fields[1]) for path in Path("/proc").glob("[0-9]*") if (fields := stat(path))}
        family = [Path(f"/proc/{self.child.pid}")]
        for member in family:
            family.extend(path for path, parent in parents.items() if parent == member)
        return family

    def peak_mib(self) -> float:
        # Unlike ru_maxrss, this doesn't count the Python process that it was forked from.
        return int(Path(f"/proc/{self.child.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@contextmanager
def process(command: list[str | Path], settings: Settings, output: Any, errors: Any = None) -> Iterator[Process]:
    environment = {"PATH": os.environ["PATH"], "AWS_SDK_JS_SUPPRESS_MAINTENANCE_MODE_MESSAGE": "1", **settings}
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=output, stderr=errors, cwd=ROOT / "benches") as child:
        running = Process(child, began)
        try:
            yield running
        finally:
            for member in running.family():
                with suppress(ProcessLookupError):
                    os.kill(int(member.name), signal.SIGKILL)


@contextmanager
def service(task: Any, count: int, latency_ms: int = 0, more_options: Sequence[str] = ()) -> Iterator[Settings]:
    """The stand-in with `count` tasks queued, which go round if `task` is a list.

    Its settings hold dummy credentials and a loopback endpoint.
    """
    samples = task if isinstance(task, list) else [task]
    with tempfile.NamedTemporaryFile("w") as tasks:
        print(*map(json.dumps, samples), sep="\n", file=tasks, flush=True)
        repeats = str(count // len(samples))
        options = ["--port", "0", "--tasks", tasks.name, "--repeat", repeats, "--latency-ms", str(latency_ms)]
        with process(
            [*COMMANDS[OURS], "local", *options, *more_options], {}, subprocess.PIPE, subprocess.STDOUT
        ) as local:
            assert local.child.stdout
            settings: Settings = {}
            while "STATE_MACHINE_ARN" not in settings:
                line = local.child.stdout.readline().decode().strip()
                assert "=" in line, f"the stand-in did not start: {line}"
                name, value = line.split("=")
                settings[name] = value
            # A part that wants a table says so.
            del settings["WORKER_TABLE"]
            yield settings


def executions(settings: Settings, status: str, most: int) -> int:
    connection = HTTPConnection(settings["AWS_ENDPOINT_URL"].removeprefix("http://"))
    request = {"stateMachineArn": settings["STATE_MACHINE_ARN"], "statusFilter": status, "maxResults": most}
    connection.request("POST", "/", json.dumps(request), {"x-amz-target": "AWSStepFunctions.ListExecutions"})
    return len(json.load(connection.getresponse())["executions"])


def has_execution(settings: Settings, status: str) -> bool:
    return executions(settings, status, 1) > 0


def put_object(settings: Settings, path: str, body: str) -> None:
    s3 = HTTPConnection(settings["AWS_ENDPOINT_URL"].removeprefix("http://"))
    s3.request("PUT", path, body)
    assert s3.getresponse().status == 200


class RuntimeApi(ThreadingHTTPServer):
    """Hands out `invocations` events, each with the longest timeout, and keeps the replies."""

    def __init__(self, invocations: int) -> None:
        super().__init__(("127.0.0.1", 0), RuntimeApiCall)
        self.events = threading.Semaphore(invocations)
        self.replies: list[Any] = []
        self.asked = threading.Event()

    def handle_error(self, *_: Any) -> None:
        """A worker is killed with its connection open."""


class RuntimeApiCall(BaseHTTPRequestHandler):
    server: RuntimeApi
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.server.asked.set()
        self.server.events.acquire()
        self.respond()

    def do_POST(self) -> None:
        self.server.replies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.respond()

    def respond(self) -> None:
        self.send_response_only(200)
        self.send_header("lambda-runtime-aws-request-id", "8476a536-e9f4-11e8-9739-2dfe598c3fcd")
        self.send_header("lambda-runtime-deadline-ms", str(int(time.time() + 900) * 1000))
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")


@contextmanager
def worker(
    command: Sequence[str | Path], settings: Settings, invocations: int = 1
) -> Iterator[tuple[Process, RuntimeApi]]:
    """Ours runs as it does in Lambda, with JSON logs and metrics. The others ignore the runtime API."""
    with RuntimeApi(invocations) as api, tempfile.TemporaryFile() as log:
        threading.Thread(target=api.serve_forever, args=[0.05], daemon=True).start()
        function = {
            "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{api.server_port}",
            "AWS_LAMBDA_FUNCTION_NAME": "bench",
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "128",
            "AWS_LAMBDA_FUNCTION_VERSION": "1",
            "AWS_LAMBDA_LOG_FORMAT": "JSON",
        }
        with process(list(command), {**function, **settings}, log) as running:
            yield running, api
        api.shutdown()


@contextmanager
def behind_tls(settings: Settings) -> Iterator[Settings]:
    """The same service over HTTPS, trusted beside the system's certificates so that those are loaded too."""
    with tempfile.TemporaryDirectory() as folder:
        key, certificate, bundle = (Path(folder, name) for name in ["key", "certificate", "bundle"])
        extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench", *extensions]
        subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        bundle.write_text(certificate.read_text() + Path(ssl.get_default_verify_paths().cafile).read_text())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        port = int(settings["AWS_ENDPOINT_URL"].rsplit(":", 1)[1])

        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            with suppress(OSError):
                while data := await source.read(65536):
                    sink.write(data)
            sink.close()

        async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
            from_service, to_service = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(from_client, to_service), copy(from_service, to_client))

        server = asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
        front = asyncio.run_coroutine_threadsafe(server, relays).result()
        endpoint = f"https://127.0.0.1:{front.sockets[0].getsockname()[1]}"
        trust = {"SSL_CERT_FILE": str(bundle), "NODE_EXTRA_CA_CERTS": str(certificate)}
        yield {**settings, **trust, "AWS_ENDPOINT_URL": endpoint}
        relays.call_soon_threadsafe(front.close)


relays = asyncio.new_event_loop()
threading.Thread(target=relays.run_forever, daemon=True).start()
