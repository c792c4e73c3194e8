"""Fitting a run to its devices: precision, attention back end, memory and peak arithmetic."""

import dataclasses
import resource
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from transformer_jax.errors import InputError
from transformer_jax.model.attention import MultiHeadAttention
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.fused_attention import Backend
from transformer_jax.model.transformer import Transformer
from transformer_jax.training.config import Training

MEMORY_HINT = "lower training.micro_batch_tokens or training.batch_tokens, set training.remat=true, or raise mesh.fsdp"

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))

# The makers' dense bfloat16 TFLOP/s for one JAX device. The first name found in the device's kind counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362,
    "TPU v4": 275, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6 lite": 918,
}  # fmt: skip


def fit_to_device(model: Transformer, training: Training, device: Any) -> tuple[Transformer, str]:
    """The model as it will run, and a line that says how."""
    precision = training.precision
    if precision == "auto":
        precision = "bfloat16" if device.platform == "tpu" or _is_ampere_or_later(device) else "float32"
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


def compiler_options(model: Transformer) -> dict[str, Any]:
    """On a CPU, XLA's default order recomputes every layer early, so rematerialisation would save nothing."""
    wanted = model.remat and jax.default_backend() == "cpu"
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if wanted else {}


def bytes_needed(compiled: Any) -> int:
    """What a compiled function takes on each device, its arguments included."""
    sizes = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + outputs + sizes.temp_size_in_bytes


def check_memory(needed: int) -> None:
    """Refuses a step that cannot fit. On a CPU, the system would kill the process without a word."""
    device = jax.local_devices()[0]
    available = (device.memory_stats() or {}).get("bytes_limit")
    if device.platform == "cpu":
        limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
        limits += [
            int(text) for path in _CONTAINER_LIMITS if path.exists() and (text := path.read_text()).strip().isdigit()
        ]
        available = min(limit for limit in limits if limit > 0) / jax.local_device_count()
    if available and needed > available:
        raise InputError(
            f"a step needs {needed / 1e9:.1f} GB of memory on each device, which has {available / 1e9:.1f}; "
            + MEMORY_HINT
        )


def peak_flops(training: Training, device: Any) -> float | None:
    known = next((peak for name, peak in _PEAK_TFLOPS.items() if name in device.device_kind), None)
    peak = training.peak_tflops or known
    return peak and peak * 1e12


def training_flops(config: TransformerConfig, source_tokens: int, target_tokens: int) -> float:
    """Six operations for each weight that a real token meets. Attention's own products are left out."""
    d_model, width = config.d_model, config.head_width
    query_and_output = 2 * d_model * width * config.num_heads
    key_and_value = 2 * d_model * width * (config.num_kv_heads or config.num_heads)
    experts = config.experts_per_token if config.num_experts > 1 else 1
    layer = query_and_output + key_and_value + experts * (2 + config.gated) * d_model * config.d_ff
    source = config.num_encoder_layers * layer + config.num_decoder_layers * key_and_value
    target = config.num_decoder_layers * (layer + query_and_output) + d_model * config.tgt_vocab_size
    return 6.0 * (source * source_tokens + target * target_tokens)


def _is_ampere_or_later(device: Any) -> bool:
    is_nvidia = device.platform == "gpu" and any(name in device.device_kind for name in ("NVIDIA", "Tesla"))
    return is_nvidia and float(device.compute_capability) >= 8
