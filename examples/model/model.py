#!/usr/bin/env python3
"""A mock of a model's API on 127.0.0.1. It answers 429 above its token limit, and a GET returns its counters."""

import json
import math
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKENS_PER_SECOND = 1_000
MOST_SAVED_UP = 3_000


class Meter:
    """A token bucket. A call is taken while any token is left, since its cost is known only afterwards."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.tokens: float = MOST_SAVED_UP
        self.as_of = time.monotonic()
        self.seen = {"calls": 0, "refused": 0, "tokens": 0, "open": 0, "most_at_once": 0}

    def admit(self) -> float:
        """Zero if the call is taken, or else the seconds to wait."""
        with self.lock:
            now = time.monotonic()
            self.tokens = min(self.tokens + (now - self.as_of) * TOKENS_PER_SECOND, MOST_SAVED_UP)
            self.as_of = now
            self.seen["calls"] += 1
            self.seen["refused" if self.tokens < 0 else "open"] += 1
            self.seen["most_at_once"] = max(self.seen["most_at_once"], self.seen["open"])
            return max(-self.tokens / TOKENS_PER_SECOND, 0)

    def settle(self, tokens: int) -> None:
        with self.lock:
            self.tokens -= tokens
            self.seen["tokens"] += tokens
            self.seen["open"] -= 1


meter = Meter()


class Api(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(200, meter.seen)

    def do_POST(self) -> None:
        try:
            words = int(json.loads(self.rfile.read(int(self.headers["content-length"])))["words"])
        except (KeyError, TypeError, ValueError):
            self.answer(400, 'send {"words": N}')
            return
        if wait := meter.admit():
            self.answer(429, "too many tokens", math.ceil(wait))
            return
        time.sleep(0.2)
        tokens = 20 + max(words, 0) * 4 // 3
        meter.settle(tokens)
        self.answer(200, {"text": f"a summary of {words} words", "usage": {"total_tokens": tokens}})

    def answer(self, status: int, body: object, retry_after: int = 0) -> None:
        self.send_response(status)
        if retry_after:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8091), Api).serve_forever()
