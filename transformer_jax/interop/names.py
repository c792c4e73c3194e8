"""Between our weights and PyTorch's tensors, by one map of names.

A map takes the whole path of a module, or of a single weight, to its whole name there. `*` stands for a
layer's number. Weights that get the same name lie in one tensor, in the map's order.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path
from transformer_jax.errors import InputError

Tensors = dict[str, np.ndarray]
Names = dict[str, str]


def under(path: str, name: str, names: Names) -> Names:
    """`names`, inside the module that we call `path` and they call `name`."""
    return {f"{path}/{ours}": f"{name}.{theirs}" for ours, theirs in names.items()}


def to_tensors(weights: Tensors, names: Names) -> Tensors:
    return {
        name: np.concatenate([_flipped(path, weights[path]) for path in paths])
        for name, paths in _paths_by_name(weights, names).items()
    }


def to_weights(like: dict, tensors: Tensors, names: Names, skipped: Sequence[str], origin: str) -> Tensors:
    """The weights of the tree `like`, by path, as views of the tensors.

    Every tensor must hold some of them, or match a pattern in `skipped`.
    """
    shapes = {path: shape[::-1] if path.endswith("/kernel") else shape for path, shape in shapes_by_path(like).items()}
    held = _paths_by_name(shapes, names)
    rows = {name: [shapes[path][0] for path in paths] for name, paths in held.items()}
    expected = {name: (sum(rows[name]), *shapes[paths[0]][1:]) for name, paths in held.items()}
    kept = {
        name: tensor.shape
        for name, tensor in tensors.items()
        if name in expected or not any(re.fullmatch(pattern, name) for pattern in skipped)
    }
    check_tensors(kept, expected, origin)
    return {
        path: _flipped(path, part)
        for name, paths in held.items()
        for path, part in zip(paths, np.split(tensors[name], np.cumsum(rows[name])[:-1]), strict=True)
    }


def _paths_by_name(paths: Iterable[str], names: Names) -> dict[str, list[str]]:
    found: dict[str, list[tuple[int, str]]] = {}
    for path in paths:
        layer = re.search(r"(?<=layers_)\d+", path)
        entry, ending = re.sub(r"layers_\d+", "layers_*", path), ""
        if entry not in names:
            entry, _, kind = entry.rpartition("/")
            ending = ".bias" if kind == "bias" else ".weight"
        if entry not in names:
            raise InputError(f"the other library's model has no place for the weight {path}; turn its option off")
        name = names[entry].replace("*", layer[0] if layer else "") + ending
        found.setdefault(name, []).append((list(names).index(entry), path))
    return {name: [path for _, path in sorted(parts)] for name, parts in found.items()}


def _flipped(path: str, tensor: np.ndarray) -> np.ndarray:
    """PyTorch stores a kernel as `[out, in]`."""
    return tensor.T if path.endswith("/kernel") else tensor
