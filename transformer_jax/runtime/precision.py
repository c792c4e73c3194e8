"""Which dtypes a model computes in on a device, and which of its weights it only ever sees rounded."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from transformer_jax.errors import InputError
from transformer_jax.runtime.devices import compute_capability

Precision = Literal["auto", "float32", "bfloat16", "float16"]

_CPU_INFO = Path("/proc/cpuinfo")
# In a narrower model, rounding costs a CPU about as much as its faster products save.
_NARROWEST_FOR_CPU_BFLOAT16 = 256


def with_fields(model: Any, **values: Any) -> Any:
    """A user's model is told only what it has fields for."""
    names = {field.name for field in dataclasses.fields(model)}
    return model.clone(**{name: value for name, value in values.items() if name in names})


def with_precision(model: Any, precision: Precision, device: Any) -> Any:
    """`auto` goes by the hardware and not by a timing, which could change its answer when a run resumes."""
    if precision not in get_args(Precision):
        raise InputError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")
    capability = compute_capability(device)
    if precision == "auto":
        has_bfloat16 = device.platform == "tpu" or (capability or 0) >= 8
        precision = "bfloat16" if has_bfloat16 else "float16" if (capability or 0) >= 7 else "float32"
    elif precision != "float32" and not hasattr(model, "dtype"):
        raise InputError(f"{precision} needs a model with a dtype field, which {type(model).__name__} lacks")
    elif (precision == "bfloat16" and (capability or 8) < 8) or (precision == "float16" and device.platform == "tpu"):
        raise InputError(f"the {device.device_kind} has no {precision} matmuls; set the precision to auto")
    dtype = getattr(jnp, precision)
    # The feed-forward outputs and the residual stream of T5, the family with relative positions, can overflow.
    would_overflow = precision == "float16" and model.config.positions == "relative"
    return with_fields(model, dtype=dtype, activation_dtype=jnp.float32 if would_overflow else dtype)


def is_float16(model: Any) -> bool:
    return any(jnp.dtype(getattr(model, name, None)) == jnp.float16 for name in ("dtype", "activation_dtype"))


def without_float16(model: Any) -> Any:
    """What takes over from a model that has overflowed. bfloat16 has the range of float32, and stays."""
    return with_fields(model, dtype=jnp.float32, activation_dtype=jnp.float32) if is_float16(model) else model


def with_training_precision(model: Any, precision: Precision, device: Any) -> Any:
    """Some CPUs have instructions for bfloat16 products, though for no other bfloat16 arithmetic."""
    model = with_precision(model, precision, device)
    if precision == "auto" and device.platform == "cpu" and model.config.d_model >= _NARROWEST_FOR_CPU_BFLOAT16:
        has_instructions = _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()
        return with_fields(model, dtype=jnp.bfloat16) if has_instructions else model
    return model


def precision_name(model: Any) -> str:
    matmuls, activations = (jnp.dtype(getattr(model, name, jnp.float32)) for name in ("dtype", "activation_dtype"))
    return matmuls.name if matmuls == activations else f"{matmuls.name} matmuls"


def dtype_in_use(model: Any, path: tuple) -> DTypeLike | None:
    """The 16-bit dtype that a weight may be rounded to ahead of its use; None if it is needed as it is."""
    name, dtype = jax.tree_util.keystr(path, simple=True, separator="/"), None
    if re.search(r"(query|key|value|hidden|gate|output)/kernel$", name):
        dtype = getattr(model, "dtype", None)
    elif re.search(r"(tokens|shared_embedding)/embedding$", name):
        dtype = getattr(model, "activation_dtype", None)
    return dtype if dtype is not None and jnp.dtype(dtype).itemsize == 2 else None


def rounded_weights(model: Any, params: dict) -> dict:
    """For inference, where every decoding step would otherwise read float32 weights and round them again."""
    return jax.tree.map_with_path(lambda path, weight: jnp.asarray(weight, dtype_in_use(model, path)), params)
