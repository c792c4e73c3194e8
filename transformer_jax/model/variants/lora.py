"""Training a part of the weights: some are frozen, and some kernels get a low-rank update (LoRA).

The model never sees this. `combine` gives it an ordinary tree of weights.
"""

import fnmatch
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax.errors import InputError

# "New ids" are tokens added to a pretrained vocabulary. Their trainable embeddings have this suffix in their path.
NEW_IDS = "_of_new_ids"


def freeze(params: dict, patterns: Sequence[str]) -> tuple[dict, dict]:
    """Splits `params` into `(trained, frozen)`. A weight is frozen if its path matches a pattern like `encoder/*`."""
    flat = flatten_dict(params, sep="/")
    frozen = _matching(list(flat), patterns)
    if len(frozen) == len(flat):
        raise InputError("training.freeze matches every weight, so nothing would be trained")
    trained = {path: weight for path, weight in flat.items() if path not in frozen}
    return unflatten_dict(trained, sep="/"), unflatten_dict({path: flat[path] for path in frozen}, sep="/")


def add_lora(
    params: dict, patterns: Sequence[str], rank: int, alpha: float, key: jax.Array, unfrozen: Sequence[str] = ()
) -> tuple[dict, dict]:
    """Returns `(trained, frozen)`: low-rank factors for each matching kernel, whose product starts at 0, and `params`.

    The weights that match `unfrozen` are trained in full as well.
    """
    frozen, factors = flatten_dict(params, sep="/"), {}
    layers = [path.removesuffix("/kernel") for path in frozen if path.endswith("/kernel")]
    for number, layer in enumerate(_matching(layers, patterns)):
        *stacked, d_in, d_out = frozen[f"{layer}/kernel"].shape
        down = jax.random.normal(jax.random.fold_in(key, number), (*stacked, d_in, rank))
        factors[f"{layer}/lora_down"] = down * d_in**-0.5
        factors[f"{layer}/lora_up"] = jnp.zeros((*stacked, rank, d_out))
        frozen[f"{layer}/lora_scale"] = jnp.float32(alpha / rank)
    unfrozen_weights = {path: frozen.pop(path) for path in _matching(list(flatten_dict(params, sep="/")), unfrozen)}
    return unflatten_dict(factors | unfrozen_weights, sep="/"), unflatten_dict(frozen, sep="/")


def unfreeze_new_ids(trained: dict, frozen: dict, first_ids: tuple[int, int]) -> dict:
    """Adds to `trained` the entries of the new ids in each frozen weight that has a vocabulary axis."""
    flat, fixed = flatten_dict(trained, sep="/"), flatten_dict(frozen, sep="/")
    for path in vocabulary_paths(fixed):
        if (end := fixed[path][new_entries(path, first_ids)]).size:
            flat[path + NEW_IDS] = end
    return unflatten_dict(flat, sep="/")


def new_entries(path: str, first_ids: tuple[int, int]) -> tuple[slice, ...]:
    """The index of the new ids' part of a weight with a vocabulary axis."""
    new = slice(first_ids[0 if path.startswith("src_") else 1], None)
    return (slice(None), new) if path.endswith("kernel") else (new,)


def vocabulary_paths(paths: Iterable[str]) -> list[str]:
    """The paths of the weights that have an entry for each token id."""
    embeddings = ("tokens/embedding", "shared_embedding/embedding")
    return [path for path in paths if path.endswith(embeddings) or path in ("output/kernel", "output/bias")]


def combine(trained: dict, frozen: dict | None) -> dict:
    """The tree that the model takes, with the new ids' entries in place and every low-rank update merged."""
    if not frozen:
        return trained
    flat = flatten_dict(frozen, sep="/") | flatten_dict(trained, sep="/")
    for path in [path.removesuffix(NEW_IDS) for path in flat if path.endswith(NEW_IDS)]:
        flat[path] = _replace_end(flat[path], flat.pop(path + NEW_IDS))
    for layer in [path.removesuffix("/lora_up") for path in flat if path.endswith("/lora_up")]:
        down, up, scale = (flat.pop(f"{layer}/lora_{part}") for part in ("down", "up", "scale"))
        flat[f"{layer}/kernel"] = flat[f"{layer}/kernel"] + (_broadcast_scale(scale, down) * down) @ up
    return unflatten_dict(flat, sep="/")


def _replace_end(weight: jax.Array, end: jax.Array) -> jax.Array:
    """Replaces the last entries of `weight`. A masked sum keeps its sharding, which an uneven slice would not."""
    xp = np if isinstance(weight, np.ndarray) else jnp
    if xp is jnp and (sharding := jax.typeof(end).sharding).mesh.explicit_axes:
        end = jax.sharding.reshard(end, sharding.update(spec=jax.sharding.PartitionSpec()))
    widths = [(size - part, 0) for size, part in zip(weight.shape, end.shape, strict=True)]
    is_old = xp.pad(xp.zeros(end.shape, bool), widths, constant_values=True)
    return weight * is_old + xp.pad(end, widths)


def _broadcast_scale(scale: jax.Array, factor: jax.Array) -> jax.Array:
    """In a scanned stack, the scale has an axis for the layers too."""
    return scale.reshape(scale.shape + (1,) * (factor.ndim - scale.ndim))


def _matching(paths: list[str], patterns: Sequence[str]) -> list[str]:
    matched: set[str] = set()
    for pattern in patterns:
        matches = fnmatch.filter(paths, pattern) + fnmatch.filter(paths, f"{pattern}/*")
        if not matches:
            raise InputError(f"the pattern {pattern!r} matches no weight; paths look like {sorted(paths)[0]}")
        matched.update(matches)
    return sorted(matched)
