"""Runs blocking calls for async code."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from openenvvm.errors import OpenEnvVMError

T = TypeVar("T")


async def in_thread(call: Callable[[], T], undo: Callable[[T], object] = lambda _: None) -> T:
    """Await call. If the waiting is cancelled, undo gets the result that nobody else will.

    Each call has its own thread. In asyncio's small pool, calls that wait for a
    place could keep out the very calls that free one.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    def abandon() -> None:
        if future.exception() is None:
            with contextlib.suppress(OpenEnvVMError):
                undo(future.result())

    threading.Thread(target=work, name="openenvvm", daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        threading.Thread(target=abandon, name="openenvvm", daemon=True).start()
        raise
