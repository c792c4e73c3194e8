import gzip
import shutil

import filelock
import jax
import numpy as np
import pytest
import yaml

import transformer_jax as tj
from tests import formulas
from tests.commands import VALID, assert_trees_equal, losses, records, saved_state, write_pairs
from tests.models import VARIANTS
from transformer_jax.runtime import memory
from transformer_jax.training import loader, trainer, validation


def test_a_run_folder_has_what_the_manual_says(trained_run):
    last, resolved = records(trained_run)[-1], yaml.safe_load((trained_run / "config.yaml").read_text())
    assert (
        last["step"] == 240
        and last["time"] > 1e9
        and last["tokens_per_second"] > 0
        and last["loss"] < losses(trained_run)[0] / 2
    )
    assert resolved["model"]["tgt_vocab_size"] == tj.Tokenizer.load(trained_run / "tokenizer.model").vocab_size
    assert b"valid_bleu" in next((trained_run / "tensorboard").iterdir()).read_bytes()
    assert records(trained_run, "valid_bleu")[-1]["valid_bleu"] > 30


def test_stopping_and_resuming_across_epochs_changes_no_bit(tiny_config, tmp_path, command):
    settings = [
        *VALID,
        "validation.metric=loss",
        "validation.every_steps=3",
        "training.average_decay=0.9",
        "training.optimizer=muon",
    ]
    command("train", tiny_config, *settings, "training.max_steps=20", f"output_dir={tmp_path / 'whole'}").ok()
    command("train", tiny_config, *settings, "training.max_steps=7").ok()
    assert "Resuming from step 7" in command("train", tiny_config, *settings, "training.max_steps=20").ok().err
    assert_trees_equal(saved_state(tmp_path / "run"), saved_state(tmp_path / "whole"))
    assert_trees_equal(tj.load(tmp_path / "run")[1], tj.load(tmp_path / "whole")[1])
    assert losses(tmp_path / "run") == losses(tmp_path / "whole") and records(tmp_path / "run")[-1]["epoch"] >= 2


@pytest.mark.slow
def test_another_run_is_refused_by_name_and_a_finished_one_says_so(tiny_config, tmp_path, pairs, command):
    command("train", tiny_config).ok()
    before = saved_state(tmp_path / "run"), (tmp_path / "run/config.yaml").read_text()
    assert "already finished, at step 6" in command("train", tiny_config).ok().err
    for override in (
        "model.d_ff=64",
        "seed=1",
        "tokenizer.vocab_size=300",
        "training.batch_tokens=128",
        "training.optimizer=muon",
    ):
        command("train", tiny_config, "training.max_steps=9", override).refused("cannot resume", override.split("=")[0])
    with filelock.FileLock(tmp_path / "run/.lock"):
        command("train", tiny_config).refused("another trainer")
    write_pairs(tmp_path / "train", [*pairs[:100], pairs[200]])
    command("train", tiny_config, "training.max_steps=9").refused("corpus in data.train has changed")
    assert_trees_equal((saved_state(tmp_path / "run"), (tmp_path / "run/config.yaml").read_text()), before)


@pytest.mark.slow
def test_a_model_whose_checkpoints_are_not_found_is_not_trained_over(tiny_config, tmp_path, command, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command("train", tiny_config, "checkpoint.dir=~/store").ok()
    command("train", tiny_config).refused("has a trained model", "checkpoint.dir")
    with filelock.FileLock(tmp_path / ".store.lock"):
        command("train", tmp_path / "store", f"output_dir={tmp_path / 'other'}").refused("another trainer", "store")
    assert len(records(tmp_path / "run")) == 6


def test_a_folder_with_a_strangers_files_is_left_alone(tiny_config, tmp_path, command):
    (tmp_path / "config.yaml").write_text("mine")
    command("train", tiny_config, f"output_dir={tmp_path}").refused("is not a run", "config.yaml")
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.slow
def test_a_run_is_restored_from_its_checkpoints_alone(tiny_config, tmp_path, command):
    command(
        "train", tiny_config, f"checkpoint.dir={tmp_path / 'store'}", "checkpoint.every_steps=2", "checkpoint.keep=2"
    ).ok()
    assert sorted(path.name for path in (tmp_path / "store").iterdir()) == ["4", "6"]
    weights = tj.load(tmp_path / "run")[1]
    assert_trees_equal(tj.load(tmp_path / "run", step=6)[1], weights)
    shutil.rmtree(tmp_path / "run")
    tiny_config.unlink()
    command("train", tmp_path / "store").ok()
    assert_trees_equal(tj.load(tmp_path / "run/model")[1], weights)
    command("train", tmp_path / "store", "training.max_steps=8").ok()
    assert [record["step"] for record in records(tmp_path / "run")] == [7, 8]


@pytest.mark.slow
def test_bad_pairs_are_dropped_from_training_but_not_from_validation(tiny_config, tmp_path, pairs, command):
    odd = [("", "Ein Hund."), ("A dog.", " "), ("dog " * 55, "Hund")]
    write_pairs(tmp_path / "train", [*pairs[:101], *odd])
    write_pairs(tmp_path / "valid", valid := [*odd, *pairs[101:103]])
    result = command("train", tiny_config, *VALID, "data.max_length=50").ok()
    assert "kept 101 pairs; dropped 2 with an empty side and 1 of more than 50 tokens" in result.err
    model, variables, tokenizer = tj.load(tmp_path / "run")
    expected = []
    for source, target in valid:
        labels = tokenizer.encode_target(target)
        logits = formulas.transformer(
            model.config, jax.device_get(variables["params"]), tokenizer.encode(source), [2, *labels[:-1]]
        )
        expected += list(-np.log(formulas.softmax(logits))[range(len(labels)), labels])
    assert records(tmp_path / "run", "valid_loss")[0]["valid_loss"] == pytest.approx(np.mean(expected), rel=1e-5)


@pytest.mark.slow
def test_patience_stops_the_run_and_the_model_is_the_best(tiny_config, tmp_path, command, monkeypatch):
    scores = iter([1.0, 3.0, 2.0, 3.0, 3.0])

    def scripted(self, *_, is_last):
        return validation.Report(
            {"valid_loss": 1.0, "valid_bleu": next(scores), "valid_bleu_signature": ""}, [("", "", "")]
        )

    monkeypatch.setattr(validation.Validator, "__call__", scripted)
    settings = [*VALID, "validation.every_steps=2", "validation.patience=2", "checkpoint.every_steps=4"]
    command("train", tiny_config, *settings, "training.max_steps=6").ok()
    assert "Validation BLEU 3.00" in command("train", tiny_config, *settings, "training.max_steps=50").ok().out
    assert records(tmp_path / "run")[-1]["step"] == 8
    assert_trees_equal(tj.load(tmp_path / "run")[1], tj.load(tmp_path / "run", step=4)[1])
    assert "raise validation.patience" in command("train", tiny_config, *settings, "training.max_steps=50").ok().err


@pytest.mark.slow
def test_later_epochs_and_validations_compile_nothing(tiny_config, command, monkeypatch):
    compiled, counts, save = [], [], trainer.Trainer._save

    def listen(event, *_, **__):
        compiled.append("compile" in event)

    def count_and_save(self, *arguments):
        save(self, *arguments)
        counts.append(sum(compiled))

    monkeypatch.setattr(trainer.Trainer, "_save", count_and_save)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        command(
            "train",
            tiny_config,
            *VALID,
            "training.max_steps=18",
            "validation.every_steps=3",
            "checkpoint.every_steps=3",
        ).ok()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(counts) == 6 and counts[0] > 0 and set(counts) == {counts[0]}


@pytest.mark.slow
def test_nans_never_reach_a_checkpoint_and_repeated_ones_stop_the_run(tiny_config, tmp_path, command, monkeypatch):
    stream = loader.DataLoader.stream

    def poisoned(self, limit):
        for step, loaded in enumerate(stream(self, limit), start=1):
            bad = loaded.batch.replace(arrays=loaded.batch.arrays._replace(src=loaded.batch.arrays.src + 9999))
            yield loaded._replace(batch=bad) if step == 2 or step > 4 else loaded

    monkeypatch.setattr(loader.DataLoader, "stream", poisoned)
    command("train", tiny_config, "training.max_steps=50", "checkpoint.every_steps=6").refused(
        "NaN", "step 14", "training.learning_rate"
    )
    assert [loss is None for loss in losses(tmp_path / "run")[:5]] == [False, True, False, False, True]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(saved_state(tmp_path / "run")[0]))


@pytest.mark.slow
def test_a_batch_that_cannot_fit_fails_before_the_first_step(tiny_config, tmp_path, command, monkeypatch):
    monkeypatch.setattr(memory.resource, "getrlimit", lambda _: (10**8, 10**8))
    command("train", tiny_config, "training.batch_tokens=100000", "training.micro_batch_tokens=100000").refused(
        "memory", "training.micro_batch_tokens", "training.remat"
    )
    assert not records(tmp_path / "run")


@pytest.mark.slow
def test_a_corpus_with_a_few_long_pairs_trains_in_two_shapes_and_resumes_to_the_bit(
    tiny_config, tmp_path, pairs, command
):
    write_pairs(
        tmp_path / "train", [*pairs, *[(" ".join([pair[0]] * 4), " ".join([pair[1]] * 4)) for pair in pairs[:3]]]
    )
    settings = ["training.batch_tokens=64", "training.max_steps=70", "data.split.valid=0"]
    assert "Batches 2" in command("train", tiny_config, *settings, f"output_dir={tmp_path / 'whole'}").ok().err
    command("train", tiny_config, *settings, "training.max_steps=7").ok()
    command("train", tiny_config, *settings).ok()
    assert_trees_equal(saved_state(tmp_path / "run"), saved_state(tmp_path / "whole"))
    assert records(tmp_path / "run")[-1]["epoch"] >= 1


@pytest.mark.parametrize("steps", [3, 9])
@pytest.mark.slow
def test_a_profiler_trace_is_recorded_even_if_the_run_ends_first(tiny_config, tmp_path, command, steps):
    assert (
        "trace is in"
        in command("train", tiny_config, "training.profile_step=2", f"training.max_steps={steps}").ok().err
    )
    (trace,) = (tmp_path / "run/profile").rglob("perfetto_trace.json.gz")
    assert b"jit_gradient" in gzip.decompress(trace.read_bytes())


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "paper"])
@pytest.mark.slow
def test_each_option_trains_from_a_config(tiny_config, tmp_path, command, variant):
    options = [f"model.{name}={value}" for name, value in VARIANTS[variant].items()]
    how = ["training.precision=bfloat16", "training.remat=true"] if variant == "rotary" else []
    command("train", tiny_config, *options, *how, "training.max_steps=20").ok()
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 0.4
    assert VARIANTS[variant].items() <= vars(tj.load(tmp_path / "run")[0].config).items()
