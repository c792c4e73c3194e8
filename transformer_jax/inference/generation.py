"""Continuing a text with a decoder-only model."""

import contextlib
import functools
import warnings
from collections.abc import Iterable
from typing import Unpack

import jax
import numpy as np

from transformer_jax.data.arguments import as_bool, as_int, as_texts
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.engine import Engine
from transformer_jax.decoding.options import DecodingOptions, SearchOverrides, chosen_options, defaults_of
from transformer_jax.decoding.search_state import Request
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.errors import InputError
from transformer_jax.inference.probes import require_cached_decoding
from transformer_jax.inference.sentence_search import banned_ids
from transformer_jax.inference.tokenizer_checks import check_input, check_special_tokens_to_keep
from transformer_jax.model.base import Model
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.runtime.mesh import no_context_mesh, on_auto_mesh

_DEFAULT_MAX_LENGTH = 50
_BATCH_SIZE = 32
_FOR_TRANSLATION = {
    "max_source_tokens": "a prompt is never cut",
    **dict.fromkeys(("summarizes", "text_steps"), "there is no source"),
}


@no_context_mesh()
def generate(
    model: Model,
    variables: dict,
    tokenizer: Tokenizer | None,
    prompts: Iterable[str],
    *,
    max_length: int | None = None,
    batch_size: int | None = None,
    keep_special_tokens: bool = False,
    **options: Unpack[SearchOverrides],
) -> list[str]:
    """What a language model writes after each prompt: at most `max_length` new tokens, with their leading space.

    `options` are fields of `DecodingOptions`, and default to the model's stored options. So does `max_length`, which is
    50 if the model stores none.
    Repetition controls see the new tokens only.
    A sample depends on `seed` and on its prompt's index in the list, and not on `batch_size` (32).
    `keep_special_tokens` keeps special tokens in the text, except the start, end and padding tokens.
    """
    settings = chosen_options(defaults_of(tokenizer), {**options, "max_length": max_length}, _FOR_TRANSLATION)
    if (options.get("n_best") or 1) > 1:
        raise InputError("generate gives one text for each prompt; for several samples, repeat the prompt")
    return Generator(
        model, variables, tokenizer, settings, batch_size=batch_size, keep_special_tokens=keep_special_tokens
    )(prompts)


class Generator:
    """`generate`, for prompts that come in several lists."""

    def __init__(
        self,
        model: Model,
        variables: dict,
        tokenizer: Tokenizer | None,
        options: DecodingOptions,
        *,
        batch_size: int | None = None,
        keep_special_tokens: bool = False,
    ) -> None:
        model = require_language_model(model)
        config = model.config
        if tokenizer is None:
            raise InputError("the model has no tokenizer, so it cannot take text; save it with one")
        if tokenizer.vocab_size > config.tgt_vocab_size:
            raise InputError(
                f"the tokenizer has {tokenizer.vocab_size} ids, but the model's vocabulary only {config.tgt_vocab_size}"
            )
        if batch_size is not None:
            batch_size = as_int(batch_size, "batch_size", least=1)
        self._keep_special_tokens = as_bool(keep_special_tokens, "keep_special_tokens")
        if self._keep_special_tokens:
            check_special_tokens_to_keep(tokenizer)
        if tokenizer.source_prefix and model.start_token:
            warnings.warn("the tokenizer's source prefix has no effect; put it in each prompt", stacklevel=3)
        if options.mbr:
            raise InputError("mbr compares texts, so it needs a Translator")
        variables = on_auto_mesh(variables)
        require_cached_decoding(model, variables)
        self._model, self._banned = model, banned_ids(tokenizer, config.tgt_vocab_size, self._keep_special_tokens)
        self._tokenizer, self._options, self._max_length = tokenizer, options, options.max_length or _DEFAULT_MAX_LENGTH
        self._engine = Engine(DecodingWeights(model, variables), tokenizer.eos_id)
        self._batch_size = batch_size or _BATCH_SIZE

    def __call__(self, prompts: Iterable[str], first_line: int = 1) -> list[str]:
        prompts, max_len = as_texts(prompts, "prompts"), self._model.config.max_len
        lines = range(first_line, first_line + len(prompts))
        check_input(prompts, self._tokenizer, "prompt", lines)
        rows, room = self._encode(prompts), max_len + 1 - self._max_length  # The last new token is never read.
        for line, size in enumerate(map(len, rows), first_line):
            if size > room:
                raise InputError(
                    f"line {line}: a prompt of {size} tokens and max_length ({self._max_length}) "
                    f"exceed max_len ({max_len}); shorten one of them"
                )
        new: list[list[int]] = [[] for _ in rows]
        requests = self._requests(rows, first_line)
        with contextlib.closing(self._engine.run(requests, self._options, self._banned, self._batch_size)) as results:
            for request, hypotheses in results:
                if not np.isfinite(hypotheses.scores[0]):
                    raise InputError(f"line {first_line + request.index} has no continuation: the model gives NaN")
                new[request.index] = hypotheses.tokens[0, : hypotheses.lengths[0]].tolist()
        return list(map(self._text, prompts, rows, new))

    def _requests(self, rows: list[list[int]], first_line: int) -> list[Request]:
        """A prompt's last token is the search's first input."""
        options, key = self._options, jax.random.key(self._options.seed, impl="threefry2x32")
        keys = (tuple(_key_for_line(key, first_line + index).tolist()) for index in range(len(rows)))
        return [
            Request(index, ids[:-1], ids[-1], self._max_length, key=line_key, candidates=options.candidates)
            for index, (ids, line_key) in enumerate(zip(rows, keys, strict=True))
        ]

    def _encode(self, prompts: list[str]) -> list[list[int]]:
        tokenizer = self._tokenizer
        plain = tokenizer.encode_plain(prompts)
        if self._model.start_token:  # A chat template may already begin with it.
            return [ids if ids[:1] == [tokenizer.start_id] else [tokenizer.start_id, *ids] for ids in plain]
        # A pretrained tokenizer knows what goes before a text. No end token may come after it.
        end = [tokenizer.eos_id]
        rows = [
            ids[:-1] if ids[-1:] == end != plain_ids[-1:] else ids
            for ids, plain_ids in zip(tokenizer.encode_all(prompts), plain, strict=True)
        ]
        return [ids or [tokenizer.start_id] for ids in rows]

    def _text(self, prompt: str, ids: list[int], new: list[int]) -> str:
        """Decoded alone, the new tokens would lose their leading space."""
        decode = functools.partial(self._tokenizer.decode, keep_special_tokens=self._keep_special_tokens)
        before, whole = decode(ids), decode(ids + new)
        text = whole[len(before) :] if whole.startswith(before) else decode(new)
        lost_its_space = prompt[-1:].isspace() and not before[-1:].isspace()
        return text.removeprefix(" ") if lost_its_space else text


def require_language_model(model: Model) -> LanguageModel:
    if not isinstance(model, LanguageModel):
        hint = "; use `translate` or Translator" if isinstance(model, Transformer) else ""
        raise InputError(f"generate takes a language model such as GPT-2, not a {type(model).__name__}{hint}")
    return model


@jax.jit
def _key_for_line(seed_key: jax.Array, line: int) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(seed_key, line - 1))
