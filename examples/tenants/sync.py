"""An ordinary Lambda handler that calls an API with the customer's own key. It has no code for the worker."""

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
