"""The few shapes that the engine's arrays take, so that all of them can be compiled ahead."""

import dataclasses
import itertools

from transformer_jax.decoding.request import Request

Shape = tuple[int, int]  # How many rows or slots, and how long each is.

SHORTEST = 32
_ENCODER_ROW = 128
# All slots are used up to this length; beyond it, fewer are, so that the cache's size stays the same.
_FULL_LENGTH = 128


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
    """

    slots: int
    beams: int
    has_encoder: bool = True
    steady: bool = False

    def room(self, request: Request, step: int = 0) -> int:
        """How long a slot the request needs now."""
        output = request.max_length if self.steady else max(len(request.prefix), step) + 1
        if not self.has_encoder:
            return len(request.source) + output
        return max(len(request.source) if self.steady else len(request.source) * 9 // 8, output)

    def for_slots(self, room: int, sentences: int, now: Shape | None = None) -> Shape:
        """With few sentences, the weights set a step's cost, so one length serves more."""
        length = bucket(room)
        most = max(1, self.slots * _FULL_LENGTH // max(length, _FULL_LENGTH))
        if sentences == 1 and (now is None or now[0] == 1):
            return 1, max(length, 2 * SHORTEST)
        if sentences <= most // 4:
            return most // 4, max(length, 2 * SHORTEST)
        # The shortest slots are a little faster, which repays their compiling only over many sentences.
        return most, length if sentences > 4 * most or now == (most, length) else max(length, 2 * SHORTEST)

    @property
    def source_tokens(self) -> int:
        """How many are encoded at once, at most, unless one source is longer."""
        return bucket(max(_ENCODER_ROW, 4 * self.slots * self.beams))

    def for_sources(self, longest: int, tokens: int) -> Shape:
        """The rows for the next sources, when `tokens` of them wait."""
        size = self.source_tokens
        while size // 4 >= tokens and size > SHORTEST:
            size = max(SHORTEST, size // 4)
        length = max(bucket(longest), min(size, _ENCODER_ROW) if self.has_encoder else 0)
        return max(1, size // length), length

    def all_for_slots(self, most_room: int) -> list[Shape]:
        counts = (*range(1, self.slots + 1), 5 * self.slots)
        return sorted({self.for_slots(*both) for both in itertools.product(up_to(most_room), counts)})

    def all_for_sources(self, longest: int) -> list[Shape]:
        both = itertools.product(up_to(longest), up_to(self.source_tokens))
        return sorted(set(itertools.starmap(self.for_sources, both)))


def up_to(length: int) -> list[int]:
    return [SHORTEST << doublings for doublings in range((bucket(length) // SHORTEST).bit_length())]
