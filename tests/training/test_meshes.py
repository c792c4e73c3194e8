import math

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import VALID, assert_trees_close, losses, records
from transformer_jax.checkpoints.shapes import weight_shapes
from transformer_jax.training import trainer

pytestmark = pytest.mark.slow

MESHES = [(4, 1, 1), (1, 4, 1), (1, 1, 4), (2, 2, 2), (1, 4, 2)]


@pytest.fixture
def train_on(tiny_config, tmp_path, command, use_devices):
    def train(name, shape, *settings):
        use_devices(math.prod(shape))
        axes = [f"mesh.{axis}={size}" for axis, size in zip(("data", "fsdp", "tensor"), shape, strict=True)]
        command("train", tiny_config, f"output_dir={tmp_path / name}", *axes, *settings).ok()
        return tmp_path / name

    return train


def test_every_mesh_follows_one_device_and_each_device_holds_only_its_share(train_on, monkeypatch):
    states, finish = [], trainer.Trainer._finish
    monkeypatch.setattr(trainer.Trainer, "_finish", lambda self: states.append(self.state) or finish(self))
    settings = ["training.max_steps=60", "training.average_decay=0.9", "training.learning_rate=0.003"]
    expected = losses(train_on("one", (1, 1, 1), *settings))
    for shape in MESHES:
        np.testing.assert_allclose(losses(train_on(str(shape), shape, *settings)), expected, atol=1e-3, rtol=0)
        matrices = [leaf for leaf in jax.tree.leaves(states[-1]) if leaf.ndim == 2]
        assert len(matrices) == 4 * 19  # Weights, two moments and the average.
        for matrix in matrices:
            assert [shard.data.size for shard in matrix.addressable_shards] == [
                matrix.size // (shape[1] * shape[2])
            ] * math.prod(shape)


def test_a_run_saved_on_four_devices_resumes_on_two_and_on_one(train_on):
    settings = [*VALID, "validation.metric=loss", "training.optimizer=muon"]
    expected = train_on("whole", (1, 1, 1), *settings, "training.max_steps=12")
    for steps, shape in ((4, (1, 2, 2)), (8, (2, 1, 1)), (12, (1, 1, 1))):
        moved = train_on("moved", shape, *settings, f"training.max_steps={steps}")
    np.testing.assert_allclose(losses(moved), losses(expected), atol=1e-3)
    assert records(moved, "valid_loss")[-1]["valid_loss"] == pytest.approx(
        records(expected, "valid_loss")[-1]["valid_loss"], abs=1e-3
    )


def test_micro_batches_on_devices_that_divide_nothing_give_the_same_run(train_on):
    settings = ["model.dropout=0", "training.clip_norm=0.5"]
    expected = losses(train_on("whole", (1, 1, 1), *settings))
    np.testing.assert_allclose(
        losses(train_on("split", (1, 3, 1), *settings, "training.micro_batch_tokens=2")), expected, atol=1e-4
    )


def test_experts_shard_and_give_the_same_run(train_on):
    expected = losses(train_on("one", (1, 1, 1), "model.num_experts=4"))
    run = train_on("four", (1, 2, 2), "model.num_experts=4")
    np.testing.assert_allclose(losses(run), expected, atol=1e-3)
    variables = tj.load(run, mesh=tj.make_mesh(fsdp=2, tensor=2))[1]
    kernel = variables["params"]["encoder"]["layers_0"]["feed_forward"]["experts"]["hidden"]["kernel"]
    assert [shard.data.shape for shard in kernel.addressable_shards] == [(4, 8, 16)] * 4
    assert_trees_close(variables, tj.load(run)[1], atol=0)


def test_an_axis_that_does_not_divide_is_replicated(use_devices):
    use_devices(8)
    shapes = weight_shapes(
        tj.Transformer(tj.TransformerConfig(src_vocab_size=1001, num_encoder_layers=1, num_decoder_layers=1))
    )
    placed = tj.shardings(shapes, tj.make_mesh(fsdp=2, tensor=4))
    assert placed["src_embedding"]["tokens"]["embedding"].shard_shape((1001, 512)) == (1001, 256)
    assert placed["decoder"]["layers_0"]["feed_forward"]["output"]["kernel"].shard_shape((2048, 512)) == (512, 256)
    with pytest.raises(tj.InputError, match="2 x 2 x 1 = 4"):
        tj.make_mesh(data=2, fsdp=2)


def test_scanned_layers_in_bfloat16_give_the_same_run_on_a_mesh(train_on):
    settings = [*VALID, "training.scan_layers=true", "training.precision=bfloat16", "validation.precision=bfloat16"]
    settings += ["model.num_decoder_layers=2"]
    one, eight = train_on("one", (1, 1, 1), *settings), train_on("eight", (2, 2, 2), *settings)
    np.testing.assert_allclose(losses(eight), losses(one), atol=0.02)
    assert records(eight, "valid_loss")[0]["valid_loss"] == pytest.approx(
        records(one, "valid_loss")[0]["valid_loss"], abs=0.02
    )
