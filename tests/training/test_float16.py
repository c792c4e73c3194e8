"""Training in float16, against the same training in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_equal, losses, records, saved_state
from tests.models import random_ids, random_model, random_vectors
from transformer_jax.checkpoints.run_folder import latest_intact_record
from transformer_jax.ops.cross_entropy import output_cross_entropy
from transformer_jax.runtime import memory
from transformer_jax.training.loss_scale import LossScale, with_loss_scale

HALF = {"dtype": jnp.float16, "activation_dtype": jnp.float16}
FLOAT16 = "training.precision=float16"


def relative_error(actual, expected):
    return float(optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected))


@pytest.mark.parametrize(
    ("loss", "largest_finite", "before", "used", "after"),
    [
        (1.0, 64, (64, 7), 64, (64, 8)),
        (1.0, 64, (64, 499), 64, (128, 0)),
        (1.0, 8, (64, 499), 8, (8, 0)),
        (1.0, 0, (64, 7), 1, (64, 7)),
        (np.nan, 0, (64, 7), 64, (64, 7)),
    ],
)
def test_the_scale_halves_until_the_gradient_is_finite_and_doubles_after_steady_steps(
    loss, largest_finite, before, used, after
):
    def gradient(scale):
        return {"loss": jnp.float32(loss)}, {"w": jnp.where(scale <= largest_finite, 3 * scale, jnp.inf)}

    metrics, grads, new = with_loss_scale(gradient, LossScale(jnp.float32(before[0]), jnp.int32(before[1])))
    assert (metrics["loss_scale"], grads["w"], new) == (used, 3 if largest_finite else np.inf, after)


@pytest.mark.slow
def test_the_fused_loss_keeps_the_small_gradients_of_many_tokens():
    x, kernel = random_vectors(100, 200, 8).astype(np.float16), random_vectors(8, 2000, seed=1) * 0.1
    labels = random_ids(100, 200)

    def fused(x, kernel):
        return 2**14 * output_cross_entropy(x, kernel, None, labels, labels >= 0, 0.1, jnp.float16)

    def plain(x, kernel):
        return 2**14 * optax.softmax_cross_entropy(x @ kernel, optax.smooth_labels(np.eye(2000)[labels], 0.1)).mean()

    actual, expected = jax.jit(jax.grad(fused, (0, 1)))(x, kernel), jax.grad(plain, (0, 1))(np.float32(x), kernel)
    # No label is past 18, so these columns have only the small gradients.
    assert relative_error(actual[1][:, 19:], expected[1][:, 19:]) < 0.01
    assert relative_error(np.float32(actual[0]), expected[0]) < 0.01


def test_a_step_has_the_gradient_of_float32_and_needs_a_loss_scale():
    model, variables = random_model(num_decoder_layers=1, dropout=0, activation="gelu")
    ids, optimizer = random_ids(2, 1, 4), optax.sgd(1.0)
    batch = tj.Batch(ids, ids, ids[..., ::-1], *np.ones((2, *ids.shape), np.int32))

    def update(model, **options):
        state = tj.TrainState.create(variables["params"], optimizer, **options)
        state, metrics = tj.make_train_step(model, optimizer)(state, batch)
        return optax.tree.sub(state.params, variables["params"]), metrics

    actual, metrics = update(model.clone(**HALF), loss_scale=True)
    assert relative_error(actual, update(model)[0]) < 0.01
    assert not metrics["skipped"] and 1 < metrics["loss_scale"] < LossScale.create().scale
    with pytest.raises(tj.InputError, match="loss_scale=True"):
        update(model.clone(**HALF))


def test_a_custom_loop_is_told_how_to_restore_across_precisions(tmp_path):
    full, half = (
        tj.TrainState.create({"w": jnp.ones(2)}, optax.sgd(1.0), loss_scale=scales) for scales in (False, True)
    )
    tj.save_state(tmp_path, 1, full)
    tj.save_state(tmp_path, 2, half)
    with pytest.raises(tj.InputError, match=r"like=state\.replace\(loss_scale=None\)"):
        tj.restore_state(tmp_path, half, step=1)
    restored = tj.restore_state(tmp_path, half.replace(loss_scale=None), step=1)
    assert_trees_equal(restored.replace(loss_scale=half.loss_scale), half)
    with pytest.raises(tj.InputError, match="pass loss_scale=True"):
        tj.restore_state(tmp_path, full, step=2)
    assert_trees_equal(tj.restore_state(tmp_path, half, step=2).replace(loss_scale=None), full)


@pytest.mark.slow
def test_a_run_resumes_with_its_loss_scale_and_may_change_its_precision(tiny_config, tmp_path, command):
    whole, run = tmp_path / "whole", tmp_path / "run"
    assert "float16, plain" in command("train", tiny_config, FLOAT16, f"output_dir={whole}").ok().err
    for steps in (3, 6):
        command("train", tiny_config, FLOAT16, f"training.max_steps={steps}").ok()
    assert_trees_equal((saved_state(run), losses(run)), (saved_state(whole), losses(whole)))
    scale = tj.restore_run(run).state.loss_scale
    assert scale == tj.restore_run(whole).state.loss_scale
    assert scale.scale == records(run)[-1]["loss_scale"] and scale.steps > 0

    command("train", tiny_config, "training.max_steps=7").ok()
    command("train", tiny_config, FLOAT16, "training.max_steps=8").ok()
    assert ["loss_scale" in record for record in records(run)[-3:]] == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("float32_fits", [True, False])
def test_a_run_that_overflows_continues_in_float32(float32_fits, tiny_config, tmp_path, monkeypatch):
    start = tj.train(tiny_config, overrides={"output_dir": tmp_path / "start", "training.max_steps": 1})
    output = start.variables["params"]["encoder"]["layers_0"]["feed_forward"]["output"]
    output["bias"] = output["bias"].at[0].set(1e5)
    tj.save(tmp_path / "large", start.model, start.variables, start.tokenizer)

    def after_a_step(record):
        if not float32_fits and record["step"] == 1:  # The next compiled step does not fit, and smaller ones do.
            sizes = iter([3e10])
            monkeypatch.setattr(memory, "bytes_available", lambda: 2e10)
            monkeypatch.setattr(memory, "bytes_needed", lambda _, at_once=1: int(next(sizes, 1000)))

    settings = {"training.init_from": tmp_path / "large", "training.precision": "float16"}
    settings["training.teacher"] = tmp_path / "large" if float32_fits else None  # It must change to float32 too.
    run = tj.train(tiny_config, overrides=settings, callbacks=[after_a_step])
    actual = records(tmp_path / "run")
    assert run.step == 6 and actual[0]["loss"] is None and all(record["loss"] > 0 for record in actual[1:])
    assert (tj.restore_run(tmp_path / "run").state.loss_scale, actual[-1]["epoch"]) == (None, 1)
    stored = latest_intact_record(str(tmp_path / "run/checkpoints"))["config"]["training"]
    assert (stored["micro_batch_tokens"] is None) == float32_fits
    tj.train(tiny_config, overrides=settings | {"training.max_steps": 7})
    assert records(tmp_path / "run")[-1]["loss"] > 0
