import re

import jax
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_close
from tests.models import random_vectors
from transformer_jax.ops.muon import scale_by_muon
from transformer_jax.runtime.mesh import use_auto_mesh

# Seven kernels of one shape, a stack of experts, and a kernel that has no like.
SHAPES = [*[(32, 48)] * 7, (3, 16, 8), (8, 4)]
GRADS = [{"query": {"kernel": random_vectors(*shape, seed=seed)}} for seed, shape in enumerate(SHAPES)]


def compiled_update(mesh):
    muon, placement = scale_by_muon(), tj.shardings(GRADS, mesh)

    def update(grads):
        with use_auto_mesh(mesh):
            return muon.update(grads, muon.init(grads))[0]

    return jax.jit(update, in_shardings=(placement,), out_shardings=placement).lower(GRADS).compile()


@pytest.mark.parametrize("axes", [{"data": 8}, {"data": 2, "fsdp": 2, "tensor": 2}], ids=str)
def test_each_device_does_its_share_of_the_orthogonalisation(axes, use_devices):
    alone = compiled_update(tj.make_mesh())
    use_devices(8)
    split = compiled_update(tj.make_mesh(**axes))
    assert split.cost_analysis()["flops"] < alone.cost_analysis()["flops"] / 5
    assert_trees_close(split(GRADS), alone(GRADS))


def test_data_parallel_replicas_exchange_only_each_stack_of_results(use_devices):
    use_devices(8)
    text = compiled_update(tj.make_mesh()).as_text()
    assert re.findall(r" (all-[\w-]+|collective-permute)\(", text) == ["all-gather"] * 2
