"""Finding a weight of ours among PyTorch's tensors."""

import re
from collections.abc import Sequence

import numpy as np

from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path

Tensors = dict[str, np.ndarray]
Renames = Sequence[tuple[str, str]]

_ENDINGS: Renames = ((r"/(kernel|scale|embedding)$", "/weight"), ("/", "."))


def torch_name(path: str, renames: Renames) -> str:
    """Applies each substitution in turn."""
    for pattern, replacement in (*renames, *_ENDINGS):
        path = re.sub(pattern, replacement, path)
    return path


def flipped(path: str, tensor: np.ndarray) -> np.ndarray:
    """PyTorch stores a kernel as `[out, in]`."""
    return tensor.T if path.endswith("/kernel") else tensor


def pick_weights(like: dict, tensors: Tensors, renames: Renames, skipped: Sequence[str], origin: str) -> Tensors:
    """The weights of the tree `like`, by path. Every tensor must be one of them, or match a pattern in `skipped`."""
    shapes = shapes_by_path(like)
    names = {path: torch_name(path, renames) for path in shapes}
    expected = {names[path]: shape[::-1] if path.endswith("/kernel") else shape for path, shape in shapes.items()}
    kept = {
        name: tensor.shape
        for name, tensor in tensors.items()
        if name in expected or not any(re.fullmatch(pattern, name) for pattern in skipped)
    }
    check_tensors(kept, expected, origin)
    return {path: np.ascontiguousarray(flipped(path, tensors[name]), np.float32) for path, name in names.items()}


def split_fused(tensors: Tensors, pattern: str, replacement: str) -> Tensors:
    """Cuts each matching tensor's first axis in three; `{}` in `replacement` becomes query, key and value."""
    result = {}
    for name, tensor in tensors.items():
        if re.search(pattern, name):
            for role, part in zip(("query", "key", "value"), np.array_split(tensor, 3), strict=True):
                result[re.sub(pattern, replacement.format(role), name)] = part
        else:
            result[name] = tensor
    return result
