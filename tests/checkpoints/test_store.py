import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.models import random_model


def test_any_tree_comes_back_at_the_latest_or_a_chosen_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def tree(value):
        state = tj.TrainState.create({"w": jnp.full(3, value, jnp.bfloat16)}, optax.adam(1e-3))
        return {
            "state": state,
            "more": [np.float32(value), np.full(2, value), value, None],
            "key": jax.random.key(value),
        }

    for step in (9, 10):
        tj.save_state("my checkpoints", step, tree(step))
    for step, expected in ((None, tree(10)), (9, tree(9))):
        restored = tj.restore_state("my checkpoints", like=tree(0), step=step)
        assert restored.pop("key") == expected.pop("key") and restored["state"].params["w"].dtype == jnp.bfloat16
        assert_trees_equal(restored, expected)


def test_mistakes_are_refused_and_lose_nothing(tmp_path):
    with pytest.raises(tj.InputError, match="no checkpoint"):
        tj.restore_state(tmp_path / "none", like=jnp.ones(2))
    tj.save_state(tmp_path, 1, {"w": jnp.ones(2)})
    with pytest.raises(tj.InputError, match="already has step 1"):
        tj.save_state(tmp_path, 1, {"w": jnp.zeros(2)})
    with pytest.raises(tj.InputError, match=r"w has shape \[2\]"):
        tj.restore_state(tmp_path, like={"w": jnp.ones(3)})
    assert tj.restore_state(tmp_path, like={"w": jax.ShapeDtypeStruct((2,), jnp.float32)})["w"].tolist() == [1, 1]
    for data in tmp_path.glob("1/state/**/d/*"):
        data.write_bytes(data.read_bytes()[:10])
    with pytest.raises(tj.InputError, match=re.escape(str(tmp_path / "1"))):
        tj.restore_state(tmp_path, like={"w": jnp.ones(2)})


def test_a_tree_moves_to_another_mesh(tmp_path, use_devices):
    variables, placed = random_model()[1], []
    for devices, axes in ((8, {"fsdp": 4, "tensor": 2}), (2, {"tensor": 2})):
        use_devices(devices)
        placed.append(jax.device_put(variables, tj.shardings(variables, tj.make_mesh(**axes))))
    tj.save_state(tmp_path, 0, placed[0])
    restored = tj.restore_state(tmp_path, like=placed[1])
    assert_trees_equal(restored, variables)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a.sharding == b.sharding, restored, placed[1])))


def test_a_step_is_overwritten_only_by_a_complete_one(tmp_path):
    tj.save_state(tmp_path, 1, {"w": jnp.ones(2)})
    with pytest.raises(Exception):  # noqa: B017  Orbax refuses it half way.
        tj.save_state(tmp_path, 1, {"w": object()}, overwrite=True)
    assert tj.restore_state(tmp_path, like={"w": jnp.ones(2)})["w"].tolist() == [1, 1]
    tj.save_state(tmp_path, 1, {"w": jnp.zeros(2)}, overwrite=True)
    assert tj.restore_state(tmp_path, like={"w": jnp.ones(2)})["w"].tolist() == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
