"""Config keys that have no effect in a run. Those that could mislead are errors, and the rest give a warning."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax

from transformer_jax import registry
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.migrate import FORMER_DEFAULTS
from transformer_jax.config.resolve import flatten
from transformer_jax.config.schema import RunConfig
from transformer_jax.errors import InputError

# The keys that turn text into batches.
BATCH_KEYS = (
    "data.train", "data.split", "data.drop_duplicates", "data.max_length_ratio", "data.synthetic", "data.max_length",
    "data.cache_dir", "data.sampling_temperature", "data.drop_lossy", "tokenizer", "training.batch_tokens",
    "training.batch_tokens_per_device", "training.length_multiple",
)  # fmt: skip
TRANSLATION_KEYS = (*BATCH_KEYS, "data.valid", "data.source_prefix", "validation.tokenize", "validation.batch_size")
# The keys that take effect only if the task reads them.
TASK_KEYS = (*TRANSLATION_KEYS, "denoising", "speech")

_DEFAULTS = flatten(RunConfig().model_dump(mode="json"))
_MAX_KEYS_NAMED = 4


def refuse_keys(config: RunConfig, keys: Sequence[str], reason: str, *, but: Sequence[str] = ()) -> None:
    """Raises if any of `keys` differs from its default. Being set is not enough: a stored config sets every key."""
    for key, value in flatten(config.model_dump(mode="json")).items():
        is_default = value in (_DEFAULTS.get(key), (_DEFAULTS | FORMER_DEFAULTS).get(key))
        if is_under(key, keys) and not is_under(key, but) and not is_default:
            raise InputError(f"{key} has no effect: {reason}")


def is_under(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def warn_about_ignored_keys(
    user: RunConfig,
    stored: dict,
    config: RunConfig,
    bundle: Bundle,
    *,
    step: int,
    validation_sets: int,
    tokenizer_keys: Collection[str],
) -> None:
    """Warns instead of raising, so that one config suits several kinds of run. A resumed run does not warn again.

    Args:
        user: The config as it was given.
        stored: The config of the run that is resumed, if any.
        config: The resolved config.
        tokenizer_keys: The names in the tokenizer section that took effect.
    """
    values, before = flatten(user.model_dump(mode="json", exclude_unset=True)), flatten(stored)
    defaults = _DEFAULTS | {"tokenizer.vocab_size": None}  # Its real default follows the corpus.
    changed = [key for key, value in values.items() if value not in (defaults.get(key), before.get(key), {})]
    for keys, is_ignored, reason in _table(config, bundle, step, validation_sets, tokenizer_keys):
        if is_ignored:
            warn_of_no_effect([key for key in changed if is_under(key, keys.split())], reason)
    for name, value in dataclasses.asdict(bundle.model.config).items():
        if values.get(f"model.{name}", value) not in (value, before.get(f"model.{name}", value)):
            cause = "the tokenizer" if "vocab" in name else f"the class {type(bundle.model).__name__}"
            warn_of_no_effect([f"model.{name}"], f"{cause} makes it {value}")


def warn_of_no_effect(keys: Sequence[str], reason: str) -> None:
    if keys:
        named = ", ".join(keys[:_MAX_KEYS_NAMED]) + ", ..." * (len(keys) > _MAX_KEYS_NAMED)
        warnings.warn(f"{named} {'has' if len(keys) == 1 else 'have'} no effect: {reason}", stacklevel=1)


def _table(
    config: RunConfig, bundle: Bundle, step: int, validation_sets: int, tokenizer_keys: Collection[str]
) -> list[tuple[str, Any, str]]:
    """Each row has keys or sections, the condition under which they are ignored, and the reason."""
    data, training, tokenizer, model = config.data, config.training, config.tokenizer, bundle.model.config
    origin, decoding = training.init_from, bundle.decoding
    unused = {f"tokenizer.{name}" for name, _ in tokenizer if name not in tokenizer_keys}
    for_extending = set() if tokenizer.extend else unused & {"tokenizer.new_pieces", "tokenizer.reserved"}
    for_learning = " ".join(unused - for_extending)
    is_built_in = not registry.custom_parts(bundle.model)  # A user's code may read any field of the model.
    decoder_only = not getattr(bundle.model, "has_encoder", True)
    directions = sum(1 + files.both_ways for files in data.corpora) or data.synthetic
    limit, limited_by = model.max_len, "model.max_len"
    if training.length_multiple and training.batch_tokens < limit:  # The task packs rows, and a batch holds a row.
        limit, limited_by = training.batch_tokens, "training.batch_tokens"
    return [
        (" ".join(for_extending), True, "tokenizer.extend is not set"),
        (for_learning, origin, f"training.init_from ({origin}) brings its own tokenizer"),
        (for_learning, tokenizer_keys and not origin and tokenizer.path, "tokenizer.path gives the tokenizer"),
        (for_learning, tokenizer_keys and not origin and not tokenizer.path, "the tokenizer is learned from this text"),
        (for_learning, training.teacher and not (origin or tokenizer_keys), "training.teacher brings its tokenizer"),
        ("training.teacher_weight training.teacher_temperature", not training.teacher, "training.teacher is not set"),
        ("tokenizer.extend", origin and not directions, "data.train gives no text"),
        ("data.sampling_temperature", directions == 1, "there is only one corpus"),
        ("data.train.weight", len(data.corpora) == 1, "there is only one corpus"),
        ("data.valid.name", validation_sets == 1, "there is only one validation set"),
        ("data.synthetic", data.train, "data.train is set"),
        ("data.dir", not (data.train or data.valid), "the config names no file"),
        ("data.max_length", data.max_length > limit, f"{limited_by} limits lengths to {limit}"),
        (
            "training.batch_tokens_per_device",
            (training.batch_tokens_per_device or 0) * jax.device_count() != training.batch_tokens,
            f"training.batch_tokens is {training.batch_tokens}",
        ),
        ("model.preset", origin, f"training.init_from ({origin}) brings its architecture"),
        (
            "model.relative_buckets model.relative_max_distance model.share_relative_bias",
            is_built_in and model.positions != "relative",
            "model.positions is not relative",
        ),
        (
            "model.rotary_base model.rotary_scaling model.rotary_original_len",
            is_built_in and model.positions != "rotary",
            "model.positions is not rotary",
        ),
        ("model.rotary_original_len", is_built_in and model.rotary_scaling == 1, "model.rotary_scaling is 1"),
        ("model.experts_per_token", is_built_in and model.num_experts == 1, "model.num_experts is 1"),
        (
            "model.num_encoder_layers model.encoder_layer model.share_embeddings",
            decoder_only,
            "a language model has no encoder",
        ),
        (
            "decoding.max_source_tokens decoding.n_best decoding.mbr decoding.summarizes decoding.text_steps",
            decoder_only,
            "generate does not take it",
        ),
        ("decoding", not hasattr(bundle.model, "decode_step"), "the model does not decode"),
        ("decoding.beam_size", decoding.samples and decoding.beam_size > 1, "the model's default is to sample"),
        (
            "training.profile_step",
            not step < (training.profile_step or 0) <= training.max_steps,
            "the run does not take that step",
        ),
        (
            "validation checkpoint.keep_best",
            not validation_sets,
            "the run has no validation set; set data.valid or data.split.valid",
        ),
        (
            "validation.tokenize validation.batch_size",
            validation_sets and not (directions or data.valid),
            "no text is translated",
        ),
    ]
