"""One way to open a model, wherever it came from."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from transformer_jax.checkpoints.checksums import path_name
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.model_folder import CONFIG, is_model_folder, read_model_folder
from transformer_jax.checkpoints.run_layout import MODEL, has_trained_weights
from transformer_jax.checkpoints.tensor_files import PlaceWeight, copy_to_host, leave_mapped
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, PathLike, clear_listing_cache, local_or_remote
from transformer_jax.interop import peft_import
from transformer_jax.interop.huggingface_import import import_model
from transformer_jax.interop.weight_files import weight_files
from transformer_jax.model.base import Model
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.runtime import sharding
from transformer_jax.runtime.precision import Precision, dtype_in_use, with_precision


def load(
    path: PathLike,
    *,
    step: int | None = None,
    mesh: Mesh | None = None,
    encoder_only: bool = False,
    dtype: DTypeLike | None = None,
) -> tuple[Model, dict, Tokenizer | None]:
    """The module, its variables and its tokenizer (None if it has none).

    Args:
        path: A run, a run's checkpoints, a model folder, or a Hugging Face folder, `NAME` or `NAME@REVISION`. A PEFT
            LoRA adapter is merged into its base model.
        step: A run's checkpoint to take, in place of its best model.
        mesh: Shards the weights over these devices, as `shardings` describes.
        encoder_only: Takes only the encoder of an encoder-decoder, as a `TextEncoder`, without reading the decoder.
        dtype: The module's compute dtype: float32, bfloat16 or float16. Kernels and embedding matrices are cast as
            they are read, to the dtype that the module uses them in. Norms and biases stay float32.
    """
    precision = None if dtype is None else _precision_of(dtype)
    bundle = read_bundle(path, step, inference_only=True, place=leave_mapped, encoder_only=encoder_only)
    model, variables, tokenizer, decoding = _on_devices(bundle, mesh, precision)
    return model, variables, tokenizer and tokenizer.replace(decoding=decoding)


def _precision_of(dtype: DTypeLike) -> Precision:
    precisions: tuple[Precision, ...] = ("float32", "bfloat16", "float16")
    for precision in precisions:
        if jnp.dtype(precision) == dtype:
            return precision
    raise InputError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")


def load_bundle(
    path: PathLike,
    step: int | None = None,
    mesh: Mesh | None = None,
    source_prefix: str | None = None,
    *,
    precision: Precision | None = None,
) -> Bundle:
    """With `precision`, a model that decodes computes in it."""
    bundle = read_bundle(path, step, inference_only=True, place=leave_mapped).with_source_prefix(source_prefix)
    return _on_devices(bundle, mesh, precision if isinstance(bundle.model, Transformer | LanguageModel) else None)


def _on_devices(bundle: Bundle, mesh: Mesh | None, precision: Precision | None) -> Bundle:
    """Moves the weights out of `bundle`, one at a time. They are cast before they reach a device."""
    model = bundle.model if precision is None else with_precision(bundle.model, precision, jax.local_devices()[0])
    weights, tree = jax.tree.flatten_with_path(bundle.variables.pop("params"))
    # Only the list holds the weights now, so a weight read from a checkpoint is freed once it is on its devices.
    placed = []
    while weights:
        key, weight = weights.pop(0)
        dtype = dtype_in_use(model, key) if precision else None
        array = _to_devices(path_name(key), weight, np.float32 if dtype is None else dtype, mesh)
        placed.append(array.block_until_ready())
    return bundle._replace(model=model, variables={"params": jax.tree.unflatten(tree, placed)})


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
    path: PathLike,
    step: int | None = None,
    inference_only: bool = False,
    place: PlaceWeight = copy_to_host,
    encoder_only: bool = False,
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
        return import_model(name, inference_only, place, encoder_only)
    if is_a_model(folder):
        if step is not None:
            raise InputError(f"{name} is a model, which has no steps; give a run folder")
        if not is_model_folder(folder):
            return import_model(name, inference_only, place, encoder_only)
        if (folder / peft_import.CONFIG).exists():
            raise InputError(f"{name} holds a PEFT adapter, which needs a base in transformers' format; move it out")
        return read_model_folder(folder, place, encoder_only)
    if (folder / MODEL / CONFIG).exists() and step is None:
        return read_model_folder(folder / MODEL, place, encoder_only)
    if not has_trained_weights(folder):
        if weight_files(folder):
            raise InputError(f"{name} has weights but no {CONFIG}, which describes the model; put that beside them")
        if (folder / "model_index.json").exists():
            raise InputError(f"{name} is a diffusion pipeline; give one of its text_encoder folders")
    from transformer_jax.checkpoints import run_folder  # Orbax is slow to import.

    return run_folder.read_model(folder, step, encoder_only)


def is_a_model(folder: AnyPath) -> bool:
    """Ours, Hugging Face's or an adapter. Model files at the top of a run are stale, so they do not count."""
    return any((folder / file).exists() for file in (CONFIG, peft_import.CONFIG)) and not has_trained_weights(folder)
