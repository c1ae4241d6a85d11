"""The least that a runtime client can cost: its own CPU, when a server that does nothing else feeds it."""

import json
import selectors
import socket
import subprocess
import time
from contextlib import ExitStack
from http.client import parse_headers
from pathlib import Path
from typing import Any

from processes import process

ACCEPTED = b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n"


def client_microseconds(command: list[str | Path], task: Any, count: int) -> float:
    body = json.dumps(task)
    headers = {
        "content-type": "application/json",
        "content-length": len(body),
        "lambda-runtime-aws-request-id": "8476a536-e9f4-11e8-9739-2dfe598c3fcd",
        "lambda-runtime-deadline-ms": int(time.time() + 900) * 1000,
        "lambda-runtime-invoked-function-arn": "arn:aws:lambda:us-east-1:000000000000:function:bench",
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    invocation = f"HTTP/1.1 200 OK\r\n{head}\r\n{body}".encode()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        names = ["FUNCTION_NAME", "FUNCTION_VERSION", "FUNCTION_MEMORY_SIZE", "LOG_GROUP_NAME", "LOG_STREAM_NAME"]
        settings = {f"AWS_LAMBDA_{name}": "128" for name in names} | {
            "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{listener.getsockname()[1]}",
            "LAMBDA_TASK_ROOT": str(Path(__file__).parent),
            "_HANDLER": str(command[-1]),
        }
        with process(command, settings, subprocess.DEVNULL) as client:
            feed(listener, invocation, count)
            return client.cpu_seconds() / count * 1e6


def feed(listener: socket.socket, invocation: bytes, count: int) -> None:
    """A client may post its answers on another connection than it asks on."""
    with selectors.DefaultSelector() as ready, ExitStack() as connections:
        ready.register(listener, selectors.EVENT_READ)
        while count:
            events = ready.select(30)
            assert events, "the client fell silent"
            for key, _ in events:
                if key.data is None:
                    connection = connections.enter_context(listener.accept()[0])
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    ready.register(connection, selectors.EVENT_READ, (connection, connection.makefile("rb")))
                    continue
                connection, reader = key.data
                is_post = reader.readline().startswith(b"POST")
                reader.read(int(parse_headers(reader).get("content-length", 0)))
                connection.sendall(ACCEPTED if is_post else invocation)
                count -= is_post
