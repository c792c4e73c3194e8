import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_equal
from tests.custom_blocks import BLOCKS
from tests.models import SIZES, VARIANTS, random_ids, random_model, random_variables, random_vectors
from transformer_jax.checkpoints.shapes import initial_shapes, shapes_by_path
from transformer_jax.ops.layer_stack import unstack_layers

SRC, TGT = random_ids(2, 9), random_ids(2, 8, seed=1)
SRC_SEGMENTS, TGT_SEGMENTS = np.array([[1, 1, 1, 2, 2, 3, 3, 3, 0]] * 2), np.array([[1, 1, 2, 2, 2, 2, 3, 0]] * 2)
SEGMENTS = {"src_segments": SRC_SEGMENTS, "tgt_segments": TGT_SEGMENTS}


@pytest.mark.parametrize("layer", ["standard", "test_passing"])
def test_alibi_follows_its_formula_in_packed_rows(layer, monkeypatch):
    def alibi(c, p, x, memory, mask=True, *_, plain=formulas.attention):
        distances = abs(np.arange(len(x))[:, None] - np.arange(len(memory)))
        return plain(
            c, p["inner"], x, memory, mask, -distances[..., None] / 2 ** np.arange(4) / (1 + (x is not memory))
        )

    def squared(c, p, x):
        return formulas.linear(p["Dense_0"], np.maximum(formulas.linear(p["Dense_1"], x), 0) ** 2)

    monkeypatch.setattr(formulas, "attention", alibi)
    monkeypatch.setattr(formulas, "feed_forward", squared)
    model, variables = random_model(**BLOCKS["alibi"], decoder_layer=layer)
    logits = jax.jit(model.apply)(variables, SRC, TGT, **SEGMENTS)[0]
    for segment in (1, 2, 3):
        src, tgt = SRC[0, SRC_SEGMENTS[0] == segment], TGT[0, TGT_SEGMENTS[0] == segment]
        expected = formulas.transformer(model.config, variables["params"], src, tgt)
        assert_allclose(logits[TGT_SEGMENTS[0] == segment], expected, atol=1e-4)


@pytest.mark.slow
def test_custom_blocks_train_scanned_and_split_in_bfloat16_and_come_back(use_devices, tmp_path):
    use_devices(2)
    options = BLOCKS["layers"] | {"attention": "test_naive", "feed_forward": "test_squared"}
    how = {"dtype": jnp.bfloat16, "activation_dtype": jnp.bfloat16, "remat": True, "scan_layers": True}
    model, optimizer, mesh = (
        tj.Transformer(tj.TransformerConfig(**SIZES | options), **how),
        optax.sgd(0.02),
        tj.make_mesh(fsdp=2),
    )
    state = tj.TrainState.create(random_variables(model, SRC, TGT)["params"], optimizer)
    state = jax.device_put(state, tj.shardings(state, mesh))
    step, losses = tj.make_train_step(model, optimizer, mesh=mesh), []
    for _ in range(10):
        state, metrics = step(state, tj.Batch(SRC, TGT, TGT, SRC_SEGMENTS, TGT_SEGMENTS))
        losses.append(float(metrics["loss"]))
    assert losses[-1] < losses[0] - 0.2
    kernel = state.params["decoder"]["scanned_layers"]["Dense_0"]["kernel"]
    assert kernel.addressable_shards[0].data.shape == (2, 16, 8)
    tj.save(tmp_path, model, state.variables)
    loaded, variables, _ = tj.load(tmp_path)
    assert loaded.config == model.config
    assert_trees_equal(variables, unstack_layers(jax.device_get(state.variables)))


def test_the_last_sharding_rule_leaves_our_weights_alone(use_devices):
    use_devices(4)
    mesh, sizes = tj.make_mesh(fsdp=2, tensor=2), SIZES | {"tgt_vocab_size": 24, "num_decoder_layers": 1}
    mixed = tj.TransformerConfig(**sizes | VARIANTS["relative"] | {"num_experts": 2, "use_bias": True, "norm": "layer"})
    learned = tj.TransformerConfig(**sizes | VARIANTS["learned"])
    vit = tj.Vit(learned, image_size=8, patch_size=4, labels=("a", "b"), scan_layers=True)
    for model in (tj.Transformer(mixed, scan_layers=True), tj.LanguageModel(learned), tj.Bert(learned), vit):
        shapes = initial_shapes(model)
        assert tj.shardings(shapes, mesh) == tj.shardings(shapes, mesh, tj.SHARDING_RULES[:-1])


def test_a_block_gets_the_fields_that_it_declares():
    seen = []

    @tj.register("attention", "test_fields")
    class Fields(nn.Module):
        config: tj.TransformerConfig
        rotary_base: float | None
        activation_dtype: type = None
        attention_dropout: float = 0.5

        def __call__(self, x, context, mask, train):
            seen.append((self.rotary_base, self.activation_dtype, self.attention_dropout, train, mask.dtype))
            return x

    config = tj.TransformerConfig(**SIZES | {"attention": "test_fields", "positions": "rotary", "rotary_base": 9.0})
    x = random_vectors(2, 3, 16)
    random_variables(tj.DecoderLayer(config, activation_dtype=jnp.bfloat16), x, x)
    assert seen == [(9.0, jnp.bfloat16, 0.5, False, bool), (None, jnp.bfloat16, 0.5, False, bool)]


def test_an_attention_in_a_subclassed_layer_gets_a_causal_mask():
    class Mean(nn.Module):
        def __call__(self, x, mask=None, bias=None, train=False):
            return mask[:, 0] / mask[:, 0].sum(axis=-1, keepdims=True) @ x

    class Layer(tj.DecoderLayer):
        def setup(self):
            super().setup()
            self.self_attention = Mean(name="mean")

    layer, x = Layer(tj.TransformerConfig(**SIZES)), random_vectors(1, 4, 16)
    apply = functools.partial(jax.jit(layer.apply), random_variables(layer, x, None))
    assert_allclose(apply(x, None)[:, :2], apply(x[:, :2], None), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "call", "message"),
    [
        ("attention", lambda self, x, context: x, r"takes no `mask`.*__call__\(self, x, context, mask, \*"),
        ("attention", lambda self, x, mask: x, "multiple values for argument 'mask'"),
        ("attention", lambda self, q, k, v, mask: q, "missing a required argument: 'v'"),
        ("attention", lambda self, x, context, mask: (x, mask), "must return one array.*not a tuple"),
        ("feed_forward", lambda self, x: x[..., :1], r"shape \[1, 1, 16\], not \[1, 1, 1\]"),
        ("feed_forward", lambda self, x, deterministic=True: x, "never be given `deterministic`"),
        ("encoder_layer", lambda self, x, train: x, "multiple values"),
        ("decoder_layer", lambda self, x, memory, mask: x, "too many positional arguments"),
    ],
)
def test_a_signature_that_cannot_be_right_is_refused(kind, call, message, request):
    block = type("Wrong", (nn.Module,), {"__annotations__": {"config": tj.TransformerConfig}, "__call__": call})
    tj.register(kind, request.node.name)(block)
    with pytest.raises(tj.InputError, match=message):
        random_model(**{kind: request.node.name})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "alibbi"}, "unknown attention 'alibbi'; the known ones are .*multi_head"),
        ({"attention": nn.Dense}, "must be the name"),
        ({"feed_forward": "experts"}, "needs num_experts"),
        ({"attention": "test_alibi", "positions": "rotary"}, 'ignore positions="rotary".*`rotary_base`'),
        ({"attention": "test_alibi", "attention_softcap": 2.0}, "ignore attention_softcap=2.0"),
        ({"attention": "test_alibi", "attention_scale": 0.5}, "ignore attention_scale=0.5"),
        ({"attention": "test_alibi", "rotary_scaling": 2.0}, "ignore rotary_scaling=2.0"),
        ({"attention": "test_alibi", "positions": "relative"}, "takes no `bias`"),
        ({"attention": "test_alibi", "attention_dropout": 0.1}, "ignore attention_dropout"),
        ({"feed_forward": "test_squared", "num_experts": 4}, "ignore num_experts"),
        ({"decoder_layer": "test_shifting", "num_experts": 4}, "ignore num_experts"),
    ],
)
def test_a_name_or_a_setting_that_would_be_lost_is_refused(options, message):
    with pytest.raises(tj.InputError, match=message):
        random_model(**options)


def test_a_subclassed_layer_that_would_turn_dropout_off_is_refused():
    @tj.register("encoder_layer", "test_no_train")
    class Layer(tj.EncoderLayer):
        def __call__(self, x, mask):
            return super().__call__(x, mask)

    model, variables = random_model(encoder_layer="test_no_train")
    with pytest.raises(tj.InputError, match="takes no `train`"):
        jax.eval_shape(lambda: model.apply(variables, SRC, TGT, train=True, rngs={"dropout": jax.random.key(0)}))


def test_a_block_that_is_defined_again_has_its_new_shapes():
    for width in (3, 5):

        @tj.register("feed_forward", "test_redefined")
        class Block(nn.Module):
            config: tj.TransformerConfig
            size: int = width

            @nn.compact
            def __call__(self, x):
                return x + self.param("w", nn.initializers.ones, (self.size,)).sum()

        model = tj.LanguageModel(tj.TransformerConfig(**SIZES, feed_forward="test_redefined"))
        assert shapes_by_path(initial_shapes(model))["decoder/layers_0/feed_forward/w"] == (width,)
