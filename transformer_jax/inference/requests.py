"""From a caller's sentences, prefixes and terms to what the search takes."""

import dataclasses
import hashlib
import warnings
from collections.abc import Sequence

import numpy as np

from transformer_jax.data.tokenizers.spelling import name_lines
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.request import Request
from transformer_jax.decoding.state import Sampling
from transformer_jax.errors import InputError
from transformer_jax.inference.directions import encode_each

_SPARE_TOKENS = 50


class TooLong(InputError):
    """A source has more tokens than the model takes."""

    @classmethod
    def of(cls, line: int, size: int, limit: int) -> "TooLong":
        return cls(
            f"line {line}: the source has {size:,} tokens, and the limit is {limit:,} (max_source_tokens, or the "
            "model's max_len); shorten it, or set truncate (--truncate) to leave out the rest"
        )


def make_requests(
    sentences: list[str],
    tokenizers: list[Tokenizer],
    options: DecodingOptions,
    max_len: int,
    prefixes: list[list[int]] | None,
    lines: Sequence[int],
) -> list[Request]:
    """One request for each sentence that is not blank. A source that is too long is cut."""
    if options.min_length > max_len:
        raise InputError(f"min_length ({options.min_length}) is more than the model's max_len ({max_len})")
    sources, limit = encode_each(sentences, tokenizers), options.source_limit(max_len)
    requests, unused, sampling = [], [], Sampling.of(options)
    for index, (sentence, source, tokenizer) in enumerate(zip(sentences, sources, tokenizers, strict=True)):
        own = prefixes[index] if prefixes else []
        if not (sentence.strip() and source):
            unused += [lines[index]] * bool(own)
            continue
        source = tokenizer.truncate(source, limit)
        digest = hashlib.sha256(repr((options.seed, lines[index], source)).encode()).digest()
        first, second = np.frombuffer(digest, "<u4")[:2]
        prefix, key = [*tokenizer.forced_ids, *own], (int(first), int(second))
        request = Request(index, source, tokenizer.start_id, 0, prefix, key, (), options.candidates, sampling)
        requests += with_terms(request, [[]], options, max_len, lines[index])
    if unused:
        warnings.warn(f"{name_lines(unused)}: the prefix is not used, because the source is blank", stacklevel=3)
    return requests


def with_terms(
    request: Request, ways: Sequence[Sequence[Sequence[int]]], options: DecodingOptions, max_len: int, line: int
) -> list[Request]:
    """A request for each way to spell the terms that fits, with a cap that leaves room for it."""
    requests, needs = [], [len(request.prefix) + sum(map(len, terms)) for terms in ways]
    for terms, required in zip(ways, needs, strict=True):
        usual = max(max(len(request.source) * 3 // 2, required) + _SPARE_TOKENS, options.min_length + 1)
        cap = min(options.max_length or usual, max_len)
        if required <= cap:
            requests.append(dataclasses.replace(request, max_length=cap, terms=terms))
        elif terms is ways[0]:
            raise InputError(
                f"line {line}: its prefix and glossary terms need {required} tokens, but the maximum length is {cap}"
            )
    return requests


def banned_ids(tokenizer: Tokenizer, rows: int, allow_unknown: bool = True) -> np.ndarray:
    """True for each row of the output layer that a search must not choose. The unknown token decodes to nothing."""
    ids = np.arange(rows)
    banned = (ids >= tokenizer.vocab_size) | np.isin(ids, tokenizer.unused_ids)
    # GPT-2's unknown token is its end token.
    return (
        banned if allow_unknown or tokenizer.unknown_id == tokenizer.eos_id else banned | (ids == tokenizer.unknown_id)
    )
