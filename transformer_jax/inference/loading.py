"""One way to open a model, wherever it came from."""

import os
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.mapped_arrays import Place, on_the_host
from transformer_jax.checkpoints.model_folder import CONFIG, is_model_folder, read_model_folder
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.interop.huggingface_import import import_model
from transformer_jax.interop.weight_files import refuse_adapter, weight_files
from transformer_jax.runtime import sharding


def load(path: PathLike, *, step: int | None = None, mesh: Mesh | None = None) -> tuple[Any, dict, Any]:
    """The module, its variables and its tokenizer (None if it has none).

    Args:
        path: A run, a run's checkpoints, a model folder, or a Hugging Face folder, `NAME` or `NAME@REVISION`.
        step: A run's checkpoint to take, in place of its best model.
        mesh: Splits the weights over these devices, as `shardings` says.
    """
    model, variables, tokenizer, decoding = load_bundle(path, step, mesh)
    if tokenizer:
        tokenizer.decoding = decoding
    return model, variables, tokenizer


def load_bundle(
    path: PathLike, step: int | None = None, mesh: Mesh | None = None, source_prefix: str | None = None
) -> Bundle:
    def place(path: str, weight: np.ndarray) -> jax.Array:
        """A host reads only its own devices' parts, and each of those once."""
        if mesh is None:
            return jax.device_put(on_the_host(path, weight)).block_until_ready()
        parts: dict[str, np.ndarray] = {}

        def part(index: Any) -> np.ndarray:
            if str(index) not in parts:
                parts[str(index)] = on_the_host(path, weight[(*index, ...)])
            return parts[str(index)]

        placement = sharding.shardings({path: weight}, mesh)[path]
        return jax.make_array_from_callback(weight.shape, placement, part).block_until_ready()

    bundle = read_bundle(path, step, inference_only=True, place=place).with_source_prefix(source_prefix)
    # A checkpoint's weights are still on the host.
    placement = None if mesh is None else sharding.shardings(bundle.variables, mesh)
    return bundle._replace(variables=jax.device_put(bundle.variables, placement))


def read_bundle(
    path: PathLike, step: int | None = None, inference_only: bool = False, place: Place = on_the_host
) -> Bundle:
    """As `load`, with the decoding defaults, and with the weights left on the host unless they have a `place`.

    `inference_only` spares the warning of imported settings that act only in training.
    """
    name, folder = os.fspath(path), Path(path).expanduser()
    if "://" not in name:
        if folder.is_file():
            raise InputError(f"{name} is a file; give the folder of a run or a model")
        if (folder / CONFIG).exists() or not folder.exists():
            if step is not None and folder.exists():
                raise InputError(f"{name} is a model, which has no steps; give a run folder")
            is_ours = is_model_folder(folder)
            bundle = read_model_folder(folder, place) if is_ours else import_model(name, inference_only, place)
            if step is not None:
                warnings.warn(f"step is ignored: {name} has no steps; NAME@REVISION picks a version", stacklevel=2)
            return bundle
        if (folder / "model" / CONFIG).exists() and step is None:
            return read_model_folder(folder / "model", place)
        refuse_adapter(folder, name)
        if weight_files(folder):
            raise InputError(f"{name} has weights but no {CONFIG}, which describes the model; put that beside them")
    from transformer_jax.checkpoints import run_checkpoints  # Orbax is slow to import.

    return run_checkpoints.read_model(name if "://" in name else folder, step)
