"""A user's layers and hooks get what the standard ones get: the KV cache, the compute dtype and fused attention."""

import functools
import logging
import re
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tests.custom_blocks
import transformer_jax as tj
from tests import formulas
from tests.models import SIZES, VARIANTS, random_ids, random_model, random_variables, random_vectors
from transformer_jax.model import cache
from transformer_jax.ops import attention_kernels
from transformer_jax.ops.masks import as_mask

SRC, TGT = random_ids(2, 9), random_ids(2, 10, seed=1)
SRC_MASK = np.arange(9) < np.array([[8], [5]])
CUSTOM = {
    "parallel": ({"decoder_layer": "test_parallel"}, "keys"),
    "subclass": (VARIANTS["relative"] | {"decoder_layer": "test_passing"}, "keys"),
    "hooks": (VARIANTS["rotary"] | {"attention": "test_hooks"}, "keys"),
    "wrapper": ({"attention": "test_alibi", "feed_forward": "test_squared", "positions": "none"}, "keys"),
    "from_scratch": ({"attention": "test_from_scratch"}, "inputs"),
    "naive": ({"attention": "test_naive"}, "recompute"),
    "shifting": ({"encoder_layer": "test_wrapped", "decoder_layer": "test_shifting"}, "recompute"),
    "window": ({"decoder_layer": "test_window"}, "recompute"),
}


@pytest.mark.parametrize("name", CUSTOM)
def test_cached_steps_equal_the_full_pass_while_beams_are_reordered(name, caplog):
    (options, strategy), random = CUSTOM[name], np.random.RandomState(0)
    model, variables = random_model(**options)
    apply = functools.partial(model.apply, variables)
    cache._fastest_correct_strategy.cache_clear()
    with caplog.at_level(logging.INFO, "transformer_jax"):
        state = jax.jit(lambda: apply(apply(SRC, SRC_MASK, method="encode"), 10, SRC_MASK, 3, method="init_cache"))()
    assert state.strategy == strategy and ("at each step" in caplog.text) == (strategy != "keys")
    step, full = jax.jit(functools.partial(apply, method="decode_step")), jax.jit(apply)
    histories = np.zeros((2, 3, 10), int)
    for position in range(10):
        histories[..., position], parents = random.randint(0, 19, (2, 2, 3)) % [[[19]], [[3]]]
        logits, state = step(histories[..., position], state)
        expected = full(SRC.repeat(3, axis=0), histories.reshape(6, 10), SRC_MASK.repeat(3, axis=0))[:, position]
        assert_allclose(logits.reshape(6, -1), expected, atol=3e-4)
        state, histories = state.follow(parents), np.take_along_axis(histories, parents[..., None], axis=1)


@tj.register("feed_forward", "test_convolution")
class Convolution(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x):
        gain = self.param("gain", nn.initializers.zeros, x.shape[-1:])
        return gain * nn.Conv(self.config.d_model, (2,), kernel_dilation=8, padding="CAUSAL")(x)


@pytest.mark.parametrize(
    ("options", "strategy"),
    [({"decoder_layer": "test_parallel"}, "keys"), ({"feed_forward": "test_convolution"}, "recompute")],
)
def test_a_language_model_continues_from_prompts_of_two_lengths(options, strategy):
    model = tj.LanguageModel(tj.TransformerConfig(**SIZES | options))
    apply, lengths = functools.partial(model.apply, random_variables(model, TGT)), np.array([9, 2])

    @jax.jit
    def stepwise_and_full():
        state = apply(TGT, lengths, 10, 2, method="prefill")
        assert state.strategy == strategy
        return apply(np.stack([[0, 0], TGT[[0, 1], lengths]], axis=1), state, method="decode_step")[0], apply(TGT)

    logits, expected = stepwise_and_full()
    assert_allclose(logits[:, 1], expected[[0, 1], lengths], atol=2e-4)


def test_the_hooks_follow_their_formulas_in_a_packed_row():
    module = tests.custom_blocks.hooks(tj.TransformerConfig(**SIZES), is_cross=False, rotary_base=None)
    x, segments = random_vectors(1, 7, 16), np.array([[1, 1, 1, 2, 2, 2, 2]])
    variables = random_variables(module, x)
    weights, output = variables["params"], jax.jit(module.apply)(variables, x, mask=tj.Mask(segments, segments))
    q, k, v = (formulas.linear(weights[name], x[0, 3:]).reshape(4, 4, 4) for name in ("query", "key", "value"))
    q, k = (
        heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}_transform"]["scale"]
        for name, heads in (("query", q), ("key", k))
    )
    distances = abs(np.arange(4)[:, None] - np.arange(4))
    scores = np.einsum("qhd,khd->hqk", q, k) / 2 - distances / 2.0 ** np.arange(4)[:, None, None]
    mixed = np.einsum("hqk,khd->qhd", formulas.softmax(scores), v).reshape(4, 16)
    assert_allclose(output[0, 3:], formulas.linear(weights["output"], mixed), atol=1e-5)


def lowered_gradient(model, variables):
    def loss(variables):
        return model.apply(variables, SRC, TGT, SRC_MASK, train=True, rngs={"dropout": jax.random.key(0)}).sum()

    return jax.jit(jax.grad(loss)).lower(variables).as_text()


@pytest.mark.parametrize("how", [{}, {"remat": True}, {"scan_layers": True}], ids=str)
def test_every_matmul_of_a_users_layer_has_the_models_dtype(how):
    model, variables = random_model(decoder_layer="test_parallel", encoder_layer="test_wrapped")
    text = lowered_gradient(model.clone(dtype=jnp.bfloat16, **how), variables)
    operands = re.findall(r"dot_general.* : \((.*)\) ->", text)
    assert len(operands) > 40 and all(pair.count("xbf16>") == 2 for pair in operands)


@pytest.mark.parametrize("name", ["parallel", "hooks", "wrapper"])
def test_every_attention_of_a_users_block_is_fused(name, monkeypatch):
    calls, real = [], jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(k["is_causal"]) or real(*a, **k))
    model, variables = random_model(**CUSTOM[name][0])
    logits = jax.jit(model.clone(attention_backend="xla", remat=True).apply)(variables, SRC, TGT, SRC_MASK)
    assert calls == [False, True, False, True, False]
    assert_allclose(logits, jax.jit(model.apply)(variables, SRC, TGT, SRC_MASK), atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "capability", "dtype", "length", "kernel"),
    [
        ("NVIDIA H100", "9.0", jnp.bfloat16, 8, "cudnn"),
        ("NVIDIA H100", "9.0", jnp.float32, 8, "plain"),
        ("Tesla T4", "7.5", jnp.float16, 8, "plain"),
        ("AMD Instinct MI300X", "gfx942", jnp.bfloat16, 8, "plain"),
        ("TPU v5p", None, jnp.bfloat16, 512, "splash"),
        ("TPU v5p", None, jnp.bfloat16, 128, "plain"),
    ],
)
def test_a_16_bit_dtype_alone_chooses_the_devices_kernel(kind, capability, dtype, length, kernel, monkeypatch):
    device = types.SimpleNamespace(
        platform="gpu" if capability else "tpu", device_kind=kind, compute_capability=capability
    )
    monkeypatch.setattr(attention_kernels, "default_device", lambda: device)
    heads, backend = (
        np.zeros((1, 1, length, 8), dtype),
        tj.Transformer(tj.TransformerConfig()).execution.attention_backend,
    )
    assert attention_kernels.choose_kernel(backend, heads, heads, tj.Mask(), None) == kernel
    assert attention_kernels.choose_kernel(backend, heads, heads, tj.Mask(), heads) == kernel.replace("splash", "plain")


def test_a_module_on_its_own_follows_its_input_and_one_taken_from_a_model_keeps_the_models_dtype():
    x, block = random_vectors(2, 3, 16), tj.EncoderLayer(tj.TransformerConfig(**SIZES))
    variables = random_variables(block, x)
    for dtype in (jnp.float32, jnp.bfloat16):
        assert jax.eval_shape(block.apply, variables, x.astype(dtype)).dtype == dtype
    model, variables = random_model()
    assert jax.eval_shape(model.clone(dtype=jnp.bfloat16).bind(variables).encoder.__call__, x).dtype == jnp.bfloat16


def test_t5s_positions_keep_float32_activations_under_float16():
    model = random_model(positions="relative")[0]
    assert model.execution.attention_backend == "auto"
    assert model.clone(dtype=jnp.float16).execution.activation_dtype == jnp.float32
    assert model.clone(dtype=jnp.bfloat16).execution.activation_dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask == 0,
        lambda mask: ~mask[:, 0],
        lambda mask: 1 - mask.astype(float),
        lambda mask: np.tri(4, dtype=bool).T & mask,
        lambda mask: jnp.eye(4, dtype=bool) | mask,
        lambda mask: mask & jnp.eye(4, dtype=bool),
        lambda mask: jnp.where(mask, 1.0, mask.shape[-1]),
        lambda mask: nn.combine_masks(mask, jnp.ones((1, 1, 4, 4))),
        lambda mask: jax.nn.dot_product_attention(*[random_vectors(1, 4, 1, 2)] * 3, mask=mask),
    ],
)
def test_a_mask_works_as_its_array(use):
    segments = jnp.array([[1, 1, 2, 2]])
    mask = as_mask(tj.Mask(segments, segments, causal=True), segments)
    expected = jnp.array([[[[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]]], bool)
    assert_allclose(jnp.asarray(use(mask)), use(expected))


def test_gpt2_refuses_a_config_that_is_not_gpt2s():
    with pytest.raises(tj.InputError, match="scale_embeddings=False"):
        random_variables(tj.Gpt2(tj.TransformerConfig(**SIZES, tie_output=True, output_bias=False)), TGT)


def test_a_mask_that_a_user_builds_narrows_another_and_is_no_array_alone():
    narrowed = as_mask(None, np.zeros((1, 3, 2))) & tj.Mask(causal=True)
    assert (narrowed.dense()[0, 0] == np.tri(3)).all()
    with pytest.raises(tj.InputError, match="no lengths"):
        tj.Mask(causal=True).dense()


def test_a_model_inside_a_model_inherits_its_settings_and_a_module_with_another_dtype_keeps_that():
    class Outer(tj.Model):
        @nn.compact
        def __call__(self, ids):
            inner = tj.Bert(self.config)
            assert inner.execution.remat
            return inner(ids), tj.Linear(2, dtype=jnp.float32)(inner(ids))

    model = Outer(tj.TransformerConfig(**SIZES), dtype=jnp.bfloat16, remat=True)
    outputs, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), SRC)
    assert [output.dtype for output in outputs] == [jnp.bfloat16, jnp.float32]
