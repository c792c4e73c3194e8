"""The rows of a denoising run. Row `n` is a function of the seed and `n`, whatever the batch, the mesh or the host."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from transformer_jax.data.batching.batches import Batch, GlobalBatch
from transformer_jax.data.batching.span_corruption import Denoiser, SpanCorruption
from transformer_jax.data.batching.stateless_random import random_bits, shuffled
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

_ORDER, _WINDOW, _OFFSET, _NOISE = range(4)  # What random numbers are drawn for.


class DenoisingRows:
    """Cuts corpora into windows of text, shuffles the windows, and corrupts each into a source and a target.

    A corpus is one array of ids: its documents in order, each followed by the end token. A window may span documents,
    but never two corpora. Each pass over a corpus starts cutting at a random offset, and wraps around at the end.

    Consecutive windows form a group that has one window for each denoiser, and a corpus needs at least one group.
    Without `weights`, an epoch has every window once. With them, it has as many windows, shared out by weight.

    Attributes:
        epoch_length: The number of rows in an epoch.
        target_length: That of the denoiser with the longest targets. Shorter targets are padded.
    """

    def __init__(
        self,
        corpora: Sequence[np.ndarray],
        denoisers: Sequence[Denoiser],
        tokenizer: Tokenizer,
        source_length: int,
        seed: int,
        weights: Sequence[float] | None = None,
    ) -> None:
        self._corpora, self._seed, self._start_id = corpora, seed, tokenizer.start_id
        self.corruptions = [SpanCorruption(denoiser, tokenizer, source_length) for denoiser in denoisers]
        self.source_length = source_length
        self.target_length = max(corruption.counts.target_length for corruption in self.corruptions)
        lengths = [corruption.counts.text_length for corruption in self.corruptions]
        self._group_length, self._starts_in_group = sum(lengths), np.cumsum(lengths) - lengths
        self._windows = sizes = np.array([len(ids) // self._group_length * len(lengths) for ids in corpora])
        self._draws = sizes if weights is None else np.ceil(sizes.sum() * np.array(weights) / sum(weights)).astype(int)
        self.epoch_length = int(self._draws.sum())

    def build(self, numbers: np.ndarray) -> Batch:
        """The rows with these numbers. A negative number gives a row of padding.

        Sources have no padding and rows are not packed, so there are no `src_segments`.
        """
        src = np.zeros((len(numbers), self.source_length), np.int32)
        labels, is_real = np.zeros((2, len(numbers), self.target_length), np.int32)
        real = np.flatnonzero(numbers >= 0)
        corpus_of, denoiser_of, start_of = self._locate(numbers[real])
        for corpus, denoiser in set(zip(corpus_of.tolist(), denoiser_of.tolist(), strict=True)):
            chosen, corrupt = (corpus_of == corpus) & (denoiser_of == denoiser), self.corruptions[denoiser]
            ids, rows, width = self._corpora[corpus], real[chosen], corrupt.counts.target_length
            texts = ids[(start_of[chosen, None] + np.arange(corrupt.counts.text_length)) % len(ids)]
            src[rows], labels[rows, :width] = corrupt(texts, random_bits(self._seed, _NOISE, numbers[rows]))
            is_real[rows, :width] = 1
        tgt = np.insert(labels[:, :-1], 0, self._start_id, axis=1) * is_real
        return Batch(src, tgt, labels, None, is_real)

    def global_batch(self, numbers: np.ndarray) -> GlobalBatch:
        return GlobalBatch(len(numbers), lambda rows: self.build(numbers[rows]))

    def one_epoch(self, batch_size: int) -> list[GlobalBatch]:
        """The last batch is padded to the shape of the others."""
        numbers = np.pad(np.arange(self.epoch_length), (0, -self.epoch_length % batch_size), constant_values=-1)
        return [self.global_batch(batch) for batch in numbers.reshape(-1, batch_size)]

    def _locate(self, numbers: np.ndarray) -> np.ndarray:
        """Each row's corpus, its denoiser, and the index of its first token in that corpus."""
        epochs, indices = np.divmod(numbers, self.epoch_length)
        draws = shuffled(indices, self.epoch_length, random_bits(self._seed, _ORDER, epochs))
        located = np.zeros((3, len(numbers)), np.int64)
        for corpus, (first, last) in enumerate(itertools.pairwise([0, *np.cumsum(self._draws)])):
            rows, size = np.flatnonzero((first <= draws) & (draws < last)), int(self._windows[corpus])
            # A corpus is an endless series of shuffled passes, and an epoch takes the next part of that series.
            passes, indices = np.divmod(epochs[rows] * (last - first) + draws[rows] - first, size)
            windows = shuffled(indices, size, random_bits(self._seed, _WINDOW, corpus, passes))
            offsets = random_bits(self._seed, _OFFSET, corpus, passes) % len(self._corpora[corpus])
            groups, denoisers = np.divmod(windows, len(self.corruptions))
            starts = offsets.astype(np.int64) + groups * self._group_length + self._starts_in_group[denoisers]
            located[:, rows] = np.broadcast_arrays(corpus, denoisers, starts)
        return located


class DenoisingBatches(Iterator[GlobalBatch]):
    """An endless iterator of batches of consecutive rows, whose position can be saved."""

    def __init__(self, rows: DenoisingRows, batch_size: int) -> None:
        self._rows, self._batch_size, self._next_row = rows, batch_size, 0
        self.example_batches = [rows.global_batch(np.full(batch_size, -1))]

    def __next__(self) -> GlobalBatch:
        self._next_row += self._batch_size
        return self._rows.global_batch(np.arange(self._next_row - self._batch_size, self._next_row))

    @property
    def epoch(self) -> int:
        return self._next_row // self._rows.epoch_length

    def get_state(self) -> dict[str, int]:
        return {"row": self._next_row}

    def set_state(self, state: dict[str, int]) -> None:
        self._next_row = state["row"]
