import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_close, assert_trees_equal
from tests.models import SIZES, VARIANTS, random_ids, random_model, random_variables
from transformer_jax.checkpoints.shapes import initial_shapes
from transformer_jax.ops.layer_stack import unstack_layers

SRC, TGT = random_ids(2, 9), random_ids(2, 8, seed=1)
BATCH = tj.Batch(SRC, TGT, TGT, np.ones_like(SRC), np.ones_like(TGT))


def scanned_model(**options):
    model = tj.Transformer(tj.TransformerConfig(**SIZES | options), scan_layers=True)
    return model, random_variables(model, SRC, TGT)


@pytest.mark.parametrize("variant", VARIANTS)
def test_scanned_layers_follow_the_formula(variant):
    model, variables = scanned_model(**VARIANTS[variant])
    expected = formulas.transformer(model.config, unstack_layers(variables)["params"], SRC[0], TGT[0])
    np.testing.assert_allclose(jax.jit(model.apply)(variables, SRC, TGT)[0], expected, atol=5e-5)


@pytest.mark.slow
def test_either_model_takes_either_form_with_the_same_gradients_and_sown_values():
    scanned, stacked = scanned_model(num_experts=2)
    unrolled, listed = scanned.clone(scan_layers=False), unstack_layers(stacked)

    def results(model, variables):
        def loss(variables):
            logits, sown = model.apply(variables, SRC, TGT, mutable=["attention", "losses"])
            return jnp.sin(logits).mean() + sum(jax.tree.leaves(sown["losses"])), sown

        return unstack_layers(jax.jit(jax.grad(loss, has_aux=True))(variables))

    expected = results(unrolled, listed)
    for model, variables in (scanned.clone(remat=True), stacked), (scanned, listed), (unrolled, stacked):
        assert_trees_close(results(model, variables), expected)


def test_scanned_weights_decode_with_a_cache():
    model, variables = scanned_model()

    def second_step(model):
        return model.decode_step(TGT[:, 1], model.decode_step(TGT[:, 0], model.init_cache(model.encode(SRC), 2))[1])[0]

    expected = formulas.transformer(model.config, unstack_layers(variables)["params"], SRC[0], TGT[0, :2])[1]
    np.testing.assert_allclose(jax.jit(lambda: model.apply(variables, method=second_step))()[0], expected, atol=5e-5)


def test_each_layer_has_its_own_initial_weights_and_dropout():
    encoder = tj.Encoder(tj.TransformerConfig(**SIZES | {"num_encoder_layers": 2, "dropout": 0.5}), scan_layers=True)
    x = np.ones((2, 9, 16), np.float32) + np.arange(16)
    variables = jax.jit(encoder.init)(jax.random.key(0), x)
    first, second = variables["params"]["scanned_layers"]["feed_forward"]["hidden"]["kernel"]
    assert (first != second).all() and float(first.std()) == pytest.approx((2 / 40) ** 0.5, rel=0.15)

    @jax.jit
    def dropped(key):
        _, state = encoder.apply(variables, x, train=True, rngs={"dropout": key}, capture_intermediates=True)
        return [state["intermediates"][name]["drop"]["__call__"][0] == 0 for name in ("layers_0", "layers_1")]

    (first, second), (other, _) = dropped(jax.random.key(0)), dropped(jax.random.key(1))
    assert 0.3 < (first != second).mean() < 0.7 and 0.3 < (first != other).mean() < 0.7


@pytest.mark.parametrize("remat", [False, True])
def test_the_train_step_does_not_grow_with_depth(remat):
    def lines(depth):
        config = tj.TransformerConfig(**SIZES | {"num_encoder_layers": depth, "num_decoder_layers": depth})
        model, optimizer = tj.Transformer(config, remat=remat, scan_layers=True), optax.adam(1.0)
        state = jax.eval_shape(lambda params: tj.TrainState.create(params, optimizer), initial_shapes(model))
        return jax.jit(tj.make_train_step(model, optimizer)).lower(state, BATCH).as_text().count("\n")

    assert lines(24) == pytest.approx(lines(2), rel=0.02)


@pytest.mark.slow
def test_saved_models_and_states_move_between_both_forms(tmp_path):
    model, variables = scanned_model()
    tj.save(tmp_path / "model", model, variables)
    loaded, weights, _ = tj.load(tmp_path / "model")
    assert_trees_equal(weights, unstack_layers(variables))
    assert "layers_1" in weights["params"]["decoder"] and not loaded.scan_layers

    scanned = tj.TrainState.create(variables["params"], optax.adam(1.0), average=True)
    unrolled = tj.TrainState.create(weights["params"], optax.adam(1.0), average=True)
    for step, (saved, other) in enumerate([(scanned, unrolled), (unrolled, scanned)]):
        tj.save_state(tmp_path / "states", step, saved)
        for like in (other, jax.eval_shape(lambda state: state, other), jax.device_get(other)):
            assert_trees_equal(tj.restore_state(tmp_path / "states", like), other)


def test_a_state_with_empty_entries_for_a_stack_moves_between_both_forms(tmp_path):
    optimizer, params = (
        optax.masked(optax.adam(1.0), lambda tree: jax.tree.map(lambda _: False, tree)),
        scanned_model()[1],
    )
    scanned, unrolled = (tj.TrainState.create(form["params"], optimizer) for form in (params, unstack_layers(params)))
    tj.save_state(tmp_path, 0, scanned)
    for like in (scanned, unrolled):
        assert_trees_equal(tj.restore_state(tmp_path, like), like)


def test_layers_that_differ_are_not_scanned():
    class Mixed(tj.Encoder):
        def setup(self):
            self.layers = [tj.EncoderLayer(self.config), tj.EncoderLayer(self.config, dtype=jnp.bfloat16)]
            self.relative_bias = self.final_norm = None

    with pytest.raises(tj.InputError, match="scan_layers needs equal layers"):
        random_variables(Mixed(tj.TransformerConfig(**SIZES), scan_layers=True), np.ones((1, 2, 16), np.float32))


def test_a_state_whose_arrays_lack_the_layers_axis_is_saved_as_it_is(tmp_path):
    state = optax.adafactor(min_dim_size_to_factor=20).init(scanned_model(d_model=20)[1]["params"])
    tj.save_state(tmp_path, 0, jax.device_get(state))
    assert_trees_equal(tj.restore_state(tmp_path, state), state)


def test_weights_of_another_depth_are_refused():
    model, _ = scanned_model(num_decoder_layers=3)
    for _, variables in scanned_model(), random_model():
        with pytest.raises(tj.InputError, match="decoder are not those of 3 equal layers"):
            jax.eval_shape(model.apply, variables, SRC, TGT)
