"""Batches for speech recognition: in each row, a window of audio and the tokens of its transcript."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer_jax.data.batching.batches import GlobalBatch
from transformer_jax.data.clips import Clip, pack_clips, read_clip
from transformer_jax.data.tokenizers.speech_tokens import SpeechTokens


class EncodedClip(NamedTuple):
    """A clip with its length in samples, the decoder's input before its text, and the ids of the text.

    Attributes:
        is_uncased: The transcript is all in capitals, so it says nothing about letter case or punctuation.
    """

    clip: Clip
    samples: int
    start: tuple[int, ...]
    ids: list[int]
    is_uncased: bool

    @classmethod
    def of(cls, clip: Clip, samples: int, start: Sequence[int], tokens: SpeechTokens) -> "EncodedClip":
        is_uncased = clip.text.isupper() and sum(map(str.isupper, clip.text)) > sum(map(str.isalpha, clip.text)) / 2
        text = _as_a_sentence(clip.text) if is_uncased else clip.text
        return cls(clip, samples, tuple(start), tokens.encode(text, clip.name), is_uncased)


def _as_a_sentence(text: str) -> str:
    """Close to what the model would write, so that the decoder's inputs in training look like those in use."""
    text = re.sub(r"\bi\b", "I", text.capitalize())
    return f"{text}." if text[-1].isalnum() else text


class SpeechRows(NamedTuple):
    """The shape of a row: `samples` of audio, which the encoder makes into `positions`, and `length` tokens."""

    samples: int
    positions: int
    length: int
    eos_id: int

    def pack(self, clips: Sequence[EncodedClip], seed: Sequence[int]) -> list[list[EncodedClip]]:
        """One pass over the clips, in shuffled windows. The clips of a window have one language and one task."""
        random, windows = np.random.default_rng(seed), []
        for start in dict.fromkeys(clip.start for clip in clips):
            group = [clip for clip in clips if clip.start == start]
            sizes = np.array([(clip.samples, len(clip.ids)) for clip in group])
            packed = pack_clips(sizes, (self.samples, self.length - len(start)), random)
            windows += [[group[index] for index in window] for window in packed]
        return [windows[index] for index in random.permutation(len(windows))]

    def batch(self, windows: Sequence[Sequence[EncodedClip]]) -> GlobalBatch:
        """The audio is read only when the trainer takes the rows. An empty window is a row of padding."""
        return GlobalBatch(len(windows), lambda rows: self._arrays([windows[row] for row in rows]))

    def _arrays(self, windows: Sequence[Sequence[EncodedClip]]) -> dict[str, np.ndarray]:
        audio = np.zeros((len(windows), self.samples), np.float32)
        tgt, labels, counts, is_uncased = np.zeros((4, len(windows), self.length), np.int32)
        for row, clips in enumerate(windows):
            if not clips:
                continue
            samples = np.concatenate([read_clip(clip.clip, self.samples) for clip in clips])
            ids = [*clips[0].start, *(token for clip in clips for token in clip.ids), self.eos_id]
            audio[row, : len(samples)], tgt[row, : len(ids) - 1], labels[row, : len(ids) - 1] = (
                samples,
                ids[:-1],
                ids[1:],
            )
            # The language and the task are given, not learned, so that the model keeps detecting languages and silence.
            text = slice(len(clips[0].start) - 1, len(ids) - 1)
            counts[row, text] = 1
            is_uncased[row, text] = [*(clip.is_uncased for clip in clips for _ in clip.ids), clips[-1].is_uncased]
        sides = {"src_segments": np.ones((len(windows), self.positions), np.int32), "tgt_segments": counts}
        return {"audio": audio, "tgt": tgt, "labels": labels, "is_uncased": is_uncased != 0, **sides}


class SpeechBatches:
    """An endless stream of batches of `size` windows. Each epoch is packed anew, from the seed and its number."""

    def __init__(self, rows: SpeechRows, clips: Sequence[EncodedClip], size: int, seed: int) -> None:
        self._rows, self._size, self._epoch, self._window = rows, size, 0, 0
        self._windows = functools.lru_cache(1)(lambda epoch: rows.pack(clips, (seed, epoch)))
        self.example_batches = [rows.batch([[]] * size)]

    @property
    def epoch(self) -> int:
        return self._epoch

    def __iter__(self) -> "SpeechBatches":
        return self

    def __next__(self) -> GlobalBatch:
        windows = []
        for _ in range(self._size):
            if self._window == len(self._windows(self._epoch)):
                self._epoch, self._window = self._epoch + 1, 0
            windows.append(self._windows(self._epoch)[self._window])
            self._window += 1
        return self._rows.batch(windows)

    def get_state(self) -> list[int]:
        return [self._epoch, self._window]

    def set_state(self, state: Sequence[int]) -> None:
        self._epoch, self._window = state
