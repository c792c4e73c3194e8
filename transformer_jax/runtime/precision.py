"""Which dtypes a model computes in on a device, and which of its weights can be stored in 16 bits for inference."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.runtime.devices import compute_capability

Precision = Literal["auto", "float32", "bfloat16", "float16"]
AnyModel = TypeVar("AnyModel", bound=nn.Module)

_CPU_INFO = Path("/proc/cpuinfo")
# In a narrower model, rounding costs a CPU about as much as its faster matmuls save.
_NARROWEST_FOR_CPU_BFLOAT16 = 256


def with_fields(model: AnyModel, **values: Any) -> AnyModel:
    """`model.clone`, without the values that a user's model has no field for."""
    names = {field.name for field in dataclasses.fields(model)}
    return model.clone(**{name: value for name, value in values.items() if name in names})


def with_precision(model: AnyModel, precision: Precision, device: Any) -> AnyModel:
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
    model = with_fields(model, dtype=getattr(jnp, precision))
    return with_fields(model, activation_dtype=None if isinstance(model, Model) else getattr(jnp, precision))


def dtypes_of(model: nn.Module) -> tuple[jnp.dtype, jnp.dtype]:
    """The compute dtype and the activations' dtype. A user's model need not be a `Model`, nor have these fields."""
    settings = model.execution if isinstance(model, Model) else model
    dtype, activation_dtype = (getattr(settings, name, None) for name in ("dtype", "activation_dtype"))
    return jnp.dtype(dtype or jnp.float32), jnp.dtype(activation_dtype or dtype or jnp.float32)


def is_float16(model: nn.Module) -> bool:
    return jnp.dtype(jnp.float16) in dtypes_of(model)


def without_float16(model: AnyModel) -> AnyModel:
    """The model that takes over after an overflow. bfloat16 has the range of float32, so it stays."""
    return with_fields(model, dtype=jnp.float32, activation_dtype=jnp.float32) if is_float16(model) else model


def with_training_precision(model: AnyModel, precision: Precision, device: Any) -> AnyModel:
    """Some CPUs have instructions for bfloat16 matmuls, though for no other bfloat16 arithmetic."""
    model = with_precision(model, precision, device)
    if precision == "auto" and device.platform == "cpu" and model.config.d_model >= _NARROWEST_FOR_CPU_BFLOAT16:
        has_instructions = _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()
        return with_fields(model, dtype=jnp.bfloat16, activation_dtype=jnp.float32) if has_instructions else model
    return model


def precision_name(model: nn.Module) -> str:
    matmuls, activations = dtypes_of(model)
    return matmuls.name if matmuls == activations else f"{matmuls.name} matmuls"


def dtype_in_use(model: nn.Module, path: tuple) -> DTypeLike | None:
    """The 16-bit dtype that a weight can be cast to ahead of its use, or None if it is needed in float32."""
    name, dtype = jax.tree_util.keystr(path, simple=True, separator="/"), None
    if re.search(r"(query|key|value|hidden|gate|output)/kernel$", name):
        dtype = dtypes_of(model)[0]
    elif re.search(r"(tokens|shared_embedding)/embedding$", name):
        dtype = dtypes_of(model)[1]
    return dtype if dtype is not None and dtype.itemsize == 2 else None


def rounded_weights(model: nn.Module, params: dict) -> dict:
    """For inference, where every decoding step would otherwise read float32 weights and round them again."""
    return jax.tree.map_with_path(lambda path, weight: jnp.asarray(weight, dtype_in_use(model, path)), params)
