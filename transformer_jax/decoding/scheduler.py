"""Continuous batching: decoding many sentences so that the work for each follows its length.

Sentences take turns in a fixed number of slots, and a finished slot is refilled at once. Sources are packed for the
encoder. The cache is as long as the sentences in progress need, not as long as their limits.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from transformer_jax.decoding import steps
from transformer_jax.decoding.search_state import Hypotheses, Request, Settings, constraints_of
from transformer_jax.decoding.slot_shapes import SHORTEST, Buckets, Shape
from transformer_jax.decoding.steps import Layout, Program
from transformer_jax.runtime.allocator import release_freed_memory

Part = Literal["sources", "slots"]  # Each part has its own compiled shapes.

_LOOK_AHEAD = 1024
_LARGE_CACHE = 32_000_000  # Bytes. Each thread's heap would keep the holes that such caches leave.


@dataclasses.dataclass(eq=False)
class Job:
    """A request on its way. `call` says whether it `is_cancelled`, and the lowest `rank` starts first."""

    request: Request
    settings: Settings
    call: Any = None
    rank: tuple[int, int] = (0, 0)


class Scheduler:
    """One set of slots. A job is `waiting`, then `encoded`, then `held` in a slot.

    `choose_shape` is given the part and the shape that fits the work best, and returns one that is no shorter.
    """

    def __init__(
        self,
        program: Program,
        variables: Callable[[], tuple],
        banned: np.ndarray,
        buckets: Buckets,
        terms_shape: tuple[int, int],
        choose_shape: Callable[[Part, Shape], Shape] = lambda _, shape: shape,
    ) -> None:
        self._choose_shape = choose_shape
        self.program, self._variables, self.banned = program, variables, banned
        self.buckets, self.terms_shape, self.started = buckets, terms_shape, 0
        self.waiting: list[Job] = []
        self.encoded: collections.deque[tuple[Job, int]] = collections.deque()
        self._free_memory()

    @functools.cached_property
    def variables(self) -> tuple:
        """Fetched at the first step, for copying them to the device can fail as a step can."""
        return self._variables()

    def _free_memory(self) -> None:
        self.held: list[Job | None] = []
        self.steps: list[int] = []
        self.shape: Shape | None = None
        self.slots: Any = None
        self.sources: Any = None

    def __len__(self) -> int:
        return len(self.waiting) + len(self.encoded) + len(self.held) - self.held.count(None)

    def add(self, jobs: list[Job]) -> None:
        """Calls take turns, a job at a time. In each round, the call with the fewest jobs goes first."""
        for turn, job in enumerate(jobs, self.started):
            job.rank = turn, len(jobs)
        self.waiting = sorted([*self.waiting, *jobs], key=lambda job: job.rank)

    def drop_cancelled(self) -> None:
        self.waiting = [job for job in self.waiting if not job.call.is_cancelled]
        self.encoded = collections.deque(entry for entry in self.encoded if not entry[0].call.is_cancelled)
        self.held = [None if job is None or job.call.is_cancelled else job for job in self.held]
        if not len(self):
            self._free_memory()

    def advance(self) -> list[tuple[Job, Hypotheses]]:
        """Fills the free slots and takes a few steps. Returns the jobs that have finished."""
        if not len(self):
            return []
        self._refill()
        self._decode()
        search, results = self.slots.search, []
        self.steps, done = search.step.tolist(), search.done.tolist()
        if ended := [(slot, job) for slot, job in enumerate(self.held) if job and done[slot]]:
            finished = [np.asarray(array) for array in search.finished]
            for slot, job in ended:
                self.held[slot] = None
                results.append((job, Hypotheses(*(array[slot].copy() for array in finished))))
        if not len(self):
            self._free_memory()
        return results

    def warm_up(self, longest_source: int, most_room: int) -> None:
        """Runs every compiled function once, on empty inputs."""
        by_size = {}
        for shape in self.buckets.all_for_sources(longest_source):
            self._run_encoder(*np.zeros((2, *shape), np.int32))
            by_size[max(map(len, jax.tree.leaves(self.sources)))] = self.sources
        smallest, *_ = shapes = self.buckets.all_for_slots(most_room)
        self._resize(smallest, [])
        for shape in sorted(shapes, key=math.prod, reverse=True):  # Each then fits in the memory of the one before.
            self._resize(shape, [0])
            for self.sources in by_size.values():
                self._admit([])
            self._decode()
            self._resize(smallest, [0])
            jax.block_until_ready(self.slots)
        self._free_memory()

    def compile(self, part: Part, shape: Shape) -> None:
        """Runs the compiled functions of one shape, on empty inputs."""
        if part == "sources":
            self._run_encoder(*np.zeros((2, *shape), np.int32))
        else:
            self._run_encoder(*np.zeros((2, *self.buckets.first_for_sources(1)), np.int32))
            self._resize(shape, [])
            self._resize(shape, [0])
            self._admit([])
            self._decode()
        jax.block_until_ready((self.sources, self.slots))
        self._free_memory()

    def _decode(self) -> None:
        held = np.array([job is not None for job in self.held])
        self.slots = steps.decode(self.program, self.variables, self.slots, self.banned, held)

    def _refill(self) -> None:
        if self.sources is None:
            self._encode()
        self._fit_slots()
        while None in self.held and (self.encoded or self.waiting):
            if not self.encoded:
                self._encode()
                self._fit_slots()
            free = [slot for slot, job in enumerate(self.held) if job is None][: self._group(len(self.held))]
            self._admit([(slot, *self.encoded.popleft()) for slot in free[: len(self.encoded)]])

    def _group(self, slots: int) -> int:
        """How many sentences are moved at once. About so many finish between two refills."""
        return 1 if self.program.memory_length else 1 + 2 * self.program.max_empty_slots(slots)

    def _admit(self, new: list[tuple[int, Job, int]]) -> None:
        assert self.shape
        (count, length), size = self.shape, self._group(self.shape[0])
        places = np.zeros((3, size), np.int32)
        places[0] = count
        for row, (slot, job, start) in enumerate(new):
            self.held[slot], self.steps[slot], places[:, row] = job, 0, (slot, start, len(job.request.source))
        constraints = constraints_of([(job.request, job.settings) for _, job, _ in new], size, length, self.terms_shape)
        self.slots = steps.admit(self.program, self.slots, self.sources, places, constraints)

    def _encode(self) -> None:
        """Packs the next sources into rows and encodes them. Shorter ones jump the queue to fill the gaps."""
        if self.program.memory_length:
            self.started, memory = self.waiting[0].rank[0], self.waiting[0].request.source
            self.sources = steps.project(self.program, self.variables, memory)
            self.encoded.append((self.waiting.pop(0), 0))
            return
        sizes = [len(job.request.source) for job in self.waiting[: self.buckets.source_tokens // 4]]
        tokens = sum(sizes) if self.buckets.has_encoder else len(sizes) * max(sizes[0], SHORTEST)
        rows, length = self._choose_shape("sources", self.buckets.for_sources(sizes[0], tokens))
        ids, segments = np.zeros((2, rows, length), np.int32)
        self.started = max(self.started, self.waiting[0].rank[0])
        for row in range(rows):
            used = 0
            while used < length and (job := self._take_waiting(length - used)):
                place = slice(used, used + len(job.request.source))
                self.encoded.append((job, row * length + used))
                ids[row, place], segments[row, place] = job.request.source, len(self.encoded)
                used = place.stop if self.buckets.has_encoder else length
        self._run_encoder(ids, segments)

    def _run_encoder(self, ids: np.ndarray, segments: np.ndarray) -> None:
        tokens = max(ids.size, self.buckets.source_tokens)
        self.sources = steps.encode(self.program, self.variables, ids, segments, tokens)

    def _take_waiting(self, most_tokens: int) -> Job | None:
        for index, job in enumerate(itertools.islice(self.waiting, _LOOK_AHEAD)):
            if len(job.request.source) <= most_tokens:
                return self.waiting.pop(index)
        return None

    def _fit_slots(self) -> None:
        """Fits the slots to what is left. Sentences for which longer slots leave no place start again later."""
        room = self.buckets.room
        if (
            self.shape
            and self.buckets.static_shapes
            and all(room(job.request) <= self.shape[1] for job, _ in self.encoded)
        ):
            return
        rooms = {slot: room(job.request, self.steps[slot]) for slot, job in enumerate(self.held) if job}
        upcoming = [*(job for job, _ in self.encoded), *self.waiting[:1]]
        needed = max([*rooms.values(), *(room(job.request) for job in upcoming)])
        # Slots get shorter only with room to spare, or the next long output would make them grow again.
        wanted = max(needed, min(needed * 9 // 8, self.shape[1] if self.shape else 0))
        shape = self._choose_shape("slots", self.buckets.for_slots(wanted, len(self), self.shape))
        if shape != self.shape:
            busy = sorted(rooms, key=lambda slot: -rooms[slot])
            self.waiting[:0] = filter(None, (self.held[slot] for slot in busy[shape[0] :]))
            self._resize(shape, busy[: shape[0]], max(rooms.values(), default=0))

    def _resize(self, shape: Shape, kept: list[int], used: int = 1) -> None:
        layout, spare = Layout.of(self.sources, self.terms_shape), shape[0] - len(kept)
        used, rows = min(used, self.shape[1] if self.shape else 0), self._group(self.buckets.slots)
        new = steps.empty_slots(self.program, layout, shape, jax.tree.leaves(self.variables)[0])
        freed = sum(array.nbytes for array in jax.tree.leaves(self.slots))
        self.slots = steps.move(self.program, layout, self.slots, new, kept, used, (rows, self.buckets.tile_length))
        if freed > _LARGE_CACHE and not self.buckets.static_shapes and jax.default_backend() == "cpu":
            jax.block_until_ready(self.slots)
            release_freed_memory()
        self.held = [self.held[slot] for slot in kept] + [None] * spare
        self.steps, self.shape = [self.steps[slot] for slot in kept] + [0] * spare, shape
