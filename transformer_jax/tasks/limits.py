"""The limits on length that follow a corpus, and the refusal of a run whose defaults would drop much of one."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.encoded import MOST_DROPPED, EncodedCorpus, Trainable
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.tokenizers.spelling import Losses
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig
from transformer_jax.progress import log

_MOST_MISFITS = 0.01  # Up to this share, targets that a search could not write are taken for noise.


def length_limits(config: RunConfig, model: TransformerConfig) -> dict[str, int]:
    """The least of them applies."""
    return {
        "data.max_length": config.data.max_length,
        "model.max_len": model.max_len,
        "training.batch_tokens": config.training.batch_tokens,
    }


def decoding_for(options: DecodingOptions, pairs: Sequence[EncodedCorpus], given: Collection[str]) -> DecodingOptions:
    """Widens the limits that are not `given`, so that the model can read and write text like `pairs`."""
    limits: dict[str, Any] = {}
    for corpus in filter(len, pairs):
        sources, targets = corpus.source.lengths, corpus.target.lengths
        if sources.max() > options.max_source_tokens:
            limits["max_source_tokens"] = max(limits.get("max_source_tokens", 0), int(sources.max()))
        cap = options.max_length or sources * 3 // 2 + 50  # As a search has it.
        if np.mean(targets > cap) > _MOST_MISFITS:
            limits["max_length"] = max(limits.get("max_length", options.min_length), int(targets.max()))
        if np.mean(targets <= options.min_length) > _MOST_MISFITS:  # It does not count the end token.
            limits["min_length"] = min(limits.get("min_length", options.min_length), int(targets.min()) - 1)
    limits = {name: limit for name, limit in limits.items() if name not in given}
    for name, limit in limits.items():
        log.info("decoding.%s is %d, to fit the training pairs", name, limit)
    return dataclasses.replace(options, **limits)


def require_few_dropped(
    corpus: Corpus,
    trainable: Trainable,
    losses: Losses,
    config: RunConfig,
    model: TransformerConfig,
    has_max_length: bool,
) -> None:
    """It does not count the pairs that the config asks to drop, nor those with an empty side, which teach nothing."""
    limits, count, causes = length_limits(config, model), 0, []
    if losses.places and config.data.drop_lossy is None:
        extend = "tokenizer.extend=true to add characters, or " * (config.tokenizer.extend is False)
        count += len(losses.places)
        causes.append(f"{losses}; set {extend}data.drop_lossy=true to leave these out, or false to train on them")
    limit = min(limits.values())
    if trainable.too_long and not (has_max_length and config.data.max_length == limit):
        keys = [key for key in ("model.max_len", "training.batch_tokens") if limits[key] == limit]
        if "model.max_len" in keys and config.training.init_from and model.positions == "learned":
            longer = "start from a model with more positions"
        else:
            longer = f"raise {' and '.join(keys or ['data.max_length'])}"
        count += trainable.too_long
        causes.append(
            f"{trainable.too_long:,} have more than {limit} tokens; {longer}, "
            f"or set data.max_length={limit} to leave these out"
        )
    if count > MOST_DROPPED * corpus.size:
        raise InputError(
            f"{corpus.name}: the run would drop {count:,} of {corpus.size:,} ({count / corpus.size:.1%}), and by "
            f"default drops at most {MOST_DROPPED:.0%}: {'; '.join(causes)}"
        )
