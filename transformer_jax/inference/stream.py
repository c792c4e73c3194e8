"""Cutting a stream of lines into chunks without making a slow writer wait for a full one."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_END = object()


def chunks_as_they_come(items: Iterable[Item], size: int, patience: float | None = 0.05) -> Iterator[list[Item]]:
    """Lists of at most `size` items. One is handed on early when nothing has come for `patience` seconds."""
    waiting: queue.Queue = queue.Queue(size)

    def read() -> None:
        try:
            for item in items:
                waiting.put(item)
            waiting.put(_END)
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=read, daemon=True).start()
    chunk: list[Item] = []
    while True:
        try:
            item = waiting.get(timeout=patience if chunk else None)
        except queue.Empty:
            item = None
        if isinstance(item, Exception):
            raise item
        if item is not None and item is not _END:
            chunk.append(item)
        if chunk and (item is None or item is _END or len(chunk) == size):
            yield chunk
            chunk = []
        if item is _END:
            return
