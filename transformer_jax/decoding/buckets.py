"""The few shapes that the engine's arrays take, so that all of them can be compiled ahead."""

import dataclasses
import itertools

from transformer_jax.data.batching.packing import round_up
from transformer_jax.decoding.request import Request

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
    """
    Attributes:
        slots: The most sentences in progress at once in a lane.
        beams: Hypotheses in a slot.
        has_encoder: If so, sources are packed. If not, they are prompts, which share the output's cache.
        steady: Size the slots for the caps. It is slower, but the shapes then depend on the sources alone, so
            new weights never cause a new compilation.
        fine: Take more shapes, which fit the work better. That is worth it once they are compiled ahead.
        steps: How many a slot must have room for, as `Program.steps_per_check`.
    """

    slots: int
    beams: int
    has_encoder: bool = True
    steady: bool = False
    fine: bool = False
    steps: int = 1

    def room(self, request: Request, step: int = 0) -> int:
        """How long a slot the request needs now."""
        next_check = max(len(request.prefix) + 1, min(step + self.steps, request.max_length))
        output = request.max_length if self.steady else next_check
        if not self.has_encoder:
            return len(request.source) + output
        return max(len(request.source) if self.steady else len(request.source) * 9 // 8, output)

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


def up_to(length: int) -> list[int]:
    return [SHORTEST << doublings for doublings in range((bucket(length) // SHORTEST).bit_length())]
