"""The handler for both activities. It returns the model's `usage`, from which the worker counts tokens."""

import json
import os
from contextlib import closing
from http.client import HTTPConnection
from typing import Any


class RetryAfter(Exception):
    pass


class ModelError(Exception):
    pass


def handler(event: Any, context: Any) -> Any:
    with closing(HTTPConnection(os.environ.get("MODEL", "127.0.0.1:8091"), timeout=20)) as model:
        model.request("POST", "/summaries", json.dumps(event))
        reply = model.getresponse()
        body = reply.read().decode()
    if reply.status == 429:
        raise RetryAfter(reply.getheader("Retry-After", "1"))
    if reply.status != 200:
        raise ModelError(f"HTTP {reply.status}: {body}")
    return json.loads(body)
