"""Memory on each device for base and big, from the compiled step. Nothing is run, so virtual CPU devices do."""

import argparse
import math
from pathlib import Path

import jax
import numpy as np
from measuring import print_table

import transformer_jax as tj
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.runtime.memory import bytes_needed
from transformer_jax.runtime.sharding import batch_devices, batch_sharding
from transformer_jax.training.compiling import compiler_options
from transformer_jax.training.config_file import read_config
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.state import StateMaker

ROW_LENGTH = 256
LAYOUTS = [({"data": 8}, False), ({"data": 8}, True), ({"fsdp": 8}, False), ({"fsdp": 4, "tensor": 2}, False)]


def measure(name, axes, remat):
    config, mesh = read_config(str(Path(__file__).parents[1] / f"configs/{name}.yaml")), tj.make_mesh(**axes)
    model = tj.Transformer(tj.TransformerConfig(**config.model.model_dump()), jax.numpy.bfloat16, remat=remat)
    optimizer = make_optimizer(config.training, model.config.d_model)
    state = StateMaker(config, Bundle(model, {}, None), optimizer, mesh).abstract()
    rows = math.ceil(config.training.batch_tokens // ROW_LENGTH / batch_devices(mesh)) * batch_devices(mesh)
    ids = jax.ShapeDtypeStruct((rows, ROW_LENGTH), np.int32, sharding=batch_sharding(mesh))
    step = (
        tj.make_train_step(model, optimizer, mesh=mesh)
        .lower(state, tj.Batch(*[ids] * 5))
        .compile(compiler_options(model))
    )
    held = sum(4 * math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(state))
    layout = ", ".join(f"{axis} {size}" for axis, size in axes.items()) + ", remat" * remat
    return name, layout, f"{held / 1e9:.2f}", f"{bytes_needed(step) / 1e9:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["base", "big"])
    jax.config.update("jax_num_cpu_devices", 8)
    rows = [measure(name, *layout) for name in parser.parse_args().configs for layout in LAYOUTS]
    print_table(["Model", "Mesh of 8 devices", "Weights and Adam, GB", "Whole step, GB"], rows)
