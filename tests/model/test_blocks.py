import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_close
from tests.models import SIZES, random_ids, random_variables, random_vectors
from transformer_jax.model.attention import attend
from transformer_jax.ops.activations import relu
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.matmul import project

CONFIG = tj.TransformerConfig(**SIZES)
X, MEMORY, IDS = random_vectors(2, 5, 16), random_vectors(2, 7, 16, seed=1), random_ids(2, 5)


def single_head(p, x):
    q, k, v = (formulas.linear(p[name], x) for name in ("query", "key", "value"))
    return formulas.softmax(q @ k.T / np.sqrt(6)) @ v


# Each exported module, its inputs, and its formula for one row of them.
BLOCKS = {
    "TokenEmbedding": (tj.TokenEmbedding(19, 16), [IDS], lambda p, ids: p["embedding"][ids] * 4),
    "PositionalEncoding": (tj.PositionalEncoding(16), [X], lambda p, x: x + formulas.sinusoids(5, 16)),
    "learned": (tj.PositionalEncoding(16, 9, "learned"), [X], lambda p, x: x + p["embedding"][:5]),
    "TransformerEmbedding": (
        tj.TransformerEmbedding(19, 16),
        [IDS],
        lambda p, ids: formulas.embed(CONFIG, {"own": p}, "own", ids),
    ),
    "SelfAttention": (tj.SelfAttention(d_k=6, d_v=3), [X], single_head),
    "MultiHeadAttention": (tj.MultiHeadAttention(16, 4), [X, MEMORY], lambda *a: formulas.attention(CONFIG, *a)[0]),
    "FeedForward": (tj.FeedForward(16, 24), [X], lambda *a: formulas.feed_forward(CONFIG, *a)),
    "EncoderLayer": (tj.EncoderLayer(CONFIG), [X], lambda *a: formulas.layer(CONFIG, *a)),
    "DecoderLayer": (tj.DecoderLayer(CONFIG), [X, MEMORY], lambda *a: formulas.layer(CONFIG, *a)),
    "Encoder": (tj.Encoder(CONFIG), [X], lambda *a: formulas.stack(CONFIG, *a)),
    "Decoder": (tj.Decoder(CONFIG), [X, MEMORY], lambda *a: formulas.stack(CONFIG, *a)),
    "Transformer": (tj.Transformer(CONFIG), [IDS, IDS[:, :3]], lambda *a: formulas.transformer(CONFIG, *a)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_follows_its_formula_under_jit_vmap_pmap_and_grad(name):
    module, inputs, formula = BLOCKS[name]
    variables = random_variables(module, *inputs)

    def expected(variables):
        return np.stack([formula(variables.get("params"), *row) for row in zip(*inputs, strict=True)])

    def one_row(*row):
        return module.apply(variables, *(array[None] for array in row))[0]

    assert_allclose(jax.jit(module.apply)(variables, *inputs), expected(variables), atol=2e-5)
    assert_allclose(jax.jit(jax.vmap(one_row))(*inputs), expected(variables), atol=2e-5)
    assert_allclose(jax.pmap(one_row)(*inputs), expected(variables), atol=2e-5)

    grads = jax.jit(jax.grad(lambda variables: jnp.sin(module.apply(variables, *inputs)).sum()))(variables)
    direction = random_variables(module, *inputs, seed=1)
    ahead, behind = (
        jax.tree.map(lambda w, d, h=h: w + h * d.astype(float), variables, direction) for h in (1e-6, -1e-6)
    )
    slope = (np.sin(expected(ahead)).sum() - np.sin(expected(behind)).sum()) / 2e-6
    assert sum(jax.tree.leaves(jax.tree.map(np.vdot, grads, direction))) == pytest.approx(slope, rel=1e-3, abs=1e-3)


def test_attention_returns_weights_that_obey_a_mask_of_any_dtype():
    module = tj.MultiHeadAttention(16, 4)
    variables = random_variables(module, X, MEMORY)
    mask = np.random.RandomState(0).randint(0, 3, (2, 1, 5, 7)).astype(np.float32)
    mask[1, 0, 2] = 0
    output, weights = jax.jit(lambda: module.apply(variables, X, MEMORY, mask=mask, return_weights=True))()
    expected = formulas.attention(CONFIG, variables["params"], X[0], MEMORY[0], mask[0, 0] != 0)
    assert_trees_close((output[0], weights[0]), expected)
    assert weights.shape == (2, 4, 5, 7) and not weights[1, :, 2].any() and np.isfinite(output).all()


def test_a_single_head_returns_weights_without_a_head_axis():
    module = tj.SelfAttention(d_k=6, d_v=3)
    output, weights = module.apply(random_variables(module, X), X, np.tri(5)[None, None], return_weights=True)
    assert (output.shape, weights.shape) == ((2, 5, 3), (2, 5, 5))
    assert not np.triu(weights).any(where=~np.eye(5, dtype=bool))
    assert_allclose(weights.sum(-1), 1, atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 5), (2, 1, 5, 4)])
def test_a_mask_that_could_be_misread_is_refused(shape):
    with pytest.raises(tj.InputError, match="rank 4"):
        random_variables(tj.EncoderLayer(CONFIG), X, np.ones(shape))


def test_the_padding_vector_is_zero_and_gets_no_gradient():
    module, ids = tj.TokenEmbedding(19, 16, scale=False, padding_idx=2), np.array([2, 5])
    variables = random_variables(module, ids)
    assert_allclose(module.apply(variables, ids), [np.zeros(16), variables["params"]["embedding"][5]])
    gradient = jax.grad(lambda variables: module.apply(variables, ids).sum())(variables)["params"]["embedding"]
    assert gradient[5].all() and not gradient[2].any()


@pytest.mark.parametrize(("length", "d_model"), [(5000, 8), (3, 7)])
def test_sinusoids_are_interleaved_and_exact_far_out(length, d_model):
    assert_allclose(tj.sinusoidal_positions(length, d_model), formulas.sinusoids(length, d_model), atol=1e-7)


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    ones = np.ones((400, 256), np.float32)
    first, second = (
        np.asarray(Dropout(0.3).apply({}, ones, train=True, rngs={"dropout": jax.random.key(k)})) for k in (0, 1)
    )
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.01) and first.mean() == pytest.approx(1, abs=0.01)
    for other in (second, np.roll(first, 1, axis=0), np.roll(first, 1, axis=1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_the_hand_written_derivatives_are_autodiffs(differentiate):
    mask = np.tri(3, k=-1, dtype=bool)[None, None]  # The first query sees nothing.

    def ours(x, kernel):
        return attend(relu(project(x, kernel, None, jnp.float32)), x, x, tj.Mask(pattern=mask), None, 0.5)[1]

    def plain(x, kernel):
        return jax.nn.softmax(jnp.where(mask, jax.nn.relu(x @ kernel) @ x.mT / 2, -1e9)) * mask

    inputs = random_vectors(1, 1, 3, 4), random_vectors(4, 4)
    assert_trees_close(*(jax.jit(differentiate(f, (0, 1)))(*inputs) for f in (ours, plain)))


def test_the_mixed_precision_matmul_has_the_plain_gradient():
    kernel = random_vectors(16, 8)

    def gradient(dtype):
        return jax.jit(jax.grad(lambda x, k: (project(x, k, None, dtype) * X[..., :8]).sum(), (0, 1)))(X, kernel)

    assert_trees_close(gradient(jnp.bfloat16), gradient(jnp.float32), atol=0.1)


def test_token_dropout_leaves_some_tokens_only_their_position_and_the_rest_unchanged():
    module, ids = tj.TransformerEmbedding(19, 16, dropout=0.0, token_dropout=0.25), random_ids(200, 10)
    variables = random_variables(module, ids)
    whole = formulas.sinusoids(10, 16) + 4 * variables["params"]["tokens"]["embedding"][ids]
    noisy = np.asarray(module.apply(variables, ids, train=True, rngs={"dropout": jax.random.key(0)}))
    dropped = (abs(noisy - formulas.sinusoids(10, 16)) < 1e-6).all(axis=-1)
    assert dropped.mean() == pytest.approx(0.25, abs=0.03)
    assert_allclose(noisy[~dropped], whole[~dropped], atol=1e-5)
    assert_allclose(module.apply(variables, ids), whole, atol=1e-5)
