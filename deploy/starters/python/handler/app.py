"""Your handler: a Lambda handler like any other."""

from typing import Any


class RetryAfter(Exception):
    """Raise RetryAfter(30) when a vendor says to wait. The whole queue then pauses, and slows down."""


class InvalidOrder(Exception):
    """The input is at fault. The breaker ignores this error and no rule retries it, unlike any other."""


def handler(event: dict[str, Any], _context: object) -> dict[str, int]:
    if event["items"] < 1:
        # A state's Catch matches the exception's name.
        raise InvalidOrder("order at least one item")
    return {"cents": event["items"] * 250}
