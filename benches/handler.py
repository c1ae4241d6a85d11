"""An echo handler with a boto3 client, as a Lambda handler or as a command."""

import json
import sys
from typing import Any

import boto3

client = boto3.client("stepfunctions")


def handler(event: dict[str, Any], _context: object) -> dict[str, Any]:
    return {"result": "SUCCESS", "echo": event.get("value")}


if __name__ == "__main__":
    print(json.dumps(handler(json.load(sys.stdin), None)))
