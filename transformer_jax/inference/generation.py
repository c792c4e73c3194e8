"""Continuing a text with a decoder-only model."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from transformer_jax.data.tokenizers.base import BaseTokenizer, pad
from transformer_jax.decoding.beam_search import beam_search
from transformer_jax.decoding.options import defaults_of
from transformer_jax.decoding.state import Hypotheses
from transformer_jax.errors import InputError
from transformer_jax.model.cache import DecodingCache
from transformer_jax.model.variants.decoder_only import Gpt2


def generate(
    model: Gpt2,
    variables: dict,
    tokenizer: BaseTokenizer,
    prompts: Iterable[str],
    *,
    max_length: int = 50,
    **options: Any,
) -> list[str]:
    """What a GPT-2 model writes after each prompt, in one batch: at most `max_length` new tokens.

    `options` are fields of `DecodingOptions`, and default to the model's own.
    Repetition controls see the new tokens only.
    """
    if not isinstance(model, Gpt2):
        raise InputError(
            f"generate takes a GPT-2 model, not a {type(model).__name__}; Translator runs encoder-decoders"
        )
    rows = [ids or [tokenizer.start_id] for ids in tokenizer.encode_all(prompts)]
    if not rows:
        return []
    ids, is_real = pad(rows, tokenizer.pad_id)
    if ids.shape[1] - 1 + max_length > model.config.max_len:
        raise InputError(
            f"a prompt of {ids.shape[1]} tokens and max_length ({max_length}) pass max_len ({model.config.max_len})"
        )
    banned = (*tokenizer.unused_ids, *range(tokenizer.vocab_size, model.config.tgt_vocab_size))
    chosen = defaults_of(tokenizer).changed(**options, max_length=max_length)
    settings = vars(chosen) | {"eos_id": tokenizer.eos_id, "banned_ids": banned}
    if chosen.samples:
        settings["beam_size"] = 1
    found = jax.device_get(_continue(model, tuple(settings.items()), variables, ids, is_real.sum(axis=1)))
    return [
        tokenizer.decode(tokens[:length])
        for tokens, length in zip(found.tokens[:, 0], found.lengths[:, 0], strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _continue(model: Gpt2, settings: tuple, variables: dict, ids: jax.Array, lengths: jax.Array) -> Hypotheses:
    options, (batch, longest) = dict(settings), ids.shape
    step: Any = functools.partial(model.apply, variables, method="decode_step")

    def read_prompt(index: jax.Array, cache: DecodingCache) -> DecodingCache:
        # A short prompt waits at its last token, whose entry the search's first step writes anew.
        return step(ids[:, index], cache)[1].replace(position=jnp.minimum(index + 1, lengths - 1))

    cache = model.apply(variables, batch, longest - 1 + options["max_length"], method="init_cache")
    cache = jax.lax.fori_loop(0, longest - 1, read_prompt, cache)
    return beam_search(step, cache, ids[jnp.arange(batch), lengths - 1], **options)
