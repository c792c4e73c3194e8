"""Packed batches of texts or ids that the user holds in memory."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformer_jax.data.arguments import as_bool, as_ids, as_int, as_iterable, as_texts, item_name
from transformer_jax.data.batching.batches import Batch, Batcher, PackedBatches
from transformer_jax.data.batching.encoded import DEFAULT_MAX_LENGTH, MAX_DROPPED, EncodedCorpus, Sentences
from transformer_jax.data.tokenizers.spelling import Losses, find_losses
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError

Side = Iterable[str] | Iterable[Sequence[int]]


def make_batches(
    sources: Side | None,
    targets: Side,
    tokenizer: Tokenizer | None,
    *,
    batch_tokens: int = 4096,
    max_length: int | None = None,
    drop_lossy: bool | None = None,
    seed: int = 0,
    start_id: int | None = None,
    start_step: int = 0,
) -> Iterator[Batch]:
    """An endless iterator of packed batches of one shape, reshuffled in each epoch.

    A batch has at most `batch_tokens` target positions. Pairs with an empty side are left out, and a warning counts
    them. The iterator has `get_state` and `set_state`, so `train` saves its position.

    Args:
        sources, targets: Texts, or rows of ids, which are taken as they are and so need their end token. With
            `sources=None`, the batches are a language model's, and a longer text is split.
        tokenizer: It may be None if the sources and targets are already ids.
        max_length: A pair with more tokens on either side is dropped. If unset, it keeps at least 99% of the pairs;
            for a language model it is 256.
        drop_lossy: Whether to drop pairs that the tokenizer cannot represent. If unset, they are dropped, but dropping
            over 2% is refused.
        start_id: The decoder's first input. Unset, the tokenizer's.
        start_step: How many batches to skip, such as a restored state's `step`.
    """
    if start_id is None and tokenizer is None:
        raise InputError("without a tokenizer, pass start_id, the decoder's first input")
    batch_tokens = as_int(batch_tokens, "batch_tokens", least=1)
    max_length = None if max_length is None else as_int(max_length, "max_length", least=1)
    seed, start_step = as_int(seed, "seed", least=0), as_int(start_step, "start_step", least=0)
    drops_lossy = drop_lossy is None or as_bool(drop_lossy, "drop_lossy")
    if sources is None:
        texts, losses = _encoded(targets, tokenizer, "targets", decoder_only=True)
        pairs = EncodedCorpus(texts, texts)
    else:
        source_ids, source_losses = _encoded(sources, tokenizer and tokenizer.source_side, "sources")
        target_ids, target_losses = _encoded(targets, tokenizer, "targets")
        pairs, losses = EncodedCorpus(source_ids, target_ids), source_losses | target_losses
        if len(pairs) != len(pairs.target.lengths):
            raise InputError(f"there are {len(pairs)} sources but {len(pairs.target.lengths)} targets")
    lossy = losses.places if drops_lossy else ()
    if sources is None:
        max_length = min(max_length or DEFAULT_MAX_LENGTH, batch_tokens)
        trainable = pairs.in_windows(max_length, shortest=1, lossy=lossy)
    else:
        trainable = pairs.trainable(max_length or pairs.length_limit(), None, lossy=lossy)
    by_default = len(lossy) * (drop_lossy is None) + trainable.too_long * (max_length is None)
    if by_default > MAX_DROPPED * len(pairs):  # Outliers in length are at most 1%, so some pairs are lossy.
        raise InputError(
            f"{losses}; pass drop_lossy=True to leave them out or False to keep them, "
            "or use train, which extends the tokenizer"
        )
    if not len(corpus := trainable.kept):
        raise InputError(f"no pair is left to train on: make_batches {trainable}")
    if any(trainable.dropped.values()):
        warnings.warn(f"make_batches {trainable}" + f"; {losses}" * bool(lossy), stacklevel=2)
    first_id = tokenizer.start_id if tokenizer and start_id is None else as_int(start_id, "start_id", least=0)
    batches = PackedBatches(Batcher([corpus], batch_tokens, first_id, seed, decoder_only=sources is None))
    batches.skip(start_step)
    return batches


def _encoded(side: Any, tokenizer: Tokenizer | None, name: str, decoder_only: bool = False) -> tuple[Sentences, Losses]:
    """A blank text has no ids, not even the special tokens."""
    rows = list(as_iterable(side, name))
    first = next((row for row in rows if isinstance(row, Iterable)), "")
    if not isinstance(first, str | bytes):
        checked = [_checked_ids(row, tokenizer, item_name(side, name, n)) for n, row in enumerate(rows)]
        return Sentences.from_lists(checked), Losses()
    texts = as_texts(side if hasattr(side, "iloc") else rows, name)
    if tokenizer is None:
        raise InputError(f"the {name} are not ids, so they need a tokenizer")
    role = "text" if decoder_only else name.removesuffix("s")
    losses = find_losses(texts, len(texts), tokenizer, role, lambda index: item_name(side, name, index))
    if decoder_only:
        blank, *ids = tokenizer.encode_documents(["", *texts])
    else:
        blank, *ids = tokenizer.encode_all(["", *texts], target=role == "target")
    return Sentences.from_lists([row if len(row) > len(blank) else [] for row in ids]), losses


def _checked_ids(row: Any, tokenizer: Tokenizer | None, name: str) -> list[int]:
    if isinstance(row, str):
        raise InputError(f"{name} is text, but others are not; give each side as all texts or all ids")
    ids, limit = as_ids(row, name), tokenizer.vocab_size if tokenizer else 2**31
    if ids and not 0 <= min(ids) <= max(ids) < limit:
        raise InputError(f"{name} must be a text, or a row of ids from 0 to {limit - 1}, not {row!r:.60}")
    return ids
