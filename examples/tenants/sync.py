"""A Lambda handler that calls a vendor with its customer's API key. It knows nothing of the worker."""

import json
import os
from typing import Any
from urllib.request import Request, urlopen


def handler(event: dict[str, Any], _context: object) -> Any:
    # A real one would look the key up in a store of secrets.
    headers = {"Authorization": f"Bearer key-of-{event['customer_id']}"}
    request = Request(f"http://{os.environ['VENDOR']}/sync", json.dumps(event).encode(), headers)
    with urlopen(request, timeout=20) as reply:
        return json.load(reply)
