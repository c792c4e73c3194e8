import csv
import os

import pytest

import transformer_jax as tj
from tests.commands import records
from transformer_jax.checkpoints.run_folder import write_setup


@pytest.mark.slow
def test_a_spreadsheet_is_filtered_split_and_trained_on(tiny_config, tmp_path, pairs, command):
    unique = list(dict(pairs).items())
    with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8-sig") as file:
        uneven = ("The dog sees a cat and a big man.", "Ein")
        csv.writer(file, delimiter=";").writerows(
            [("German", "English"), *(p[::-1] for p in [*unique, *unique[:7], uneven])]
        )
    settings = ["data.train=pairs.csv", "data.train.columns=[english,german]", "data.split.test=5"]
    settings += ["data.drop_duplicates=true", "data.max_length_ratio=4"]
    said = command("train", tiny_config, *settings).ok().err
    held = {
        name: list(
            zip(
                *((tmp_path / f"run/split/{name}.{side}").read_text().splitlines() for side in ("source", "target")),
                strict=True,
            )
        )
        for name in ("valid", "test")
    }
    assert (len(held["valid"]), len(held["test"])) == ((len(unique) + 1) // 20, 5)
    assert set(held["valid"] + held["test"]) < set(unique) and records(tmp_path / "run", "valid_bleu")
    assert "dropped 7 duplicates" in said and "1 with a length ratio above 4" in said
    assert f"kept {len(unique) - len(held['valid']) - 5} pairs" in said
    command("train", tmp_path / "run", "training.max_steps=7").ok()
    swapped = ("data.train.columns=[1,2]", "data.train.header=true")
    command("train", tiny_config, *settings, "data.split.test=6").refused("cannot resume", "data.split.test")
    command("train", tiny_config, *settings, *swapped).refused("corpus in data.train has changed")
    command("train", tiny_config, *settings, "data.split.test=999").refused("no pair to train on", "data.split")


def test_a_pipe_is_refused_as_a_corpus(tmp_path, command):
    os.mkfifo(tmp_path / "pipe")
    command("train", f"data.train={tmp_path / 'pipe'}", f"output_dir={tmp_path / 'run'}").refused("read only once")


def test_no_tokenizer_file_of_a_stranger_is_replaced(tmp_path, tokenizer):
    (tmp_path / "source.tokenizer.model").write_text("mine")
    with pytest.raises(tj.InputError, match=r"would replace its source\.tokenizer\.model"):
        write_setup(tmp_path, {"checkpoint": {"dir": None}}, tj.Tokenizer(tokenizer.target, tokenizer.target).files())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
