#!/usr/bin/env python3
"""A mock API on 127.0.0.1 that accepts 5 calls a second from each API key, and none from a revoked key."""

import json
import sys
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

PER_SECOND = 5
REVOKED = "Bearer key-of-gone"

calls: Counter[tuple[str, int]] = Counter()


class Vendor(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        key, now = self.headers["Authorization"], time.time()
        calls[key, int(now)] += 1
        status = 401 if key == REVOKED else 429 if calls[key, int(now)] > PER_SECOND else 200
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"synced_at": now}).encode())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Vendor).serve_forever()
