"""An endless, seeded stream of packed batches that can start again from any point."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer_jax.data.batching.buckets import choose_buckets
from transformer_jax.data.batching.encoded import EncodedCorpus, Sentences
from transformer_jax.data.batching.packing import LENGTH_MULTIPLE, BatchShape, dealt_to_pools, pack

# An epoch is packed one window at a time, so that starting or resuming never waits for all of it.
_WINDOW_PAIRS = 65_536
_WINDOW_BATCHES = 64


class Batch(NamedTuple):
    """A batch of packed rows, each of which may hold several sentence pairs.

    The segment arrays number the pairs of a row from 1, and are 0 on padding.
    `labels` are the targets, and `tgt` is the decoder's input: each target shifted right by one. For a language
    model, `src` and `src_segments` are None.

    If only `src_segments` is None, each row is one pair whose source has no padding, as in denoising. The model then
    runs without masks, and `tgt_segments` only keeps the padding at the end of a target out of the loss.
    """

    src: Any
    tgt: np.ndarray
    labels: np.ndarray
    src_segments: Any
    tgt_segments: np.ndarray


def field_of(batch: Any, name: str) -> Any:
    """An entry of a dict or an attribute of any other batch. None if it has no such field."""
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)


@dataclasses.dataclass(frozen=True)
class GlobalBatch:
    """A batch that is the same on every host, and of which each host builds only the rows for its devices.

    A run that trains on such batches can resume on another number of hosts. If the batch has `tgt_segments`, the
    trainer may add rows of zeros to divide it evenly among devices and micro-batches, and the loss must ignore them.

    Attributes:
        rows: How many rows the whole batch has.
        take: `take(indices)` returns a tree of NumPy arrays with those rows.
    """

    rows: int
    take: Callable[[np.ndarray], Any]


class Position(NamedTuple):
    """Where the next batch is."""

    epoch: int = 0
    window: int = 0
    batch: int = 0


class Plan(NamedTuple):
    """One batch: `[rows, pairs]` pair numbers, -1 where there is none, and the position after it."""

    pairs: np.ndarray
    shape: BatchShape
    after: Position


class Batcher:
    """Decides which pairs go in which row of which batch, and builds rows on request.

    The plan is cheap and the same on every host; each host builds only the rows for its devices. Without
    `weights`, an epoch has every pair once. With them, it has as many pairs, shared out by weight.

    `shapes[0]` holds any pair. Given the `d_model` of a model to train, the batcher may add shapes with shorter rows;
    given a `shape`, it uses no other. `start_id` may be a sequence, with an id for each corpus.
    """

    def __init__(
        self,
        corpora: Sequence[EncodedCorpus],
        batch_tokens: int,
        start_id: int | Sequence[int],
        seed: int = 0,
        weights: Sequence[float] | None = None,
        d_model: int | None = None,
        length_multiple: int = LENGTH_MULTIPLE,
        decoder_only: bool = False,
        shape: BatchShape | None = None,
    ) -> None:
        self.decoder_only = decoder_only
        self._corpora, self._seed = corpora, seed
        self._start_ids = np.broadcast_to(np.array(start_id, np.int32), len(corpora))
        sizes = np.array([len(corpus) for corpus in corpora])
        self._firsts = np.cumsum(sizes) - sizes
        self._draws = sizes if weights is None else np.ceil(sizes.sum() * np.array(weights) / sum(weights)).astype(int)
        self._source_lengths = np.concatenate([corpus.source.lengths for corpus in corpora])
        self._target_lengths = np.concatenate([corpus.target.lengths for corpus in corpora])
        choose = functools.partial(choose_buckets, self._source_lengths, self._target_lengths, batch_tokens)
        if shape:
            self.shapes: tuple[BatchShape, ...] = (shape,)
        else:
            self.shapes = choose(length_multiple, d_model) if d_model else choose(length_multiple, max_buckets=1)
        window = max(_WINDOW_PAIRS, _WINDOW_BATCHES * batch_tokens / self._target_lengths.mean())
        self._windows = max(1, int(self._draws.sum() / window))

    def plan(self, start: Position | None = None) -> Iterator[Plan]:
        """An endless sequence of batches, from `start` on."""
        epoch, first_window, first_batch = start or Position()
        while True:
            windows = np.array_split(self._order(epoch), self._windows)
            for window in range(first_window, len(windows)):
                batches = self._batches(windows[window], self._random(epoch, 1, window))
                for batch in range(first_batch, len(batches)):
                    after = Position(epoch, window, batch + 1)
                    if batch + 1 == len(batches):
                        after = Position(epoch, window + 1) if window + 1 < len(windows) else Position(epoch + 1)
                    yield Plan(*batches[batch], after)
                first_batch = 0
            epoch, first_window = epoch + 1, 0

    def build(self, pairs: np.ndarray, shape: BatchShape) -> Batch:
        """The arrays for some rows of a plan."""
        src = src_segments = None
        if not self.decoder_only:
            sources = [corpus.source for corpus in self._corpora]
            src, src_segments = self._fill(pairs, sources, self._source_lengths, shape.source_length)
        labels, tgt_segments = self._fill(
            pairs, [c.target for c in self._corpora], self._target_lengths, shape.target_length
        )
        continues = np.diff(tgt_segments, axis=-1, prepend=0) == 0
        pair_start_ids = self._start_ids[np.searchsorted(self._firsts, pairs, side="right") - 1]
        start_ids = np.take_along_axis(pair_start_ids, tgt_segments - 1, axis=-1)
        tgt = np.where(continues, np.roll(labels, 1, axis=-1), start_ids) * (tgt_segments != 0)
        return Batch(src, tgt, labels, src_segments, tgt_segments)

    def global_batch(self, pairs: np.ndarray, shape: BatchShape) -> GlobalBatch:
        return GlobalBatch(len(pairs), lambda rows: self.build(pairs[rows], shape))

    def count_tokens(self, pairs: np.ndarray) -> tuple[int, int]:
        """The real source and target tokens in some rows of a plan."""
        real = pairs[pairs >= 0]
        return 0 if self.decoder_only else int(self._source_lengths[real].sum()), int(self._target_lengths[real].sum())

    def _random(self, *purpose: int) -> np.random.RandomState:
        # Unlike `Generator`, `RandomState` gives the same stream in every version of NumPy.
        return np.random.RandomState([self._seed, *purpose])

    def _order(self, epoch: int) -> np.ndarray:
        """Each corpus is an endless series of shuffles, and an epoch takes the next part of each series."""
        parts = []
        for number, (corpus, draws) in enumerate(zip(self._corpora, self._draws, strict=True)):
            first_round, skipped = divmod(epoch * int(draws), len(corpus))
            rounds = range(first_round, first_round + math.ceil((skipped + draws) / len(corpus)))
            series = np.concatenate([self._random(turn, 2, number).permutation(len(corpus)) for turn in rounds])
            parts.append(self._firsts[number] + series[skipped : skipped + draws])
        return parts[0] if len(parts) == 1 else self._random(epoch, 0).permutation(np.concatenate(parts))

    def _batches(self, pairs: np.ndarray, random: np.random.RandomState) -> list[tuple[np.ndarray, BatchShape]]:
        batches = []
        for shape, shorter in itertools.pairwise(self.shapes):
            is_long = ~shorter.holds(self._source_lengths[pairs], self._target_lengths[pairs])
            if is_long.any():
                rows = self._rows_for_long_pairs(pairs, is_long, shape)
                batches += _split_into_batches(_look_up(pairs, rows), shape, random)
                pairs = np.delete(pairs, rows[rows >= 0])
        is_mixed, shortest = bool(batches), self.shapes[-1]
        if len(pairs):
            batches += _split_into_batches(_look_up(pairs, self._pack(pairs, shortest)), shortest, random)
        return [batches[index] for index in random.permutation(len(batches))] if is_mixed else batches

    def _rows_for_long_pairs(self, pairs: np.ndarray, is_long: np.ndarray, shape: BatchShape) -> np.ndarray:
        """Whole batches of rows, as indices into `pairs`. Other pairs fill them up, so no update has few tokens."""
        pairs_per_batch = shape.rows * shape.target_length / self._target_lengths.mean()
        offered = np.argsort(~is_long, kind="stable")[: int(3 * is_long.sum() + 2 * pairs_per_batch)]
        offered = dealt_to_pools(offered)
        rows = _look_up(offered, self._pack(pairs[offered], shape))
        needed = (is_long[rows] & (rows >= 0)).any(axis=1)
        return rows[np.argsort(~needed, kind="stable")[: math.ceil(needed.sum() / shape.rows) * shape.rows]]

    def _pack(self, pairs: np.ndarray, shape: BatchShape) -> np.ndarray:
        return pack(self._source_lengths[pairs], self._target_lengths[pairs], shape)

    def _fill(
        self, pairs: np.ndarray, sides: list[Sentences], all_lengths: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = pairs.reshape(-1, pairs.shape[-1])
        lengths = np.where(rows >= 0, all_lengths[rows], 0)
        offsets = np.cumsum(lengths, axis=1) - lengths + width * np.arange(len(rows))[:, None]
        ids, segments = np.zeros((2, len(rows) * width), np.int32)
        for first, side in zip(self._firsts, sides, strict=True):
            row, place = np.nonzero((rows >= first) & (rows < first + len(side.lengths)))
            counts = lengths[row, place]
            within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            indices = np.repeat(offsets[row, place], counts) + within
            ids[indices] = side.ids[np.repeat(side.starts[rows[row, place] - first], counts) + within]
            segments[indices] = np.repeat(place + 1, counts)
        return ids.reshape(*pairs.shape[:-1], width), segments.reshape(*pairs.shape[:-1], width)


class PackedBatches(Iterator[Any]):
    """A batcher's batches, as an endless iterator whose position can be saved.

    Attributes:
        example_batches: An empty batch of each shape, the longest rows first, to compile before training.
    """

    def __init__(self, batcher: Batcher, *, is_global: bool = False) -> None:
        self._batcher, self._plans, self._position = batcher, batcher.plan(), Position()
        self._build: Callable = batcher.global_batch if is_global else batcher.build
        self.example_batches = [self._build(np.full((shape.rows, 1), -1), shape) for shape in batcher.shapes]

    def __next__(self) -> Any:
        pairs, shape, self._position = next(self._plans)
        return self._build(pairs, shape)

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def skip(self, count: int) -> None:
        for plan in itertools.islice(self._plans, count):
            self._position = plan.after

    def get_state(self) -> dict[str, int]:
        return self._position._asdict()

    def set_state(self, state: dict[str, int]) -> None:
        self._position = Position(**state)
        self._plans = self._batcher.plan(self._position)


def _look_up(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`values[indices]`, in which -1 still marks an empty entry."""
    return np.where(indices >= 0, values[indices], -1)


def _split_into_batches(
    rows: np.ndarray, shape: BatchShape, random: np.random.RandomState
) -> list[tuple[np.ndarray, BatchShape]]:
    """Spare rows are spread over all batches: a nearly empty last batch would make a noisy update."""
    batches = np.array_split(random.permutation(rows), math.ceil(len(rows) / shape.rows)) if len(rows) else []
    return [(_pad_rows(batch, shape.rows), shape) for batch in batches]


def _pad_rows(pairs: np.ndarray, rows: int) -> np.ndarray:
    """Some rows of a plan, then empty rows up to `rows`."""
    return np.pad(pairs, [(0, rows - len(pairs)), (0, 0)], constant_values=-1)
