"""Accepted requests, each in a thread that waits for the engine. A client that hangs up gives its place back."""

import asyncio
import concurrent.futures
import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

Result = TypeVar("Result")

_of_thread = threading.local()


class Workers:
    """Only the event loop calls it."""

    def __init__(self, count: int) -> None:
        self.busy, self._count = 0, count
        self._threads = concurrent.futures.ThreadPoolExecutor(count, "request")

    async def run(self, request: Request, work: Callable[[threading.Event], Result]) -> tuple[Result, list[str]]:
        """The result of `work(cancel)`, and its warnings."""
        if self.busy >= self._count:
            raise HTTPException(429, f"{self._count} requests are in progress; try again", {"Retry-After": "1"})
        self.busy, cancel = self.busy + 1, threading.Event()
        hang_up = asyncio.ensure_future(request.receive())  # The body is read, so nothing else can come.
        hang_up.add_done_callback(lambda _: cancel.set())
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, _with_warnings, work, cancel)
        finally:
            self.busy -= 1
            hang_up.cancel()


def _with_warnings(work: Callable[[threading.Event], Result], cancel: threading.Event) -> tuple[Result, list[str]]:
    _of_thread.warnings = said = {}  # type: ignore[var-annotated]
    try:
        return work(cancel), list(said)
    except concurrent.futures.CancelledError:
        raise ClientDisconnect from None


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
