"""Your handler: a Lambda handler like any other."""

from typing import Any


class RetryAfter(Exception):
    """Raise RetryAfter(30) when a vendor says to wait. The whole queue then pauses for 30 seconds."""


def handler(event: dict[str, Any], _context: object) -> dict[str, int]:
    if event["items"] < 1:
        # A state's Catch matches the exception's name.
        raise ValueError("order at least one item")
    return {"cents": event["items"] * 250}
