import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import transformer_jax as tj
from tests import damage
from tests.commands import assert_trees_equal
from tests.models import random_model, random_vectors
from transformer_jax.checkpoints import store
from transformer_jax.checkpoints.checksums import checksums
from transformer_jax.ops.layer_stack import stack_layers

DTYPES = st.sampled_from(["float32", "float16", "int32", "uint8", "bool", "complex64"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6))


def splitmix64(state):
    z = (state + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def by_definition(array):
    """The manual's formula, a word at a time."""
    rows, total = np.atleast_1d(array), 0
    for index in np.ndindex(rows.shape[:-1]):
        row = rows[index].tobytes()
        for word, start in enumerate(range(0, len(row), 8)):
            factors = (splitmix64(axis * 2**48 + place) | 1 for axis, place in enumerate((*index, word)))
            total += int.from_bytes(row[start : start + 8], "little") * math.prod(factors)
    return f"{array.dtype}{list(array.shape)} {total % 2**64:016x}"


@given(ARRAYS)
def test_a_checksum_is_that_of_the_formula_in_any_memory_order(array):
    assert checksums({"a": array, "b": array.copy(order="F")}) == dict.fromkeys("ab", by_definition(array))


@given(DTYPES, st.integers(1, 3), st.integers(1, 5), st.permutations(["x", "y", None]))
def test_sharding_does_not_change_a_checksum(dtype, rows, columns, axes):
    array = (random_vectors(4, 4 * rows, 4 * columns) * 50).astype(int).astype(dtype)
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("x", "y"))
    assert checksums([jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))]) == {"0": by_definition(array)}


@given(st.integers(0, 6 * 7 * 32 - 1), st.lists(st.integers(0, 41), min_size=2, max_size=2, unique=True))
def test_a_flipped_bit_and_two_swapped_values_change_the_checksum(bit, places):
    array = random_vectors(6, 7)
    flipped, swapped = array.copy(), array.copy()
    flipped.view(np.uint8).flat[bit // 8] ^= 1 << bit % 8
    swapped.flat[places] = array.flat[places[::-1]]
    assert len(set(checksums([array, flipped, swapped]).values())) == 3


def test_saved_checksums_depend_on_neither_the_mesh_nor_scanning(tmp_path, use_devices):
    use_devices(8)
    weights = random_model()[1]["params"]["decoder"]
    scanned = stack_layers(weights, 2)
    tj.save_state(tmp_path, 0, weights)
    tj.save_state(tmp_path, 1, jax.device_put(scanned, tj.shardings(scanned, tj.make_mesh(fsdp=2, tensor=2))))
    assert "scanned_layers" in scanned
    assert store.Checkpoint(tmp_path, 0).checksums == store.Checkpoint(tmp_path, 1).checksums != {}


def test_replicas_that_differ_are_not_taken_for_damage(tmp_path):
    devices = jax.devices()[:2]
    copies = [jax.device_put(np.full((4, 4), number, np.float32), device) for number, device in enumerate(devices)]
    replicated = NamedSharding(Mesh(devices, "x"), PartitionSpec())
    tree = [jax.make_array_from_single_device_arrays((4, 4), replicated, copies) for _ in range(2)]
    tj.save_state(tmp_path, 0, tree)
    with store.CheckpointWriter(tmp_path, keep=2) as writer:
        writer.save(1, {"state": {"tree": tree}})
    for step in (0, 1):
        assert not np.any(tj.restore_state(tmp_path, tree, step=step))


def test_values_are_compared_before_they_take_the_dtypes_of_like(tmp_path):
    values = random_vectors(40, 40)
    saved = [jnp.asarray(values), values.astype(float), jnp.asarray(values), 3, jnp.int32(4), True, 0.1, "größe"]
    like = [jnp.zeros((40, 40), jnp.bfloat16), jnp.zeros((40, 40)), np.zeros((40, 40)), jnp.int32(0), 0, False, 0.0, ""]
    tj.save_state(tmp_path, 0, saved)
    restored = tj.restore_state(tmp_path, like)
    assert_trees_equal(restored, [values.astype(jnp.bfloat16), values, values, 3, 4, True, 0.1, "größe"])
    kinds = [[(type(leaf), getattr(leaf, "dtype", None)) for leaf in tree] for tree in (restored, like)]
    assert kinds[0] == kinds[1]
    damage.change_bytes(damage.largest_file(tmp_path))
    with pytest.raises(tj.InputError, match="is damaged"):
        tj.restore_state(tmp_path, like)


@pytest.mark.parametrize("corrupt", damage.KINDS)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_damage_to_any_file_is_refused_or_changes_nothing(tmp_path, corrupt):
    tree, refused = {"kernel": jnp.asarray(random_vectors(64, 64)), "count": 3, "name": "a run of mine"}, 0
    tj.save_state(tmp_path / "intact", 1, tree)
    for number, name in enumerate(damage.contents(tmp_path / "intact")):
        folder = shutil.copytree(tmp_path / "intact", tmp_path / str(number))
        corrupt(folder / name)
        try:
            assert_trees_equal(tj.restore_state(folder, tree), tree)
        except store.DamagedCheckpoint as error:
            assert str(folder / "1") in str(error) and "\n" not in str(error)
            refused += 1
    assert refused >= 3


@pytest.mark.parametrize("error", [MemoryError(), PermissionError("denied"), ValueError("UNAVAILABLE: no route")])
def test_a_failure_of_the_machine_is_not_called_damage(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    tj.save_state(tmp_path, 1, [1])
    monkeypatch.setattr(store.ocp, "load_checkpointables", fail)
    with pytest.raises(tj.InputError, match="cannot read the checkpoint") as raised:
        tj.restore_state(tmp_path, [1])
    assert not isinstance(raised.value, store.DamagedCheckpoint)
