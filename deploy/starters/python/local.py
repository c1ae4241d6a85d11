"""Runs the handler on this computer, in place of AWS's runtime client, which works only on Linux."""

import importlib
import json
import os
import sys
import time
from dataclasses import dataclass
from http.client import HTTPConnection

sys.path.insert(0, "handler")
handler = importlib.import_module("app").handler

PATH = "/2018-06-01/runtime/invocation"


@dataclass
class Context:
    aws_request_id: str
    deadline_ms: int

    def get_remaining_time_in_millis(self) -> int:
        return self.deadline_ms - int(time.time() * 1000)


worker = HTTPConnection(os.environ["AWS_LAMBDA_RUNTIME_API"])
while True:
    worker.request("GET", f"{PATH}/next")
    task = worker.getresponse()
    context = Context(task.headers["Lambda-Runtime-Aws-Request-Id"], int(task.headers["Lambda-Runtime-Deadline-Ms"]))
    event = json.load(task)
    try:
        outcome, body = "response", json.dumps(handler(event, context))
    except Exception as error:
        outcome, body = "error", json.dumps({"errorType": type(error).__name__, "errorMessage": str(error)})
    worker.request("POST", f"{PATH}/{context.aws_request_id}/{outcome}", body.encode())
    worker.getresponse().read()
