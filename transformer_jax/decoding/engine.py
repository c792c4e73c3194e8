"""The one engine behind `Translator`, `generate` and the server. Any thread may hand it requests at any time."""

import concurrent.futures
import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Sequence

import jax
import numpy as np

from transformer_jax.decoding.buckets import Buckets, bucket
from transformer_jax.decoding.program import Program
from transformer_jax.decoding.request import Request, terms_shape
from transformer_jax.decoding.scheduler import Job, Scheduler
from transformer_jax.decoding.state import Hypotheses

Result = tuple[Request, Hypotheses]

# How many hypotheses a step should have so that its products run near the device's full rate.
_ACCELERATOR_ROWS = 2048
_CPU_ROWS, _MOST_CPU_SENTENCES = 128, 64
# A wide model's products are near that rate sooner.
_CPU_ROWS_IF_WIDE, _MOST_CPU_SENTENCES_IF_WIDE = 64, 32
_CPU_LANES = 2
_SECONDS_BETWEEN_LOOKS = 0.05  # At whether the caller has cancelled.

_LOCK = threading.Lock()
_MESH_LOCK = threading.Lock()  # The devices of a mesh must get their programs in one order.
_IN_USE: "weakref.WeakValueDictionary[tuple, _Lanes]" = weakref.WeakValueDictionary()


class Engine:
    """Runs the search of `program`, with one set of `variables` for each of its models.

    Calls that overlap in time share their steps, if they have the same program, variables and batch size.

    Args:
        banned: True for each id that must not be chosen.
        batch_size: The most sentences in progress at once.
        steady, fine: As in `Buckets`.
    """

    def __init__(
        self,
        program: Program,
        variables: tuple,
        banned: np.ndarray,
        batch_size: int | None,
        steady: bool = False,
        fine: bool = False,
    ) -> None:
        self._program, self._variables, self._banned = program, variables, banned
        slots, self._lanes = _slots_and_lanes(program, batch_size)
        self._buckets = Buckets(slots, program.options.width, program.has_encoder, steady, fine and not steady)

    def run(self, requests: Sequence[Request], cancel: threading.Event | None = None) -> Generator[Result, None, None]:
        """Yields each request with its hypotheses, as NumPy arrays, in the order in which they finish.

        Closing the iterator gives up the rest. So does setting `cancel`, which then raises `CancelledError`.
        """
        room, call = self._buckets.room, _Call()
        ordered = sorted(requests, key=room, reverse=True)
        groups = itertools.groupby(ordered, lambda request: self._buckets.steady and bucket(room(request)))
        for group in (list(members) for _, members in groups):
            call.check(cancel)
            lanes = self._shared_lanes(terms_shape(group))
            try:
                lanes.add([Job(request, call) for request in group])
                for _ in group:
                    yield call.next_result(cancel)
            except BaseException:
                call.is_cancelled = True
                raise

    def warm_up(self, largest: Request) -> None:
        """Compiles all that requests without terms need, if neither their source nor their cap passes this one's."""
        with _turn_on(self._program):
            most_room = self._buckets.room(largest, largest.max_length - 1)
            self._scheduler(terms_shape([])).warm_up(len(largest.source), most_room)

    def _scheduler(self, terms: tuple[int, int]) -> Scheduler:
        return Scheduler(self._program, self._variables, self._banned, self._buckets, terms)

    def _shared_lanes(self, terms: tuple[int, int]) -> "_Lanes":
        key = (self._program, *map(id, (*self._variables, self._banned)), self._buckets, self._lanes, terms)
        with _LOCK:
            lanes = _IN_USE.get(key) or _Lanes(lambda: self._scheduler(terms), self._lanes, self._buckets.slots)
            _IN_USE[key] = lanes
        return lanes


class _Call:
    def __init__(self) -> None:
        self.results: queue.SimpleQueue[Result | BaseException] = queue.SimpleQueue()
        self.is_cancelled = False

    def check(self, cancel: threading.Event | None) -> None:
        if cancel and cancel.is_set():
            raise concurrent.futures.CancelledError

    def next_result(self, cancel: threading.Event | None) -> Result:
        while True:
            self.check(cancel)
            with contextlib.suppress(queue.Empty):
                result = self.results.get(timeout=_SECONDS_BETWEEN_LOOKS if cancel else None)
                break
        if isinstance(result, BaseException):
            raise result
        return result


class _Lanes:
    """Sets of slots that work at the same time, each in a thread that lasts as long as it has work.

    A CPU's cores share one small product badly, so two lanes get more out of them than one of twice the size. A lane
    gets its jobs as they come in, so a call that is alone always has the same shapes, and the same rounding.
    """

    def __init__(self, new_scheduler: Callable[[], Scheduler], count: int, slots: int) -> None:
        self._new_scheduler, self._slots = new_scheduler, slots
        self._lock = threading.Lock()
        self._inboxes: list[list[list[Job]] | None] = [None] * count  # None while a lane has no thread.
        self._loads = [0] * count

    def add(self, jobs: list[Job]) -> None:
        with self._lock:
            lanes = range(1 if sum(self._loads) + len(jobs) <= self._slots // 4 else len(self._loads))
            shares: dict[int, list[Job]] = {}
            # One long sentence makes all slots of its lane long, so the longest of many stay together.
            longest = self._slots // 2 if len(jobs) > self._slots else 0
            for index, job in enumerate(jobs):
                lane = 0 if index < longest else min(lanes, key=self._loads.__getitem__)
                shares.setdefault(lane, []).append(job)
                self._loads[lane] += 1
            for lane, share in shares.items():
                if (inbox := self._inboxes[lane]) is None:
                    inbox = self._inboxes[lane] = []
                    threading.Thread(target=self._work, args=(lane,), name="decoding").start()
                inbox.append(share)

    def _work(self, lane: int) -> None:
        scheduler, calls = self._new_scheduler(), weakref.WeakSet[_Call]()
        results: list[tuple[_Call, Result | BaseException]] = []
        while True:
            with self._lock:
                new = self._inboxes[lane] or []
                self._loads[lane] = load = len(scheduler) + sum(map(len, new))
                self._inboxes[lane] = [] if load else None
            for call, result in results:  # Only now, so that a caller's next call finds the lane as it is.
                call.results.put(result)
            if not load:
                return
            calls.update(jobs[0].call for jobs in new)
            try:
                for jobs in new:
                    scheduler.add(jobs)
                if cancelled := [call for call in calls if call.is_cancelled]:
                    scheduler.drop_cancelled()
                    calls.difference_update(cancelled)
                with _turn_on(scheduler.program):
                    results = [(job.call, (job.request, found)) for job, found in scheduler.advance()]
            except BaseException as error:
                results, scheduler = [(call, error) for call in calls], self._new_scheduler()
                calls.clear()


def _turn_on(program: Program) -> contextlib.AbstractContextManager:
    return _MESH_LOCK if program.mesh else contextlib.nullcontext()


def _slots_and_lanes(program: Program, batch_size: int | None) -> tuple[int, int]:
    """How many sentences a lane works on at once, and how many lanes there are."""
    if jax.default_backend() != "cpu":
        return batch_size or max(1, _ACCELERATOR_ROWS // program.options.width), 1
    slots = min(_CPU_ROWS // program.options.width, _MOST_CPU_SENTENCES)
    if program.is_wide:
        slots = min(_CPU_ROWS_IF_WIDE // program.options.width, _MOST_CPU_SENTENCES_IF_WIDE)
    if program.mesh or not slots or (batch_size and batch_size <= slots):
        return batch_size or max(1, slots), 1
    return batch_size // _CPU_LANES if batch_size else slots, _CPU_LANES
