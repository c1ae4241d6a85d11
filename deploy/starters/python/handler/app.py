"""Your handler. It is an ordinary Lambda handler, whose event is the task's input."""

from typing import Any


class RetryAfter(Exception):
    """Raise RetryAfter(30) if an API says to wait 30 seconds. The worker knows common clients' 429 errors by itself."""


class InvalidOrder(Exception):
    """machine.asl.json lists this error as a bad input, so the task fails at once and the queue goes on."""


def handler(event: dict[str, Any], _context: object) -> dict[str, int]:
    if event["items"] < 1:
        # Retry and Catch rules match the exception's name.
        raise InvalidOrder("order at least one item")
    return {"cents": event["items"] * 250}
