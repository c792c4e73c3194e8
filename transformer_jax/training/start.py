"""Which model a run trains: a new one, a pretrained one, or a checkpoint's."""

import dataclasses
import os
from typing import Any

import jax

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.run_checkpoints import bundle_of, read_record
from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path, weight_shapes
from transformer_jax.checkpoints.store import Checkpoint, saved_steps
from transformer_jax.config import defaults
from transformer_jax.config.resuming import require_same_run
from transformer_jax.config.schema import RunConfig
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.errors import InputError
from transformer_jax.inference.loading import read_bundle
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.tasks.corpora import Inputs
from transformer_jax.training import run_folder
from transformer_jax.training.state import Progress


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Where a run starts from. `config` has all its defaults; `checkpoint` is None for a new run."""

    config: RunConfig
    bundle: Bundle
    checkpoint: Checkpoint | None
    progress: Progress
    micro_batch_is_given: bool

    @classmethod
    def draw(cls, config: RunConfig, inputs: Inputs) -> "Blueprint":
        """Goes on from the last checkpoint if there is one, and otherwise learns a tokenizer. It writes nothing."""
        if config.validation.patience and not inputs.valid:
            raise InputError("validation.patience needs data.valid or data.split.valid")
        is_given = config.training.micro_batch_tokens is not None
        if saved_steps(config.checkpoint_dir):
            checkpoint = Checkpoint(config.checkpoint_dir)
            record = read_record(checkpoint)
            config = defaults.as_stored(config, record["config"])
            progress = Progress.from_json(record["progress"])
            return cls(config, _resumed_bundle(config, inputs, record), checkpoint, progress, is_given)
        run_folder.refuse_to_replace_a_model(config)
        config = defaults.for_corpora(config, inputs.train)
        bundle = _new_bundle(config, inputs)
        config = defaults.for_device(config, bundle.model.config, jax.local_devices()[0])
        return cls(config, bundle, None, Progress(), is_given)


def _new_bundle(config: RunConfig, inputs: Inputs) -> Bundle:
    """The model to train. It has variables only if they come from `training.init_from`."""
    origin = config.training.init_from
    if not origin:
        _configured(config, Bundle(Transformer(TransformerConfig()), {}, None))  # Finds mistakes before slow work.
        tokenizer = inputs.train_tokenizer(config)
        sizes = TransformerConfig(src_vocab_size=tokenizer.vocab_size, tgt_vocab_size=tokenizer.vocab_size)
        return _configured(config, Bundle(Transformer(sizes), {}, tokenizer))
    start = read_bundle(origin)
    if not isinstance(start.model, Transformer) or start.tokenizer is None:
        raise InputError(f"training.init_from needs an encoder-decoder model with a tokenizer, which {origin} is not")
    bundle = _configured(config, start)
    found, expected = shapes_by_path(start.variables["params"]), shapes_by_path(weight_shapes(bundle.model))
    check_tensors(found, expected, f"the config's model.* does not fit training.init_from ({origin})")
    return bundle


def _resumed_bundle(config: RunConfig, inputs: Inputs, record: dict) -> Bundle:
    """The checkpoint's model, if the config and the text still describe that run."""
    bundle = bundle_of(record, config.checkpoint_dir)
    if not config.training.init_from:
        # A key that has been taken out of the config is a change too.
        sizes = {name: getattr(bundle.model.config, name) for name in ("src_vocab_size", "tgt_vocab_size")}
        bundle = Bundle(Transformer(TransformerConfig(**sizes)), {}, bundle.tokenizer)
    bundle = _configured(config, bundle)
    require_same_run(record, resolved(config, bundle), inputs.fingerprints)
    return bundle


def resolved(config: RunConfig, bundle: Bundle) -> dict:
    """The config with every default filled in, and with paths that hold in any working directory."""
    settings = config.model_dump(mode="json")
    settings["model"], settings["decoding"] = (
        dataclasses.asdict(bundle.model.config),
        dataclasses.asdict(bundle.decoding),
    )
    for section in (settings["data"], settings["checkpoint"]):
        if section["dir"] and "://" not in section["dir"]:
            section["dir"] = os.path.abspath(os.path.expanduser(section["dir"]))  # noqa: PTH100, PTH111
    return settings


def _configured(config: RunConfig, bundle: Bundle) -> Bundle:
    model, decoding = (Transformer(_model_config(config, bundle.model.config)), _decoding(config, bundle.decoding))
    return bundle._replace(model=model, decoding=decoding).with_source_prefix(config.data.source_prefix)


def _model_config(config: RunConfig, base: TransformerConfig) -> TransformerConfig:
    given = config.model.model_dump(exclude_unset=True, exclude={"src_vocab_size", "tgt_vocab_size"})  # type: ignore[attr-defined]
    return _replace("model", base, given)


def _decoding(config: RunConfig, base: DecodingOptions) -> DecodingOptions:
    return _replace("decoding", base, config.decoding.model_dump(exclude_unset=True))  # type: ignore[attr-defined]


def _replace(section: str, base: Any, given: dict) -> Any:
    try:
        return dataclasses.replace(base, **given)
    except InputError as error:
        raise InputError(f"{section}.{error}") from error
