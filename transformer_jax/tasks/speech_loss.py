"""For speech recognition: SpecAugment, and a cross-entropy that learns no style from transcripts in capitals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import regex
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.model.variants.whisper import Features

_TIME_MASK_STARTS, _TIME_MASK_FRAMES = 0.005, 10  # About 5% of the frames are masked.
_FREQUENCY_MASKS, _WIDEST_FREQUENCY_MASK = 2, 1 / 8


def spec_augment(features: Features, has_audio: Bool[Array, "batch frames"], key: Array) -> Features:
    """Masks random spans of time and bands of frequency (Park et al., 2019). The padding stays as it is in use."""
    (rows, frames, bins), (time_key, start_key, width_key) = features.shape, jax.random.split(key, 3)
    starts = jax.random.bernoulli(time_key, _TIME_MASK_STARTS, (rows, frames))
    in_span = jnp.stack([jnp.roll(starts, shift, axis=1) for shift in range(_TIME_MASK_FRAMES)]).any(axis=0)
    width = jax.random.uniform(width_key, (rows, _FREQUENCY_MASKS, 1)) * bins * _WIDEST_FREQUENCY_MASK
    above = jnp.arange(bins) - jax.random.uniform(start_key, width.shape) * (bins - width)
    in_band = ((above >= 0) & (above < width)).any(axis=1)
    return jnp.where((in_span[:, :, None] | in_band[:, None]) & has_audio[:, :, None], 0, features)


class Styles(NamedTuple):
    """How the tokens of a vocabulary differ in style alone.

    Attributes:
        group: Equal for tokens that differ only in letter case, and for the marks that end a sentence.
        is_punctuation: True for the tokens that are only punctuation.
    """

    group: Int[np.ndarray, "vocab"]
    is_punctuation: Bool[np.ndarray, "vocab"]

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int) -> "Styles":
        group, is_punctuation, first = np.arange(size, dtype=np.int32), np.zeros(size, bool), dict[str, int]()
        for token in range(tokenizer.eos_id):
            if "\ufffd" not in (text := tokenizer.target.decode([token])):  # A part of a character has no case.
                group[token] = first.setdefault("." if text in ("?", "!") else text.lower(), token)
                is_punctuation[token] = bool(regex.fullmatch(r"\s*\p{P}+", text))
        return cls(group, is_punctuation)

    def losses(self, logits: Float[Array, "batch length vocab"], labels: Int[Array, "batch length"]) -> Array:
        """Each position's cross-entropy, if its label may have any letter case and punctuation may be left out."""
        is_right = self.group == jnp.asarray(self.group)[labels][..., None]
        competing = jax.nn.logsumexp(logits, axis=-1, where=is_right | ~self.is_punctuation)
        return competing - jax.nn.logsumexp(logits, axis=-1, where=is_right)
