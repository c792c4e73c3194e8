"""The few shapes that the engine's arrays take, and which of them have been compiled."""

import collections
import dataclasses
import itertools
import math
import threading
from collections.abc import Callable

from transformer_jax.data.batching.packing import round_up
from transformer_jax.decoding.search_state import Request

Shape = tuple[int, int]  # How many rows or slots, and how long each is.

SHORTEST = 32
LENGTH_MULTIPLE = 16
_USUAL_LENGTH = 64
_ENCODER_ROW = 64
_FEW_SLOTS = 8  # With fewer, reading the weights sets a step's cost.
# All slots are used up to this length; beyond it, fewer are, so that the cache's size stays the same.
FULL_LENGTH = 128


def bucket(length: int) -> int:
    return max(SHORTEST, 1 << (length - 1).bit_length())


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Chooses the shapes of the slots and of the encoder's batches.

    Attributes:
        slots: The most sentences in progress at once in a worker.
        beams: Hypotheses in a slot.
        has_encoder: If so, sources are packed. If not, they are prompts, which share the output's cache.
        static_shapes: Size the slots for the maximum lengths. It is slower, but the shapes then depend on the sources
            alone, so new weights never cause a new compilation.
        fine: Use more shapes, which fit the work better. That is worth it once they are compiled ahead.
        steps: How many steps a slot must have room for, as `Program.steps_per_check`.
    """

    slots: int
    beams: int
    has_encoder: bool = True
    static_shapes: bool = False
    fine: bool = False
    steps: int = 1

    @property
    def tile_length(self) -> int:
        """How many positions are copied at once when slots change their shape. It divides every slot's length."""
        return LENGTH_MULTIPLE

    def room(self, request: Request, step: int = 0) -> int:
        """How long a slot the request needs now."""
        next_check = max(len(request.prefix) + 1, min(step + self.steps, request.max_length))
        output = request.max_length if self.static_shapes else next_check
        if not self.has_encoder:
            return len(request.source) + output
        return max(len(request.source) if self.static_shapes else len(request.source) * 9 // 8, output)

    def for_slots(self, room: int, sentences: int, now: Shape | None = None) -> Shape:
        """With few sentences, the weights set a step's cost, so one length serves more."""
        length = bucket(room)
        most, usual = max(1, self.slots * FULL_LENGTH // max(length, FULL_LENGTH)), max(length, _USUAL_LENGTH)
        if sentences == 1 and (self.fine or now is None or now[0] == 1):
            return 1, usual
        is_fine = self.fine and length <= _USUAL_LENGTH
        counts = [most // part for part in ((2, 4, 8) if is_fine else (4,))]
        # A short input would leave most of an accelerator's slots empty. A long one's end is not worth compiling for.
        fewest = _FEW_SLOTS if self.fine or now is None else max(_FEW_SLOTS, min(now[0], most // 4))
        counts += [most // part for part in (16, 64, 256) if most // part >= fewest]
        count = min([most, *(count for count in counts if count >= sentences)])
        if is_fine and 2 * count + 1 >= most:
            return count, max(SHORTEST, round_up(room, LENGTH_MULTIPLE))
        return count, length if sentences > 4 * most or now == (count, length) else usual

    @property
    def source_tokens(self) -> int:
        """How many are encoded at once, at most, unless one source is longer."""
        return bucket(max(_ENCODER_ROW, 4 * self.slots * max(2, self.beams)))

    def for_sources(self, longest: int, tokens: int) -> Shape:
        """The rows for the next sources, when `tokens` of them wait."""
        size = self.source_tokens
        factor = 2 if self.fine else 4
        while size // factor >= tokens and size > SHORTEST:
            size = max(SHORTEST, size // factor)
        length = max(bucket(longest), min(size, _ENCODER_ROW) if self.has_encoder else 0)
        return max(1, size // length), length

    def first_for_slots(self, room: int) -> Shape:
        """The one to compile first. It suits a few sentences, and can stand in for all that are no longer."""
        return self.for_slots(max(room, _USUAL_LENGTH), max(2, self.slots // 16))

    def first_for_sources(self, longest: int) -> Shape:
        return 1, max(bucket(longest), FULL_LENGTH)

    def all_for_slots(self, most_room: int) -> list[Shape]:
        counts = (*range(1, self.slots + 1), 5 * self.slots)
        rooms = [*up_to(most_room), *range(SHORTEST, _USUAL_LENGTH, LENGTH_MULTIPLE)]
        return sorted({self.for_slots(*both) for both in itertools.product(rooms, counts)})

    def all_for_sources(self, longest: int) -> list[Shape]:
        both = itertools.product(up_to(longest), up_to(self.source_tokens))
        return sorted(set(itertools.starmap(self.for_sources, both)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixedMemoryBuckets(Buckets):
    """For sources that the caller has encoded. Their memory outweighs the outputs' cache, so two lengths suffice."""

    max_len: int

    @property
    def tile_length(self) -> int:
        """Each tile copies the whole memory, so tiles are long: 160 tokens for Whisper, which most outputs fit."""
        return round_up(math.ceil(self.max_len / 3), LENGTH_MULTIPLE)

    def room(self, request: Request, step: int = 0) -> int:
        return max(len(request.prefix) + 1, min(step + self.steps, request.max_length))

    def for_slots(self, room: int, sentences: int, now: Shape | None = None) -> Shape:
        count = min(count for count in (self.slots, self.slots // 4) if count >= min(max(1, sentences), self.slots))
        return count, self.tile_length * (1 if room <= self.tile_length else 3)


def up_to(length: int) -> list[int]:
    return [SHORTEST << doublings for doublings in range((bucket(length) // SHORTEST).bit_length())]


class CompiledShapes:
    """The shapes for which the encoder, or the decoder's slots, have been compiled on every device.

    A shape can stand in for any other that is no longer. That only costs speed.
    """

    def __init__(self) -> None:
        self._ready: tuple[Shape, ...] = ()
        self._lock, self._in_background = threading.Lock(), threading.Lock()
        self._locks: dict[Shape, threading.Lock] = collections.defaultdict(threading.Lock)

    def require(self, shape: Shape, compile: Callable[[Shape], None]) -> None:
        """Compiles `shape` in the caller's thread, unless another one can stand in for it."""
        if not self._stand_ins(shape):
            self._compile(shape, compile)

    def nearest(self, shape: Shape, compile: Callable[[Shape], None]) -> Shape:
        """`shape` if it is compiled. If not, a stand-in, while a background thread compiles one shape at a time."""
        if shape in self._ready:
            return shape
        stand_in = min(self._stand_ins(shape), key=lambda other: (-min(other[0], shape[0]), math.prod(other)))
        if self._in_background.acquire(blocking=False):
            threading.Thread(target=self._compile_in_background, args=(shape, compile), name="compiling").start()
        return stand_in

    def _stand_ins(self, shape: Shape) -> list[Shape]:
        return [other for other in self._ready if other[1] >= shape[1]]

    def _compile(self, shape: Shape, compile: Callable[[Shape], None]) -> None:
        with self._lock:
            lock = self._locks[shape]
        with lock:
            if shape not in self._ready:
                compile(shape)
                self._add(shape)

    def _compile_in_background(self, shape: Shape, compile: Callable[[Shape], None]) -> None:
        try:
            self._compile(shape, compile)
        except Exception:  # Such as a lack of memory. The search that takes the shape meets it too, and has a caller.
            self._add(shape)
        finally:
            self._in_background.release()

    def _add(self, shape: Shape) -> None:
        with self._lock:
            self._ready += (shape,)
