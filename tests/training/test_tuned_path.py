"""What `train` chooses on an accelerator, asked for on a CPU."""

import json

import numpy as np
import pytest
import yaml

import transformer_jax as tj
from tests.commands import VALID, assert_trees_close, losses, records, saved_state
from transformer_jax.runtime import memory

pytestmark = pytest.mark.slow

DEEPER = ("model.num_encoder_layers=2", "model.num_decoder_layers=2")


def recorded(run, key):
    return yaml.safe_load((run / "config.yaml").read_text())["training"][key]


def test_a_run_moves_between_scanned_and_unrolled_layers(tiny_config, tmp_path, command):
    settings = [*DEEPER, *VALID, "model.dropout=0", "training.optimizer=muon", "training.average_decay=0.9"]
    settings += ["validation.metric=loss", "validation.every_steps=2", "checkpoint.keep=1"]
    whole, moved = tmp_path / "whole", tmp_path / "run"
    said = command("train", tiny_config, *settings, "training.scan_layers=true", f"output_dir={whole}").ok().err
    assert "scanned layers" in said
    for steps, scans in (2, True), (4, False), (6, True):
        command("train", tiny_config, *settings, f"training.scan_layers={scans}", f"training.max_steps={steps}").ok()
    np.testing.assert_allclose(losses(moved), losses(whole), atol=1e-4)
    assert_trees_close(
        *(saved_state(run)[0]["best"]["decoder"]["layers_1"]["feed_forward"] for run in (moved, whole)), 1e-4
    )


@pytest.mark.parametrize(
    "part",
    [
        "training.freeze=[encoder/layers_0, decoder/*norm]",
        "training.lora={layers: ['*layers_1/*/query', encoder/*/key]}",
    ],
)
def test_scanned_layers_train_the_same_part_of_a_model(part, tiny_config, tmp_path, command):
    command("train", tiny_config, *DEEPER, "training.max_steps=1").ok()
    settings = [*DEEPER, f"training.init_from={tmp_path / 'run'}", part, "model.dropout=0"]
    for scans in (False, True):
        command("train", tiny_config, *settings, f"training.scan_layers={scans}", f"output_dir={tmp_path}/{scans}").ok()
    np.testing.assert_allclose(losses(tmp_path / "True"), losses(tmp_path / "False"), atol=1e-4)
    kernels = [tj.load(tmp_path / run)[1]["params"]["encoder"]["layers_0"]["self_attention"] for run in ("True", "run")]
    np.testing.assert_array_equal(*(layer["query"]["kernel"] for layer in kernels))


def test_a_micro_batch_that_fits_is_chosen_recorded_and_kept(tiny_config, tmp_path, command, monkeypatch):
    run, settings = tmp_path / "run", ["training.batch_tokens=4096", "model.dropout=0", "training.max_steps=2"]
    command("train", tiny_config, *settings, f"output_dir={tmp_path / 'roomy'}").ok()
    assert recorded(tmp_path / "roomy", "micro_batch_tokens") is None

    with monkeypatch.context() as patch:
        patch.setattr(memory.resource, "getrlimit", lambda _: (15 * 10**7, 15 * 10**7))
        assert "do not fit a device" in command("train", tiny_config, *settings).ok().err
        chosen = recorded(run, "micro_batch_tokens")
        assert 256 < chosen < 2048
        patch.setattr(memory.resource, "getrlimit", lambda _: (10**5, 10**5))
        command("train", tiny_config, *settings, "training.max_steps=3").refused("memory", "training.remat")
    np.testing.assert_allclose(losses(run), losses(tmp_path / "roomy"), atol=1e-5)
    command("train", tiny_config, *settings, "training.max_steps=3").ok()
    assert recorded(run, "micro_batch_tokens") == chosen


def test_a_run_keeps_the_row_lengths_that_it_started_with(tiny_config, command):
    shape = "2 rows of 128 source and 128 target positions"
    assert shape in command("train", tiny_config, "training.length_multiple=128").ok().err
    assert shape in command("train", tiny_config, "training.max_steps=7").ok().err
    command("train", tiny_config, "training.length_multiple=8").refused("training.length_multiple was 128, not 8")


def test_validation_in_bfloat16_has_the_score_of_evaluate(trained_run, tiny_config, tmp_path, command):
    sizes = ["model.d_model=32", "model.d_ff=64", "model.max_len=120", f"training.init_from={trained_run}"]
    precisions = ["training.precision=bfloat16", "validation.precision=bfloat16", "training.learning_rate=1e-4"]
    command("train", tiny_config, *VALID, *sizes, *precisions).ok()
    files = ["--source", tmp_path / "valid.en", "--reference", tmp_path / "valid.de"]
    report = json.loads(command("evaluate", tmp_path / "run", *files, "--json", "--precision", "bfloat16").ok().out)
    assert report["bleu"] == records(tmp_path / "run", "valid_bleu")[-1]["valid_bleu"] > 0
