"""Decoding many sentences so that the work for each follows its own length.

Sentences take turns in a fixed number of slots, longest first, and a finished slot is refilled at
once. Sources are packed for the encoder. The cache is as long as the sentences in progress need, not
as long as their caps. Counts and lengths come from a few buckets, so a few compilations serve all inputs.
"""

import bisect
import collections
import concurrent.futures
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from transformer_jax.decoding import slot_steps
from transformer_jax.decoding.slot_steps import Memories, NewRequests, Program
from transformer_jax.decoding.state import FREE, Constraints, Hypotheses

_SHORTEST = 32
_ENCODER_ROW = 128
# All slots are used up to this length; beyond it, fewer are, so that the cache's size stays the same.
_FULL_LENGTH = 128


@dataclasses.dataclass(frozen=True)
class Request:
    """One sentence to search for. `index` is the caller's name for it; the rest is as in `Constraints`."""

    index: int
    source: Sequence[int]
    start: int
    max_length: int
    prefix: Sequence[int] = ()
    key: tuple[int, int] = (0, 0)
    terms: Sequence[Sequence[int]] = ()


Result = tuple[Request, Hypotheses]


@dataclasses.dataclass
class SlotDecoder:
    """Runs the search of `program` with one set of `variables` for each of its models.

    Attributes:
        banned: True for each id that must not be chosen.
        batch_size: The most sentences in progress at once in a lane.
        steady: Size the cache for the caps. It is slower, but the shapes then depend on the sources
            alone, so new weights never cause a new compilation.
        lanes: How many sets of slots work at the same time, each from its own thread. A CPU's cores share
            one small product badly, so two lanes get more out of them than one of twice the size.
    """

    program: Program
    variables: tuple
    banned: np.ndarray
    batch_size: int
    steady: bool = False
    lanes: int = 1

    def run(self, requests: Sequence[Request]) -> Iterator[Result]:
        """Yields each request with its hypotheses, as NumPy arrays, in the order in which they finish."""
        ordered = sorted(requests, key=self.room, reverse=True)
        for _, members in itertools.groupby(ordered, lambda request: self.steady and bucket(self.room(request))):
            group = list(members)
            if self.lanes == 1 or len(group) <= self.batch_size:
                yield from _Scheduler(self, group).work()
            else:
                yield from _side_by_side(
                    [_Scheduler(self, group[lane :: self.lanes]).work() for lane in range(self.lanes)]
                )

    def room(self, request: Request, step: int = 0) -> int:
        """How long a slot the request needs now."""
        if self.steady:
            return max(len(request.source), request.max_length)
        return max(len(request.source) * 9 // 8, len(request.prefix) + 1, step + 1)

    def shape(self, room: int, sentences: int, alone: bool, length_now: int | None = None) -> tuple[int, int]:
        """How many slots, and how long. With few, the weights set a step's cost, so one length serves more."""
        length = bucket(room)
        most = max(1, self.batch_size * _FULL_LENGTH // max(length, _FULL_LENGTH))
        if alone:
            return 1, max(length, _FULL_LENGTH)
        if sentences <= most // 4:
            return most // 4, max(length, 2 * _SHORTEST)
        # The shortest slots are a little faster, which repays their compiling only over many sentences.
        return most, length if sentences > 4 * most or length == length_now else max(length, 2 * _SHORTEST)


class _Scheduler:
    """One set of requests on its way: `waiting`, then `encoded`, then `held` in a slot."""

    def __init__(self, decoder: SlotDecoder, requests: list[Request]) -> None:
        self.decoder, self.program, self.alone = decoder, decoder.program, len(requests) == 1
        self.waiting = list(requests)
        self.encoded: collections.deque[tuple[Request, int, int]] = collections.deque()
        self.terms_shape = _terms_shape(requests)
        tokens = sum(len(request.source) for request in requests)
        full_size = max(_ENCODER_ROW, 4 * decoder.batch_size * self.program.options.width)
        self.encoder_tokens = bucket(tokens) if tokens <= _ENCODER_ROW else full_size
        self.memories = self._encode()
        count, self.length = decoder.shape(decoder.room(requests[0]), len(requests), self.alone)
        self.held: list[Request | None] = [None] * count
        self.slots = slot_steps.empty_slots(self.program, self.memories, self._constraints())

    def work(self) -> Iterator[Result]:
        decoder = self.decoder
        while True:
            self._refill()
            # Among many slots, a few may stand idle, so that the host is needed less often.
            until_busy = np.int32(max(0, sum(map(bool, self.held)) - 1 - len(self.held) // 32))
            arguments = (decoder.variables, self.slots, self._constraints(), decoder.banned, until_busy)
            self.slots = slot_steps.decode(self.program, *arguments)
            search = self.slots.search
            steps, done, finished = jax.device_get((search.step, search.done, search.finished))
            for slot, request in enumerate(self.held):
                if request and done[slot]:
                    self.held[slot] = None
                    yield request, Hypotheses(*(array[slot].copy() for array in finished))
            if not (any(self.held) or self.encoded or self.waiting):
                return
            if not decoder.steady:
                self._reshape(steps.tolist())

    def _constraints(self) -> Constraints:
        return constraints_of(self.held, self.length, self.terms_shape)

    def _refill(self) -> None:
        while None in self.held and (self.encoded or self.waiting):
            if not self.encoded:
                self.memories = self._encode()
            free = [slot for slot, request in enumerate(self.held) if request is None][: len(self.encoded)]
            table = np.zeros((4, len(self.held)), np.int32)
            for index, slot in enumerate(free):
                request, row, start = self.encoded.popleft()
                self.held[slot], table[:, index] = request, (slot, row, start, len(request.source))
            requests = NewRequests(np.int32(len(free)), *table)  # type: ignore[arg-type]
            self.slots = slot_steps.admit(self.program, self.slots, self.memories, requests, self._constraints())

    def _encode(self) -> Memories:
        """Packs the next sources into rows and encodes them. Shorter ones jump the queue to fill the gaps."""
        length = max(bucket(len(self.waiting[0].source)), min(self.encoder_tokens, _ENCODER_ROW))
        src, segments = np.zeros((2, max(1, self.encoder_tokens // length), length), np.int32)
        for row in range(len(src)):
            used = 0
            while request := self._take_waiting(length - used):
                place = slice(used, used + len(request.source))
                self.encoded.append((request, row, used))
                src[row, place], segments[row, place], used = request.source, len(self.encoded), place.stop
        return slot_steps.encode(self.program, self.decoder.variables, src, segments)

    def _take_waiting(self, most_tokens: int) -> Request | None:
        """The next request, or a later one if its source has more than `most_tokens`."""
        index = 0
        if self.waiting and len(self.waiting[0].source) > most_tokens:
            index = bisect.bisect_left(self.waiting, -most_tokens, key=lambda request: -self.decoder.room(request))
        return self.waiting.pop(index) if index < len(self.waiting) else None

    def _reshape(self, steps: list[int]) -> None:
        """Fits the slots to what is left. Sentences for which longer slots leave no place start again later."""
        room = self.decoder.room
        rooms = {slot: room(request, steps[slot]) for slot, request in enumerate(self.held) if request}
        upcoming = [*(request for request, _, _ in self.encoded), *self.waiting[:1]]
        left = len(rooms) + len(self.encoded) + len(self.waiting)
        needed = max([*rooms.values(), *map(room, upcoming)])
        # Slots get shorter only with room to spare, or the next long output would make them grow again.
        wanted = max(needed, min(needed * 9 // 8, self.length))
        count, length = self.decoder.shape(wanted, left, self.alone, self.length)
        if (count, length) == (len(self.held), self.length):
            return
        busy = sorted(rooms, key=lambda slot: -rooms[slot])
        evicted = [request for slot in busy[count:] if (request := self.held[slot])]
        self.waiting = sorted([*evicted, *self.waiting], key=room, reverse=True)
        kept = np.array((busy + [-1] * count)[:count], np.int32)
        self.held, self.length = [self.held[slot] if slot >= 0 else None for slot in kept], length
        self.slots = slot_steps.resize(self.program, self.slots, kept, length)


def _side_by_side(lanes: list[Iterator[Result]]) -> Iterator[Result]:
    """The results of all lanes as they come. A lane stops at its next result if the caller does."""
    with concurrent.futures.ThreadPoolExecutor(len(lanes)) as threads:
        running = {threads.submit(next, lane, None): lane for lane in lanes}
        while running:
            first = next(concurrent.futures.as_completed(running))
            lane, result = running.pop(first), first.result()
            if result:
                running[threads.submit(next, lane, None)] = lane
                yield result


def bucket(length: int) -> int:
    return max(_SHORTEST, 1 << (length - 1).bit_length())


def _terms_shape(requests: Sequence[Request]) -> tuple[int, int]:
    count = max(len(request.terms) for request in requests)
    longest = max((len(term) for request in requests for term in request.terms), default=1)
    return -(-count // 4) * 4, -(-longest // 8) * 8


def constraints_of(held: Sequence[Request | None], length: int, terms_shape: tuple[int, int]) -> Constraints:
    start = np.zeros(len(held), np.int32)
    max_length, keys = np.ones(len(held), np.int32), np.zeros((len(held), 2), np.uint32)
    prefix, terms = (np.full((len(held), *shape), FREE, np.int32) for shape in ((length,), terms_shape))
    for slot, request in enumerate(held):
        if request:
            start[slot], max_length[slot], keys[slot] = request.start, request.max_length, request.key
            prefix[slot, : len(request.prefix)] = request.prefix
            for number, term in enumerate(request.terms):
                terms[slot, number, : len(term)] = term
    return Constraints(start, max_length, prefix, keys, terms)  # type: ignore[arg-type]
