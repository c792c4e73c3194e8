"""Compiles a config's train step for H100s, and reports memory, collectives and an estimate of its time.

Nothing runs, and no GPU is needed. `kernel_costs.py` says what the estimate counts.
"""

import argparse
import collections
import math
from pathlib import Path

import jax
import jax.numpy as jnp
from h100_compiler import compile_for_h100, h100s
from kernel_costs import COLLECTIVES, kernels
from measuring import print_table, timed

import transformer_jax as tj
from transformer_jax.config.loading import read_config
from transformer_jax.config.resolve import resolve
from transformer_jax.data.batching.span_corruption import Counts, Denoiser
from transformer_jax.runtime.memory import bytes_needed
from transformer_jax.runtime.mesh import mesh_from_devices
from transformer_jax.runtime.sharding import batch_sharding, num_batch_shards
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.state import StateMaker

CONFIGS = Path(__file__).parents[1] / "configs"
ROW_LENGTH = 96  # About what packing gives WMT's sentences.


def compile_step(config, axes):
    """The train step with an H100's settings, on one batch of the config's `batch_tokens`."""
    config = resolve(config)
    vocabulary = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), config.tokenizer.vocab_size)
    training, mesh = config.training, mesh_from_devices(h100s(math.prod(axes.values())), **axes)
    dtype = jnp.float32 if training.precision == "float32" else jnp.bfloat16
    model = tj.Transformer(
        config.architecture(**vocabulary),
        dtype=dtype,
        attention_backend="plain" if training.attention == "plain" or dtype == jnp.float32 else "cudnn",
        remat=training.remat,
        scan_layers=bool(training.scan_layers),
    )
    optimizer = make_optimizer(training, model.config.d_model)
    state = StateMaker(model, training, config.seed, optimizer, mesh).abstract()
    step = jax.jit(tj.make_train_step(model, optimizer, mesh=mesh), donate_argnums=0)
    return compile_for_h100(step, state, abstract_batch(config, mesh))


def abstract_batch(config, mesh):
    """Packed rows of pairs, or the full rows of span corruption."""
    training, shards, is_packed = config.training, num_batch_shards(mesh), config.task != "denoising"
    source_length = target_length = ROW_LENGTH
    if not is_packed:
        source_length = config.data.max_length
        target_length = Counts.for_source(source_length, Denoiser()).target_length
    tokens = (training.batch_tokens_per_device or 0) * mesh.size or training.batch_tokens
    rows = math.ceil(tokens // target_length / shards) * shards
    source, target = (
        jax.ShapeDtypeStruct((rows, length), jnp.int32, sharding=batch_sharding(mesh))
        for length in (source_length, target_length)
    )
    return tj.Batch(source, target, target, source if is_packed else None, target)


def summary(compiled):
    all_kernels = kernels(compiled.as_text())

    def total(quantity, *kinds):
        return sum(quantity(kernel) for kernel in all_kernels if kernel.kind in kinds)

    def moved(kernel):
        return kernel.runs * kernel.bytes / 1e9

    collectives = [f"{kind} {total(moved, kind):.2f}" for kind in COLLECTIVES if total(moved, kind) >= 0.005]
    return (
        f"{sum(kernel.seconds for kernel in all_kernels) * 1e3:.1f}",
        f"{total(lambda kernel: kernel.seconds, 'matmul') * 1e3:.1f}",
        f"{total(moved, 'matmul', 'fusion'):.0f}",
        f"{compiled.memory_analysis().argument_size_in_bytes / 1e9:.2f}",
        f"{bytes_needed(compiled) / 1e9:.1f}",
        ", ".join(collectives) or "none",
    )


def print_slowest(compiled, count):
    groups = collections.defaultdict(list)
    for kernel in kernels(compiled.as_text()):
        groups[kernel.name, " ".join(f"{dtype}{shape}" for dtype, shape in kernel.results[:2])].append(kernel)
    rows = [(sum(k.seconds for k in group) * 1e3, sum(k.runs for k in group), *key) for key, group in groups.items()]
    rows = [(f"{ms:.2f}", *rest) for ms, *rest in sorted(rows, reverse=True)[:count]]
    print_table(["Estimated ms", "Runs", "Kernel", "Results"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as training.remat=true")
    parser.add_argument("--configs", nargs="+", default=["base", "big"])
    parser.add_argument("--meshes", nargs="+", default=["data=1", "data=8", "fsdp=8", "tensor=8"])
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the slowest kernels")
    args, rows = parser.parse_args(), []
    for name in args.configs:
        for mesh in args.meshes:
            axes = {axis: int(size) for axis, size in (part.split("=") for part in mesh.split(","))}
            compiled, seconds = timed(compile_step, read_config(str(CONFIGS / f"{name}.yaml"), args.set), axes)
            rows.append((name, mesh, *summary(compiled), f"{seconds:.0f}"))
            if args.kernels:
                print_slowest(compiled, args.kernels)
    header = ["Model", "Mesh", "Estimated ms", "In matmuls", "GB moved", "State, GB", "Peak GB", "Collectives, GB"]
    print_table([*header, "Compile time, s"], rows)


if __name__ == "__main__":
    main()
