"""XLA's real GPU compiler, on a machine that has no GPU. `make estimate` installs what it needs."""

from unittest import mock

import jax
from jax.experimental import topologies

# An H100 SXM, in the terms of XLA's `GpuTargetConfigProto`.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
# Autotuning a matmul needs a real GPU, so all matmuls go to cuBLAS.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# The compiler only checks that the plugin knows a kernel's name.
STAND_IN = "cu_threefry2x32_ffi"


def h100s(count):
    """Devices that a program can be compiled for, but not run on."""
    device_info = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = f'platform_name: "CUDA" dnn_version_info {{major: 9 minor: 12}} gpu_device_info {{{device_info}}}'
    return topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{count}").devices


def compile_for_h100(function, *arguments):
    """`function` is jitted, and `arguments` are sharded over a mesh of `h100s`."""
    with without_cudnn():
        return function.lower(*arguments).compile(_OPTIONS)


def without_cudnn():
    """cuDNN builds its kernels on a real GPU. In this context, an opaque call with the same I/O replaces them."""
    real = jax.nn.dot_product_attention

    def attention(query, key, value, bias=None, mask=None, *, implementation=None, **options):
        if implementation != "cudnn":
            return real(query, key, value, bias, mask, implementation=implementation, **options)
        return _attention(query, key, value, [array.astype(query.dtype) for array in (bias, mask) if array is not None])

    return mock.patch("jax.nn.dot_product_attention", attention)


def _kernel(results, *inputs):
    return jax.ffi.ffi_call(STAND_IN, [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in results])(*inputs)


@jax.custom_vjp
def _attention(query, key, value, biases):
    return _kernel([query], query, key, value, *biases)[0]


def _forward(*inputs):
    output = _attention(*inputs)
    return output, (inputs, output)


def _backward(residuals, cotangent):
    (*heads, biases), output = residuals
    if cotangent.dtype != output.dtype:
        raise TypeError(f"cuDNN's backward pass takes {output.dtype}, and would get {cotangent.dtype}")
    return *_kernel(heads, *heads, *biases, output, cotangent), None


_attention.defvjp(_forward, _backward)
