"""What a release promises. The files beside this one are never rewritten.

Each `format-*` folder has a run on synthetic text, that text, and what the release that wrote the run computed from it.
Only the folder's name is cut off Orbax's `commit_success.txt`, whose content nothing reads.
"""

import importlib.metadata
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement

import transformer_jax as tj
from tests.commands import assert_trees_equal, losses, saved_state
from transformer_jax.checkpoints.migrate import FORMAT_VERSION, upgrade_run_record
from transformer_jax.checkpoints.store import Checkpoint
from transformer_jax.config.loading import read_config, validated
from transformer_jax.tasks.corpora import Corpora

HERE = Path(__file__).parent
FIXTURES = sorted(HERE.glob("format-*"))


def test_every_format_version_has_a_fixture():
    assert {int(fixture.name.split("-")[1]) for fixture in FIXTURES} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_released_model_writes_what_it_did(fixture, command):
    expected = json.loads((fixture / "expected.json").read_text(encoding="utf-8"))
    for path in (fixture / "run/model", fixture / "run/checkpoints"):
        if "prompts" in expected:
            assert tj.generate(*tj.load(path), expected["prompts"], max_length=12) == expected["continuations"]
            continue
        actual = tj.Translator.load(path).search(expected["sources"], **expected.get("arguments", {}))
        assert [translation.text for translation in actual] == expected["translations"]
        assert [translation.score for translation in actual] == pytest.approx(expected["scores"], abs=1e-3)
    assert "checksum compared" in command("check", fixture / "run/model").ok().out


@pytest.mark.slow
@pytest.mark.parametrize("fixture", FIXTURES[1:], ids=lambda path: path.name)
def test_a_released_run_resumes_with_the_losses_that_it_had(fixture, tmp_path, command):
    expected = json.loads((fixture / "expected.json").read_text(encoding="utf-8"))
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    command("train", run / "config.yaml", f"output_dir={run}", f"data.dir={fixture}").ok()
    command("train", run, f"data.dir={fixture}", *expected["overrides"]).ok()
    assert losses(run)[-len(expected["losses"]) :] == pytest.approx(expected["losses"], abs=2e-3)


@pytest.mark.slow
def test_a_run_with_long_rows_opens_whole_and_resumes_from_the_start_of_its_window(tmp_path, command):
    fixture = HERE / "format-1"
    expected = json.loads((fixture / "expected.json").read_text(encoding="utf-8"))
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    (trees, progress), state = saved_state(run), tj.restore_run(run).state
    assert state.step == progress["step"] == 403 and progress["position"] == [10, 0, 33]
    assert_trees_equal((state.params, state.average), (trees["params"], trees["average"]))
    restored, saved = (
        sorted(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
        for tree in (state.opt_state, trees["opt_state"])
    )
    assert restored == saved

    text = (fixture / "pairs.tsv").read_bytes()
    (tmp_path / "pairs.tsv").write_bytes(text + b"One more.\tNoch eins.\n")  # As other reading rules might add.
    settings = ("train", run / "config.yaml", f"output_dir={run}", f"data.dir={tmp_path}", *expected["overrides"])
    assert "from the start of window 1 of epoch 11" in command(*settings).ok().err
    assert saved_state(run)[1]["position"] == {"global": {"json": '{"epoch": 10, "window": 0, "batch": 22}'}}
    assert np.mean(losses(run)[-22:]) == pytest.approx(np.mean(expected["losses"]), abs=0.05)
    assert "start of window" not in command(*settings).ok().err
    (tmp_path / "pairs.tsv").write_bytes(text)
    command(*settings).refused("data.train has changed")


def stored_record():
    return Checkpoint(HERE / "format-1-multilingual/run/checkpoints").read_json("run")


@pytest.mark.parametrize(("metric", "mode"), [("bleu", "max"), ("accuracy", "max"), ("wer", "min"), ("loss", "min")])
def test_a_stored_run_keeps_the_mode_that_its_release_took_from_the_name(metric, mode):
    record = stored_record()
    record["config"]["validation"]["metric"] = metric
    assert upgrade_run_record(record)["config"]["validation"]["mode"] == mode


@tj.register("model", "test_gpt2_subclass")
class Subclass(tj.Gpt2):
    pass


@pytest.mark.parametrize("family", ["gpt2", "test_gpt2_subclass"])
def test_a_stored_gpt2_gets_the_config_that_its_class_used(family):
    record = stored_record()
    record["description"]["family"] = family
    record["description"]["model"] |= {"scale_embeddings": True, "tie_output": False, "output_bias": True}
    upgraded = upgrade_run_record(record)
    for model in (upgraded["config"]["model"], upgraded["description"]["model"]):
        assert (model["scale_embeddings"], model["tie_output"], model["output_bias"]) == (False, True, False)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.jsonl", '{"en": "A dog.", "de": "Ein Hund."}', {"header": True, "separator": ";", "quoted": True}),
        ("a.csv", "en,de\nA dog.,Ein Hund.", {"header": False}),
    ],
)
def test_stored_table_settings_that_were_ignored_do_not_stop_a_run(name, content, settings, tmp_path):
    record = stored_record()
    (tmp_path / name).write_text(content)
    record["config"]["data"] |= {"dir": str(tmp_path), "split": {"valid": 0}}
    record["config"]["data"]["train"] |= {"path": name, "columns": ["en", "de"], **settings}
    data = validated(upgrade_run_record(record)["config"]).data
    assert list(Corpora.open(data).train[0]) == [("A dog.", "Ein Hund.")]


def test_a_plain_install_is_typed_and_brings_no_pytorch():
    seen, waiting = set(), [Requirement("transformer-jax")]
    while waiting:
        package = waiting.pop()
        for requirement in map(Requirement, importlib.metadata.requires(package.name) or ()):
            marker = requirement.marker
            applies = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *package.extras))
            if applies and (entry := (requirement.name.lower(), *sorted(requirement.extras))) not in seen:
                seen.add(entry)
                waiting.append(requirement)
    names = {name for name, *_ in seen}
    assert "jaxlib" in names and not names & {"torch", "tensorflow", "transformers"}
    assert Path(tj.__file__).with_name("py.typed").exists()


def test_a_stored_config_file_still_serves_but_a_new_one_cannot_set_batching(tmp_path):
    stored = HERE / "format-1-multilingual/run/config.yaml"
    assert "batching:" in stored.read_text() and read_config(str(stored)).training.max_steps
    with pytest.raises(tj.InputError, match="batching"):
        read_config(str(shutil.copy(stored, tmp_path)))
