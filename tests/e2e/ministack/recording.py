"""Runs ministack, appends each call of a Rust client to the file that CALLS names, and serves Terraform's once."""

import asyncio
import json
import os
import time
from collections import defaultdict
from typing import Any

import gaps
import ministack.app

serve = ministack.app.app
# For each call of Terraform's, by the id that all its attempts share.
turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
good_replies: dict[str, list[dict[str, Any]]] = {}


async def serve_once(call_id: str, scope: dict[str, Any], receive: Any, send: Any) -> None:
    """Terraform's SDK loses one reply in some thousands and calls again. A second creation would be a conflict."""
    reply: list[dict[str, Any]] = []

    async def keep(message: dict[str, Any]) -> None:
        reply.append(message)

    async with turns[call_id]:
        if call_id in good_replies:
            await read_request(receive)
            reply = good_replies[call_id]
        else:
            await serve(scope, receive, keep)
            if reply[0]["status"] < 300:
                good_replies[call_id] = reply
    for message in reply:
        await send(message)


async def read_request(receive: Any) -> list[dict[str, Any]]:
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    return messages


async def record_and_serve(scope: dict[str, Any], receive: Any, send: Any) -> None:
    if scope.get("path", "").startswith("http://"):
        # A client that uses this server as its proxy sends the whole URL.
        scope = {
            **scope,
            "path": "/" + scope["path"].split("/", 3)[3],
            "raw_path": b"/" + scope["raw_path"].split(b"/", 3)[3],
        }
    headers = {name.decode().lower(): value.decode() for name, value in scope.get("headers", [])}
    if "aws-sdk-go" in headers.get("user-agent", "") and "amz-sdk-invocation-id" in headers:
        await serve_once(headers["amz-sdk-invocation-id"], scope, receive, send)
        return
    if not any(client in headers.get("user-agent", "") for client in ["aws-sdk-rust", "sfn-activity-worker"]):
        await serve(scope, receive, send)
        return
    messages = await read_request(receive)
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
