"""A Lambda handler that knows nothing of the worker, with boto3 and Powertools."""

import os
import time
from pathlib import Path
from typing import Any

import boto3
from aws_lambda_powertools import Logger, Metrics

logger, metrics = Logger(service="orders"), Metrics(namespace="Shop")
client = boto3.client("stepfunctions")


class OutOfStock(Exception):
    pass


class RetryAfter(Exception):
    pass


@metrics.log_metrics
@logger.inject_lambda_context
def handler(event: dict[str, Any], context: Any) -> Any:
    match event["do"]:
        case "throw":
            raise OutOfStock("none left")
        case "wait":
            raise RetryAfter(300)
        case "crash":
            os._exit(3)
        case "hang":
            Path(event["file"]).write_text(str(os.getpid()))
            time.sleep(600)
        case "defer":
            Path(event["file"]).write_text(context.client_context.custom["taskToken"])
            return {"sfn-activity-worker:deferred": True}
    logger.warning("priced", order=7)
    metrics.add_metric("Priced", "Count", 1)
    return {
        "text": event["text"],
        "has_time": context.get_remaining_time_in_millis() > 0,
        "region": client.meta.region_name,
    }
