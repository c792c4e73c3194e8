"""The defaults that follow the corpus: the vocabulary, the model's size and the schedule."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax.data.corpus import Corpus
from transformer_jax.data.selection import even_sample
from transformer_jax.training.config import RunConfig
from transformer_jax.training.config_file import validated

_OWN_MODEL = {"model.d_model", "model.num_encoder_layers", "model.num_decoder_layers"}
_LAYOUT = {"model.pre_norm": True, "model.share_embeddings": True, "model.tie_output": True}
_MUON = {"training.optimizer": "muon", "training.weight_decay": 0.1, "training.clip_norm": 1.0}
KEYS = (
    "tokenizer.vocab_size", *sorted(_OWN_MODEL), "model.num_heads", "model.d_ff", "model.dropout", *_LAYOUT, *_MUON,
    "training.learning_rate", "training.batch_tokens", "training.micro_batch_tokens", "training.max_steps",
    "training.warmup_steps", "training.schedule", "decoding.length_penalty",
)  # fmt: skip

_BYTES_A_TOKEN = 4
_EPOCHS, _FINE_TUNING_EPOCHS = 20, 3
_ADAM_RATE = 5e-4


class _Size(NamedTuple):
    most_tokens: float
    d_model: int
    encoder_layers: int
    decoder_layers: int
    dropout: float
    batch_tokens: int
    muon_rate: float


_SIZES = (
    _Size(3e6, 128, 4, 2, 0.2, 2304, 0.005),
    _Size(3e7, 256, 6, 3, 0.1, 8192, 0.003),
    _Size(math.inf, 512, 6, 6, 0.1, 25_000, 0.002),
)


def for_corpora(config: RunConfig, corpora: Sequence[Corpus]) -> RunConfig:
    """`config` for a new run, with a value for each of `KEYS` that it needs and leaves unset."""
    given, (tokens, characters) = _given(config), _measure(corpora)
    size, fine_tunes = next(size for size in _SIZES if tokens <= size.most_tokens), bool(config.training.init_from)
    seen = tokens * (_FINE_TUNING_EPOCHS if fine_tunes else _EPOCHS)
    batch_tokens = given.get("training.batch_tokens", _rounded(tokens / 50, 256, 512, size.batch_tokens))
    steps = _rounded(seen / batch_tokens, 100, 300, 100_000)
    # The warm-up ignores a given `max_steps`, so that raising that extends the same run.
    defaults = {"training.batch_tokens": batch_tokens, "training.warmup_steps": min(steps // 10, 4000)}
    if batch_tokens > 8192 and "training.batch_tokens" not in given:
        defaults["training.micro_batch_tokens"] = 6400
    if "training.max_steps" not in given:
        defaults |= {"training.max_steps": steps, "training.schedule": "linear"}
    if not fine_tunes:
        defaults["tokenizer.vocab_size"] = _rounded(5.5 * tokens**0.5 + characters, 500, 500, 32_000)

    optimizer: dict[str, Any] = {"training.optimizer": "adam"}
    if "training.warmup_steps" not in given:  # After a short warm-up, the paper's formula gives too high a rate.
        optimizer["training.learning_rate"] = _ADAM_RATE
    if not fine_tunes and not given.keys() >= _OWN_MODEL:
        defaults |= _model(size, given.get("model.d_model", size.d_model))
        optimizer |= {} if "training.optimizer" in given else _MUON
    if (optimizer | given)["training.optimizer"] == "muon":
        optimizer["training.learning_rate"] = size.muon_rate
    return _completed(config, defaults | optimizer)


def as_stored(config: RunConfig, stored: dict) -> RunConfig:
    """`config` for a run that resumes. It keeps the defaults that it started with, whichever release chose them."""
    return _completed(config, {key: value for key, value in flatten_dict(stored, sep=".").items() if key in KEYS})


def _model(size: _Size, d_model: int) -> dict[str, Any]:
    return _LAYOUT | {
        "model.d_model": d_model,
        "model.num_heads": math.gcd(d_model, 4 if d_model < 512 else 8),
        "model.d_ff": d_model * (2 if size is _SIZES[0] else 4),
        "model.num_encoder_layers": size.encoder_layers,
        "model.num_decoder_layers": size.decoder_layers,
        "model.dropout": size.dropout,
        "decoding.length_penalty": 1.5 if size is _SIZES[0] else 0.6,
    }


def _measure(corpora: Sequence[Corpus]) -> tuple[float, int]:
    """About how many target tokens there are, and how many different characters, before there is a tokenizer."""
    pairs, sample = sum(corpus.size for corpus in corpora), even_sample(corpora)
    tokens = sum(len(target.encode()) / _BYTES_A_TOKEN + 1 for _, target in sample)
    return tokens * pairs / len(sample), len(set("".join(itertools.chain(*sample))))


def _rounded(value: float, multiple: int, least: int, most: int) -> int:
    return min(max(round(value / multiple) * multiple, least), most)


def _given(config: RunConfig) -> dict[str, Any]:
    return flatten_dict(config.model_dump(exclude_unset=True), sep=".")


def _completed(config: RunConfig, defaults: dict[str, Any]) -> RunConfig:
    return validated(unflatten_dict(defaults | _given(config), sep="."))
