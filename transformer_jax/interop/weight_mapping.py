"""Converting between our weights and PyTorch's tensors: a map of names, and rewrites for options that a format lacks.

A name map takes the full path of a module, or of a single weight, to its full name in PyTorch. `*` stands for a layer's
number. Weights that get the same name are concatenated into one tensor, in the map's order.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from flax.traverse_util import flatten_dict

from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path
from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.embeddings import sines_first

Tensors = dict[str, np.ndarray]
Names = dict[str, str]
SHARED_EMBEDDING = "shared_embedding/embedding"
SOURCE_EMBEDDING, TARGET_EMBEDDING = "src_embedding/tokens/embedding", "tgt_embedding/tokens/embedding"


def nested(path: str, name: str, names: Names) -> Names:
    """`names`, inside the module whose path here is `path` and whose name in PyTorch is `name`."""
    return {f"{path}/{ours}": f"{name}.{theirs}" for ours, theirs in names.items()}


def to_tensors(weights: Tensors, names: Names) -> Tensors:
    return {
        name: np.concatenate([_transposed(path, weights[path]) for path in paths])
        for name, paths in paths_by_name(weights, names).items()
    }


def to_weights(like: dict, tensors: Tensors, names: Names, skipped: Sequence[str], origin: str) -> Tensors:
    """The weights of the tree `like`, by path, as views of the tensors.

    Every tensor must be used, or match a pattern in `skipped`.
    """
    shapes = {path: shape[::-1] if path.endswith("/kernel") else shape for path, shape in shapes_by_path(like).items()}
    grouped = paths_by_name(shapes, names)
    rows = {name: [shapes[path][0] for path in paths] for name, paths in grouped.items()}
    expected = {name: (sum(rows[name]), *shapes[paths[0]][1:]) for name, paths in grouped.items()}
    kept = {
        name: tensor.shape
        for name, tensor in tensors.items()
        if name in expected or not any(re.fullmatch(pattern, name) for pattern in skipped)
    }
    check_tensors(kept, expected, origin)
    return {
        path: _transposed(path, part)
        for name, paths in grouped.items()
        for path, part in zip(paths, np.split(tensors[name], np.cumsum(rows[name])[:-1]), strict=True)
    }


def paths_by_name(paths: Iterable[str], names: Names) -> dict[str, list[str]]:
    parts_by_name: dict[str, list[tuple[int, str]]] = {}
    for path in paths:
        layer = re.search(r"(?<=layers_)\d+", path)
        entry, ending = re.sub(r"layers_\d+", "layers_*", path), ""
        if entry not in names:
            entry, _, kind = entry.rpartition("/")
            ending = ".bias" if kind == "bias" else ".weight"
        if entry not in names:
            raise InputError(f"the other library's model has no place for the weight {path}; turn its option off")
        name = names[entry].replace("*", layer[0] if layer else "") + ending
        parts_by_name.setdefault(name, []).append((list(names).index(entry), path))
    return {name: [path for _, path in sorted(parts)] for name, parts in parts_by_name.items()}


def _transposed(path: str, tensor: np.ndarray) -> np.ndarray:
    """PyTorch stores a kernel as `[out, in]`."""
    return tensor.T if path.endswith("/kernel") else tensor


def flat_weights(variables: dict) -> Tensors:
    return {path: np.asarray(weight) for path, weight in flatten_dict(variables["params"], sep="/").items()}


def repeat_kv_heads(config: TransformerConfig, weights: Tensors) -> Tensors:
    """Expands grouped-query attention: a group's keys and values are repeated for each of its heads."""

    def repeated(weight: np.ndarray, groups: int) -> np.ndarray:
        heads = weight.reshape(*weight.shape[:-1], groups, -1)
        return heads.repeat(config.num_heads // groups, -2).reshape(*weight.shape[:-1], -1)

    return weights | {
        path: repeated(weight, config.num_kv_heads)
        for path, weight in weights.items()
        if config.num_kv_heads and ("/key/" in path or "/value/" in path)
    }


def untie_embeddings(config: TransformerConfig, weights: Tensors) -> Tensors:
    """Gives an encoder-decoder three separate matrices, with the rows of `padding_idx` set to zero."""
    embeddings = {
        path: _with_zero_padding(config, weights[SHARED_EMBEDDING if config.share_embeddings else path])
        for path in (SOURCE_EMBEDDING, TARGET_EMBEDDING)
    }
    others = {path: weight for path, weight in weights.items() if path != SHARED_EMBEDDING}
    return {"output/kernel": embeddings[TARGET_EMBEDDING].T} | others | embeddings


def fold_scales(config: TransformerConfig, weights: Tensors, tied: bool) -> Tensors:
    """Folds a language model's `scale_embeddings`, `scale_output` and `padding_idx` into its weights.

    If the output layer must stay `tied`, the final norm undoes the embedding's scale. Otherwise it gets its own kernel.
    """
    embedding = _with_zero_padding(config, weights["embedding/tokens/embedding"])
    up = config.d_model**0.5 if config.scale_embeddings else 1.0
    down = config.d_model**-0.5 if config.scale_output else 1.0
    if tied:
        changed = {path: weight * (down / up) for path, weight in weights.items() if "/final_norm/" in path}
    else:
        changed = {"output/kernel": weights.get("output/kernel", embedding.T) * down}
    return weights | changed | {"embedding/tokens/embedding": embedding * up}


def reorder_sinusoids(config: TransformerConfig, weights: Tensors) -> Tensors:
    """Turns "sinusoidal" positions into "sines_then_cosines", by permuting the features of the residual stream."""
    if config.positions != "sinusoidal":
        return weights
    order, reordered = sines_first(config.d_model), {}
    for path, weight in weights.items():
        *_, layer, kind = path.split("/")
        if layer in ("query", "key", "value", "hidden") or path.startswith("output/"):
            reordered[path] = weight[order] if kind == "kernel" else weight
        else:
            reordered[path] = weight[..., order]
    return reordered


def _with_zero_padding(config: TransformerConfig, stored: np.ndarray) -> np.ndarray:
    embedding = stored.copy()
    if config.padding_idx is not None:
        embedding[config.padding_idx] = 0
    return embedding
