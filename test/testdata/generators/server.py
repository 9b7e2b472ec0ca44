"""Serves the next number of every kind of generator, from this process and from its workers.

It serves from a thread, while the main thread waits for any signal.
"""

import copy
import ctypes
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np


class Subclass(random.Random):
    pass


def seeded_again_from_entropy(generator):
    generator.seed()
    return generator


def put_back(generator):
    state = generator.getstate()
    generator.seed(1)
    generator.setstate(state)
    return generator


def with_state_of(source):
    generator = random.Random()
    generator.setstate(source.getstate())
    return generator


def between_normals(generator):
    generator.standard_normal()
    return generator


sequence = np.random.SeedSequence()
UNSEEDED = {
    "random": random.random,
    "Random": random.Random().random,
    "subclass": Subclass().random,
    "copy": copy.deepcopy(random.Random()).random,
    "seeded again": seeded_again_from_entropy(random.Random(1)).random,
    "state put back": put_back(random.Random()).random,
    "numpy": np.random.random,
    "RandomState": np.random.RandomState().random,
    "RandomState seeded again": seeded_again_from_entropy(np.random.RandomState(1)).random,
    "RandomState between normals": between_normals(np.random.RandomState()).standard_normal,
    "default_rng": np.random.default_rng().random,
    "Philox": np.random.Generator(np.random.Philox()).random,
    "spawned later": lambda: np.random.default_rng(sequence.spawn(1)[0]).random(),
}
SEEDED = {
    "Random": random.Random(42).random,
    "given a state": with_state_of(random.Random(42)).random,
    "RandomState": np.random.RandomState(42).random,
    "default_rng": np.random.default_rng(42).random,
}


def draw():
    return {
        "unseeded": {name: next_number() for name, next_number in UNSEEDED.items()},
        "seeded": {name: next_number() for name, next_number in SEEDED.items()},
    }


def work(pipe, seed_globals):
    if seed_globals:
        random.seed(42)
        np.random.seed(42)
        SEEDED.update(random=UNSEEDED.pop("random"), numpy=UNSEEDED.pop("numpy"))
    pipe.send("ready")
    while pipe.recv():
        pipe.send(draw())


def work_in_c(wake, pipe):
    """Keeps the GIL until a byte comes, as a long calculation would."""
    pipe.send("ready")
    ctypes.PyDLL(None).read(wake, ctypes.create_string_buffer(1), 1)
    pipe.send(draw())


def start_busy_worker():
    (ours, theirs), (wake, waker) = multiprocessing.Pipe(), os.pipe()
    multiprocessing.get_context("fork").Process(target=work_in_c, args=(wake, theirs), daemon=True).start()
    ours.recv()
    return ours, waker


def start_worker(method, seed_globals):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context(method).Process(target=work, args=(theirs, seed_globals), daemon=True).start()
    ours.recv()
    return ours


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        drawn = {}
        if self.path == "/seed":
            # As an episode would, long after the snapshot.
            SEEDED.update(
                late=random.Random(7).random, late_numpy=between_normals(np.random.RandomState(7)).standard_normal
            )
            workers["late"] = start_worker("fork", True)
        if self.path == "/draw":
            drawn["main"] = draw()
            for name, pipe in workers.items():
                pipe.send(True)
                drawn[name] = pipe.recv()
            os.write(busy_waker, b"x")
            drawn["busy"] = busy_pipe.recv()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(drawn).encode())


def stop(*_):
    print("python got its stop signal", flush=True)
    sys.exit(0)


if __name__ == "__main__":
    workers = {"forked": start_worker("fork", False), "spawned": start_worker("spawn", True)}
    signal.signal(signal.SIGTERM, stop)
    busy_pipe, busy_waker = start_busy_worker()
    threading.Thread(target=HTTPServer(("", 8000), Handler).serve_forever, daemon=True).start()
    signal.pause()
