import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.commands import assert_trees_close, assert_trees_equal
from tests.models import VARIANTS, random_model

KERNEL = "encoder/layers_0/self_attention/query/kernel"


@pytest.fixture
def folder(trained_run, tmp_path):
    return Path(shutil.copytree(trained_run / "model", tmp_path / "model"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_comes_back_from_a_relative_path_with_spaces(variant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, variables = random_model(**VARIANTS[variant])
    tj.save("my models/first one", model.clone(dtype=jax.numpy.bfloat16), jax.tree.map(np.asfortranarray, variables))
    loaded, weights, tokenizer = tj.load("my models/first one")
    assert loaded == model and tokenizer is None
    assert_trees_equal(weights, variables)


def test_a_moved_read_only_run_loads_without_its_data_and_is_not_written_to(trained_run, tmp_path, monkeypatch):
    moved = Path(shutil.copytree(trained_run, tmp_path / "moved run", ignore=shutil.ignore_patterns("split", "cache")))
    monkeypatch.chdir(tmp_path)
    for path in (moved, *moved.rglob("*")):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (moved, *moved.rglob("*"))}
    assert_trees_equal(tj.load("moved run")[1], tj.load("moved run/checkpoints")[1])
    assert tj.load("moved run", step=80)[2].fingerprint == tj.load("moved run/model")[2].fingerprint
    assert before == {path: path.stat().st_mtime_ns for path in (moved, *moved.rglob("*"))}
    with pytest.raises(tj.InputError, match="no step 7; it has 80, 160, 240"):
        tj.load("moved run", step=7)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(KERNEL), f"{KERNEL} is missing"),
        (lambda tensors: tensors.update(stray=np.zeros(2, np.float32)), "stray is not expected"),
        (lambda tensors: tensors.update({KERNEL: tensors[KERNEL].reshape(16, 64)}), rf"{KERNEL} has shape \[16, 64\]"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(folder, damage, message):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    damage(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(tj.InputError, match=message):
        tj.load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.model"])
def test_a_cut_off_file_is_refused_by_name(folder, name, command):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    command("translate", folder).refused(name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format_version 99.*upgrade"),
        ({"model": {"d_modle": 3}}, "d_modle"),
        ({"family": "x"}, "'x'"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused(folder, change, message):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(tj.InputError, match=message):
        tj.load(folder)


def test_decoding_defaults_travel_with_the_loaded_triple(folder, tmp_path):
    options = tj.DecodingOptions(beam_size=7, length_penalty=1.5)
    tj.save(folder, *tj.load(folder), options)
    tj.save(tmp_path / "copy", *tj.load(folder))
    assert tj.Translator(*tj.load(folder)).options == tj.Translator.load(tmp_path / "copy").options == options


def test_another_tokenizer_of_the_same_size_is_refused(folder, pairs):
    other = tj.Tokenizer.train((text[::-1] for pair in pairs for text in pair), tj.load(folder)[2].vocab_size)
    assert other.vocab_size == tj.load(folder)[2].vocab_size
    other.save(folder / "tokenizer.model")
    with pytest.raises(tj.InputError, match="not the tokenizer that the model was saved with"):
        tj.load(folder)


def test_saving_refuses_the_wrong_variables_and_foreign_files(tmp_path):
    model, variables = random_model()
    with pytest.raises(tj.InputError, match="has shape"):
        tj.save(tmp_path, model, random_model(d_ff=8)[1])
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(tj.InputError, match="not a transformer-jax model"):
        tj.save(tmp_path, model, variables)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_average_is_the_mean_of_the_last_checkpoints(trained_run, tmp_path, command):
    command("average", trained_run, tmp_path / "mean", "--last", 2).ok()
    expected = jax.tree.map(lambda a, b: (a + b) / 2, *(tj.load(trained_run, step=step)[1] for step in (160, 240)))
    assert_trees_close(tj.load(tmp_path / "mean")[1], expected, atol=1e-7)
    command("average", trained_run, tmp_path / "mean").refused("already exists")
    command("average", trained_run, tmp_path / "other", "--last", 4).refused("has 3 checkpoints")
