"""64 callers that work through an endless queue, and print a line for each piece of work that they give up on.

Usage: callers.py MODE FUNCTION. The mode is boto3's. Both wait a random time of up to 1, 2, 4 and at most 20 seconds
between tries. In `adaptive` mode the callers also share a rate limit, which boto3 learns from throttles.
"""

import random
import sys
import threading
import time
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

CALLERS = 64
TRIES = 10
LONGEST_WAIT = 20


def call_for_ever(client: Any, function: str) -> None:
    while True:
        for tried in range(TRIES):
            try:
                client.invoke(FunctionName=function, Payload=b"{}")["Payload"].read()
                break
            except ClientError:
                time.sleep(random.uniform(0, min(LONGEST_WAIT, 2**tried)))
        else:
            print("lost", flush=True)


def main() -> None:
    mode, function = sys.argv[1:]
    # boto3's own retries stop once a shared quota is used up, which would lose most of the work. So the loop retries.
    retries: Any = {"mode": mode, "total_max_attempts": 1}
    config = Config(retries=retries, max_pool_connections=CALLERS)
    client = boto3.client("lambda", config=config)
    for _ in range(CALLERS):
        threading.Thread(target=call_for_ever, args=[client, function]).start()


if __name__ == "__main__":
    main()
