"""Handlers with habits that are harmless in Lambda, where each call has a sandbox to itself."""

import json
import logging
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

kept: list[bytes] = []

# The import of one start hangs or fails, as when it connects to a database or fetches a secret.
if "STARTS" in os.environ:
    with open(os.environ["STARTS"], "a+") as starts:
        starts.write("x")
        starts.seek(0)
        number = str(len(starts.read()))
    if number == os.environ.get("HANGING_START"):
        time.sleep(86_400)
    if number == os.environ.get("FAILING_START"):
        raise RuntimeError("ThrottlingException: Rate exceeded")


def naps(event: Any, context: Any) -> int:
    time.sleep(0.2)
    return os.getpid()


def scratch_file(event: dict[str, Any], context: Any) -> dict[str, Any]:
    path = Path(event.get("folder", tempfile.gettempdir()), "invoice.txt")
    path.write_text(event["customer"])
    time.sleep(0.1)
    return {"sent": path.read_text(), "pid": os.getpid(), "folder": str(path.parent)}


def leaks(event: Any, context: Any) -> int:
    kept.append(b"x" * (8 << 20))
    time.sleep(0.05)
    return len(kept) * 8


def leaves_children(event: str, context: Any) -> int:
    """Gives the number of ended processes that it or the worker has not collected."""
    if event == "orphan":
        subprocess.run("true &", shell=True, check=True)
    elif os.fork() == 0:
        os._exit(0)
    time.sleep(0.02)
    states = subprocess.check_output(["ps", "-o", "stat=", "--ppid", f"{os.getpid()},{os.getppid()}"], text=True)
    return states.count("Z")


def logs(event: Any, context: Any) -> str | None:
    logging.getLogger().error("the ledger refused order 7")
    print(json.dumps({"level": "WARN", "task": "mine", "activity": "ours", "big": 2**70, "text": "a\nb"}))
    return os.environ.get("_X_AMZN_TRACE_ID")


def long_answers(events: list[Any], context: Any) -> list[Any]:
    return [{"output": "x" * 7_000_000} for _ in events]
