"""Choosing pairs: dropping duplicates, holding source sentences out, and sampling."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from transformer_jax.data.readers.corpus import Corpus, Pair
from transformer_jax.data.tokenizers.learned import normalize


def without_duplicates(corpus: Corpus) -> Corpus:
    """The first of each set of pairs that the tokenizer could not tell apart."""
    _, firsts = np.unique(
        _hashes(f"{normalize(source)}\n{normalize(target)}" for source, target in corpus), return_index=True
    )
    return corpus.select(np.isin(np.arange(corpus.size), firsts))


def split_by_source(corpora: Sequence[Corpus], sizes: Sequence[int]) -> list[list[Corpus]]:
    """For each size, every corpus's share of a held-out part of about that many pairs; then what is left of each.

    All pairs with one source, in any letter case, go to one part. The sources with the lowest hashes are
    held out, so the parts depend neither on a seed nor on the order of the pairs.
    """
    if not (corpora and any(sizes)):
        return [*([] for _ in sizes), list(corpora)]
    hashes = [_hashes(normalize(source).casefold() for source, _ in corpus) for corpus in corpora]
    ordered = np.sort(np.concatenate(hashes))
    # A source belongs to the part in which its first pair falls.
    parts = [np.searchsorted(np.cumsum(sizes), np.searchsorted(ordered, own), side="right") for own in hashes]
    return [
        [corpus.select(own == number) for corpus, own in zip(corpora, parts, strict=True)]
        for number in range(len(sizes) + 1)
    ]


def even_sample(corpora: Sequence[Corpus], size: int = 30_000) -> list[Pair]:
    """Up to `size` pairs, at even distances."""
    step = math.ceil(sum(corpus.size for corpus in corpora) / size)
    return list(itertools.islice(itertools.chain(*corpora), 0, None, step))


def _hashes(texts: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.fromiter(map(int.from_bytes, digests), np.uint64)
