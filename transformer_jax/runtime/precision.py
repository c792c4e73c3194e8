"""Which dtypes a model computes in on a device, and which of its weights it only ever sees rounded."""

import re
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from transformer_jax.errors import InputError
from transformer_jax.model.transformer import Transformer
from transformer_jax.runtime.devices import is_ampere_or_later

Precision = Literal["auto", "float32", "bfloat16"]

_CPU_INFO = Path("/proc/cpuinfo")
# In a narrower model, rounding costs a CPU about as much as its faster products save.
_NARROWEST_FOR_CPU_BFLOAT16 = 256


def with_precision(model: Transformer, precision: Precision, device: Any) -> Transformer:
    """`auto` goes by the hardware and not by a timing, which could change its answer when a run resumes."""
    if precision not in get_args(Precision):
        raise InputError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")
    has_bfloat16 = device.platform == "tpu" or is_ampere_or_later(device)
    dtype = jnp.bfloat16 if precision == "bfloat16" or (precision == "auto" and has_bfloat16) else jnp.float32
    return model.clone(dtype=dtype, activation_dtype=dtype)


def with_training_precision(model: Transformer, precision: Precision, device: Any) -> Transformer:
    """Some CPUs have instructions for bfloat16 products, though for no other bfloat16 arithmetic."""
    model = with_precision(model, precision, device)
    if precision == "auto" and device.platform == "cpu" and model.config.d_model >= _NARROWEST_FOR_CPU_BFLOAT16:
        has_instructions = _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()
        return model.clone(dtype=jnp.bfloat16) if has_instructions else model
    return model


def precision_name(model: Transformer) -> str:
    name = jnp.dtype(model.dtype).name
    return name if model.dtype == model.activation_dtype else f"{name} products"


def dtype_in_use(model: Any, path: tuple) -> DTypeLike | None:
    """The 16-bit dtype that a weight may be rounded to ahead of its use; None if it is needed as it is."""
    name, dtype = jax.tree_util.keystr(path, simple=True, separator="/"), None
    if re.search(r"(query|key|value|hidden|gate|output)/kernel$", name):
        dtype = getattr(model, "dtype", None)
    elif re.search(r"(tokens|shared_embedding)/embedding$", name):
        dtype = getattr(model, "activation_dtype", None)
    return dtype if dtype is not None and jnp.dtype(dtype).itemsize == 2 else None


def rounded_weights(model: Transformer, params: dict) -> dict:
    """For inference, where every decoding step would otherwise read float32 weights and round them again."""
    return jax.tree.map_with_path(lambda path, weight: jnp.asarray(weight, dtype_in_use(model, path)), params)
