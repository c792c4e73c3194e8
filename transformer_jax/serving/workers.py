"""Request queues. Each request runs in a thread that waits for the decoding engine, and a disconnect cancels it."""

import asyncio
import bisect
import concurrent.futures
import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

Result = TypeVar("Result")

_SIZES = (500, 4000)  # The maximum characters of a short request, and of a medium one.

_thread_local = threading.local()


class Workers:
    """Short, medium and long requests each have a queue of `max_requests`, so none waits behind longer ones.

    Only `long_at_once` long requests run at a time, which is enough to keep the engine busy. More would compete with
    the short requests for the GIL. This class is not thread-safe: only the event loop may call it.
    """

    def __init__(self, max_requests: int, long_at_once: int) -> None:
        threads = (max_requests, 4 * long_at_once, long_at_once)
        self._pools = [concurrent.futures.ThreadPoolExecutor(count, "request") for count in threads]
        self._accepted, self._max_requests = [0] * len(threads), max_requests

    @property
    def busy(self) -> int:
        return sum(self._accepted)

    async def run(
        self, request: Request, characters: int, work: Callable[[threading.Event], Result]
    ) -> tuple[Result, list[str]]:
        """The result of `work(cancel)`, and its warnings."""
        queue, cancel = bisect.bisect_left(_SIZES, characters), threading.Event()
        if self._accepted[queue] >= self._max_requests:
            message = f"{self._max_requests} requests of this size are in progress; try again"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._accepted[queue] += 1
        # The body has been read, so the next message can only be a disconnect.
        disconnect: asyncio.Future = asyncio.ensure_future(request.receive())
        result = asyncio.get_running_loop().run_in_executor(self._pools[queue], _with_warnings, work, cancel)
        try:
            await asyncio.wait([disconnect, result], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise ClientDisconnect
            return result.result()
        finally:
            self._accepted[queue] -= 1
            cancel.set()
            disconnect.cancel()
            result.cancel()


def _with_warnings(work: Callable[[threading.Event], Result], cancel: threading.Event) -> tuple[Result, list[str]]:
    _thread_local.warnings = messages = {}  # type: ignore[var-annotated]
    return work(cancel), list(messages)


@contextlib.contextmanager
def warnings_to_clients() -> Iterator[None]:
    """Warnings quote the user's text, so they go into the request's response and never into the log."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        default_show = warnings.showwarning

        def show(message: Any, category: type[Warning], *rest: Any) -> None:
            if category is UserWarning and hasattr(_thread_local, "warnings"):
                _thread_local.warnings[str(message)] = None
            else:
                default_show(message, category, *rest)

        warnings.showwarning = show  # type: ignore[assignment]
        yield
