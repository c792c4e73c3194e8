"""A CPU computes the parts of a batch in threads, and the result is that of the whole batch."""

import functools
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.commands import assert_trees_close, assert_trees_equal, losses, saved_state
from tests.training.test_custom_tasks import ROWS, Regression, examples, gradient_descent, squared_error, train  # noqa: F401
from transformer_jax.progress import log
from transformer_jax.training.loader import _group_rows

# ruff: noqa: F811

marked = tj.register("loss", "marked")(tj.separable_loss(lambda *arguments: squared_error(*arguments)))
tj.register("loss", "wrapped")(functools.wraps(marked)(lambda *arguments: marked(*arguments)))


@tj.register("task", "contrast")
class Contrast(Regression):
    def loss(self, model, variables, batch, key):
        similarities = model.apply(variables, batch["x"]) @ batch["y"].T
        return tj.cross_entropy(similarities, jnp.arange(len(similarities)))


@pytest.mark.parametrize(
    ("settings", "parts", "parallel"),
    [({}, 2, 2), ({"micro_batch_tokens": 4}, 6, 2), ({"parallel_micro_batches": 3, "micro_batch_tokens": 7}, 6, 3)],
)
def test_threads_give_the_gradient_of_the_whole_batch(train, monkeypatch, settings, parts, parallel):
    threads, call = set(), jax.stages.Compiled.__call__
    monkeypatch.setattr(
        jax.stages.Compiled, "__call__", lambda *args: threads.add(threading.current_thread().name) or call(*args)
    )
    run = train({"training.loss": "marked"} | {f"training.{key}": value for key, value in settings.items()})
    assert_trees_close(run.state.params, gradient_descent([0.3] * 4))
    assert any(name.startswith("micro-batch") for name in threads)

    batch = next(run.batches())
    assert (batch.arrays["x"].shape[:2], batch.parallel) == ((parts, ROWS // parts), parallel)
    in_one_program, metrics = jax.jit(run.train_step)(run.state, batch)
    in_threads, same_metrics = run.train_step(run.state, batch)
    assert_trees_close((in_threads.params, same_metrics), (in_one_program.params, metrics))


@pytest.mark.parametrize("parallel", [None, 2])
def test_a_loss_that_compares_rows_sees_them_all(train, tmp_path, caplog, monkeypatch, parallel):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    train({"task": "contrast", "training.parallel_micro_batches": parallel})
    assert losses(tmp_path / "run")[0] == pytest.approx(np.log(ROWS))  # The first logits are all zero.
    assert ("separable_loss" in caplog.text) == bool(parallel)


def test_a_run_that_changes_to_such_a_loss_is_no_longer_split(train, tmp_path):
    train({"training.loss": "marked"})
    run = tj.restore_run(tmp_path / "run", overrides={"training.loss": "wrapped"})
    assert next(run.batches())["x"].shape[0] == ROWS


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_micro_batch_of_only_padding_adds_nothing(train, parallel):
    @tj.register("loss", f"masked_{parallel}")
    @tj.separable_loss
    def masked(model, variables, batch, key):
        errors = (model.apply(variables, batch["x"]) - batch["y"]) ** 2
        return (errors * batch["tgt_segments"]).sum() / batch["tgt_segments"].sum()

    def padded(number):
        arrays = {"x": examples(number)["x"], "y": examples(number)["y"], "tgt_segments": np.ones((ROWS, 2), int)}
        return tj.MicroBatches(jax.tree.map(lambda x: np.stack([x, 0 * x]), arrays), parallel)

    run = train({"training.loss": f"masked_{parallel}"}, batches=map(padded, range(4)))
    assert_trees_close(run.state.params, gradient_descent([0.3] * 4))


def test_the_result_depends_neither_on_the_cores_nor_on_resuming(tiny_config, tmp_path, monkeypatch):
    whole = tj.train(tiny_config, overrides={"output_dir": tmp_path / "whole"})
    assert whole.config.training.parallel_micro_batches == next(whole.batches()).parallel == 2
    for cores, steps in (1, 3), (64, 6):
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        tj.train(tiny_config, overrides={"training.max_steps": steps})
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
    assert_trees_equal(saved_state(tmp_path / "run")[0], saved_state(tmp_path / "whole")[0])


def test_a_run_keeps_its_split(tiny_config):
    tj.train(tiny_config, overrides={"training.max_steps": 1, "training.parallel_micro_batches": 1})
    assert tj.train(tiny_config, overrides={"training.max_steps": 2}).config.training.parallel_micro_batches == 1


def test_parallel_must_divide_the_micro_batches(train):
    arrays = jax.tree.map(lambda x: np.reshape(x, (3, -1, x.shape[-1])) if np.ndim(x) else x, examples(0))
    with pytest.raises(tj.InputError, match="does not divide the 3 micro-batches"):
        train(batches=[tj.MicroBatches(arrays, parallel=2)])


@given(st.integers(1, 70), st.integers(1, 4), st.none() | st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_each_row_is_taken_once_and_no_more_rows_than_allowed_at_a_time(rows, shards, limit, wanted, can_pad):
    def take(indices):
        return {"tgt_segments": np.ones((len(indices), 1), int)}

    batch = tj.GlobalBatch(rows, take) if can_pad else take(range(rows))
    indices, parallel = _group_rows(batch, rows, shards, limit, wanted)
    assert indices[indices >= 0].tolist() == list(range(rows))
    assert parallel in (1, wanted) and len(indices) % parallel == 0
    assert can_pad or indices.size == rows
    per_device = indices.shape[1] // shards if can_pad or rows % shards == 0 else indices.shape[1]
    assert parallel * per_device <= (limit or np.inf)
