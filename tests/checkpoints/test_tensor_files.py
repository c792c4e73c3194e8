import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.models import random_model, random_vectors
from transformer_jax.checkpoints import tensor_files
from transformer_jax.checkpoints.tensor_files import read_tensors_and_metadata


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_views_of_a_file_load_in_blocks_and_can_be_read_again(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(tensor_files, "_BLOCK_BYTES", 5000)
    matrix = random_vectors(301, 37).astype(dtype)
    other = np.vstack([matrix[:-1], matrix[:1]])
    safetensors.numpy.save_file({"matrix": matrix, "other": other, "scalar": np.array(2, dtype)}, tmp_path / "file")
    mapped, _ = read_tensors_and_metadata(tmp_path / "file")

    def views(matrix):
        return {"all": matrix, "transposed": matrix.T, "cut": matrix[2:], "row": matrix[:1].T, "none": matrix[:0]}

    assert_trees_equal(tensor_files.load_all(views(mapped["matrix"])), views(matrix.astype(np.float32)))
    assert tensor_files.load_all(mapped)["scalar"] == 2
    assert tensor_files.arrays_equal(mapped["matrix"], matrix) and not tensor_files.arrays_equal(
        mapped["matrix"], mapped["other"]
    )


def test_each_weight_goes_straight_to_its_devices(tmp_path, use_devices, monkeypatch):
    use_devices(4)
    model, variables = random_model()
    tj.save(tmp_path / "model", model, variables)
    mesh, copied, blocks = tj.make_mesh(fsdp=4), [], tensor_files._blocks

    def watched(array):
        copied.append(array.shape)
        return blocks(array)

    monkeypatch.setattr(tensor_files, "_blocks", watched)
    loaded = tj.load(tmp_path / "model", mesh=mesh)[1]
    assert copied.count((4, 23)) == 4 and copied.count((23,)) == 1 and (16, 23) not in copied, "the output layer"
    assert jax.tree.map(lambda weight: weight.sharding, loaded) == tj.shardings(variables, mesh)
    assert_trees_equal(loaded, variables)
