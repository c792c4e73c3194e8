"""A run's metrics: averaged over steps, and passed to `metrics.jsonl`, TensorBoard and the user's callbacks."""

import collections
import contextlib
import dataclasses
import json
import math
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from transformer_jax.checkpoints.run_folder import METRICS
from transformer_jax.files import reason_of, write_atomically
from transformer_jax.progress import log

Callback = Callable[[dict[str, Any]], Any]


@dataclasses.dataclass
class _Totals:
    """Sums since the metrics were last logged. `finite_tokens` leaves out the steps that were skipped."""

    started: float = dataclasses.field(default_factory=time.perf_counter)
    steps: int = 0
    tokens: int = 0
    finite_tokens: int = 0
    flops: float = 0.0
    metrics: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    gradient_norm: float = math.nan
    loss_scale: float | None = None


class Meter:
    """Averages the steps' metrics, and measures throughput. `peak_flops` is that of all devices together."""

    def __init__(self, peak_flops: float | None) -> None:
        self._peak_flops, self._totals = peak_flops, _Totals()

    def add(self, metrics: Mapping[str, Any], flops: float) -> None:
        means, totals = dict(metrics), self._totals
        tokens, skipped, norm = int(means.pop("tokens")), bool(means.pop("skipped")), float(means.pop("gradient_norm"))
        totals.loss_scale = float(means.pop("loss_scale")) if "loss_scale" in means else None
        totals.steps += 1
        totals.tokens += tokens
        totals.flops += flops
        for name, mean in means.items():
            totals.metrics[name] += 0 if skipped else float(mean) * tokens
        if not skipped:
            totals.finite_tokens += tokens
            totals.gradient_norm = norm

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Compiling, validation and saving do not count as training time."""
        start = time.perf_counter()
        yield
        self._totals.started += time.perf_counter() - start

    @property
    def has_steps(self) -> bool:
        return self._totals.steps > 0

    def take_means(self, unit: str) -> tuple[dict[str, Any], float]:
        """The metrics since the last call, and the seconds per step."""
        totals, self._totals = self._totals, _Totals()
        seconds = self._totals.started - totals.started
        means = {name: total / (totals.finite_tokens or math.nan) for name, total in totals.metrics.items()}
        means |= {"gradient_norm": totals.gradient_norm, f"{unit}_per_second": totals.tokens / seconds}
        if totals.loss_scale:
            means["loss_scale"] = totals.loss_scale
        if totals.flops:
            means["tflops"] = totals.flops / seconds / 1e12
            if self._peak_flops:
                means["mfu"] = totals.flops / seconds / self._peak_flops
        return means, seconds / totals.steps


class MetricsFiles:
    """Writes `metrics.jsonl` and TensorBoard events. Old lines after `step` are dropped, as those steps are redone.

    While the disk is full, metrics wait in memory. tensorboardX's writer is not used: it would hang.
    """

    def __init__(self, folder: Path, step: int) -> None:
        path = folder / METRICS
        write_atomically(path, b"".join(_lines_up_to(step, path)) if path.exists() else b"")
        events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        write_atomically(events, b"")
        self._metrics, self._events, self._is_behind = _Appender(path), _Appender(events), False
        self._events.pending += _event(file_version="brain.Event:2")
        # TensorBoard drops what it has from this step on.
        self._events.pending += _event(step=step + 1, session_log={"status": "START"})

    def __call__(self, metrics: dict[str, Any]) -> None:
        scalars = [
            {"tag": name, "simple_value": value}
            for name, value in metrics.items()
            if name not in ("step", "time") and isinstance(value, int | float)
        ]
        self._metrics.pending += json.dumps(metrics).encode() + b"\n"
        self._events.pending += _event(step=metrics["step"], summary={"value": scalars})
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
            if failure is None:  # Do not hide an earlier error, such as a failed checkpoint.
                raise OSError(f"the run is saved, but its latest metrics are lost: {error}") from error


class _Appender:
    """A write that fails half way is repeated from its start, so the file never has a broken entry in the middle."""

    def __init__(self, path: Path) -> None:
        self.pending, self._path, self._size = b"", path, path.stat().st_size

    def flush(self) -> None:
        try:
            with self._path.open("ab") as file:
                self._size = file.truncate(min(self._size, file.tell()))
                file.write(self.pending)
        except OSError as error:  # The error of a write does not name the file.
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
        intact = line.rpartition(b"\0")[2]  # A power cut leaves NULs, and intact lines may follow them.
        try:
            is_kept = json.loads(intact)["step"] <= step
            damaged += intact != line
        except (ValueError, KeyError, TypeError):
            is_kept, damaged = False, damaged + bool(line.strip())
        if is_kept:
            yield intact + b"\n"
    if damaged:
        log.warning("%s has %d damaged line(s); what cannot be read is dropped", path, damaged)


@dataclasses.dataclass
class MetricsLogger:
    """Passes metrics to the run's files and then to the user's callbacks, which may ask to stop.

    A callback's exception stops the run too. It is kept, to be raised once the run is saved.
    """

    callbacks: Sequence[Callback]
    files: MetricsFiles | None = None  # Only the first host has them, and only it logs.
    asked_to_stop: bool = False
    failure: Exception | None = None

    def __call__(self, step: int, values: Mapping[str, Any]) -> None:
        if self.files is None:
            return
        # JSON has no NaN.
        values = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
        metrics = {"step": step, "time": time.time(), **values}
        self.files(metrics)
        for callback in self.callbacks if self.failure is None else ():
            try:
                answer = callback(dict(metrics))
            except Exception as error:
                self.failure, answer = self.failure or error, True
            # Only `True` stops the run: a callback such as `file.write` returns a truthy count.
            self.asked_to_stop |= isinstance(answer, bool | np.bool_) and bool(answer)
