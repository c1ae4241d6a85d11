"""Your handler: a Lambda handler like any other."""

from typing import Any


class RetryAfter(Exception):
    """A 429 from a common client needs nothing. To pass on a vendor's wait, raise RetryAfter(30)."""


class InvalidOrder(Exception):
    """The input is at fault. machine.asl.json gives this error no retry, so it never pauses the queue."""


def handler(event: dict[str, Any], _context: object) -> dict[str, int]:
    if event["items"] < 1:
        # A state's Catch matches the exception's name.
        raise InvalidOrder("order at least one item")
    return {"cents": event["items"] * 250}
