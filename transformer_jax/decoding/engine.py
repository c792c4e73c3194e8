"""The engine behind `Translator`, `Transcriber`, `generate` and the server. Any thread may submit requests."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.scheduler import Job, Part, Scheduler
from transformer_jax.decoding.search_state import Hypotheses, Request, Settings, terms_shape
from transformer_jax.decoding.slot_shapes import FULL_LENGTH, Buckets, CompiledShapes, FixedMemoryBuckets, Shape, bucket
from transformer_jax.decoding.steps import Program
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.errors import InputError
from transformer_jax.progress import log
from transformer_jax.runtime import hosts, memory, sharding

Result = tuple[Request, Hypotheses]

_CPU_WORKERS = 2
_SMALL_CALL_TOKENS = 512
_SECONDS_REDUCED = 600  # Then the full batch is tried again, because the shortage may have passed.
_POLL_SECONDS = 0.05  # How often to check whether the caller has cancelled.

_MESH_LOCK = threading.Lock()  # The devices of a mesh must get their programs in one order.

# How many hypotheses a step should have so that its matmuls run near the device's peak throughput.
_ACCELERATOR_ROWS = 2048
_CPU_ROWS, _MOST_CPU_SENTENCES = 128, 64
# A wide model's matmuls reach that throughput sooner. Twice the rows cost a tenth less each, but idle more at the end.
_CPU_ROWS_IF_WIDE, _MOST_CPU_SENTENCES_IF_WIDE = 64, 32
# With long encoded sources, reading their keys and values sets the cost of a step, and more slots save little.
_CPU_MEMORIES, _ACCELERATOR_MEMORIES = 8, 64
_SHARE_OF_FREE_MEMORY = 0.9  # The allocator leaves gaps.


class _Plan(NamedTuple):
    program: Program
    buckets: Buckets
    workers: int
    compiles_in_background: bool


class Engine:
    """Searches with the models of `weights`, on all of its devices.

    Calls that overlap in time share decoding steps if they have the same program and batch size. Small calls get
    separate slots from large calls, whose sentences would fill all slots and slow every step. If the memory runs out,
    the remaining sentences are searched in smaller batches. If float16 overflows, they are searched in float32.

    Args:
        static_shapes: Choose shapes by the sources alone, so that new weights compile nothing. See `Buckets`.
        memory_length: If set, each request's source is an output of the encoder that has this length.
    """

    def __init__(
        self, weights: DecodingWeights, eos_id: int, *, static_shapes: bool = False, memory_length: int | None = None
    ) -> None:
        self.weights, self._eos_id = weights, eos_id
        self._static_shapes, self._memory_length = static_shapes, memory_length
        self._is_warm = self._compiles_in_background = False
        # By program and requested batch size: the slots on each device that fit the memory; and after the memory has
        # run out, a smaller number with the time until which it holds.
        self._slots: dict[tuple, int] = {}
        self._reduced_slots: dict[tuple, tuple[int, float]] = {}
        self._compiled: dict[tuple, CompiledShapes] = {}
        self._busy_workers = weakref.WeakValueDictionary[tuple, _Workers]()
        self._lock = threading.Lock()

    def run(
        self,
        requests: Sequence[Request],
        options: DecodingOptions,
        banned: np.ndarray,
        batch_size: int | None = None,
        cancel: threading.Event | None = None,
        prompt_length: int = 0,
    ) -> Generator[Result, None, None]:
        """Yields each request with its hypotheses, as NumPy arrays, in the order in which they finish.

        Args:
            banned: True for each id that must not be chosen. Calls share steps only if they pass the same array.
            batch_size: The most sentences in progress at once on each device.
            cancel: Setting it abandons the remaining requests and raises `CancelledError`. Closing the iterator
                abandons them too.
            prompt_length: As in `Settings`.
        """
        left = {id(request): request for request in requests}
        settings = Settings.of(options)._replace(prompt_length=prompt_length)
        while left:
            with (
                self._attempt(options, batch_size) as plan,
                contextlib.closing(self._search(plan, [*left.values()], settings, banned, cancel)) as results,
            ):
                for request, hypotheses in results:
                    if not (plan.program.is_float16 and np.isnan(hypotheses.scores).any()):
                        yield left.pop(id(request)), hypotheses
                if left:  # Only now, so that all hosts of a mesh have run the same programs.
                    self.weights.fall_back_to_float32()

    def capacity(self, options: DecodingOptions, batch_size: int | None = None) -> int:
        """How many requests can be in progress at once, on all devices."""
        with self._attempt(options, batch_size) as plan:
            return plan.buckets.slots * plan.workers

    def warm_up(
        self, largest: Request, options: DecodingOptions, batch_size: int | None = None, *, background: bool = False
    ) -> None:
        """Compiles for all requests without terms whose source and maximum length are at most those of `largest`.

        Later calls choose among finer shapes, because compiling those no longer delays a call.

        Args:
            background: Compile just one shape that is large enough for all those requests. From then on, better shapes
                are compiled in another thread as calls ask for them, and a call waits only if no shape is long enough.
                A mesh ignores this, because its programs must run in one order.
        """
        self._is_warm, self._compiles_in_background = True, background and not self.weights.mesh
        while True:
            with self._attempt(options, batch_size) as plan:
                if plan.compiles_in_background:
                    self._require_shapes(plan, [largest])
                else:
                    sizes = len(largest.source), _most_room(plan, largest)
                    self._on_each_device(plan, terms_shape([]), Scheduler.warm_up, *sizes)
                return

    @contextlib.contextmanager
    def _attempt(self, options: DecodingOptions, batch_size: int | None) -> Iterator[_Plan]:
        """If the memory runs out inside, it ends quietly, and the next attempt has half the batch size."""
        program = dataclasses.replace(self.weights.program(options, self._eos_id), memory_length=self._memory_length)
        background = self._compiles_in_background
        key, (slots, workers) = (program, batch_size), _slots_and_workers(program, self.weights, batch_size)
        if key not in self._slots:
            free = least_free_bytes(self.weights)
            if free and background:  # A server's small and large calls each have a cache.
                free /= 2
            self._slots.setdefault(key, fitting_slots(program, slots, free))
        reduced, until = self._reduced_slots.get(key, (0, 0.0))
        slots = reduced if time.monotonic() < until else self._slots[key]
        devices = sharding.num_batch_shards(program.mesh) if program.mesh else 1
        is_fine = self._is_warm and not self._static_shapes
        shapes = (program.has_encoder, self._static_shapes, is_fine, program.steps_per_check)
        buckets = Buckets(slots * devices, program.options.width, *shapes)
        if program.memory_length:
            buckets = FixedMemoryBuckets(**vars(buckets), max_len=program.max_len)
        try:
            yield _Plan(program, buckets, workers, background)
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            if slots == 1 or (program.mesh and program.mesh.is_multi_process):  # One host cannot try again alone.
                self._reduced_slots.pop(key, None)  # Shorter sentences may still fit a full batch.
                fix = "lower --batch-size (validation.batch_size in a run)"
                if slots == 1:
                    fix = "that is the smallest --batch-size, so lower the beam size or the lengths, or set --mesh"
                raise InputError(f"the device ran out of memory with a batch size of {slots}; {fix}") from error
            log.info("The device ran out of memory; trying a batch size of %d", slots // 2)
            self._reduced_slots[key] = slots // 2, time.monotonic() + _SECONDS_REDUCED

    def _search(
        self,
        plan: _Plan,
        requests: list[Request],
        settings: Settings,
        banned: np.ndarray,
        cancel: threading.Event | None,
    ) -> Generator[Result, None, None]:
        room, call = plan.buckets.room, _Call()
        ordered = sorted(requests, key=room, reverse=True)
        groups = itertools.groupby(ordered, lambda request: self._static_shapes and bucket(room(request)))
        for group in (list(members) for _, members in groups):
            call.check(cancel)
            if plan.compiles_in_background:
                self._require_shapes(plan, group)
            workers = self._shared_workers(plan, terms_shape(group), banned, _is_small(plan, group))
            try:
                workers.add([Job(request, settings, call) for request in group])
                for _ in group:
                    yield call.next_result(cancel)
            except BaseException:
                call.is_cancelled = True
                raise

    def _scheduler(self, plan: _Plan, terms: tuple[int, int], banned: np.ndarray, worker: int) -> Scheduler:
        variables = functools.partial(self.weights.variables, worker % len(self.weights.devices))

        def choose_shape(part: Part, shape: Shape) -> Shape:
            if not plan.compiles_in_background:
                return shape
            compiled, compile = self._compiler(plan, terms, part)
            return compiled.nearest(shape, compile)

        return Scheduler(plan.program, variables, banned, plan.buckets, terms, choose_shape)

    def _require_shapes(self, plan: _Plan, requests: list[Request]) -> None:
        """Returns once there are compiled shapes that take the requests up to their maximum lengths."""
        needed: dict[Part, Shape] = {
            "sources": plan.buckets.first_for_sources(max(len(request.source) for request in requests)),
            "slots": plan.buckets.first_for_slots(max(_most_room(plan, request) for request in requests)),
        }
        for part, shape in needed.items():
            compiled, compile = self._compiler(plan, terms_shape(requests), part)
            compiled.require(shape, compile)

    def _compiler(
        self, plan: _Plan, terms: tuple[int, int], part: Part
    ) -> tuple[CompiledShapes, Callable[[Shape], None]]:
        compiled = self._compiled.setdefault((plan, terms, part), CompiledShapes())
        return compiled, functools.partial(self._on_each_device, plan, terms, Scheduler.compile, part)

    def _on_each_device(self, plan: _Plan, terms: tuple[int, int], method: Callable, *arguments: object) -> None:
        """The first device goes ahead, so that the others reuse its traces, and on GPUs its cached compilations."""
        banned = np.zeros(plan.program.models[0].config.tgt_vocab_size, bool)  # Only its shape matters here.

        def run(worker: int) -> None:
            with _mesh_lock(plan.program):
                method(self._scheduler(plan, terms, banned, worker), *arguments)

        run(0)
        with concurrent.futures.ThreadPoolExecutor(thread_name_prefix="compiling") as threads:
            list(threads.map(run, range(1, len(self.weights.devices))))

    def _shared_workers(self, plan: _Plan, terms: tuple[int, int], banned: np.ndarray, is_small: bool) -> "_Workers":
        key, new_scheduler = (
            (plan, terms, id(banned), is_small),
            functools.partial(self._scheduler, plan, terms, banned),
        )
        with self._lock:
            return self._busy_workers.setdefault(key, _Workers(new_scheduler, plan.workers, plan.buckets.slots))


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
                result = self.results.get(timeout=_POLL_SECONDS if cancel else None)
                break
        if isinstance(result, BaseException):
            raise result
        return result


class _Workers:
    """Sets of slots that work at the same time, each in a thread that lasts as long as it has work.

    Each device has a worker. A lone CPU has two, because its cores share one small matmul badly. A worker
    gets its jobs as they come in, so a call that is alone always has the same shapes, and the same rounding.
    """

    def __init__(self, new_scheduler: Callable[[int], Scheduler], count: int, slots: int) -> None:
        self._new_scheduler, self._slots = new_scheduler, slots
        self._lock = threading.Lock()
        self._inboxes: list[list[list[Job]] | None] = [None] * count  # None while a worker has no thread.
        self._loads = [0] * count

    def add(self, jobs: list[Job]) -> None:
        with self._lock:
            workers = range(len(self._loads))[: math.ceil((sum(self._loads) + len(jobs)) / max(1, self._slots // 4))]
            shares: dict[int, list[Job]] = {}
            # One long sentence makes all slots of its worker long, so the longest of many stay together.
            longest = self._slots // 2 if len(jobs) > self._slots else 0
            for index, job in enumerate(jobs):
                worker = 0 if index < longest else min(workers, key=self._loads.__getitem__)
                shares.setdefault(worker, []).append(job)
                self._loads[worker] += 1
            for worker, share in shares.items():
                if (inbox := self._inboxes[worker]) is None:
                    inbox = self._inboxes[worker] = []
                    threading.Thread(target=self._work, args=(worker,), name="decoding").start()
                inbox.append(share)

    def _work(self, worker: int) -> None:
        scheduler, calls = self._new_scheduler(worker), weakref.WeakSet[_Call]()
        results: list[tuple[_Call, Result | BaseException]] = []
        while True:
            with self._lock:
                new = self._inboxes[worker] or []
                self._loads[worker] = load = len(scheduler) + sum(map(len, new))
                self._inboxes[worker] = [] if load else None
            for call, result in results:  # Only now, so that a caller's next call finds the worker as it is.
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
                with _mesh_lock(scheduler.program):
                    results = [(job.call, (job.request, hypotheses)) for job, hypotheses in scheduler.advance()]
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They hold the cache, whose memory a retry needs.
                results, scheduler = [(call, error) for call in calls], self._new_scheduler(worker)
                calls.clear()


def _most_room(plan: _Plan, request: Request) -> int:
    return plan.buckets.room(request, request.max_length - 1)


def _is_small(plan: _Plan, requests: list[Request]) -> bool:
    tokens = sum(len(request.source) for request in requests)
    return tokens <= _SMALL_CALL_TOKENS and max(map(plan.buckets.room, requests)) <= FULL_LENGTH


def _mesh_lock(program: Program) -> contextlib.AbstractContextManager:
    return _MESH_LOCK if program.mesh else contextlib.nullcontext()


def _slots_and_workers(program: Program, weights: DecodingWeights, batch_size: int | None) -> tuple[int, int]:
    """How many sentences a worker works on at once on each of its devices, and how many workers there are."""
    slots, devices, workers = efficient_slots(program), len(weights.devices), count_workers(weights)
    if workers > devices and slots and (batch_size is None or batch_size > slots):
        return batch_size // workers if batch_size else slots, workers
    return batch_size or max(1, slots), devices


def count_workers(weights: DecodingWeights) -> int:
    is_one_cpu = jax.default_backend() == "cpu" and len(weights.devices) == 1 and not weights.mesh
    return _CPU_WORKERS if is_one_cpu else len(weights.devices)


def efficient_slots(program: Program) -> int:
    """0 if one sentence's hypotheses are already more than enough."""
    width = program.options.width
    if program.memory_length:
        return (
            _CPU_MEMORIES if jax.default_backend() == "cpu" else min(_ACCELERATOR_ROWS // width, _ACCELERATOR_MEMORIES)
        )
    if jax.default_backend() != "cpu":
        return _ACCELERATOR_ROWS // width
    if program.is_wide:
        return min(_CPU_ROWS_IF_WIDE // width, _MOST_CPU_SENTENCES_IF_WIDE)
    return min(_CPU_ROWS // width, _MOST_CPU_SENTENCES)


def fitting_slots(program: Program, slots: int, free_bytes: float | None) -> int:
    """`slots`, halved until they fit. Only halves are taken, so that a little more or less memory compiles nothing."""
    while slots > 1 and free_bytes is not None and peak_bytes(program, slots) > _SHARE_OF_FREE_MEMORY * free_bytes:
        slots //= 2
    return slots


def peak_bytes(program: Program, slots: int) -> int:
    """What a search takes on a device beside the weights, at any length. `benchmarks/decoding_memory.py` checks it."""
    beams, total = program.options.width, 0
    cached_tokens = slots * FULL_LENGTH * (beams + program.has_encoder)
    source_tokens = Buckets(slots, beams).source_tokens
    if program.memory_length:
        cached_tokens, source_tokens = slots * (program.max_len * beams + program.memory_length), program.memory_length
    for model in program.models:
        config, itemsize = model.config, jnp.dtype(model.execution.dtype).itemsize
        per_token = 2 * config.num_decoder_layers * (config.num_kv_heads or config.num_heads) * config.head_width
        # A cache that grows is copied into a new one. New sources are encoded beside the old, and then rearranged.
        total += (2 * cached_tokens + 3 * source_tokens) * per_token * itemsize
        total += 4 * slots * beams * config.tgt_vocab_size * 4  # The float32 logits, in a few forms.
    return total


def least_free_bytes(weights: DecodingWeights) -> float | None:
    """On the fullest device that decodes. None where that is not known, as on a CPU."""
    devices = weights.mesh.local_devices if weights.mesh else weights.devices
    free_bytes = [memory.free_bytes(device) for device in devices]
    if None in free_bytes:
        return None
    least = min((free or 0) - weights.bytes_to_copy(index) for index, free in enumerate(free_bytes))
    return hosts.global_min(int(least // 2**20)) * 2**20 if weights.mesh and weights.mesh.is_multi_process else least
