"""The chunks that a `translate` has finished, kept beside its output, so that a killed one can go on."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from transformer_jax.progress import log


class Journal:
    """A line of JSON for each chunk, with a hash of all that decides its output. A chunk counts only if that fits."""

    def __init__(self, file: BinaryIO, settings: Any) -> None:
        self._file, self._settings, self._is_replaying = file, _hash(settings), True

    def lines(self, first_line: int, chunk: Any, translate: Callable[[], list[str]]) -> list[str]:
        if self._is_replaying:
            start, record = self._file.tell(), _record(self._file.readline())
            if record.get("hash") == _hash([self._settings, first_line, chunk, record.get("lines")]):
                return record["lines"]
            if first_line > 1:
                log.info("Going on from line %d, where an earlier run stopped", first_line)
            elif record:
                log.info("Starting anew: the run that stopped had another input, model or options")
            self._is_replaying = False
            self._file.truncate(self._file.seek(start))
        lines = translate()
        record = {"hash": _hash([self._settings, first_line, chunk, lines]), "lines": lines}
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        return lines


@contextlib.contextmanager
def journal_of(output: Path, settings: Any) -> Iterator[Journal | None]:
    """None if another run has it, or the file system has no locks. It is removed once all has gone well."""
    path = output.with_name(f".{output.name}.journal")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():  # Its target would be truncated.
        path.unlink()
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb+") as file:  # noqa: PTH123
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            log.warning("cannot lock %s (%s), so this run could not go on after a stop", path, error.strerror)
            journal = None
        else:
            journal = Journal(file, settings)
        yield journal
        if journal:
            path.unlink(missing_ok=True)


def _record(line: bytes) -> dict:
    """Empty if a kill or a power cut has torn it."""
    with contextlib.suppress(ValueError):
        if line.endswith(b"\n") and isinstance(record := json.loads(line), dict):
            return record
    return {}


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
