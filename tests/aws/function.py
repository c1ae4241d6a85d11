"""The throwaway stack's function."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


def seconds_of_work() -> float:
    began = time.monotonic()
    sum(range(5_000_000))
    return time.monotonic() - began


IN_INIT = seconds_of_work()


def log(level: str, message: str) -> None:
    print(json.dumps({"level": level, "timestamp": datetime.now(UTC).isoformat(), "message": message}))


def handler(event: dict[str, Any], _context: object) -> Any:
    match event.get("do"):
        case "work":
            return {"init": IN_INIT, "invocation": seconds_of_work()}
        case "sleep":
            time.sleep(20)
        case "answer much":
            return "x" * 7_000_000
        case "read memory":
            return "Pss:" in Path("/proc/self/smaps_rollup").read_text()
        case "log":
            print(json.dumps({"message": "bare line"}))
            log("WARN", "marked line")
        case None if "detail" not in event:
            return {"got": event}
        case None:
            log("WARN", f"scheduled with a {type(event.get('detail')).__name__}")
    return time.time()
