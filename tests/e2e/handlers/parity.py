"""Shows everything that a handler can see, and fails in each way that one can."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

calls = 0


class OutOfStock(Exception):
    pass


def handler(event: Any, context: Any) -> Any:
    global calls
    calls += 1
    match event["do"]:
        case "echo":
            return event["value"]
        case "throw":
            raise OutOfStock("none left of 語")
        case "bug":
            return event["missing"]
        case "unencodable":
            return {1, 2}
        case "hang":
            time.sleep(600)
        case "crash":
            os._exit(3)
        case "environment":
            return dict(os.environ)
        case "context":
            names = [name for name in dir(context) if not name.startswith("_")]
            fields = {name: getattr(context, name) for name in names if not callable(getattr(context, name))}
            fields["identity"] = [context.identity.cognito_identity_id, context.identity.cognito_identity_pool_id]
            return {**fields, "seconds_left": round(context.get_remaining_time_in_millis() / 1000)}
    file = Path(tempfile.gettempdir(), "kept")
    was_there = file.exists()
    file.touch()
    return {"calls": calls, "file": was_there}
