"""The same echo for stefuna, at its cheapest: it never restarts a process or serves a health check."""

import os
from typing import Any

from stefuna import Worker


class Echo(Worker):  # type: ignore[misc]
    def run_task(self, _token: str, task: dict[str, Any]) -> dict[str, Any]:
        return {"result": "SUCCESS", "echo": task.get("value")}


config = {
    "worker": "stefuna_worker.Echo",
    "activity_arn": os.environ["WORKER_ACTIVITY_ARN"],
    "processes": 2,
    "maxtasksperchild": None,
    "healthcheck": 0,
    "loglevel": "warning",
}
