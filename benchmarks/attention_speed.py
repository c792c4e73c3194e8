"""Fused against plain attention, forward and backward: time and the difference of the gradients."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from measuring import print_table, timed

import transformer_jax as tj


def measure(length, tokens, backend):
    x = np.random.RandomState(0).randn(max(1, tokens // length), length, 512).astype(np.float32)
    sentence = np.arange(length) // 30
    mask = jnp.broadcast_to(sentence[:, None] == sentence, (len(x), 1, length, length))
    module = tj.MultiHeadAttention(512, 8, dtype=jnp.bfloat16, backend=backend, activation_dtype=jnp.bfloat16)
    inputs = jax.jit(module.clone(backend="plain").init)(jax.random.key(0), x[:1]), jnp.asarray(x), mask
    step = jax.jit(jax.grad(lambda variables, x, mask: jnp.sin(module.apply(variables, x, mask=mask)).sum(), (0, 1)))
    runs = [timed(lambda: jax.block_until_ready(step(*inputs))[1]) for _ in range(6)]
    return np.asarray(runs[0][0]), np.median([seconds for _, seconds in runs[1:]]) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=25_000)
    parser.add_argument("--lengths", nargs="+", type=int, default=[64, 256, 1024])
    args, rows = parser.parse_args(), []
    backend = "cudnn" if jax.default_backend() == "gpu" else "xla"
    for length in args.lengths:
        (plain, plain_ms), (fused, fused_ms) = (measure(length, args.tokens, name) for name in ("plain", backend))
        difference = np.linalg.norm(fused - plain) / np.linalg.norm(plain)
        assert difference < 0.02, difference
        rows.append((length, f"{plain_ms:.2f}", f"{fused_ms:.2f}", f"{difference:.1e}"))
    print_table(["Row length", "Plain, ms", f"Fused ({backend}), ms", "Relative difference"], rows)


if __name__ == "__main__":
    main()
