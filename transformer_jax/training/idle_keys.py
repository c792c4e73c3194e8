"""Config keys that a run's other settings leave with nothing to do."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

from flax.traverse_util import flatten_dict

from transformer_jax import registry
from transformer_jax.config.schema import RunConfig
from transformer_jax.tasks.limits import length_limits
from transformer_jax.tasks.task import Task
from transformer_jax.training.start import Given, Start

# Keys, or sections that end in a dot; whether they are idle; and why.
Rule = tuple[str, Any, str]

_MOST_NAMED = 4


def warn_of_idle_keys(asked: RunConfig, start: Start, given: Given) -> None:
    """A warning and no refusal, so that one config serves several kinds of run. A resumed run has had its warnings."""
    if start.is_finished:
        _warn(_changed_since_the_start(start), "the run is finished")
        return
    values, usual = _flat(asked, exclude_unset=True), _flat(RunConfig())
    del usual["tokenizer.vocab_size"]  # Its real default follows the corpus.
    changed = [key for key, value in values.items() if value not in (usual.get(key), start.stored_settings.get(key))]
    for rules in (_of_tokenizer(start), _of_data(start), _of_model(start), _of_training(start, given)):
        for keys, is_idle, reason in rules:
            if is_idle:
                _warn([key for key in changed if any(_matches(key, own) for own in keys.split())], reason)
    for name, value in dataclasses.asdict(start.bundle.model.config).items():
        if values.get(f"model.{name}", value) not in (value, start.stored_settings.get(f"model.{name}", value)):
            cause = "the tokenizer" if "vocab" in name else f"the class {type(start.bundle.model).__name__}"
            _warn([f"model.{name}"], f"{cause} makes it {value}")


def _changed_since_the_start(start: Start) -> list[str]:
    now, then = flatten_dict(start.record()["config"], sep="."), start.stored_settings
    sections = ("model.", "training.", "validation.", "decoding.")
    changed = [key for key in now if key.startswith(sections) and now[key] != then.get(key, now[key])]
    return [key for key in changed if key != "training.micro_batch_tokens"]


def _of_tokenizer(start: Start) -> Iterator[Rule]:
    settings, origin = start.config.tokenizer, start.config.training.init_from
    unread = {f"tokenizer.{name}" for name, _ in settings if name not in start.tokenizer_keys}
    of_extending = set() if settings.extend else unread & {"tokenizer.new_pieces", "tokenizer.reserved"}
    yield " ".join(of_extending), True, "tokenizer.extend is not set"
    others = " ".join(unread - of_extending)
    yield others, origin, f"training.init_from ({origin}) brings its own tokenizer"
    reason = "tokenizer.path gives the tokenizer" if settings.path else "the tokenizer is learned from this text"
    yield others, start.has_own_tokenizer, reason
    yield "tokenizer.extend", origin and not start.task.text_corpora.train, "data.train gives no text"


def _of_data(start: Start) -> Iterator[Rule]:
    data = start.config.data
    yield "data.sampling_temperature", len(start.task.text_corpora.train) == 1, "there is only one corpus"
    yield "data.valid.name", len(start.task.text_corpora.valid) == 1, "there is only one validation set"
    yield "data.synthetic", data.train, "data.train is set"
    yield "data.dir", not (data.train or data.valid), "the config names no file"
    yield "data.train.weight", len(data.corpora) == 1, "there is only one corpus"
    limits = length_limits(start.config, start.bundle.model.config)
    key = min(limits, key=limits.__getitem__)
    yield "data.max_length", data.max_length > limits[key], f"{key} limits lengths to {limits[key]}"


def _of_model(start: Start) -> Iterator[Rule]:
    model, decoding = start.bundle.model, start.bundle.decoding
    config, decoder_only = model.config, not getattr(model, "has_encoder", True)
    if not registry.own_parts(model):  # A user's code may read any field.
        relative = "model.relative_buckets model.relative_max_distance"
        yield relative, config.positions != "relative", "model.positions is not relative"
        yield "model.rotary_base", config.positions != "rotary", "model.positions is not rotary"
        yield "model.experts_per_token", config.num_experts == 1, "model.num_experts is 1"
    of_an_encoder = "model.num_encoder_layers model.encoder_layer model.share_embeddings"
    yield of_an_encoder, decoder_only, "a language model has no encoder"
    yield (
        "decoding.max_source_tokens decoding.n_best decoding.mbr decoding.summarizes decoding.text_steps",
        decoder_only,
        "generate does not take it",
    )
    yield "decoding.", not hasattr(model, "decode_step"), "the model does not decode"
    yield "decoding.beam_size", decoding.samples and decoding.beam_size > 1, "the model's default is to sample"


def _of_training(start: Start, given: Given) -> Iterator[Rule]:
    training, corpora = start.config.training, start.task.text_corpora
    validates = (
        corpora.valid or given.valid_batches is not None or type(start.task).valid_batches is not Task.valid_batches
    )
    is_in_the_run = start.progress.step < (training.profile_step or 0) <= training.max_steps
    yield "training.profile_step", training.profile_step and not is_in_the_run, "the run does not take that step"
    yield "training.peak_tflops", given.batches is not None or not corpora.train, "only packed text has a count of work"
    yield (
        "validation. checkpoint.keep_best",
        not validates,
        "the run has no validation set; set data.valid or data.split.valid",
    )
    yield "validation.tokenize validation.batch_size", validates and not corpora.valid, "no text is translated"


def _flat(config: RunConfig, exclude_unset: bool = False) -> dict[str, Any]:
    return flatten_dict(config.model_dump(mode="json", exclude_unset=exclude_unset), sep=".")


def _matches(key: str, pattern: str) -> bool:
    return key.startswith(pattern) if pattern.endswith(".") else key == pattern


def _warn(keys: list[str], reason: str) -> None:
    if keys:
        named = ", ".join(keys[:_MOST_NAMED]) + ", ..." * (len(keys) > _MOST_NAMED)
        warnings.warn(f"{named} {'has' if len(keys) == 1 else 'have'} no effect: {reason}", stacklevel=1)
