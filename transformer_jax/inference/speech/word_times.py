"""Word timestamps, by dynamic time warping over the cross-attention heads that follow the audio."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.data.audio import SAMPLE_RATE
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.speech.transcript import UNSPACED, Word
from transformer_jax.inference.speech.windows import FRAMES_PER_SECOND, Window

_MEDIAN_WIDTH = 7
_PAUSE_IN_A_WORD = 10  # Frames. A quiet stretch up to this long may be a soft sound or the closure of a consonant.


def token_frame_scores(
    heads: Sequence[Float[Array, "batch tokens frames"]], is_real: Bool[Array, "batch tokens"]
) -> Float[Array, "batch tokens frames"]:
    """How well each frame matches each token: attention, standardized over the tokens and smoothed over time."""

    def of_head(weights: Array) -> Array:
        centered = weights - weights.mean(axis=1, where=is_real[..., None], keepdims=True)
        variance = jnp.square(centered).mean(axis=1, where=is_real[..., None], keepdims=True)
        return _median_filter(centered / jnp.sqrt(variance + 1e-30))

    return sum(map(of_head, heads), jnp.zeros(())) / len(heads)


def _median_filter(x: Array) -> Array:
    """Sorts shifted copies with minima and maxima, which XLA fuses into one pass."""
    padded = jnp.pad(x, [(0, 0), (0, 0), (_MEDIAN_WIDTH // 2,) * 2], mode="reflect")
    rows = [padded[..., shift : shift + x.shape[-1]] for shift in range(_MEDIAN_WIDTH)]
    for turn in range(_MEDIAN_WIDTH):
        for i in range(turn % 2, _MEDIAN_WIDTH - 1, 2):
            rows[i], rows[i + 1] = jnp.minimum(rows[i], rows[i + 1]), jnp.maximum(rows[i], rows[i + 1])
    return rows[_MEDIAN_WIDTH // 2]


def first_frames(scores: Float[np.ndarray, "tokens frames"]) -> Int[np.ndarray, "tokens"]:
    """Where each token begins, on the monotonic path from corner to corner that has the highest total score."""
    sums = np.cumsum(scores, axis=1, dtype=np.float64)
    # gains[token, frame] + sums[token, last] is the best total of a path that takes the token from `frame` to `last`.
    gains, totals = np.full(scores.shape, -np.inf), [sums[0]]
    for token in range(1, len(scores)):
        entering = np.maximum(totals[-1], np.append(-np.inf, totals[-1][:-1]))
        gains[token] = entering - (sums[token] - scores[token])
        totals.append(np.maximum.accumulate(gains[token]) + sums[token])
    starts, last = np.zeros(len(scores), int), scores.shape[1] - 1
    for token in range(len(scores) - 1, 0, -1):
        starts[token] = frame = int(gains[token, : last + 1].argmax())
        last = frame - 1 if frame and totals[token - 1][frame - 1] >= totals[token - 1][frame] else frame
    return starts


def timed_words(
    tokenizer: Tokenizer, ids: list[int], log_probs: np.ndarray, scores: np.ndarray, window: Window
) -> Iterator[tuple[Word, bool]]:
    """Each word, and whether a space precedes it. `scores` has a row for each id and one for the end token."""
    pauses = window.pauses()
    frames = first_frames(scores[:, : len(pauses)]).tolist()

    def seconds(frame: int) -> float:
        return round(window.offset / SAMPLE_RATE + frame / FRAMES_PER_SECOND, 2)

    spans = list(_word_spans(tokenizer, ids))
    # Every word lasts at least a frame, because players skip a subtitle without a duration.
    bounds = np.array([frames[span.start] for span in spans] + [frames[-1]]) - np.arange(len(spans) + 1)
    bounds = np.maximum.accumulate(bounds).clip(max=len(pauses) - len(spans)) + np.arange(len(spans) + 1)
    for span, start, end in zip(spans, bounds.clip(min=0).tolist(), bounds[1:].clip(min=0).tolist(), strict=False):
        text, (start, end) = tokenizer.decode(ids[span]), _without_pauses(start, end, pauses)
        probability = round(float(np.exp(log_probs[span]).mean()), 3)
        if text.strip():
            yield Word(" ".join(text.split()), seconds(start), seconds(end), probability), text[0].isspace()


def _word_spans(tokenizer: Tokenizer, ids: list[int]) -> Iterator[slice]:
    """A word starts at a space, or at a character of a script without spaces. A character may take several tokens."""
    word = character = 0
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[character:end])
        if text.endswith("\ufffd") and end < len(ids):
            continue
        if (text[:1].isspace() or UNSPACED.match(text)) and tokenizer.decode(ids[word:character]).strip():
            yield slice(word, character)
            word = character
        character = end
    yield slice(word, len(ids))


def _without_pauses(start: int, end: int, pauses: np.ndarray) -> tuple[int, int]:
    """The path gives every frame to some word. This takes the part between long pauses that has the most sound."""
    sounds = start + np.flatnonzero(~pauses[start:end])
    if not len(sounds):
        return start, end
    part = max(np.split(sounds, 1 + np.flatnonzero(np.diff(sounds) > _PAUSE_IN_A_WORD)), key=len)
    first, last = int(part[0]), int(part[-1]) + 1
    return first if first - start > _PAUSE_IN_A_WORD else start, last if end - last > _PAUSE_IN_A_WORD else end
