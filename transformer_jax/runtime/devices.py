"""Facts about accelerators: their peak FLOP/s, their compute capability, and the sequence lengths that suit them."""

import jax

from transformer_jax.data.batching.packing import LENGTH_MULTIPLE
from transformer_jax.ops.attention_kernels import SPLASH_BLOCK

# The vendors' peak dense bfloat16 TFLOP/s for one JAX device, which on TPU7x is half a chip.
_PEAK_TFLOPS = {
    "A100": 312, "L40S": 362, "H100": 989, "H100 PCIe": 756, "H100 NVL": 835, "H200": 989, "H200 NVL": 835,
    "B200": 2250, "GB200": 2500, "TPU v4": 275, "TPU v4 lite": 137, "TPU v5": 459, "TPU v5e": 197,
    "TPU v5 lite": 197, "TPU v6e": 918, "TPU v6 lite": 918, "TPU7x": 1153.5,
}  # fmt: skip
# Tensor cores take eight 16-bit values at a time, and a TPU's registers are 128 wide.
_LENGTH_MULTIPLES = {"gpu": 8, "tpu": SPLASH_BLOCK}
_NVIDIA_NAMES = ("NVIDIA", "Tesla", "Quadro", "GeForce", "TITAN")


def peak_flops(device: jax.Device, given_tflops: float | None = None) -> float | None:
    """Matches the longest known name in the device kind, but no RTX card: an "RTX A1000" is not an A100."""
    names = [name for name in _PEAK_TFLOPS if name in device.device_kind and "RTX" not in device.device_kind]
    peak = given_tflops or (_PEAK_TFLOPS[max(names, key=len)] if names else None)
    return peak and peak * 1e12


def length_multiple(device: jax.Device, batch_tokens: int) -> int:
    """Sequence lengths are padded to a multiple of this."""
    multiple = _LENGTH_MULTIPLES.get(device.platform, LENGTH_MULTIPLE)
    return multiple if multiple <= batch_tokens else LENGTH_MULTIPLE


def compute_capability(device: jax.Device) -> float | None:
    """None unless it is an NVIDIA GPU. 7 has float16 tensor cores (V100, T4), and 8 adds bfloat16 (Ampere)."""
    is_nvidia = device.platform == "gpu" and any(name in device.device_kind for name in _NVIDIA_NAMES)
    return float(device.compute_capability) if is_nvidia else None


def is_ampere_or_later(device: jax.Device) -> bool:
    return (compute_capability(device) or 0) >= 8
