"""One way to open a model, wherever it came from."""

import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from transformer_jax.checkpoints.checksums import path_name
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.model_folder import CONFIG, is_model_folder, read_model_folder
from transformer_jax.checkpoints.run_layout import MODEL, has_trained_weights
from transformer_jax.checkpoints.tensor_files import PlaceWeight, copy_to_host
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, PathLike, clear_listing_cache, local_or_remote
from transformer_jax.interop.huggingface_import import import_model
from transformer_jax.interop.weight_files import refuse_adapter, weight_files
from transformer_jax.model.base import Model
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.runtime import sharding
from transformer_jax.runtime.precision import Precision, dtype_in_use, with_precision


def load(path: PathLike, *, step: int | None = None, mesh: Mesh | None = None) -> tuple[Model, dict, Tokenizer | None]:
    """The module, its variables and its tokenizer (None if it has none).

    Args:
        path: A run, a run's checkpoints, a model folder, or a Hugging Face folder, `NAME` or `NAME@REVISION`.
        step: A run's checkpoint to take, in place of its best model.
        mesh: Shards the weights over these devices, as `shardings` describes.
    """
    model, variables, tokenizer, decoding = load_bundle(path, step, mesh)
    return model, variables, tokenizer and tokenizer.replace(decoding=decoding)


def load_bundle(
    path: PathLike,
    step: int | None = None,
    mesh: Mesh | None = None,
    source_prefix: str | None = None,
    *,
    precision: Precision | None = None,
) -> Bundle:
    """With `precision`, a model that decodes computes in it, and its weights are cast before they reach a device."""
    bundle = read_bundle(path, step, inference_only=True, place=lambda _, mapped: mapped)
    model = bundle.model
    precision = precision if isinstance(model, Transformer | LanguageModel) else None
    if precision is not None:
        model = with_precision(model, precision, jax.local_devices()[0])
    weights, tree = jax.tree.flatten_with_path(bundle.variables["params"])
    # Only the list holds the weights now, so a weight read from a checkpoint is freed once it is on its devices.
    bundle = bundle._replace(model=model, variables={}).with_source_prefix(source_prefix)
    placed = []
    while weights:
        key, weight = weights.pop(0)
        dtype = dtype_in_use(model, key) if precision else None
        array = _to_devices(path_name(key), weight, np.float32 if dtype is None else dtype, mesh)
        placed.append(array.block_until_ready())
    return bundle._replace(variables={"params": jax.tree.unflatten(tree, placed)})


def _to_devices(path: str, weight: np.ndarray, dtype: DTypeLike, mesh: Mesh | None) -> jax.Array:
    """A host reads only its local devices' shards, and each shard only once."""
    if mesh is None:
        return jax.device_put(copy_to_host(path, weight, dtype))
    shards: dict[str, np.ndarray] = {}

    def shard(index: Any) -> np.ndarray:
        if str(index) not in shards:
            shards[str(index)] = copy_to_host(path, weight[(*index, ...)], dtype)
        return shards[str(index)]

    return jax.make_array_from_callback(weight.shape, sharding.shardings({path: weight}, mesh)[path], shard)


def read_bundle(
    path: PathLike, step: int | None = None, inference_only: bool = False, place: PlaceWeight = copy_to_host
) -> Bundle:
    """As `load`, with the decoding defaults, and with the weights left on the host unless they have a `place`.

    `inference_only` skips the warning about imported settings that matter only in training.
    """
    name, folder = os.fspath(path), local_or_remote(path)
    clear_listing_cache(folder)
    if folder.is_file():
        raise InputError(f"{name} is a file; give the folder of a run or a model")
    if not folder.exists():
        if step is not None:
            raise InputError(
                f"{name} does not exist here, so it has no steps; on the Hub, NAME@REVISION picks a version"
            )
        return import_model(name, inference_only, place)
    if is_a_model(folder):
        if step is not None:
            raise InputError(f"{name} is a model, which has no steps; give a run folder")
        return (
            read_model_folder(folder, place) if is_model_folder(folder) else import_model(name, inference_only, place)
        )
    if (folder / MODEL / CONFIG).exists() and step is None:
        return read_model_folder(folder / MODEL, place)
    if not has_trained_weights(folder):
        refuse_adapter(folder, name)
        if weight_files(folder):
            raise InputError(f"{name} has weights but no {CONFIG}, which describes the model; put that beside them")
    from transformer_jax.checkpoints import run_folder  # Orbax is slow to import.

    return run_folder.read_model(folder, step)


def is_a_model(folder: AnyPath) -> bool:
    """Ours or Hugging Face's. Model files at the top of a run are stale, so they do not count."""
    return (folder / CONFIG).exists() and not has_trained_weights(folder)
