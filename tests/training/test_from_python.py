import asyncio
import concurrent.futures
import itertools
import signal

import jax
import numpy as np
import pytest
import yaml

import transformer_jax as tj
from tests.commands import assert_trees_close, assert_trees_equal, losses, records, saved_state


@pytest.fixture
def settings(tiny_config):
    return yaml.safe_load(tiny_config.read_text())


@pytest.fixture
def train_on(settings, tmp_path, tokenizer):
    """`train` with no text in its config."""

    def train(batches, steps, name="run", **options):
        config = {"output_dir": tmp_path / name, "model": settings["model"], "training": {"warmup_steps": 5}}
        overrides = {"training.max_steps": steps, "training.log_every": 1, **options.pop("overrides", {})}
        return tj.train(config, overrides=overrides, batches=batches, **{"tokenizer": tokenizer} | options)

    return train


@pytest.fixture
def batches(pairs, tokenizer):
    return lambda **options: tj.make_batches(*zip(*pairs[:40], strict=True), tokenizer, batch_tokens=128, **options)


@pytest.mark.slow
def test_a_dict_in_a_thread_with_an_event_loop_gives_the_commands_run(tiny_config, settings, tmp_path, command):
    command("train", tiny_config, f"output_dir={tmp_path / 'command'}").ok()
    seen, before = [], repr(settings)

    async def cell(steps):  # A notebook runs its cells like this.
        return tj.train(settings, overrides={"training.max_steps": steps}, callbacks=[seen.append])

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert thread.submit(asyncio.run, cell(2)).result().step == 2
    run = asyncio.run(cell(6))
    assert seen == records(tmp_path / "run") and repr(settings) == before
    assert_trees_equal(saved_state(tmp_path / "run"), saved_state(tmp_path / "command"))
    model, variables, tokenizer = tj.load(tmp_path / "command")
    for actual in (run, tj.train(tiny_config), tj.restore_run(tmp_path / "run")):
        assert (actual.step, actual.model.config, actual.tokenizer.fingerprint) == (
            6,
            model.config,
            tokenizer.fingerprint,
        )
        assert_trees_equal((actual.variables, actual.state), (variables, run.state))


@pytest.mark.slow
def test_a_callback_ends_the_run_at_its_step_and_loses_nothing(tiny_config, tmp_path):
    assert tj.train(tiny_config, callbacks=[lambda record: 7, lambda record: record["step"] == 2]).step == 2
    with pytest.raises(ZeroDivisionError):
        tj.train(tiny_config, callbacks=[lambda record: 1 / (record["step"] - 3)])
    assert tj.restore_run(tmp_path / "run").step == 3
    with pytest.raises(KeyboardInterrupt):
        tj.train(tiny_config, callbacks=[lambda record: record["step"] == 4 and signal.raise_signal(signal.SIGINT)])
    assert tj.restore_run(tmp_path / "run").step == 5
    assert [record["step"] for record in records(tmp_path / "run")] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_custom_batches_resume_from_their_state_and_a_custom_loop_continues_alike(
    train_on, batches, tmp_path, use_devices
):
    whole = train_on(batches(), 12, "whole")
    train_on(batches(), 5)
    use_devices(4)
    for mesh in (None, tj.make_mesh(fsdp=2, tensor=2)):
        run = tj.restore_run(tmp_path / "run", mesh=mesh)
        state, step = run.state, tj.make_train_step(run.model, run.optimizer, mesh=mesh)
        assert len(jax.tree.leaves(state.opt_state)[1].devices()) == (4 if mesh else 1)
        for batch in itertools.islice(batches(start_step=run.step), 7):
            state, metrics = step(state, batch)
        assert metrics["loss"] == pytest.approx(losses(tmp_path / "whole")[-1], abs=1e-3)
        assert np.isfinite(jax.tree.leaves(run.variables)[0]).all()  # The step has not donated them.
    use_devices(1)
    assert_trees_equal(train_on(batches(), 12).state, whole.state)


class InBytes:
    """Its state is bytes, as that of Grain's DataLoader is."""

    def __init__(self, batches):
        self.batches, self.done = batches, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.done += 1
        return self.batches[self.done - 1]._asdict()

    def get_state(self):
        return bytes([255, self.done])

    def set_state(self, state):
        self.done = state[1]


@pytest.mark.slow
def test_dicts_with_a_state_in_bytes_follow_a_list_that_ends(train_on, batches, tmp_path, caplog):
    some = list(itertools.islice(batches(), 4))
    every = {"checkpoint.every_steps": 2, "training.log_every": 3}
    ended = train_on(some, 9, "list", valid_batches=some[:1], overrides=every)
    assert ended.step == 4 and [record["step"] for record in records(tmp_path / "list")] == [3, 4]
    assert ended.scores == {"valid_loss": records(tmp_path / "list", "valid_loss")[0]["valid_loss"]}
    train_on(InBytes(some), 2)
    assert_trees_close(train_on(InBytes(some), 4).state.params, ended.state.params)
    with pytest.warns(UserWarning, match="no get_state"):
        train_on(iter(some), 5)


@pytest.mark.slow
def test_a_loader_that_refills_its_arrays_and_then_fails_loses_nothing(train_on, batches, tmp_path):
    some = list(itertools.islice(batches(), 4))

    def refilled():
        arrays = jax.tree.map(np.array, some[0])
        for batch in some:
            jax.tree.map(np.copyto, arrays, batch)
            yield arrays

    def failing():
        yield from refilled()
        raise OSError("the disk has gone")

    clean = train_on(some, 4, "clean", valid_batches=some)
    with pytest.raises(OSError, match="the disk has gone"):
        train_on(failing(), 9, valid_batches=refilled())
    assert_trees_equal(tj.restore_run(tmp_path / "run").state, clean.state)
    assert records(tmp_path / "run", "valid_loss")[0]["valid_loss"] == clean.scores["valid_loss"]


def test_an_id_past_the_vocabulary_and_a_field_that_nothing_reads_are_named(train_on, batches):
    one = next(batches())
    with (
        pytest.warns(UserWarning, match="'weights'] has no effect"),
        pytest.raises(tj.InputError, match="no id is past"),
    ):
        train_on([one._asdict() | {"labels": one.labels + 10_000, "weights": one.labels}] * 2, 2)


@pytest.mark.slow
def test_custom_batches_are_validated_on_text(train_on, batches, settings):
    valid = {"data.dir": settings["data"]["dir"], "data.valid": {"source": "valid.en", "target": "valid.de"}}
    assert "valid_bleu" in train_on(batches(), 1, overrides=valid | {"decoding": settings["decoding"]}).scores


def test_what_has_no_effect_or_cannot_be_trained_on_is_refused(train_on, batches, tiny_config, pairs):
    one = next(batches())
    for given, options, words in [
        (batches(), {"overrides": {"training.batch_tokens": 99}}, "training.batch_tokens has no effect"),
        (batches(), {"overrides": {"data.train": "a.csv"}}, "data.train.path has no effect"),
        (batches(), {"overrides": {"validation.metric": "bleu"}, "valid_batches": [one]}, "one of loss, not 'bleu'"),
        (batches(), {"valid_batches": itertools.repeat(one)}, "end within 10,000"),
        (batches(), {"callbacks": print}, "list of functions"),
        (one, {}, "iterator or a list"),
        ([], {}, "no batch for step 1"),
        ([{"src": one.src}], {}, "has no tgt"),
        ([one._asdict() | {"text": ["a"]}], {}, r"batch\['text'\] holds text"),
        (None, {}, "needs data.train"),
    ]:
        with pytest.raises(tj.InputError, match=words):
            train_on(given, 2, **options)
    train_on(batches(), 1)
    with pytest.raises(tj.InputError, match="the tokenizer has changed"):
        train_on(batches(), 2, tokenizer=tj.Tokenizer.train([text for pair in pairs[9:] for text in pair], 400))
