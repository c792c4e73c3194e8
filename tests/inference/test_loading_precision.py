"""Weights are cast on the host, so that a device never holds float32 copies of them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.models import random_model
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.inference import load_model
from transformer_jax.interop.huggingface_export import export_huggingface
from transformer_jax.runtime.precision import rounded_weights

RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("source", ["model", "checkpoints", "huggingface"])
def test_a_device_gets_each_weight_in_the_dtype_that_the_model_uses(
    source, devices, tokenizer, tmp_path, use_devices, monkeypatch
):
    run = RELEASED / "format-1/run"
    path = run / source
    if source == "huggingface":
        model, variables = random_model(src_vocab_size=400, tgt_vocab_size=400)
        export_huggingface(Bundle(model, variables, tokenizer), path := tmp_path / source)
    use_devices(devices)
    mesh = tj.make_mesh(fsdp=2) if devices == 2 else None
    full, sent, cast = load_model.load_bundle(path, mesh=mesh), {}, load_model.copy_to_host

    def watched(name, *arguments):
        sent[name] = cast(name, *arguments)
        return sent[name]

    monkeypatch.setattr(load_model, "copy_to_host", watched)
    model, variables, *_ = load_model.load_bundle(path, mesh=mesh, precision="bfloat16")
    assert model.dtype == sent["encoder/layers_0/self_attention/query/kernel"].dtype == jnp.bfloat16
    expected = {"params": rounded_weights(model, full.variables["params"])}
    assert_trees_equal(variables, expected)
    for weight, wanted, unrounded in zip(*map(jax.tree.leaves, (variables, expected, full.variables)), strict=True):
        assert (weight.dtype, unrounded.dtype) == (wanted.dtype, jnp.float32)
        assert weight.sharding == unrounded.sharding and weight.committed == bool(mesh)


def test_a_language_model_is_cast_too():
    model, variables, *_ = load_model.load_bundle(RELEASED / "format-1-language-model/run", precision="bfloat16")
    matrices = [weight for weight in jax.tree.leaves(variables) if weight.ndim == 2]
    assert model.dtype == jnp.bfloat16 and {weight.dtype.name for weight in matrices} == {"bfloat16"}
