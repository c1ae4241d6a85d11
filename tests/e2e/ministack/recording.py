"""Runs ministack, and appends each call that a Rust client makes to the file that CALLS names."""

import json
import os
import time
from typing import Any

import gaps
import ministack.app

serve = ministack.app.app


async def record_and_serve(scope: dict[str, Any], receive: Any, send: Any) -> None:
    if scope.get("path", "").startswith("http://"):
        # A client that uses this server as its proxy sends the whole URL.
        scope = {
            **scope,
            "path": "/" + scope["path"].split("/", 3)[3],
            "raw_path": b"/" + scope["raw_path"].split(b"/", 3)[3],
        }
    headers = {name.decode().lower(): value.decode() for name, value in scope.get("headers", [])}
    if not any(client in headers.get("user-agent", "") for client in ["aws-sdk-rust", "sfn-activity-worker"]):
        await serve(scope, receive, send)
        return
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    body = b"".join(message.get("body", b"") for message in messages).decode(errors="replace")
    call = {"at": time.monotonic(), "method": scope["method"], "path": scope["path"], "headers": headers, "body": body}
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(json.dumps(call) + "\n")

    async def replay() -> Any:
        return messages.pop(0) if messages else await receive()

    await serve(scope, replay, send)


gaps.install()
ministack.app.app = record_and_serve
ministack.app.main()
