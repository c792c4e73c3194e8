"""Decoding many sentences so that the work for each follows its own length.

Sentences take turns in a fixed number of slots, longest first, and a finished slot is refilled at
once. Sources are packed for the encoder. The cache is as long as the sentences in progress need, not
as long as their caps. Counts and lengths come from short ladders, so a few compilations serve all inputs.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from transformer_jax.decoding import slot_steps
from transformer_jax.decoding.slot_steps import Arrivals, Memories, Program, Slots
from transformer_jax.decoding.state import FREE, Goals, Hypotheses

_SHORTEST = 32
_ENCODER_ROW = 128
# All slots are used up to this length; beyond it, fewer are, so that the cache's size stays the same.
_FULL_LENGTH = 128


@dataclasses.dataclass(frozen=True)
class Request:
    """One sentence to search for. `index` is the caller's name for it; the rest is as in `Goals`."""

    index: int
    source: Sequence[int]
    max_length: int
    prefix: Sequence[int] = ()
    key: tuple[int, int] = (0, 0)
    terms: Sequence[Sequence[int]] = ()


@dataclasses.dataclass
class SlotDecoder:
    """Runs the search of `program` with one set of `variables` for each of its models.

    Attributes:
        banned: True for each id that must not be chosen.
        batch_size: The most sentences in progress at once.
        steady: Size the cache for the caps. It is slower, but the shapes then depend on the sources
            alone, so new weights never cause a new compilation.
    """

    program: Program
    variables: tuple
    banned: np.ndarray
    batch_size: int
    steady: bool = False

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Hypotheses]]:
        """Yields each request with its hypotheses, as NumPy arrays, in the order in which they finish."""
        ordered = sorted(requests, key=lambda request: -self._room(request, 0))
        tier: Callable[[Request], int] = lambda request: self.steady and ladder(self._room(request, 0))  # noqa: E731
        for _, group in itertools.groupby(ordered, tier):
            yield from self._run(collections.deque(group))

    def _run(self, waiting: collections.deque[Request]) -> Iterator[tuple[Request, Hypotheses]]:
        terms_shape = _terms_shape(waiting)
        encoder_tokens = self._encoder_tokens(waiting)
        encoded: collections.deque[tuple[Request, int, int]] = collections.deque()
        memories = self._encode(waiting, encoded, encoder_tokens)
        shape = self._shape(self._room(encoded[0][0], 0), len(encoded) + len(waiting))
        held: list[Request | None] = [None] * shape[0]
        slots = slot_steps.empty_slots(self.program, memories, _goals(held, shape[1], terms_shape))
        while True:
            while None in held and (encoded or waiting):
                if not encoded:
                    memories = self._encode(waiting, encoded, encoder_tokens)
                arrivals = _seat(encoded, held)
                goals = _goals(held, shape[1], terms_shape)
                slots = slot_steps.admit(self.program, slots, memories, arrivals, goals)

            busy = len(held) - held.count(None)
            until_busy = np.int32(max(0, busy - 1 - len(held) // 32))
            goals = _goals(held, shape[1], terms_shape)
            slots = slot_steps.decode(self.program, self.variables, slots, goals, self.banned, until_busy)
            steps, done, finished = jax.device_get((slots.search.step, slots.search.done, slots.search.finished))
            for slot, request in enumerate(held):
                if request and done[slot]:
                    held[slot] = None
                    yield request, Hypotheses(*(array[slot].copy() for array in finished))

            rooms = {slot: self._room(request, int(steps[slot])) for slot, request in enumerate(held) if request}
            upcoming = [self._room(request, 0) for request in (*(e[0] for e in encoded), *itertools.islice(waiting, 1))]
            if not rooms and not upcoming:
                return
            wanted = self._shape(max([*rooms.values(), *upcoming]), len(rooms) + len(encoded) + len(waiting))
            if wanted != shape and not self.steady and (wanted[0] >= shape[0] or wanted[1] > shape[1] or wanted[0] > 1):
                shape = wanted
                slots, held = self._resize(slots, held, rooms, shape, waiting, memories, terms_shape)

    def _resize(
        self,
        slots: Slots,
        held: list[Request | None],
        rooms: dict[int, int],
        shape: tuple[int, int],
        waiting: collections.deque[Request],
        memories: Memories,
        terms_shape: tuple[int, int],
    ) -> tuple[Slots, list[Request | None]]:
        """Sentences for which no slot is left start again later."""
        count, length = shape
        busy = sorted(rooms, key=lambda slot: -rooms[slot])
        waiting.extendleft(sorted((r for slot in busy[count:] if (r := held[slot])), key=lambda r: self._room(r, 0)))
        kept = np.array((busy + [-1] * count)[:count], np.int32)
        held = [held[slot] if slot >= 0 else None for slot in kept]
        return slot_steps.resize(self.program, slots, memories, kept, _goals(held, length, terms_shape)), held

    def _room(self, request: Request, step: int) -> int:
        """How long a slot the request needs now."""
        if self.steady:
            return max(len(request.source), request.max_length)
        return max(len(request.source) * 9 // 8, len(request.prefix) + 1, step + 1)

    def _shape(self, room: int, sentences: int) -> tuple[int, int]:
        """How many slots, of what length."""
        length = ladder(room)
        count = most = max(1, self.batch_size * _FULL_LENGTH // max(length, _FULL_LENGTH))
        if sentences == 1:
            count = 1
        elif sentences <= most // 4:
            count = most // 4
        # With few slots the weights, not the cache, set a step's cost, so one length can serve more inputs.
        return count, max(length, _FULL_LENGTH if count == 1 else _SHORTEST if count == most else 2 * _SHORTEST)

    def _encoder_tokens(self, requests: Sequence[Request]) -> int:
        total = sum(len(request.source) for request in requests)
        return (
            ladder(total)
            if total <= _ENCODER_ROW
            else max(_ENCODER_ROW, 4 * self.batch_size * self.program.options.width)
        )

    def _encode(self, waiting: collections.deque[Request], encoded: collections.deque, tokens: int) -> Memories:
        """Packs the next sources into rows and encodes them; they move from `waiting` to `encoded`."""
        length = max(ladder(len(waiting[0].source)), min(tokens, _ENCODER_ROW))
        src, segments = np.zeros((2, max(1, tokens // length), length), np.int32)
        used = np.zeros(len(src), int)
        while waiting and used.min() + len(waiting[0].source) <= length:
            request, row = waiting.popleft(), int(used.argmin())
            place = slice(used[row], used[row] + len(request.source))
            encoded.append((request, row, place.start))
            src[row, place], segments[row, place], used[row] = request.source, len(encoded), place.stop
        return slot_steps.encode(self.program, self.variables, src, segments)


def ladder(length: int) -> int:
    return max(_SHORTEST, 1 << (length - 1).bit_length())


def _seat(encoded: collections.deque[tuple[Request, int, int]], held: list[Request | None]) -> Arrivals:
    """Moves encoded requests into the free slots."""
    table, count = np.zeros((4, len(held)), np.int32), 0
    for slot in range(len(held)):
        if encoded and held[slot] is None:
            request, row, start = encoded.popleft()
            held[slot], table[:, count] = request, (slot, row, start, len(request.source))
            count += 1
    return Arrivals(np.int32(count), *table)  # type: ignore[arg-type]


def _terms_shape(requests: Sequence[Request]) -> tuple[int, int]:
    count = max(len(request.terms) for request in requests)
    longest = max((len(term) for request in requests for term in request.terms), default=1)
    return -(-count // 4) * 4, -(-longest // 8) * 8


def _goals(held: Sequence[Request | None], length: int, terms_shape: tuple[int, int]) -> Goals:
    max_length, keys = np.ones(len(held), np.int32), np.zeros((len(held), 2), np.uint32)
    prefix, terms = (np.full((len(held), *shape), FREE, np.int32) for shape in ((length,), terms_shape))
    for slot, request in enumerate(held):
        if request:
            max_length[slot], keys[slot] = request.max_length, request.key
            prefix[slot, : len(request.prefix)] = request.prefix
            for number, term in enumerate(request.terms):
                terms[slot, number, : len(term)] = term
    return Goals(max_length, prefix, keys, terms)  # type: ignore[arg-type]
