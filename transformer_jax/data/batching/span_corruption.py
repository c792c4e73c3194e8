"""Span corruption (Raffel et al., 2020): the source is a text with spans replaced by sentinels, the target those spans.

    text    Thank you for inviting me to your party last week
    source  Thank you <extra_id_0> me to your party <extra_id_1> </s>
    target  <extra_id_0> for inviting <extra_id_1> last week </s>

The lengths of the spans are random, but their number and their sum are fixed, so every source has the same length.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int, UInt64

from transformer_jax.data.batching.stateless_random import random_bits
from transformer_jax.data.tokenizers.sentinels import sentinel_ids
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError

MIN_SOURCE_LENGTH = 3  # A token, a sentinel and the end token.


@dataclasses.dataclass(frozen=True)
class Denoiser:
    """One kind of noise. The defaults are T5's.

    Attributes:
        noise_density: The fraction of the tokens that are masked.
        mean_span_length: The mean number of tokens in a masked span. With `math.inf`, only the end of a text is masked.
        prefix: Text at the start of each source, such as one of UL2's mode tags.
    """

    noise_density: float = 0.15
    mean_span_length: float = 3.0
    prefix: str = ""

    def __post_init__(self) -> None:
        if not (0 < self.noise_density < 1 and self.mean_span_length >= 1):
            raise InputError(f"noise_density must be between 0 and 1, and mean_span_length at least 1, not {self}")


# Table 1 of Tay et al. (2022): the regular, the sequential and the extreme denoisers, in equal shares.
UL2 = (
    Denoiser(0.15, 3, "[NLU]"),
    Denoiser(0.15, 8, "[NLU]"),
    Denoiser(0.25, math.inf, "[S2S]"),
    Denoiser(0.5, 3, "[NLG]"),
    Denoiser(0.5, 8, "[NLG]"),
    Denoiser(0.15, 64, "[NLG]"),
    Denoiser(0.5, 64, "[NLG]"),
)


class Counts(NamedTuple):
    """How many tokens of a row's text are kept and masked, and how many spans each kind forms."""

    kept: int
    masked: int
    spans: int

    @classmethod
    def for_source(cls, length: int, denoiser: Denoiser) -> Self:
        """For the longest text whose kept tokens, sentinels and end token take `length` positions."""

        def of_text(tokens: int) -> Counts:
            masked = min(max(round(tokens * denoiser.noise_density), 1), tokens - 1)
            return cls(tokens - masked, masked, max(round(masked / denoiser.mean_span_length), 1))

        room, tokens = length - 1, length - 1
        while (longer := of_text(tokens + 1)).kept + longer.spans <= room:
            tokens += 1
        _, masked, spans = of_text(tokens)
        spans = min(spans, room // 2)  # At least one kept token comes before each span.
        return cls(room - spans, masked, spans)

    @property
    def text_length(self) -> int:
        return self.kept + self.masked

    @property
    def target_length(self) -> int:
        return self.masked + self.spans + 1


class SpanCorruption:
    """A denoiser, for one tokenizer and one source length."""

    def __init__(self, denoiser: Denoiser, tokenizer: Tokenizer, source_length: int) -> None:
        self.counts = counts_for(denoiser, tokenizer, source_length)
        [self._prefix], self._eos_id = tokenizer.encode_plain([denoiser.prefix]), tokenizer.eos_id
        self._sentinels = np.array(sentinel_ids(tokenizer, self.counts.spans))

    def __call__(
        self, texts: Int[np.ndarray, "rows text_length"], seeds: UInt64[np.ndarray, "rows"]
    ) -> tuple[Int[np.ndarray, "rows source_length"], Int[np.ndarray, "rows target_length"]]:
        """The sources and the targets. A row's noise depends on its seed alone."""
        is_masked, rows = noise_mask(self.counts, seeds), len(texts)
        prefix, end = np.tile(np.array(self._prefix, int), (rows, 1)), np.full((rows, 1), self._eos_id)
        sources, targets = self._replace_spans(texts, is_masked), self._replace_spans(texts, ~is_masked)
        return np.hstack([prefix, sources, end]), np.hstack([targets, end])

    def _replace_spans(self, texts: np.ndarray, in_span: np.ndarray) -> np.ndarray:
        is_first = in_span & np.diff(in_span, axis=1, prepend=False)
        replaced = np.where(is_first, self._sentinels[is_first.cumsum(axis=1) - 1], texts)
        return replaced[is_first | ~in_span].reshape(len(texts), -1)


def counts_for(denoiser: Denoiser, tokenizer: Tokenizer, source_length: int) -> Counts:
    """As `Counts.for_source`, with room for the denoiser's prefix."""
    [prefix] = tokenizer.encode_plain([denoiser.prefix])
    if source_length < (shortest := len(prefix) + MIN_SOURCE_LENGTH):
        raise InputError(f"data.max_length must be at least {shortest} for denoising, not {source_length}")
    return Counts.for_source(source_length - len(prefix), denoiser)


def noise_mask(counts: Counts, seeds: UInt64[np.ndarray, "rows"]) -> Bool[np.ndarray, "rows text_length"]:
    """Kept and masked spans take turns. As in T5, the first is kept and the last is masked."""
    kept = _random_lengths(counts.kept, counts.spans, random_bits(seeds, 0))
    masked = _random_lengths(counts.masked, counts.spans, random_bits(seeds, 1))
    lengths = np.stack([kept, masked], axis=-1).ravel()
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(len(seeds), -1)


def _random_lengths(total: int, parts: int, seeds: UInt64[np.ndarray, "rows"]) -> Int[np.ndarray, "rows parts"]:
    """Positive lengths that add up to `total`. Every such division is equally likely."""
    gaps = np.arange(1, total)
    cuts = gaps[np.argsort(random_bits(seeds[:, None], gaps), axis=1)[:, : parts - 1]]
    return np.diff(np.sort(cuts, axis=1), axis=1, prepend=0, append=total)
