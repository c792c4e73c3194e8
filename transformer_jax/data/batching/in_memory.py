"""Packed batches of texts or ids that the user holds in memory."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformer_jax.data.batching.batches import Batch, Batcher, Position
from transformer_jax.data.batching.encoded import EncodedCorpus, Sentences
from transformer_jax.data.tokenizers.arguments import as_ids, as_texts, as_whole_number, each, item_name
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.spelling import training_warnings
from transformer_jax.errors import InputError

Side = Iterable[str] | Iterable[Sequence[int]]


def make_batches(
    sources: Side | None,
    targets: Side,
    tokenizer: BaseTokenizer | None,
    *,
    batch_tokens: int = 4096,
    max_length: int = 256,
    seed: int = 0,
    start_id: int | None = None,
    start_step: int = 0,
) -> Iterator[Batch]:
    """Packed batches of one shape, for ever, shuffled anew in each epoch.

    A batch has at most `batch_tokens` target slots. Pairs with an empty side, or a side of more than
    `max_length` tokens, are left out, and counted in a warning. The iterator has `get_state` and `set_state`, so
    `train` saves its position.

    Args:
        sources, targets: Texts, or rows of ids, which are taken as they are and so need their end token. With
            `sources=None`, the batches are a language model's, and a longer text is split.
        tokenizer: It may be None if all are ids.
        start_id: The decoder's first input. Unset, the tokenizer's.
        start_step: How many batches to leave out first, such as a restored state's `step`.
    """
    if start_id is None and tokenizer is None:
        raise InputError("without a tokenizer, pass start_id, the decoder's first input")
    batch_tokens = as_whole_number(batch_tokens, "batch_tokens", least=1)
    max_length = as_whole_number(max_length, "max_length", least=1)
    seed, start_step = as_whole_number(seed, "seed", least=0), as_whole_number(start_step, "start_step", least=0)
    if sources is None:
        texts = _encoded(targets, tokenizer, "targets", decoder_only=True)
        trainable = EncodedCorpus(texts, texts).in_windows(min(max_length, batch_tokens), shortest=1)
    else:
        pairs = EncodedCorpus(
            _encoded(sources, tokenizer and tokenizer.source_side, "sources"), _encoded(targets, tokenizer, "targets")
        )
        if len(pairs) != len(pairs.target.lengths):
            raise InputError(f"there are {len(pairs)} sources but {len(pairs.target.lengths)} targets")
        trainable = pairs.trainable(max_length, None)
    if not len(corpus := trainable.kept):
        raise InputError(f"no pair has text on both sides and at most max_length ({max_length}) tokens")
    if any(trainable.dropped.values()):
        warnings.warn(f"make_batches {trainable}", stacklevel=2)
    first_id = tokenizer.start_id if tokenizer and start_id is None else as_whole_number(start_id, "start_id", least=0)
    return _Batches(Batcher([corpus], batch_tokens, first_id, seed, decoder_only=sources is None), start_step)


class _Batches(Iterator[Batch]):
    def __init__(self, batcher: Batcher, start_step: int) -> None:
        self._batcher, self._plans, self._position = batcher, batcher.plan(), Position()
        for plan in itertools.islice(self._plans, start_step):
            self._position = plan.after

    def __next__(self) -> Batch:
        pairs, shape, self._position = next(self._plans)
        return self._batcher.build(pairs, shape)

    def get_state(self) -> dict[str, int]:
        return self._position._asdict()

    def set_state(self, state: dict[str, int]) -> None:
        self._position = Position(**state)
        self._plans = self._batcher.plan(self._position)


def _encoded(side: Any, tokenizer: BaseTokenizer | None, name: str, decoder_only: bool = False) -> Sentences:
    """A blank text has no ids, not even the special ones."""
    rows = list(each(side, name))
    first = next((row for row in rows if isinstance(row, Iterable)), "")
    if not isinstance(first, str | bytes):
        return Sentences.from_lists(
            [_checked_ids(row, tokenizer, item_name(side, name, n)) for n, row in enumerate(rows)]
        )
    texts = as_texts(side if hasattr(side, "iloc") else rows, name)
    if tokenizer is None:
        raise InputError(f"the {name} are not ids, so they need a tokenizer")
    role = "text" if decoder_only else name.removesuffix("s")
    for message in training_warnings(texts, len(texts), tokenizer, role, lambda place: item_name(side, name, place)):
        warnings.warn(message, stacklevel=3)
    if decoder_only:
        blank, *ids = ([*ids, tokenizer.eos_id] for ids in tokenizer.encode_plain(["", *texts]))
    else:
        blank, *ids = tokenizer.encode_all(["", *texts], target=role == "target")
    return Sentences.from_lists([row if len(row) > len(blank) else [] for row in ids])


def _checked_ids(row: Any, tokenizer: BaseTokenizer | None, name: str) -> list[int]:
    if isinstance(row, str):
        raise InputError(f"{name} is text, but others are not; give each side as all texts or all ids")
    ids, limit = as_ids(row, name), tokenizer.vocab_size if tokenizer else 2**31
    if ids and not 0 <= min(ids) <= max(ids) < limit:
        raise InputError(f"{name} must be a text, or a row of ids from 0 to {limit - 1}, not {row!r:.60}")
    return ids
