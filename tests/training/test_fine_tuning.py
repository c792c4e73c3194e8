import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import transformer_jax as tj
from tests.commands import assert_trees_close, losses, records


@pytest.fixture
def fine_tune(trained_run, tiny_config, tmp_path, command):
    """Trains from the shared run, and returns what changed in each weight."""

    def run(*settings):
        command("train", tiny_config, "model={}", f"training.init_from={trained_run}", *settings).ok()
        before, after = (
            flatten_dict(jax.device_get(tj.load(path)[1]["params"]), sep="/")
            for path in (trained_run, tmp_path / "run")
        )
        assert before.keys() == after.keys()
        return {path: after[path] - before[path] for path in before if (after[path] != before[path]).any()}

    return run


def test_only_weights_and_tokenizer_are_taken_over(fine_tune, trained_run, tmp_path):
    changes = fine_tune("training.max_steps=1", "data.source_prefix=The", "model.dropout=0")
    [record] = records(tmp_path / "run")
    assert (record["step"], record["epoch"]) == (1, 0) and record["loss"] < losses(trained_run)[0]
    # A fresh Adam's first update moves each weight by exactly the rate.
    assert abs(changes["encoder/layers_0/feed_forward/output/kernel"]).max() == pytest.approx(0.01 / 5, rel=1e-3)
    tokenizer = tj.load(tmp_path / "run")[2]
    assert tokenizer.files() == tj.load(trained_run)[2].files() and tokenizer.source_prefix == "The"


def test_frozen_weights_stay_even_under_weight_decay(fine_tune):
    changes = fine_tune(
        "training.freeze=[encoder, '*embedding']", "training.optimizer=adamw", "training.weight_decay=0.1"
    )
    assert {path.split("/")[0] for path in changes} == {"decoder", "output"}


@pytest.mark.slow
def test_lora_is_merged_as_a_low_rank_change_and_resumes(fine_tune, tmp_path):
    fine_tune("training.lora.rank=2", "training.max_steps=3")
    changes = fine_tune("training.lora.rank=2")
    assert len(changes) == 6 and all(path.endswith(("query/kernel", "value/kernel")) for path in changes)
    assert {np.linalg.matrix_rank(change, tol=1e-5) for change in changes.values()} == {2}
    assert_trees_close(tj.load(tmp_path / "run", step=6)[1], tj.load(tmp_path / "run")[1], atol=1e-6)


def test_another_starting_model_does_not_resume(fine_tune, tiny_config, command):
    fine_tune("training.max_steps=1", "model.dropout=0")
    command("train", tiny_config, "model={}", "training.init_from=other").refused("training.init_from was")


def test_settings_that_do_not_fit_the_model_are_refused(trained_run, tiny_config, command):
    start = ("train", tiny_config, f"training.init_from={trained_run}")
    command(*start).refused("training.init_from", "has shape")
    command(*start, "model={}", "training.freeze=[encodr]").refused("'encodr' matches no weight")
