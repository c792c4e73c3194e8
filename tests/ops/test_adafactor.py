import jax
import numpy as np
import optax
import pytest

from tests.commands import assert_trees_close
from transformer_jax.ops.adafactor import adafactor
from transformer_jax.ops.layer_stack import stack_layers, unstack_layers


def schedule(count):
    return 1 / (1 + count)


def weights(seed):
    """Factored and whole moments, a weight of zeros, and layers of very different sizes."""
    random = np.random.default_rng(seed)

    def draw(size, *shape):
        return np.float32(size * random.standard_normal(shape))

    def layer(size):
        return {"wide": draw(size, 128, 130), "narrow": draw(size, 130, 3), "experts": draw(size, 2, 129, 128)}

    layers = {f"layers_{index}": layer(size) for index, size in enumerate((0.01, 1, 5))}
    return {"encoder": layers, "embedding": draw(1, 140, 128), "bias": draw(seed, 4)}


def three_updates(optimizer, arrange=lambda tree: tree):
    params = arrange(weights(0))
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for seed in (1, 2, 3):
        updates, state = update(arrange(jax.tree.map(lambda grad, n=seed: grad * n**2, weights(seed))), state, params)
    return updates, state


@pytest.mark.parametrize("is_scanned", [False, True])
def test_updates_are_those_of_optax_on_unrolled_layers(is_scanned):
    def arrange(tree):
        return tree | {"encoder": stack_layers(tree["encoder"], 3)} if is_scanned else tree

    updates, state = three_updates(adafactor(schedule), arrange)
    expected, expected_state = three_updates(optax.adafactor(schedule))
    assert_trees_close(unstack_layers(updates), expected, atol=1e-8)
    # Stored runs hold Optax's state.
    stored = jax.eval_shape(optax.adafactor(schedule).init, arrange(weights(0)))
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, stored)
    if not is_scanned:
        assert_trees_close(state, expected_state)
