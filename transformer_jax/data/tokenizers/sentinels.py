"""T5's sentinel tokens, `<extra_id_0>`, `<extra_id_1>` and so on, which stand for the masked spans of a text."""

import re

from transformer_jax.data.tokenizers.extension import with_tokens
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.data.tokenizers.vocabulary import SPACE
from transformer_jax.errors import InputError

SENTINEL = re.compile(r"<extra_id_\d+>")
USUAL_SENTINELS = 100  # As many as T5 has.


def sentinel_ids(tokenizer: Tokenizer, count: int) -> list[int]:
    if missing := missing_sentinels(tokenizer, count):
        raise InputError(f"a row has {count} masked spans, and the tokenizer has no sentinel {missing[0]}")
    return [token for name in sentinel_names(count) if (token := _id_of(name, tokenizer)) is not None]


def missing_sentinels(tokenizer: Tokenizer, count: int) -> list[str]:
    return [name for name in sentinel_names(count) if _id_of(name, tokenizer) is None]


def with_sentinels(tokenizer: Tokenizer, count: int) -> Tokenizer:
    """A tokenizer that lacks any of the first `count` sentinels gets those, and at least the usual number."""
    if not missing_sentinels(tokenizer, count):
        return tokenizer
    missing = missing_sentinels(tokenizer, max(count, USUAL_SENTINELS))
    if tokenizer.is_pretrained:
        return with_tokens(tokenizer, special=missing)
    # As in T5's SentencePiece model, a sentinel includes the space before it, so a typed one adds no token for that.
    return with_tokens(tokenizer, reserved=[SPACE + name for name in missing])


def sentinel_names(count: int) -> list[str]:
    return [f"<extra_id_{number}>" for number in range(count)]


def _id_of(name: str, tokenizer: Tokenizer) -> int | None:
    ids = map(tokenizer.target.id_of, (SPACE + name, name))
    return next((token for token in ids if token is not None and token < tokenizer.vocab_size), None)
