"""Accepted requests, each in a thread that waits for the engine. A client that hangs up gives its place back."""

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

_SIZES = (500, 4000)  # The most characters in a short request, and in a medium one.

_of_thread = threading.local()


class Workers:
    """Short, medium and long requests each have a queue of `most_requests`, so that none waits behind longer ones.

    Only `long_at_once` long ones run at a time, which is enough to fill the engine. More would compete with short ones
    for the GIL. Only the event loop calls it.
    """

    def __init__(self, most_requests: int, long_at_once: int) -> None:
        threads = (most_requests, 4 * long_at_once, long_at_once)
        self._pools = [concurrent.futures.ThreadPoolExecutor(count, "request") for count in threads]
        self._accepted, self._most = [0] * len(threads), most_requests

    @property
    def busy(self) -> int:
        return sum(self._accepted)

    async def run(
        self, request: Request, characters: int, work: Callable[[threading.Event], Result]
    ) -> tuple[Result, list[str]]:
        """The result of `work(cancel)`, and its warnings."""
        queue, cancel = bisect.bisect_left(_SIZES, characters), threading.Event()
        if self._accepted[queue] >= self._most:
            message = f"{self._most} requests of this size are in progress; try again"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._accepted[queue] += 1
        hang_up: asyncio.Future = asyncio.ensure_future(
            request.receive()
        )  # The body is read, so nothing else can come.
        result = asyncio.get_running_loop().run_in_executor(self._pools[queue], _with_warnings, work, cancel)
        try:
            await asyncio.wait([hang_up, result], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise ClientDisconnect
            return result.result()
        finally:
            self._accepted[queue] -= 1
            cancel.set()
            hang_up.cancel()
            result.cancel()


def _with_warnings(work: Callable[[threading.Event], Result], cancel: threading.Event) -> tuple[Result, list[str]]:
    _of_thread.warnings = said = {}  # type: ignore[var-annotated]
    return work(cancel), list(said)


@contextlib.contextmanager
def warnings_to_clients() -> Iterator[None]:
    """Warnings quote the text, so a request's go into its answer and never into the log."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        usual = warnings.showwarning

        def show(message: Any, category: type[Warning], *rest: Any) -> None:
            if category is UserWarning and hasattr(_of_thread, "warnings"):
                _of_thread.warnings[str(message)] = None
            else:
                usual(message, category, *rest)

        warnings.showwarning = show  # type: ignore[assignment]
        yield
