"""Calls the handler on this computer, in place of AWS's runtime client, which works only on Linux."""

import importlib
import json
import logging
import os
import sys
import time
import traceback
from email.message import Message
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

PATH = "/2018-06-01/runtime/invocation"


def context_of(headers: Message) -> SimpleNamespace:
    deadline = int(headers["Lambda-Runtime-Deadline-Ms"])
    from_client = headers["Lambda-Runtime-Client-Context"]
    return SimpleNamespace(
        aws_request_id=headers["Lambda-Runtime-Aws-Request-Id"],
        invoked_function_arn=headers["Lambda-Runtime-Invoked-Function-Arn"],
        function_name=os.environ["AWS_LAMBDA_FUNCTION_NAME"],
        function_version=os.environ["AWS_LAMBDA_FUNCTION_VERSION"],
        memory_limit_in_mb=os.environ["AWS_LAMBDA_FUNCTION_MEMORY_SIZE"],
        log_group_name=os.environ["AWS_LAMBDA_LOG_GROUP_NAME"],
        log_stream_name=os.environ["AWS_LAMBDA_LOG_STREAM_NAME"],
        client_context=SimpleNamespace(**json.loads(from_client)) if from_client else None,
        get_remaining_time_in_millis=lambda: deadline - int(time.time() * 1000),
    )


os.chdir(Path(__file__).parent / "handler")
sys.path.insert(0, os.getcwd())
logging.basicConfig(format="[%(levelname)s] %(message)s")
handler = importlib.import_module("app").handler

worker = HTTPConnection(os.environ["AWS_LAMBDA_RUNTIME_API"])
while True:
    worker.request("GET", f"{PATH}/next")
    task = worker.getresponse()
    event, context = json.load(task), context_of(task.headers)
    try:
        # Lambda accepts a Decimal, which is what boto3 gives for a number from DynamoDB.
        outcome, body = "response", json.dumps(handler(event, context), default=float)
    except Exception as error:
        frames = traceback.format_tb(error.__traceback__)[1:]
        failure = {"errorType": type(error).__name__, "errorMessage": str(error), "stackTrace": frames}
        outcome, body = "error", json.dumps(failure)
    worker.request("POST", f"{PATH}/{context.aws_request_id}/{outcome}", body.encode())
    worker.getresponse().read()
