"""The defaults that follow the corpus (vocabulary, size, schedule) and the device, and those that a run keeps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax.config.loading import settings_of, validated
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.buckets import SOURCE_SLOTS
from transformer_jax.data.batching.packing import round_up
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.selection import even_sample
from transformer_jax.runtime.devices import length_multiple

_OWN_MODEL = {"model.d_model", "model.num_encoder_layers", "model.num_decoder_layers"}
_OF_TWO_STACKS = {
    "model.num_encoder_layers",
    "model.share_embeddings",
    "model.token_dropout",
    "decoding.length_penalty",
}
_LAYOUT = {
    "model.pre_norm": True,
    "model.norm": "rms",
    "model.positions": "rotary",
    "model.activation": "silu",
    "model.gated": True,
    "model.use_bias": False,
    "model.share_embeddings": True,
    "model.tie_output": True,
}
KEYS = (
    "tokenizer.vocab_size", *sorted(_OWN_MODEL), "model.num_heads", "model.d_ff",
    "model.token_dropout", *_LAYOUT, "training.optimizer", "training.learning_rate", "training.weight_decay",
    "training.clip_norm", "training.batch_tokens", "training.max_steps",
    "training.warmup_steps", "training.schedule", "decoding.length_penalty", "data.max_length",
)  # fmt: skip
# These follow what the tokenizer makes of the corpus.
_TOKENIZED_KEYS = (
    "tokenizer.extend", "data.drop_lossy", "training.first_new_ids", "decoding.max_source_tokens",
    "decoding.min_length", "decoding.max_length",
)  # fmt: skip
# These follow the device that a run starts on.
DEVICE_KEYS = ("training.micro_batch_tokens", "training.length_multiple", "training.scan_layers")
# A scan copies all that each layer keeps, which slows every step. Up to this depth, compiling is the lesser cost.
_MOST_UNROLLED_LAYERS = 24

_OF_THE_TEXT = ("decoding.summarizes", "decoding.text_steps")
_BYTES_A_TOKEN = 4
_EPOCHS, _FINE_TUNING_EPOCHS = 20, 3
_ADAM_RATE = 5e-4
_RATE_TIMES_DECAY_TIMES_STEPS = 12


class _Size(NamedTuple):
    most_tokens: float
    d_model: int
    encoder_layers: int
    decoder_layers: int
    widening: float
    token_dropout: float
    batch_tokens: int
    muon_rate: float
    length_penalty: float


_SIZES = (
    _Size(3e6, 128, 4, 2, 1.5, 0.1, 2304, 0.01, 1.5),
    _Size(3e7, 256, 6, 3, 2.75, 0.05, 8192, 0.004, 1.0),
    _Size(math.inf, 512, 6, 6, 2.75, 0.0, 25_000, 0.002, 0.6),
)


def for_corpora(config: RunConfig, corpora: Sequence[Corpus], decoder_only: bool = False) -> RunConfig:
    """`config` for a new run, with a value for each of `KEYS` that it needs and leaves unset."""
    given = _given(config)
    if given.keys() >= set(KEYS):  # As when a run resumes.
        return config
    tokens, source_tokens, longest, characters = _measure(corpora)
    size, fine_tunes = next(size for size in _SIZES if tokens <= size.most_tokens), bool(config.training.init_from)
    chooses_model = not fine_tunes and not given.keys() >= _OWN_MODEL - (_OF_TWO_STACKS if decoder_only else set())
    room = round_up(min(config.data.max_length, longest), 256)
    batch_tokens = given.get("training.batch_tokens", max(_rounded(tokens / 50, 256, 512, size.batch_tokens), room))
    batches = max(tokens, source_tokens / SOURCE_SLOTS) / batch_tokens
    # The warm-up and the decay ignore a given `max_steps`, so that raising that extends the same run.
    steps = _rounded(batches * (_FINE_TUNING_EPOCHS if fine_tunes else _EPOCHS), 100, 300, 100_000)

    defaults = _schedule(given, batch_tokens, steps) | _optimizer(given, size, steps, chooses_model)
    if not (fine_tunes or config.tokenizer.path):
        defaults["tokenizer.vocab_size"] = _rounded(5.5 * tokens**0.5 + characters, 500, 500, 32_000)
    if chooses_model:
        defaults |= _model(size, given.get("model.d_model", size.d_model))
        if len({corpus.direction[1] for corpus in corpora}) > 1:  # It would hide their tags too.
            defaults["model.token_dropout"] = 0.0
        if config.tokenizer.is_separate:
            defaults["model.share_embeddings"] = False
        if decoder_only:
            defaults = {key: value for key, value in defaults.items() if key not in _OF_TWO_STACKS}
            defaults["model.num_decoder_layers"] = size.encoder_layers + size.decoder_layers
    return completed(config, defaults)


def as_stored(config: RunConfig, stored: dict) -> RunConfig:
    """`config` for a run that resumes. It keeps the defaults that it started with, whichever release chose them."""
    values = flatten_dict(stored, sep=".")
    kept = {key: values[key] for key in (*KEYS, "validation.mode", *_OF_THE_TEXT) if key in values}
    config = completed(config, kept | {key: values[key] for key in _TOKENIZED_KEYS if key in values})
    if config.training.lora and config.training.lora.unfrozen is None:
        config = changed(config, {"training.lora.unfrozen": values.get("training.lora.unfrozen")})
    return _with_device_keys(config, values)


def with_max_length(
    config: RunConfig, asked: RunConfig, max_length: int, corpora: Sequence[Corpus], device: Any
) -> RunConfig:
    """`config`, with the batch and the schedule that `asked` would have got if it had set this `data.max_length`."""
    chosen = with_row_lengths(for_corpora(changed(asked, {"data.max_length": max_length}), corpora), device)
    return completed(chosen, _given(config))


def with_row_lengths(config: RunConfig, device: Any) -> RunConfig:
    return _with_device_keys(
        config, {"training.length_multiple": length_multiple(device, config.training.batch_tokens)}
    )


def with_scan_layers(config: RunConfig, depth: int, device: Any) -> RunConfig:
    scans = depth > _MOST_UNROLLED_LAYERS and device.platform != "cpu"
    return _with_device_keys(config, {"training.scan_layers": scans})


def _with_device_keys(config: RunConfig, values: dict[str, Any]) -> RunConfig:
    """For these keys, null is the same as unset."""
    given = _given(config)
    unset = {key: values[key] for key in DEVICE_KEYS if key in values and given.get(key) is None}
    return validated(unflatten_dict(given | unset, sep="."))


def _schedule(given: dict, batch_tokens: int, steps: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"training.batch_tokens": batch_tokens, "training.warmup_steps": min(steps // 10, 4000)}
    if "training.max_steps" not in given:
        defaults |= {"training.max_steps": steps, "training.schedule": "linear"}
    return defaults


def _optimizer(given: dict, size: _Size, steps: int, chooses_model: bool) -> dict[str, Any]:
    name = given.get("training.optimizer", "muon" if chooses_model else "adam")
    defaults: dict[str, Any] = {"training.optimizer": name}
    if chooses_model and name == "muon":
        decay = round(min(_RATE_TIMES_DECAY_TIMES_STEPS / (size.muon_rate * steps), 0.5), 2)
        defaults |= {"training.learning_rate": size.muon_rate, "training.weight_decay": decay, "training.clip_norm": 1}
    elif "training.warmup_steps" not in given:  # After a short warm-up, the paper's formula gives too high a rate.
        defaults["training.learning_rate"] = _ADAM_RATE
    return defaults


def _model(size: _Size, d_model: int) -> dict[str, Any]:
    return _LAYOUT | {
        "model.d_model": d_model,
        "model.num_heads": math.gcd(d_model // 2, 4 if d_model < 512 else 8),  # Rotary heads have an even width.
        "model.d_ff": round(d_model * size.widening),
        "model.num_encoder_layers": size.encoder_layers,
        "model.num_decoder_layers": size.decoder_layers,
        "model.token_dropout": size.token_dropout,
        "decoding.length_penalty": size.length_penalty,
    }


def _measure(corpora: Sequence[Corpus]) -> tuple[float, float, int, int]:
    """About how many target and source tokens there are, the most that a text could have, and the characters."""
    pairs, sample = sum(corpus.size for corpus in corpora), even_sample(corpora)
    sizes = [[len(text.encode()) for text in side] for side in zip(*sample, strict=True)]
    source, target = (sum(size / _BYTES_A_TOKEN + 1 for size in side) * pairs / len(sample) for side in sizes)
    return target, source, max(map(max, sizes)) + 1, len(set("".join(itertools.chain(*sample))))


def _rounded(value: float, multiple: int, least: int, most: int) -> int:
    return min(max(round(value / multiple) * multiple, least), most)


def _given(config: RunConfig) -> dict[str, Any]:
    """`lora: {}` turns LoRA on, and flattening would drop it."""
    settings = config.model_dump(exclude_unset=True)
    return flatten_dict(settings, is_leaf=lambda path, _: path == ("training", "lora"), sep=".")


def completed(config: RunConfig, defaults: Mapping[str, Any]) -> RunConfig:
    """`config`, with these values for the dotted keys that it leaves unset."""
    return validated(unflatten_dict(dict(defaults) | _given(config), sep="."))


def changed(config: RunConfig, values: Mapping[str, Any]) -> RunConfig:
    """`config`, with these values for dotted keys, whether it sets them or not."""
    return validated(settings_of(config.model_dump(exclude_unset=True), values))
