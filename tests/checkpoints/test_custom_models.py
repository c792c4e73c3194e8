import dataclasses
import functools
import json
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.custom_blocks import BLOCKS, Listener
from tests.models import SIZES, random_ids, random_model, random_variables, random_vectors
from transformer_jax.ops.layer_stack import unstack_layers

CONFIG = tj.TransformerConfig(**SIZES)


@tj.register("model", "test_small")
class Small(nn.Module):
    shape: tuple = ((1, 2), "a")
    config: tj.TransformerConfig = CONFIG
    activate: Callable = nn.relu
    batch_norm: bool = False

    @nn.compact
    def __call__(self, x):
        self.sow("losses", "size", x.sum(), reduce_fn=jnp.add, init_fn=float)
        x = nn.BatchNorm(use_running_average=True)(x) if self.batch_norm else x
        return self.activate(nn.Dense(self.config.max_len)(x))

    def example_inputs(self):
        return (jnp.zeros((1, 3)),)


def weights(model):
    return {"params": random_variables(model, *model.example_inputs())["params"]}


def test_a_module_that_ignores_the_configs_depth_comes_back_and_is_checked(tmp_path, command):
    model = Small(((3, 4), None), dataclasses.replace(CONFIG, num_encoder_layers=100))
    tj.save(tmp_path, model, weights(model))
    assert tj.load(tmp_path)[0] == model
    assert_trees_equal(tj.load(tmp_path)[1], weights(model))
    assert "the cache are not checked" in command("check", tmp_path).ok().out


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Small(activate=nn.tanh), "`activate` of Small cannot be saved"),
        (Small(shape=[1]), "`shape` of Small must be hashable"),
        (Small(config=None), "needs the field `config"),
        (Small(batch_norm=True), 'only "params".*batch_stats'),
        (Small(config=type("Wider", (tj.TransformerConfig,), {})()), "subclass of TransformerConfig"),
        (tj.register("model", "test_encoder")(type("Bare", (tj.Encoder,), {}))(CONFIG), "needs a method `example_in"),
    ],
)
def test_a_model_that_could_not_come_back_is_not_saved(model, message, tmp_path):
    with pytest.raises(tj.InputError, match=message):
        tj.save(tmp_path, model, weights(Small()))


def test_loading_without_the_plugin_names_the_block(tmp_path):
    tj.save(tmp_path, *random_model(**BLOCKS["alibi"]))
    description = json.loads((tmp_path / "config.json").read_text())
    description["model"]["attention"] = "absent"
    (tmp_path / "config.json").write_text(json.dumps(description))
    with pytest.raises(tj.InputError, match=r"config\.json: unknown attention 'absent'.*--plugin"):
        tj.load(tmp_path)


@pytest.mark.slow
def test_float_frames_are_masked_packed_searched_and_checked(tmp_path, command, tokenizer):
    model = Listener(CONFIG, features=4)
    tj.save(tmp_path, model, weights(model))
    model, variables, _ = tj.load(tmp_path)
    apply, frames, tgt = functools.partial(model.apply, variables), random_vectors(1, 8, 4), random_ids(1, 6)
    frames[0, 7] = np.nan
    src_segments, tgt_segments = np.array([[1, 1, 1, 2, 2, 2, 2, 0]]), np.array([[1, 1, 2, 2, 2, 2]])
    packed = jax.jit(apply)(frames, tgt, src_segments=src_segments, tgt_segments=tgt_segments)
    assert_allclose(packed[:, 2:], jax.jit(apply)(frames[:, 3:7], tgt[:, 2:]), atol=5e-5)

    @jax.jit
    def search(frames, is_real):
        cache = apply(apply(frames, is_real, method="encode"), 4, is_real, method="init_cache")
        step = functools.partial(apply, method="decode_step")
        return tj.beam_search(step, cache, jnp.array([2]), eos_id=3, max_length=4, min_length=4)

    output = search(frames[:, 3:], src_segments[:, 3:])
    tokens = np.asarray(output.tokens[0, 0])
    log_probs = jax.nn.log_softmax(jax.jit(apply)(frames[:, 3:7], np.array([[2, *tokens[:-1]]])))
    assert_allclose(output.token_scores[0, 0], log_probs[0, np.arange(4), tokens], atol=5e-5)
    assert "Cache: decoding step by step changes" in command("check", tmp_path).ok().out
    with pytest.raises(tj.InputError, match="not text; decode it with beam_search"):
        tj.Translator(model, variables, tokenizer)


@pytest.mark.parametrize("model", [tj.Bert(CONFIG), tj.Vit(CONFIG, image_size=8, patch_size=4)], ids=["bert", "vit"])
def test_the_encoders_accept_all_execution_settings(model):
    tuned = model.clone(attention_backend="xla", remat=True, activation_dtype=jnp.bfloat16, scan_layers=True)
    variables, inputs = weights(tuned), model.example_inputs()[0] + 1
    assert "scanned_layers" in variables["params"]["encoder"]
    output = jax.jit(tuned.apply)(variables, inputs)
    assert output.dtype == jnp.bfloat16
    assert_allclose(np.float32(output), jax.jit(model.apply)(unstack_layers(variables), inputs), atol=0.1)
