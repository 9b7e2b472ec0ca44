"""A worker that tells its id, and the longest that its monotonic clock has run on without it."""

import json
import os
import threading
import time

longest_gap = 0.0
last_tick = time.monotonic()


def tick():
    global longest_gap, last_tick
    now = time.monotonic()
    longest_gap, last_tick = max(longest_gap, now - last_tick), now


def keep_ticking():
    while True:
        time.sleep(1)
        tick()


threading.Thread(target=keep_ticking, daemon=True).start()


def app(_, start_response):
    tick()
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps({"pid": os.getpid(), "gap": longest_gap}).encode()]
