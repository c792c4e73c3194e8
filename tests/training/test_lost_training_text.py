"""Training text that a pretrained tokenizer does not pass on."""

import functools
import warnings

import pytest

import transformer_jax as tj
from tests.commands import VALID, write_pairs
from tests.inference.test_generation import language_model
from tests.models import random_model
from tests.tokenizer_kinds import learn
from transformer_jax.data.synthetic import synthetic_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*length cap")

PAIRS = synthetic_pairs(100, seed=1)
learned = functools.cache(lambda kind: learn(kind, [text for pair in PAIRS for text in pair], 120))


@pytest.fixture
def folder(tmp_path):
    tokenizer = learned("unigram")
    size = tokenizer.vocab_size
    model, variables = random_model(src_vocab_size=size, tgt_vocab_size=size, num_decoder_layers=1, max_len=100)
    variables["params"]["output"]["bias"][tokenizer.pieces(range(size)).index("<mask>")] = 30
    tj.save(tmp_path / "model", model, variables, tokenizer, tj.DecodingOptions(beam_size=1, max_length=2))
    return tmp_path / "model"


def test_make_batches_names_the_share_and_is_silent_on_good_text():
    sources, targets = map(list, zip(*PAIRS[:20], strict=True))
    with warnings.catch_warnings(action="error"):
        tj.make_batches(sources, targets, learned("marian"))
    targets[3:7] = ["Der Hundñ."] * 4
    with pytest.warns(UserWarning, match=r"4 of 20 targets \(20%\) lose .*'ñ', as in targets\[3\]"):
        tj.make_batches(sources, targets, learned("marian"))
    with pytest.warns(UserWarning, match=r"4 of 20 texts"):
        tj.make_batches(None, targets, learned("marian"))


def test_fine_tuning_warns_of_training_and_validation_text(folder, tiny_config, tmp_path, command):
    write_pairs(tmp_path / "train", [*PAIRS[:4], *[("The dog.", "Der Hundñ í.")] * 16])
    write_pairs(tmp_path / "valid", [PAIRS[0], ("The <s>dog</s>.", "Der Hund.")])
    settings = ("model={}", "tokenizer={}", f"training.init_from={folder}", "training.max_steps=1", *VALID)
    said = command("train", tiny_config, *settings).ok().err.splitlines()
    [lost, control] = [line for line in said if line.startswith("warning") and " of 2" in line]
    assert "16 of 20 targets (80%) lose" in lost and "'ñ', 'í', as in pair 5 of" in lost and "start from" in lost
    assert "1 of 2 sources (50%) have '<s>', '</s>'" in control and "pair 2 of" in control


def test_a_language_model_warns_of_its_text(tmp_path, command):
    tj.save(tmp_path / "lm", *language_model(learned("unigram"), num_decoder_layers=1))
    (tmp_path / "train.txt").write_text("The dog.\nThe dogñ.\n" * 2, encoding="utf-8")
    (tmp_path / "valid.txt").write_text("The dog.\nThe </s> dog.\n")
    said = command(
        "train", "task=language_model", f"training.init_from={tmp_path / 'lm'}", f"output_dir={tmp_path / 'run'}",
        f"data.dir={tmp_path}", "data.train=train.txt", "data.valid=valid.txt", "training.max_steps=1",
    ).ok().err  # fmt: skip
    assert "2 of 4 texts (50%) lose" in said and "1 of 2 texts (50%) have '</s>'" in said and "line 2 of" in said
