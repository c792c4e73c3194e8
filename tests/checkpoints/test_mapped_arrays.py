import collections

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.models import random_model, random_vectors
from transformer_jax.checkpoints import mapped_arrays
from transformer_jax.checkpoints.tensor_files import read_tensors


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_views_of_a_file_load_in_blocks_and_can_be_read_again(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(mapped_arrays, "_BLOCK_BYTES", 5000)
    table = random_vectors(301, 37).astype(dtype)
    other = np.vstack([table[:-1], table[:1]])
    safetensors.numpy.save_file({"table": table, "other": other, "scalar": np.array(2, dtype)}, tmp_path / "file")
    found = read_tensors(tmp_path / "file")

    def views(table):
        return {"whole": table, "turned": table.T, "cut": table[2:], "row": table[:1].T, "none": table[:0]}

    assert_trees_equal(mapped_arrays.load_all(views(found["table"])), views(table.astype(np.float32)))
    assert mapped_arrays.load_all(found)["scalar"] == 2
    assert mapped_arrays.are_equal(found["table"], table) and not mapped_arrays.are_equal(
        found["table"], found["other"]
    )


def test_each_weight_goes_straight_to_its_devices(tmp_path, use_devices, monkeypatch):
    use_devices(4)
    model, variables = random_model()
    tj.save(tmp_path / "model", model, variables)
    mesh, read = tj.make_mesh(fsdp=4), collections.defaultdict(list)

    def watched(path, array, dtype):
        read[path].append(array.shape)
        return mapped_arrays.on_the_host(path, array, dtype)

    monkeypatch.setattr("transformer_jax.inference.loading.on_the_host", watched)
    loaded = tj.load(tmp_path / "model", mesh=mesh)[1]
    assert read["output/kernel"] == [(4, 23)] * 4 and read["output/bias"] == [(23,)]
    assert jax.tree.map(lambda weight: weight.sharding, loaded) == tj.shardings(variables, mesh)
    assert_trees_equal(loaded, variables)
