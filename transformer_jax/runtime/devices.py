"""Fitting a run to its devices: precision, attention back end and row length."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.errors import InputError
from transformer_jax.model.attention import MultiHeadAttention
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.attention_kernels import Backend
from transformer_jax.training.config import Training

_CPU_INFO = Path("/proc/cpuinfo")
# In a narrower model, rounding costs a CPU about as much as its faster products save.
_NARROWEST_FOR_CPU_BFLOAT16 = 256


def fit_to_device(model: Transformer, training: Training, device: Any) -> tuple[Transformer, str]:
    """The model as it will run, and a line that says how."""
    precision = training.precision
    if precision == "auto":
        precision = "bfloat16" if _bfloat16_is_faster(model.config, device) else "float32"
    dtype = jnp.bfloat16 if precision == "bfloat16" else jnp.float32
    obstacle = "as asked" if training.attention == "plain" else cudnn_obstacle(model.config, dtype, device)
    obstacle = obstacle or fused_mismatch(model.config, "cudnn")
    if obstacle and training.attention == "cudnn":
        raise InputError(f"training.attention=cudnn cannot be used: {obstacle}")
    fitted = model.clone(dtype=dtype, attention_backend="plain" if obstacle else "cudnn", remat=training.remat)
    return fitted, f"{precision}, " + (f"plain attention ({obstacle})" if obstacle else "cuDNN attention")


def cudnn_obstacle(config: TransformerConfig, dtype: Any, device: Any) -> str | None:
    conditions = {
        "cuDNN needs an NVIDIA GPU from Ampere on": _is_ampere_or_later(device),
        "cuDNN needs bfloat16": dtype == jnp.bfloat16,
        "cuDNN needs a head width that is a multiple of 8, up to 128": config.head_width in range(8, 129, 8),
        "cuDNN has no attention dropout": not config.attention_dropout,
        "cuDNN would round the relative bias to bfloat16": config.positions != "relative",
    }
    return next((reason for reason, holds in conditions.items() if not holds), None)


def fused_mismatch(config: TransformerConfig, backend: Backend) -> str | None:
    """Tries the kernel on a small ragged batch: what it supports depends on the driver and the card."""
    plain = MultiHeadAttention(
        config.d_model, config.num_heads, dtype=jnp.bfloat16, d_head=config.d_head, num_kv_heads=config.num_kv_heads
    )
    x = np.random.RandomState(0).randn(2, 12, config.d_model).astype(np.float32)
    mask = np.arange(12) < np.array([12, 7])[:, None, None, None]
    variables = jax.jit(plain.init)(jax.random.key(0), x)

    def gradient(attention: MultiHeadAttention) -> np.ndarray:
        return np.asarray(jax.jit(jax.grad(lambda x: jnp.sin(attention.apply(variables, x, mask=mask)).sum()))(x))  # type: ignore[arg-type]

    try:
        fused, expected = gradient(dataclasses.replace(plain, backend=backend)), gradient(plain)
    except (RuntimeError, NotImplementedError, ValueError) as error:
        return f"{backend} failed a trial: {str(error).splitlines()[0]}"
    return (
        None
        if abs(fused - expected).max() < 0.05 * abs(expected).max()
        else f"{backend} gave a wrong result in a trial"
    )


def shortest_row(config: TransformerConfig) -> int:
    """In a row this short, attention is a small part of a layer's work, and shorter ones would only pack worse."""
    return max(1, config.d_model // 8)


def _bfloat16_is_faster(config: TransformerConfig, device: Any) -> bool:
    """By the hardware and not by a timing, which could change its answer when a run resumes."""
    if device.platform != "cpu":
        return device.platform == "tpu" or _is_ampere_or_later(device)
    has_instructions = _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()
    return has_instructions and config.d_model >= _NARROWEST_FOR_CPU_BFLOAT16


def _is_ampere_or_later(device: Any) -> bool:
    is_nvidia = device.platform == "gpu" and any(name in device.device_kind for name in ("NVIDIA", "Tesla"))
    return is_nvidia and float(device.compute_capability) >= 8
