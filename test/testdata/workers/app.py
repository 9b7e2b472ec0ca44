"""A server with no Dockerfile. Its second worker is slow to start, and each holds a pty and a process pool."""

import contextlib
import multiprocessing
import os
import pty
import time
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

ready = Path("/tmp/ready")


@contextlib.asynccontextmanager
async def lifespan(_):
    try:
        ready.mkdir()
    except FileExistsError:
        until = time.monotonic() + 5
        while time.monotonic() < until:
            pass
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (ready / str(os.getpid())).touch()
        yield {"pool": pool, "pty": pty.openpty()}


async def work(request):
    ours, theirs = request.state.pty
    os.write(theirs, b"a terminal\n")
    return JSONResponse(
        {
            "ready": [int(path.name) for path in ready.iterdir()],
            "squares": request.state.pool.starmap(pow, [(1, 2), (2, 2), (3, 2)]),
            "terminal": os.read(ours, 100).decode(),
        }
    )


app = Starlette(routes=[Route("/work", work), Route("/health", lambda _: JSONResponse({}))], lifespan=lifespan)
