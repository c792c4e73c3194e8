import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_close
from tests.models import VARIANTS, random_ids, random_model
from transformer_jax.checkpoints.shapes import shapes_by_path, weight_shapes

every_variant = pytest.mark.parametrize("variant", VARIANTS)
SRC, TGT = random_ids(3, 9), random_ids(3, 8, seed=1)


def real(lengths, width):
    return np.arange(width) < np.array(lengths)[:, None]


def formula(model, variables, src, tgt):
    return formulas.transformer(model.config, variables["params"], src, tgt)


@every_variant
def test_padding_and_later_tokens_change_nothing(variant):
    model, variables = random_model(**VARIANTS[variant])
    src_mask, tgt_mask = real([9, 4, 1], 9), real([5, 8, 2], 8)
    apply = jax.jit(model.apply)
    logits = apply(variables, np.where(src_mask, SRC, -100), np.where(tgt_mask, TGT, 9999), src_mask, tgt_mask)
    for row in range(3):
        alone = formula(model, variables, SRC[row, src_mask[row]], TGT[row, tgt_mask[row]])
        assert_allclose(logits[row][tgt_mask[row]], alone, atol=5e-5)

    changed = TGT.copy()
    changed[:, 4:] += 1
    after = apply(variables, SRC, changed, src_mask, tgt_mask)
    assert_allclose(after[:2, :4], logits[:2, :4], atol=1e-6)
    assert abs(after[:2, 4] - logits[:2, 4]).max() > 1e-3


@every_variant
def test_packed_sentences_are_as_if_alone(variant):
    model, variables = random_model(**VARIANTS[variant])
    src_segments, tgt_segments = np.array([[1, 1, 1, 2, 2, 3, 3, 3, 0]]), np.array([[1, 1, 2, 2, 2, 2, 3, 0]])
    logits = jax.jit(model.apply)(variables, SRC[:1], TGT[:1], src_segments=src_segments, tgt_segments=tgt_segments)
    for segment in (1, 2, 3):
        alone = formula(model, variables, SRC[:1][src_segments == segment], TGT[:1][tgt_segments == segment])
        assert_allclose(logits[tgt_segments == segment], alone, atol=5e-5)


@every_variant
def test_cached_steps_equal_the_full_pass_while_beams_are_reordered(variant):
    model, variables = random_model(**VARIANTS[variant])
    src_mask, random, beams = real([9, 4, 1], 9), np.random.RandomState(0), 2

    def begin(model):
        return model.init_cache(model.encode(SRC, src_mask), 8, src_mask, beams)

    cache = jax.jit(functools.partial(model.apply, method=begin))(variables)
    step = jax.jit(functools.partial(model.apply, method="decode_step"))
    histories = np.zeros((3, beams, 0), int)
    for _ in range(8):
        tokens, parents = random.randint(0, 19, (3, beams)), random.randint(0, beams, (3, beams))
        logits, cache = step(variables, tokens, cache)
        histories = np.concatenate([histories, tokens[..., None]], axis=-1)
        for row, beam in np.ndindex(3, beams):
            full = formula(model, variables, SRC[row, src_mask[row]], histories[row, beam])
            assert_allclose(logits[row, beam], full[-1], atol=5e-5)
        cache, histories = cache.follow(parents), np.take_along_axis(histories, parents[..., None], axis=1)


@every_variant
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rows_of_padding_leave_loss_and_gradient_alone(variant, dtype):
    model, variables = random_model(**{**VARIANTS[variant], "num_decoder_layers": 1})

    @jax.jit
    @jax.value_and_grad
    def loss(variables, src, tgt, src_mask, tgt_mask):
        return tj.cross_entropy(model.clone(dtype=dtype).apply(variables, src, tgt, src_mask, tgt_mask), tgt, tgt_mask)

    masks = real([9, 4, 0], 9), real([5, 8, 0], 8)
    value, grads = loss(variables, SRC, TGT, *masks)
    expected = [
        -np.log(formulas.softmax(formula(model, variables, SRC[r, :s], TGT[r, :t])))[range(t), TGT[r, :t]]
        for r, s, t in ((0, 9, 5), (1, 4, 8))
    ]
    assert value == pytest.approx(np.concatenate(expected).mean(), rel=1e-5 if dtype == jnp.float32 else 0.03)
    # The empty row's source and ids could reach the gradient only through a leak.
    assert_trees_close(loss(variables, SRC, np.where(masks[1], TGT, 7), real([9, 4, 9], 9), masks[1])[1], grads)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    value, grads = loss(variables, SRC, TGT, masks[0] & False, masks[1] & False)
    assert value == 0 and not any(leaf.any() for leaf in jax.tree.leaves(grads))


def test_the_default_model_has_the_papers_shapes_and_readable_paths():
    model = tj.Transformer(tj.TransformerConfig(src_vocab_size=10000, tgt_vocab_size=8000))
    params = weight_shapes(model)
    logits = jax.eval_shape(model.apply, {"params": params}, np.zeros((2, 20), int), np.zeros((2, 15), int))
    assert logits.shape == (2, 15, 8000)
    assert shapes_by_path(params)["encoder/layers_0/self_attention/query/kernel"] == (512, 512)
    attention, feed_forward, norm = 4 * (512 * 512 + 512), 2 * 512 * 2048 + 2048 + 512, 2 * 512
    layers = 6 * (attention + feed_forward + 2 * norm) + 6 * (2 * attention + feed_forward + 3 * norm)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == layers + 18000 * 512 + 513 * 8000


def test_dropout_follows_its_key_and_rematerialisation_changes_nothing():
    model, variables = random_model(attention_dropout=0.2, num_experts=2, num_decoder_layers=1)

    def loss(model, variables, seed):
        return jnp.square(model.apply(variables, SRC, TGT, train=True, rngs={"dropout": jax.random.key(seed)})).mean()

    run = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
    assert_trees_close(run(model.clone(remat=True), variables, 0), run(model, variables, 0))
    assert run(model, variables, 0)[0] != run(model, variables, 1)[0]


def test_positions_256_and_257_differ_in_bfloat16():
    model, variables = random_model(max_len=300)
    encode = functools.partial(model.clone(dtype=jnp.bfloat16).apply, method="encode")
    memory = jax.jit(encode)(variables, np.full((1, 258), 5))
    assert abs(memory[0, 256] - memory[0, 257]).max() > 0.05


@pytest.mark.parametrize("variant", ["paper", "learned", "rotary"])
def test_a_length_past_max_len_is_refused(variant):
    model, variables = random_model(**VARIANTS[variant])
    with pytest.raises(tj.InputError, match=r"41 tokens.*max_len \(40\)"):
        jax.eval_shape(model.apply, variables, random_ids(1, 41), TGT[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 7}, r"num_heads \(7\) must divide d_model \(512\)"),
        ({"num_kv_heads": 3}, "num_kv_heads"),
        ({"dropout": 1.0}, "dropout"),
        ({"d_ff": 0}, "d_ff"),
        ({"positions": "alibi"}, "positions"),
        ({"positions": "rotary", "d_head": 5}, "even"),
        ({"share_embeddings": True, "src_vocab_size": 5}, "share_embeddings"),
        ({"num_experts": 2, "experts_per_token": 3}, "experts_per_token"),
    ],
)
def test_an_impossible_config_is_refused(options, message):
    with pytest.raises(tj.InputError, match=message):
        tj.TransformerConfig(**options)
