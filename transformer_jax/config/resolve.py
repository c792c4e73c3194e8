"""From the keys that a user set to a complete config: one function merges every source of defaults."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax.traverse_util import empty_node, flatten_dict

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.loading import settings_of, validated
from transformer_jax.config.schema import PRESETS, RunConfig
from transformer_jax.data.batching.buckets import MAX_SOURCE_RATIO
from transformer_jax.data.batching.packing import round_up
from transformer_jax.data.corpus import Corpus, even_sample
from transformer_jax.runtime.devices import length_multiple

Settings = Mapping[str, Any]  # Values by dotted key.

# Keys whose defaults follow the size of the corpus or the preset.
CORPUS_KEYS = (
    "tokenizer.vocab_size", "model.d_model", "model.num_encoder_layers", "model.num_decoder_layers", "model.num_heads",
    "model.d_ff", "model.token_dropout", "training.optimizer", "training.learning_rate", "training.weight_decay",
    "training.clip_norm", "training.batch_tokens", "training.max_steps", "training.warmup_steps", "training.schedule",
    "decoding.length_penalty", "data.max_length",
    *dict.fromkeys(f"model.{name}" for preset in PRESETS.values() for name in preset.fields),
)  # fmt: skip
# For these keys, null means "choose for me", as if the key were unset.
_AUTOMATIC_KEYS = (
    "model.preset", "tokenizer.extend", "data.cache_dir", "training.first_new_ids", "training.lora.unfrozen",
    "training.micro_batch_tokens", "training.parallel_micro_batches", "training.length_multiple",
    "training.scan_layers",
)  # fmt: skip
# A resumed run keeps its stored values for these keys, even if this release or this device has other defaults.
# Any other key that is removed from a config returns to its default.
_KEPT_KEYS = {
    *CORPUS_KEYS, *_AUTOMATIC_KEYS, "data.drop_lossy", "validation.mode", "decoding.max_source_tokens",
    "decoding.min_length", "decoding.max_length", "decoding.summarizes", "decoding.text_steps",
} - {"data.cache_dir"}  # fmt: skip
# A scan copies each layer's saved activations, which slows every step. Up to this depth, compiling costs less.
_MAX_UNROLLED_LAYERS = 24
# It decides the dropout masks, so it does not follow the cores. On two cores, four are no faster, and eight are slower.
_CPU_MICRO_BATCHES = 2


def resolve(
    user: RunConfig,
    *,
    task: Settings | None = None,
    data: Settings | None = None,
    device: jax.Device | None = None,
    packs_rows: bool = False,
    stored: Mapping[str, Any] | None = None,
    pretrained: Bundle | None = None,
    scannable_layers: int | None = None,
    separable: bool = False,
) -> RunConfig:
    """Merges the sources of a config. In rising priority: architecture, task, data, device, stored run, user.

    Args:
        user: The config as it was given. Only the keys that it sets count.
        task: The task's defaults.
        data: The defaults that follow from the training data.
        device: The device that the run starts on.
        packs_rows: Whether the task packs sequences, and so needs the device's `training.length_multiple`.
        stored: The config of the run that is resumed.
        pretrained: The model of `training.init_from`. Its architecture takes the place of a preset's.
        scannable_layers: How many layers `training.scan_layers` would scan, once the model is known.
        separable: Whether the loss is the same if the batch is split into micro-batches.
    """
    given = {key: value for key, value in set_keys(user).items() if value is not None or key not in _AUTOMATIC_KEYS}
    kept = {key: value for key, value in flatten(stored or {}).items() if key in _KEPT_KEYS}
    if not user.training.lora:
        kept.pop("training.lora.unfrozen", None)
    defaults = {**(task or {}), **(data or {})}
    merged = validated(settings_of(defaults | kept | given))
    of_device = _device_defaults(merged, device, packs_rows, scannable_layers, separable) if device else {}
    return validated(settings_of(_architecture(merged, pretrained) | defaults | of_device | kept | given))


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens nested settings to dotted keys. An empty section stays, because `lora: {}` turns LoRA on."""
    flat = flatten_dict(dict(settings), keep_empty_nodes=True, is_leaf=lambda path, _: path[:-1] == ("extra",), sep=".")
    return {key: {} if value is empty_node else value for key, value in flat.items() if key}


def set_keys(config: RunConfig) -> dict[str, Any]:
    """The values that were set explicitly, by dotted key."""
    return flatten(config.model_dump(exclude_unset=True))


def _architecture(config: RunConfig, pretrained: Bundle | None) -> dict[str, Any]:
    if pretrained:
        return flatten({"model": dataclasses.asdict(pretrained.model.config), "decoding": vars(pretrained.decoding)})
    if config.training.init_from or not config.model.preset:
        return {}
    preset = PRESETS[config.model.preset]
    fields = dict(preset.fields) | ({"share_embeddings": False} if config.tokenizer.is_separate else {})
    return {f"model.{name}": value for name, value in fields.items()} | {"training.optimizer": preset.optimizer}


def _device_defaults(
    config: RunConfig, device: jax.Device, packs_rows: bool, scannable_layers: int | None, separable: bool
) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    batch_tokens = config.training.batch_tokens
    if per_device := config.training.batch_tokens_per_device:
        defaults["training.batch_tokens"] = batch_tokens = per_device * jax.device_count()
    if packs_rows and (config.data.train or config.data.synthetic):
        defaults["training.length_multiple"] = length_multiple(device, batch_tokens)
    defaults["training.parallel_micro_batches"] = _CPU_MICRO_BATCHES if separable and device.platform == "cpu" else 1
    if scannable_layers is not None:
        defaults["training.scan_layers"] = scannable_layers > _MAX_UNROLLED_LAYERS and device.platform != "cpu"
    return defaults


# The defaults that follow from a text corpus.

_BYTES_PER_TOKEN = 4
_EPOCHS, _FINE_TUNING_EPOCHS = 20, 3
_ADAM_LEARNING_RATE = 5e-4
_T5_LEARNING_RATE = 0.01  # For Adafactor, whose steps are relative to the size of each weight.
_TOTAL_WEIGHT_DECAY = 12  # The learning rate times the weight decay times the number of steps.


class _Size(NamedTuple):
    max_tokens: float
    d_model: int
    encoder_layers: int
    decoder_layers: int
    feed_forward_ratio: float
    token_dropout: float
    batch_tokens: int
    muon_learning_rate: float
    length_penalty: float


_SIZES = (
    _Size(3e6, 128, 4, 2, 1.5, 0.1, 2304, 0.01, 1.5),
    _Size(3e7, 256, 6, 3, 2.75, 0.05, 8192, 0.004, 1.0),
    _Size(math.inf, 512, 6, 6, 2.75, 0.0, 25_000, 0.002, 0.6),
)


class CorpusStatistics(NamedTuple):
    """A corpus's size. Tokens are estimated from bytes, because the tokenizer is trained only afterwards.

    Attributes:
        vocabulary_tokens: The size of the text that the default vocabulary follows.
        longest: The most tokens that a text could have.
        characters: How many different characters there are.
        preset: The default of `model.preset` for a new model.
        sentinels: How many ids a new vocabulary needs for sentinels.
    """

    source_tokens: float
    target_tokens: float
    vocabulary_tokens: float
    longest: int
    characters: int
    target_languages: int
    decoder_only: bool
    preset: str = "modern"
    sentinels: int = 0

    @classmethod
    def of(cls, corpora: Sequence[Corpus], decoder_only: bool = False) -> "CorpusStatistics":
        pairs, sample = sum(corpus.size for corpus in corpora), even_sample(corpora)
        sizes = [[len(text.encode()) for text in side] for side in zip(*sample, strict=True)]
        source, target = (sum(size / _BYTES_PER_TOKEN + 1 for size in side) * pairs / len(sample) for side in sizes)
        characters, languages = set("".join(itertools.chain(*sample))), {corpus.direction[1] for corpus in corpora}
        longest = max(map(max, sizes)) + 1
        return cls(source, target, target, longest, len(characters), len(languages), decoder_only)


def corpus_defaults(config: RunConfig, corpus: CorpusStatistics, max_length: int | None = None) -> dict[str, Any]:
    """A vocabulary size, a model and a schedule for `corpus`: values for keys that `config` leaves unset.

    They are consistent with the keys that it does set. `max_length` is a default for `data.max_length`.
    """
    given, tokens = set_keys(config), corpus.target_tokens
    size, is_fine_tuning = next(size for size in _SIZES if tokens <= size.max_tokens), bool(config.training.init_from)
    defaults: dict[str, Any] = {"data.max_length": max_length} if max_length else {}

    longest_row = round_up(min(max_length or config.data.max_length, corpus.longest), 256)
    usual_batch = max(_round_and_clip(tokens / 50, 256, 512, size.batch_tokens), longest_row)
    batch_tokens = given.get("training.batch_tokens", usual_batch)
    steps_per_epoch = max(tokens, corpus.source_tokens / MAX_SOURCE_RATIO) / batch_tokens
    # The warm-up and the weight decay ignore a given `max_steps`, so that raising it extends the same run.
    steps = _round_and_clip(steps_per_epoch * (_FINE_TUNING_EPOCHS if is_fine_tuning else _EPOCHS), 100, 300, 100_000)
    defaults |= {"training.batch_tokens": batch_tokens, "training.warmup_steps": min(steps // 10, 4000)}
    if "training.max_steps" not in given:
        defaults |= {"training.max_steps": steps, "training.schedule": "linear"}

    is_sized, optimizer = False, config.training.optimizer
    if not is_fine_tuning:
        defaults["model.preset"] = name = config.model.preset or corpus.preset
        is_sized, optimizer = PRESETS[name].grows_with_corpus, given.get("training.optimizer", PRESETS[name].optimizer)
        if not config.tokenizer.path:
            pieces = _round_and_clip(5.5 * corpus.vocabulary_tokens**0.5 + corpus.characters, 500, 500, 32_000)
            defaults["tokenizer.vocab_size"] = pieces + corpus.sentinels
    if is_sized:
        defaults |= _model_of_size(size, given.get("model.d_model", size.d_model), corpus)
    if is_sized and optimizer == "muon":
        weight_decay = round(min(_TOTAL_WEIGHT_DECAY / (size.muon_learning_rate * steps), 0.5), 2)
        defaults |= {"training.learning_rate": size.muon_learning_rate, "training.weight_decay": weight_decay}
        defaults["training.clip_norm"] = 1
    elif defaults.get("model.preset") == "t5" and optimizer == "adafactor":
        defaults["training.learning_rate"] = _T5_LEARNING_RATE
    elif "training.warmup_steps" not in given:  # After a short warm-up, the paper's formula peaks too high.
        defaults["training.learning_rate"] = _ADAM_LEARNING_RATE
    return {key: value for key, value in defaults.items() if key not in given or key == "model.preset"}


def _model_of_size(size: _Size, d_model: int, corpus: CorpusStatistics) -> dict[str, Any]:
    widths = {
        "model.d_model": d_model,
        "model.num_heads": math.gcd(d_model // 2, 4 if d_model < 512 else 8),  # Rotary heads have an even width.
        "model.d_ff": round(d_model * size.feed_forward_ratio),
    }
    if corpus.decoder_only:
        layers = size.encoder_layers + size.decoder_layers
        return widths | {"model.num_decoder_layers": layers, "model.output_bias": False}  # Llama has no such bias.
    return widths | {
        "model.num_encoder_layers": size.encoder_layers,
        "model.num_decoder_layers": size.decoder_layers,
        "model.token_dropout": size.token_dropout if corpus.target_languages == 1 else 0.0,  # Keep language tags.
        "decoding.length_penalty": size.length_penalty,
    }


def _round_and_clip(value: float, multiple: int, lowest: int, highest: int) -> int:
    return min(max(round(value / multiple) * multiple, lowest), highest)
