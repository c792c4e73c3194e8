"""A run's records: made from the steps' metrics, and given to `metrics.jsonl`, TensorBoard and the user's callbacks."""

import collections
import contextlib
import dataclasses
import json
import math
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from transformer_jax.checkpoints.run_folder import METRICS
from transformer_jax.files import reason_of, write_whole
from transformer_jax.progress import log

Record = dict[str, Any]
Callback = Callable[[Record], Any]


@dataclasses.dataclass
class _Window:
    """Sums since the last record."""

    started: float = dataclasses.field(default_factory=time.perf_counter)
    steps: int = 0
    tokens: int = 0
    counted_tokens: int = 0
    flops: float = 0.0
    sums: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    gradient_norm: float = math.nan
    loss_scale: float | None = None


class Meter:
    """Sums the steps' metrics into records."""

    def __init__(self, peak_flops: float | None) -> None:
        self._peak_flops, self._window = peak_flops, _Window()

    def add(self, metrics: dict[str, jax.Array], flops: float | None) -> bool:
        """Waits for the step that gave `metrics`. Returns whether its update was skipped."""
        means, window = jax.device_get(metrics), self._window
        tokens, skipped, norm = int(means.pop("tokens")), bool(means.pop("skipped")), float(means.pop("gradient_norm"))
        window.loss_scale = float(means.pop("loss_scale")) if "loss_scale" in means else None
        window.steps, window.tokens, window.flops = (
            window.steps + 1,
            window.tokens + tokens,
            window.flops + (flops or 0),
        )
        for name, mean in means.items():
            window.sums[name] += 0 if skipped else float(mean) * tokens
        if not skipped:
            window.counted_tokens, window.gradient_norm = window.counted_tokens + tokens, norm
        return skipped

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Compiling, validation and saving do not count as training time."""
        start = time.perf_counter()
        yield
        self._window.started += time.perf_counter() - start

    @property
    def has_steps(self) -> bool:
        return self._window.steps > 0

    def record(self, unit: str) -> tuple[Record, float]:
        """The means since the last record, and the seconds that a step took."""
        window, self._window = self._window, _Window()
        seconds = self._window.started - window.started
        record = {name: total / (window.counted_tokens or math.nan) for name, total in window.sums.items()}
        record |= {"gradient_norm": window.gradient_norm, f"{unit}_per_second": window.tokens / seconds}
        if window.loss_scale:
            record["loss_scale"] = window.loss_scale
        if window.flops:
            record["tflops"] = window.flops / seconds / 1e12
            if self._peak_flops:
                record["flops_share"] = window.flops / seconds / self._peak_flops
        return record, seconds / window.steps


class RecordFiles:
    """A callback that appends to the records up to `step`. Later ones belong to updates that will be redone.

    While the disk is full, records wait in memory. tensorboardX's own writer would lose its thread, and then block.
    """

    def __init__(self, folder: Path, step: int) -> None:
        path = folder / METRICS
        write_whole(path, b"".join(_lines_up_to(step, path)) if path.exists() else b"")
        events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        write_whole(events, b"")
        self._metrics, self._events, self._is_behind = _Appender(path), _Appender(events), False
        self._events.pending += _event(file_version="brain.Event:2")
        # TensorBoard drops what it has from this step on.
        self._events.pending += _event(step=step + 1, session_log={"status": "START"})

    def __call__(self, record: Record) -> None:
        scalars = [
            {"tag": name, "simple_value": value}
            for name, value in record.items()
            if name not in ("step", "time") and isinstance(value, int | float)
        ]
        self._metrics.pending += json.dumps(record).encode() + b"\n"
        self._events.pending += _event(step=record["step"], summary={"value": scalars})
        try:
            self.flush()
            self._is_behind = False
        except OSError as error:
            if not self._is_behind:
                log.warning("%s; the run's metrics are kept until that is possible again", error)
            self._is_behind = True

    def flush(self) -> None:
        self._metrics.flush()
        self._events.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        try:
            self.flush()
        except OSError as error:
            if failure is None:  # A checkpoint that the same full disk has lost matters more.
                raise OSError(f"the run is saved, but its latest metrics are lost: {error}") from error


class _Appender:
    """A write that fails half way is repeated from its start, so the file never has a broken record in the middle."""

    def __init__(self, path: Path) -> None:
        self.pending, self._path, self._size = b"", path, path.stat().st_size

    def flush(self) -> None:
        try:
            with self._path.open("ab") as file:
                self._size = file.truncate(min(self._size, file.tell()))
                file.write(self.pending)
        except OSError as error:  # That of a write has no path.
            raise OSError(f"cannot write {self._path}: {reason_of(error)}") from error
        self.pending, self._size = b"", self._size + len(self.pending)


def _event(**fields: Any) -> bytes:
    """A TensorBoard event as a TFRecord: its length and its bytes, each with a checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    content = Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(
        part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(content)), content)
    )


def _lines_up_to(step: int, path: Path) -> Iterator[bytes]:
    damaged = 0
    for line in path.read_bytes().splitlines():
        whole = line.rpartition(b"\0")[2]  # A power cut leaves NULs, and whole records may follow them.
        try:
            is_kept = json.loads(whole)["step"] <= step
            damaged += whole != line
        except (ValueError, KeyError, TypeError):
            is_kept, damaged = False, damaged + bool(line.strip())
        if is_kept:
            yield whole + b"\n"
    if damaged:
        log.warning("%s has %d damaged line(s); what cannot be read is dropped", path, damaged)


@dataclasses.dataclass
class Callbacks:
    """Gives each record to the run's files and then to the user's functions, one of which may ask to stop.

    A failure of the user's also asks for that. It is kept, to be raised once the run is saved.
    """

    files: RecordFiles | None
    own: Sequence[Callback]
    asked_to_stop: bool = False
    failure: Exception | None = None

    def __call__(self, step: int, values: Record) -> None:
        if self.files is None:  # Only the first host has records.
            return
        # JSON has no NaN.
        values = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
        record = {"step": step, "time": time.time(), **values}
        self.files(record)
        for callback in self.own if self.failure is None else ():
            try:
                answer = callback(dict(record))
            except Exception as error:
                self.failure, answer = self.failure or error, True
            # Not any true value: a logger's `write` returns a count.
            self.asked_to_stop |= isinstance(answer, bool | np.bool_) and bool(answer)
