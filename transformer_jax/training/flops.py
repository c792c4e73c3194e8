"""The arithmetic that training does, and that a device could do."""

from typing import Any

from transformer_jax.model.config import TransformerConfig
from transformer_jax.training.config import Training

# The makers' dense bfloat16 TFLOP/s for one JAX device. The first name found in the device's kind counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362,
    "TPU v4": 275, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6 lite": 918,
}  # fmt: skip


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
