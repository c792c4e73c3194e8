import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.models import SIZES, random_ids, random_model, random_variables

START, END = 0, 1
SRC, SRC_MASK = random_ids(2, 5), np.arange(5) < np.array([[5], [3]])
MODEL, VARIABLES = random_model(num_decoder_layers=1, tgt_vocab_size=4)
IDS = {"start_id": START, "eos_id": END}


def outputs_and_probabilities(row, max_length, temperature=1.0):
    """Every possible output, padded with -1, from the full pass."""
    labels = np.array(list(itertools.product(range(4), repeat=max_length)))
    src = np.repeat(SRC[row : row + 1, : SRC_MASK[row].sum()], len(labels), axis=0)
    logits = jax.jit(MODEL.apply)(VARIABLES, src, np.insert(labels[:, :-1], 0, START, axis=1))
    chances = np.take_along_axis(np.array(jax.nn.softmax(logits / temperature)), labels[..., None], axis=-1)[..., 0]
    has_ended = (labels == END).cumsum(axis=1) - (labels == END) > 0
    outputs = map(tuple, np.where(has_ended, -1, labels).tolist())
    return dict(zip(outputs, np.where(has_ended, 1, chances).prod(axis=1), strict=True))


def test_a_wide_beam_finds_the_likeliest_outputs():
    options = {"beam_size": 27, "n_best": 2, "length_penalty": 0.0, "exact_stopping": True}
    search = jax.jit(
        lambda: tj.generate_ids(MODEL, VARIABLES, SRC, SRC_MASK, **IDS, max_length=3, pad_id=-1, **options)
    )
    for row, best in enumerate(search().tolist()):
        chances = outputs_and_probabilities(row, 3)
        assert list(map(tuple, best)) == sorted(chances, key=chances.get, reverse=True)[:2]


def test_samples_follow_the_model_the_key_and_a_traced_temperature():
    @jax.jit
    def sample(key, temperature):
        src, mask = (np.repeat(array[1:], 4000, axis=0) for array in (SRC, SRC_MASK))
        return tj.generate_ids(
            MODEL, VARIABLES, src, mask, **IDS, max_length=2, pad_id=-1, key=key, temperature=temperature
        )

    for temperature in (1.0, 3.0):
        samples = np.array(sample(jax.random.key(0), temperature))
        for output, chance in outputs_and_probabilities(1, 2, temperature).items():
            assert (samples == output).all(axis=1).mean() == pytest.approx(chance, abs=0.025)
    assert (sample(jax.random.key(0), 3.0) == samples).all() and (sample(jax.random.key(1), 3.0) != samples).any()
    greedy = tj.generate_ids(MODEL, VARIABLES, SRC, SRC_MASK, **IDS, max_length=2, pad_id=-1, beam_size=1)[1]
    assert (sample(jax.random.key(0), 0.0) == greedy).all() and sample._cache_size() == 1


def test_a_language_model_continues_padded_prompts_as_its_full_pass_does():
    model = tj.LanguageModel(tj.TransformerConfig(**SIZES | {"positions": "rotary"}))
    variables = random_variables(model, SRC)
    ids = jax.jit(
        lambda: tj.generate_ids(model, variables, SRC, SRC_MASK, eos_id=22, max_length=4, beam_size=1, banned_ids=[22])
    )()
    for prompt, is_real, new in zip(SRC, SRC_MASK, ids, strict=True):
        logits = jax.jit(model.apply)(variables, jnp.concatenate([prompt[is_real], new])[None])[0, -5:-1, :22]
        assert (logits.argmax(axis=-1) == new).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (IDS | {"temperature": 0.7}, "needs a PRNG key"),
        ({"eos_id": END}, "needs start_id"),
        (IDS | {"key": jax.random.key(0), "beam_size": 3}, "cannot be combined with sampling"),
        (IDS | {"key": jax.random.key(0), "seed": 3}, "either key or seed"),
        (IDS | {"beam_sise": 3}, "unknown decoding option beam_sise"),
    ],
)
def test_a_call_that_cannot_be_meant_is_refused(arguments, message):
    with pytest.raises(tj.InputError, match=message):
        tj.generate_ids(MODEL, VARIABLES, SRC, max_length=3, **arguments)


def test_an_nnx_module_takes_the_step_that_linen_takes_and_comes_back():
    module, tgt = tj.to_nnx(MODEL, VARIABLES), SRC % 4
    assert_trees_equal(tj.from_nnx(module), VARIABLES)
    optimizer = nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, nnx.grad(lambda module: tj.cross_entropy(module(SRC, tgt), tgt))(module))
        return module.encode(SRC, train=True) - module.encode(SRC, train=True)

    assert step(module, optimizer).any()
    gradients = jax.jit(jax.grad(lambda variables: tj.cross_entropy(MODEL.apply(variables, SRC, tgt), tgt)))(VARIABLES)
    expected = jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, VARIABLES, gradients)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), tj.from_nnx(module), expected)
