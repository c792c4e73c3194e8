"""Invariance checks: padding, later tokens, packing and the KV cache must not change a model's logits."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jax.sharding import Mesh
from jaxtyping import Array

from transformer_jax import registry
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.runtime import sharding

TOPICS = {
    "Padding": "padding",
    "Causality": "a later token",
    "Packing": "another sentence in the row",
    "Cache": "decoding step by step",
}
# What a user's code raises when a trial calls it in a way that it does not expect.
USER_CODE_ERRORS = (TypeError, ValueError, AttributeError, IndexError, FlaxError)

_LENGTH = 12
# Relative to the largest logit. Rounding stays far below the first in float32, and below the second in bfloat16.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 3e-2
_LARGEST_LOGIT = 1e4  # Past it, a logit stands for a ban.
_FIXES = {
    "Cache": (
        "A subclass that changes `__call__` or `decode` must change `decode_step` alike, and a block must obey its mask"
    ),
    "Packing": "Sources share rows, so `encode` must keep `src_segments` apart, and each block must obey its mask",
}


def require_cached_decoding(model: Model, variables: dict) -> None:
    """Refuses a model whose user's parts make cached decoding differ from the full pass.

    It costs nothing for the built-in models, and for those that do not decode. Equal models share one compilation.
    With several hosts, all must call it.
    """
    if not isinstance(model, Transformer | LanguageModel) or not (parts := registry.custom_parts(model)):
        return
    variables = {"params": variables["params"]}
    for topic in (topic for topic in topics_for(model) if topic in _FIXES):
        refusal = f"cached decoding cannot follow {' and '.join(parts)}: {TOPICS[topic]}"
        try:
            actual, is_rounding = measure(_compiled, variables, _in_float32(model), topic, sharding.mesh_of(variables))
        except InputError:
            raise
        except USER_CODE_ERRORS as error:
            raise InputError(f"{refusal} fails with {summary(error)}") from error
        if not is_rounding:
            raise InputError(f"{refusal} changes the logits by {actual:.1e} of the largest. {_FIXES[topic]}")


def topics_for(model: Model) -> list[str]:
    """Only text is packed for decoding."""
    if not isinstance(model, Transformer | LanguageModel):
        return []
    if isinstance(model, Transformer) and not model.masks_source:
        return ["Causality", "Cache"]
    return [topic for topic in TOPICS if topic != "Packing" or (isinstance(model, Transformer) and takes_ids(model))]


@functools.lru_cache(maxsize=4)
def takes_ids(model: Model) -> bool:
    example = jax.eval_shape(lambda: model.example_inputs()[0])
    return example.ndim == 2 and jnp.issubdtype(example.dtype, jnp.integer)


def measure(compiled: Any, variables: dict, *static: Any) -> tuple[float, bool]:
    """What a jitted `change` gives, and whether rounding explains it. A user's block may round to 16 bits by itself."""
    actual = float(compiled(*static, variables))
    if _TOLERANCE < actual <= _TOLERANCE_IN_16_BITS:
        wide = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, jnp.float32), variables)
        return actual, bool(re.search(r"\bb?f16\[", str(compiled.trace(*static, wide).jaxpr)))
    return actual, actual <= _TOLERANCE


def change(model: Model, topic: str, mesh: Mesh | None, variables: dict) -> Array:
    """How far the topic's trial moves the logits, relative to the largest."""
    model, variables = _in_float32(model), jax.tree.map(_nonzero, variables)
    trial = _translation_trial if isinstance(model, Transformer) else _continuation_trial
    with jax.default_matmul_precision("highest"):
        expected, actual = trial(model, variables, topic)
    actual = actual[:, : expected.shape[1]]
    # A model that gives NaN anyway has another fault, which the search and `check` name.
    difference = jnp.where((actual == expected) | jnp.isnan(expected), 0, abs(actual - expected))
    largest = jnp.where(abs(expected) < _LARGEST_LOGIT, abs(expected), 0).max()
    return sharding.replicate(jnp.nan_to_num(difference, nan=jnp.inf).max() / jnp.maximum(largest, 1e-9), mesh)


_compiled = jax.jit(change, static_argnums=(0, 1, 2))


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _translation_trial(model: Any, variables: dict, topic: str) -> tuple[Array, Array]:
    """The sentence is the first half of each row. The rest must not matter."""
    apply, (tgt, half, is_real) = functools.partial(model.apply, variables), _random_rows(model)
    example, random = model.example_inputs()[0], np.random.RandomState(1)
    shape = (*tgt.shape, *example.shape[2:])
    is_float = jnp.issubdtype(example.dtype, jnp.floating)
    src = jnp.asarray(random.randn(*shape) if is_float else random.randint(model.config.src_vocab_size, size=shape))
    whole, mask = (src, is_real) if model.masks_source else (src[:, :half], None)
    if topic == "Padding":
        actual = apply(src, tgt, is_real, is_real)
    elif topic == "Causality":
        actual = apply(src[:, :half], tgt)
    elif topic == "Packing":  # The sentence comes second, where its positions start anew.
        memory = apply(jnp.roll(src, -half, axis=1), src_segments=1 + is_real[:, ::-1], method="encode")
        alone = apply(src[:, :half], method="encode")
        return tuple(apply(tgt[:, :half], encoded[:, -half:], method="decode") for encoded in (alone, memory))  # type: ignore[return-value]
    else:  # With a second beam, whose tokens must not matter either.
        cache = apply(apply(whole, mask, method="encode"), tgt.shape[1], mask, 2, method="init_cache")
        actual = _steps(apply, jnp.stack([tgt[:, ::-1], tgt], axis=-1)[:, :half], cache)[:, :, 1]
    return apply(src[:, :half], tgt[:, :half]), actual


def _continuation_trial(model: Any, variables: dict, topic: str) -> tuple[Array, Array]:
    apply, (ids, half, is_real) = functools.partial(model.apply, variables), _random_rows(model)
    expected, read = apply(ids[:, :half]), half // 2
    if topic != "Cache":
        return expected, apply(ids, is_real) if topic == "Padding" else apply(ids)
    cache = apply(ids, jnp.full(len(ids), read), ids.shape[1], method="prefill")
    return expected[:, read:], _steps(apply, ids[:, read:half], cache)


def _random_rows(model: Model) -> tuple[Array, int, Array]:
    """Target ids, the length of their first half, and the mask of that."""
    length = min(_LENGTH, model.config.max_len)
    ids, half = np.random.RandomState(0).randint(model.config.tgt_vocab_size, size=(2, length)), max(1, length // 2)
    return jnp.asarray(ids), half, jnp.broadcast_to(jnp.arange(length) < half, ids.shape)


def _steps(apply: Any, ids: Array, cache: Any) -> Array:
    _, logits = jax.lax.scan(
        lambda cache, tokens: apply(tokens, cache, method="decode_step")[::-1], cache, ids.swapaxes(0, 1)
    )
    return logits.swapaxes(0, 1)


def _in_float32(model: Model) -> Model:
    """In 16 bits, rounding would hide a small fault."""
    how: dict[str, Any] = {"attention_backend": "plain", "remat": False, "scan_layers": False}
    return model.clone(dtype=jnp.float32, activation_dtype=jnp.float32, **how)


def _nonzero(weight: Array) -> Array:
    """A weight that starts at zero would hide its block's fault until it had been trained."""
    weight = weight.astype(jnp.float32)
    return jnp.where(weight.any(), weight, 0.1 * jnp.cos(jnp.arange(weight.size)).reshape(weight.shape))
