"""The model folder: `config.json`, `model.safetensors` and the tokenizer's files. Nothing is pickled."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax.checkpoints import migrate
from transformer_jax.checkpoints.description import Bundle, describe, rebuild
from transformer_jax.checkpoints.run_layout import MODEL, is_run, require_outside_runs
from transformer_jax.checkpoints.shapes import check_depth, check_tensors, shapes_by_path, weight_shapes
from transformer_jax.checkpoints.tensor_files import (
    CHECKSUMS,
    HOW_TO_REPAIR,
    PlaceWeight,
    copy_to_host,
    load_all,
    read_json,
    read_metadata,
    read_tensors_and_metadata,
    write_json,
    write_tensors,
)
from transformer_jax.data.tokenizers.tokenizer import TOKENIZER_FILES, Tokenizer
from transformer_jax.decoding.options import DecodingOptions, defaults_of
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, PathLike, local_or_remote, read_bytes, staged
from transformer_jax.model.base import Model
from transformer_jax.model.variants.encoders import encoder_of, is_encoder_weight
from transformer_jax.ops.layer_stack import unstack_layers
from transformer_jax.runtime import hosts, sharding

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_DESCRIPTION = "transformer_jax.description"  # A key in the weights' header: the config that they were saved with.
# These entries do not change what the weights compute, so a user may edit them in config.json.
_EDITABLE = (
    "decoding.",
    "tokenizer.source_prefix",
    "model.max_len",
    "model.dropout",
    "model.attention_dropout",
    "model.token_dropout",
)


def save(
    path: PathLike,
    model: Model,
    variables: dict,
    tokenizer: Tokenizer | None = None,
    decoding: DecodingOptions | None = None,
) -> None:
    """Writes a model folder, or replaces the model in an existing one. With several hosts, all must call this.

    `decoding` sets the defaults that `Translator.load` and the command line will use. If it is None, the defaults that
    were loaded together with the tokenizer are kept.
    """
    folder = local_or_remote(path)
    description = describe(model, tokenizer, decoding or defaults_of(tokenizer))
    if "params" not in variables:
        raise InputError('variables must be what model.init returns: {"params": ...}')
    params = unstack_layers(variables["params"])
    check_tensors(shapes_by_path(params), shapes_by_path(weight_shapes(model)), "variables")
    for name, weight in flatten_dict(params, sep="/").items():
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            raise InputError(f"a model folder holds float32 weights, and {name} is {weight.dtype}")
    files = tokenizer.files() if tokenizer else {}
    # In a run that someone else made, `model` could be a link to any folder.
    replaces_a_link = (
        isinstance(folder, Path) and folder.name == MODEL and folder.is_symlink() and is_run(folder.parent)
    )
    old_files = set() if replaces_a_link else _require_replaceable(folder, files)
    weights = sharding.to_host(params)
    if hosts.is_leader():
        with staged(folder, follow_link=not replaces_a_link, last=CONFIG) as draft:
            draft.mkdir()
            write_tensors(draft / WEIGHTS, flatten_dict(weights, sep="/"), {_DESCRIPTION: json.dumps(description)})
            for name, content in files.items():
                (draft / name).write_bytes(content)
            write_json(draft / CONFIG, description)
        for name in {name for name, _ in old_files} - files.keys():
            if (folder / name).is_file() and (name, _hash_of(folder / name)) in old_files:
                (folder / name).unlink()


def _require_replaceable(folder: AnyPath, files: dict[str, bytes]) -> set[tuple[str, str]]:
    """Refuses to overwrite the user's files. Returns the name and SHA-256 of the existing model's tokenizer files."""
    require_outside_runs(folder)
    if not is_replaceable(folder):
        raise InputError(f"{folder} holds files that are not a transformer-jax model; choose another folder")
    old_files = set()
    # The description is stored twice, and either copy may be missing or damaged.
    for read in (lambda: read_json(folder / CONFIG), lambda: json.loads(read_metadata(folder / WEIGHTS)[_DESCRIPTION])):
        with contextlib.suppress(InputError, AttributeError, KeyError, TypeError, ValueError):
            old_files |= {entry for entry in read()["tokenizer"]["sha256"].items() if entry[0] in TOKENIZER_FILES}
    for name in sorted(files.keys() - {name for name, _ in old_files}):
        if (folder / name).exists() and read_bytes(folder / name) != files[name]:
            raise InputError(
                f"{folder / name} belongs to no saved model and would be replaced; move it, or choose another folder"
            )
    return old_files


def _hash_of(path: AnyPath) -> str:
    return hashlib.sha256(read_bytes(path)).hexdigest()


def is_model_folder(folder: AnyPath) -> bool:
    return (folder / CONFIG).is_file() and "format_version" in read_json(folder / CONFIG)


def is_replaceable(folder: AnyPath) -> bool:
    """Whether saving to `folder` would replace nothing but one of our models, or the remains of one."""
    with contextlib.suppress(InputError):
        if is_model_folder(folder):
            return True
    with contextlib.suppress(InputError):
        return _DESCRIPTION in read_metadata(folder / WEIGHTS)
    return not (folder.is_file() or (folder / CONFIG).exists() or (folder / WEIGHTS).exists())


def has_checksums(folder: AnyPath) -> bool:
    return bool({CHECKSUMS, migrate.WEIGHTS_SHA256} & read_metadata(folder / WEIGHTS).keys())


def read_model_folder(folder: AnyPath, place: PlaceWeight = copy_to_host, encoder_only: bool = False) -> Bundle:
    description = read_json(folder / CONFIG)
    bundle = rebuild(description, lambda name: read_bytes(folder / name), str(folder / CONFIG))
    tensors, metadata = read_tensors_and_metadata(folder / WEIGHTS, is_encoder_weight if encoder_only else None)
    _check_weights(bundle, tensors, str(folder / WEIGHTS))
    if migrate.fails_old_checksum(tensors, metadata):
        raise InputError(
            f"{folder / WEIGHTS} is damaged: its values differ from those that were saved; {HOW_TO_REPAIR}"
        )
    if _DESCRIPTION in metadata:
        # The rebuilt config includes the defaults of any fields that config.json omits.
        _require_unchanged(description | {"model": dataclasses.asdict(bundle.model.config)}, metadata, folder)
    if encoder_only:
        bundle = bundle._replace(model=encoder_of(bundle.model))
        tensors = {path: tensors[path] for path in filter(is_encoder_weight, tensors)}
    return bundle._replace(variables={"params": unflatten_dict(load_all(tensors, place), sep="/")})


def _require_unchanged(description: dict, metadata: dict[str, str], folder: AnyPath) -> None:
    """Catches what the shapes cannot: an edited number of heads, say, or files from two different saves."""
    try:
        saved = flatten_dict(migrate.upgrade_description(json.loads(metadata[_DESCRIPTION])), sep=".")
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{folder / WEIGHTS} is damaged: its header cannot be read; {HOW_TO_REPAIR}") from error
    current = flatten_dict(json.loads(json.dumps(description)), sep=".")
    for key, value in saved.items():
        if current.get(key) != value and not key.startswith(_EDITABLE):
            raise InputError(
                f"{folder / CONFIG} has {key} {json.dumps(current.get(key))}, but {WEIGHTS} was saved with "
                f"{json.dumps(value)}; undo that. To change it on purpose, save the weights with the changed model"
            )


def with_weights(bundle: Bundle, tensors: dict[str, np.ndarray], origin: str) -> Bundle:
    """Adds `tensors`, which are keyed by path, after checking that they are exactly the model's weights."""
    _check_weights(bundle, tensors, origin)
    weights = {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}
    return bundle._replace(variables={"params": unflatten_dict(weights, sep="/")})


def _check_weights(bundle: Bundle, tensors: dict[str, np.ndarray], origin: str) -> None:
    check_depth(bundle.model, len(tensors), origin)
    check_tensors(shapes_by_path(tensors), shapes_by_path(weight_shapes(bundle.model)), origin)
