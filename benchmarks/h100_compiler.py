"""XLA's real GPU compiler, on a machine that has no GPU. `make estimate` installs what it needs."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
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
        learns_bias = bias is not None
        if mask is not None:  # As in JAX, which gives cuDNN one array for both.
            bias = jnp.where(mask, bias if learns_bias else 0, -jnp.inf).astype(query.dtype)
        return _attention(learns_bias, query, key, value, *([] if bias is None else [bias]))

    return mock.patch("jax.nn.dot_product_attention", attention)


def _kernel(results, matmuls, query, key, *inputs, more_bytes=0):
    """`kernel_costs.py` reads the two attributes. Each of `matmuls` is as large as `Q Kᵀ`, causal or not."""
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in results]
    flop = 2 * matmuls * query.size * key.shape[1]
    return jax.ffi.ffi_call(STAND_IN, shapes)(query, key, *inputs, flop=flop, more_bytes=more_bytes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(learns_bias, query, *inputs):
    return _kernel([query], 2, query, *inputs)[0]


def _forward(learns_bias, *inputs):
    output = _attention(learns_bias, *inputs)
    return output, (inputs, output)


def _backward(learns_bias, residuals, cotangent):
    inputs, output = residuals
    if cotangent.dtype != output.dtype:
        raise TypeError(f"cuDNN's backward pass takes {output.dtype}, and would get {cotangent.dtype}")
    learned, is_shared = inputs[: 3 + learns_bias], learns_bias and len(inputs[3]) < len(output)
    more_bytes = len(output) * inputs[3].size * output.dtype.itemsize if is_shared else 0  # Each row adds its part.
    gradients = _kernel(learned, 5, *inputs, output, cotangent, more_bytes=more_bytes)
    return *gradients, *[None] * (len(inputs) - len(learned))


_attention.defvjp(_forward, _backward)
