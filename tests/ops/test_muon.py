import jax
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_close
from tests.models import random_vectors
from transformer_jax.ops.muon import scale_by_muon
from transformer_jax.runtime.mesh import traced_on

# Seven matrices of one shape, some of them scanned or experts; and one that has no like.
GRADS = [random_vectors(7, 32, 48), random_vectors(8, 4, seed=1)]


def compiled_update(mesh):
    muon, placement = scale_by_muon(), tj.shardings(GRADS, mesh)

    def update(grads):
        with traced_on(mesh):
            return muon.update(grads, muon.init(grads))[0]

    return jax.jit(update, in_shardings=(placement,), out_shardings=placement).lower(GRADS).compile()


@pytest.mark.parametrize("axes", [{"data": 8}, {"data": 2, "fsdp": 2, "tensor": 2}], ids=str)
def test_each_device_orthogonalises_its_share_of_the_matrices(axes, use_devices):
    alone = compiled_update(tj.make_mesh())
    use_devices(8)
    split = compiled_update(tj.make_mesh(**axes))
    assert split.cost_analysis()["flops"] < alone.cost_analysis()["flops"] / 5
    assert_trees_close(split(GRADS), alone(GRADS))
