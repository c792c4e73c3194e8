"""The model folder: `config.json`, `model.safetensors` and the tokenizer's files. Nothing is pickled."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax.checkpoints.description import Bundle, Model, describe, rebuild
from transformer_jax.checkpoints.shapes import check_depth, check_tensors, shapes_by_path, weight_shapes
from transformer_jax.checkpoints.tensor_files import checksum, read_json, read_tensors, write_json, write_tensors
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.decoding.options import DecodingOptions, defaults_of
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, read_bytes, staged
from transformer_jax.ops.scanned_weights import unstack_layers
from transformer_jax.runtime import sharding

CONFIG, WEIGHTS = "config.json", "model.safetensors"
CHECKSUM = "sha256"  # In the header of the weights' own file, so that the two are replaced together.


def save(
    path: PathLike,
    model: Model,
    variables: dict,
    tokenizer: BaseTokenizer | None = None,
    decoding: DecodingOptions | None = None,
) -> None:
    """Writes a model folder, or replaces the model in one. With several hosts, all must call it.

    `decoding` holds the defaults that `Translator.load` and the commands will use. Unset, they are those
    that the tokenizer was loaded with.
    """
    folder = Path(path).expanduser()
    description = describe(model, tokenizer, decoding or defaults_of(tokenizer))
    if "params" not in variables:
        raise InputError('variables must be what model.init returns: {"params": ...}')
    params = unstack_layers(variables["params"])
    check_tensors(shapes_by_path(params), shapes_by_path(weight_shapes(model)), "variables")
    for path, weight in flatten_dict(params, sep="/").items():
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            raise InputError(f"a model folder holds float32 weights, and {path} is {weight.dtype}")
    if folder.is_file() or (
        any((folder / name).exists() for name in (CONFIG, WEIGHTS)) and not is_model_folder(folder)
    ):
        raise InputError(f"{folder} holds files that are not a transformer-jax model; choose another folder")
    weights = sharding.to_host(params)
    if jax.process_index() == 0:
        with staged(folder) as draft:
            draft.mkdir()
            tensors = flatten_dict(weights, sep="/")
            write_tensors(draft / WEIGHTS, tensors, {CHECKSUM: checksum(tensors)})
            for name, content in (tokenizer.files() if tokenizer else {}).items():
                (draft / name).write_bytes(content)
            write_json(draft / CONFIG, description)


def is_model_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and "format_version" in read_json(folder / CONFIG)


def read_model_folder(folder: Path) -> Bundle:
    """The model, with its weights as NumPy arrays."""
    bundle = rebuild(
        read_json(folder / CONFIG), lambda name: read_bytes(folder / Path(name).name), str(folder / CONFIG)
    )
    return with_weights(bundle, read_tensors(folder / WEIGHTS), str(folder / WEIGHTS))


def with_weights(bundle: Bundle, tensors: dict[str, np.ndarray], origin: str) -> Bundle:
    """Adds `tensors`, named by their paths, if they are exactly the model's."""
    check_depth(bundle.model, len(tensors), origin)
    check_tensors(shapes_by_path(tensors), shapes_by_path(weight_shapes(bundle.model)), origin)
    weights = {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}
    return bundle._replace(variables={"params": unflatten_dict(weights, sep="/")})
