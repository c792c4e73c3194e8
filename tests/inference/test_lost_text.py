"""What users are told when a pretrained tokenizer does not pass their text on."""

import functools
import warnings

import pytest

import transformer_jax as tj
from tests.commands import VALID, write_pairs
from tests.inference.test_generation import language_model
from tests.inference.test_translator import biased
from tests.models import random_model
from tests.tokenizer_kinds import WITH_UNKNOWNS, learn
from transformer_jax.data.synthetic import synthetic_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*length cap")

PAIRS = synthetic_pairs(100, seed=1)
SOURCES = ["The dog sees a cat.", "The dog < a cat.", "A {dog} in Łod."]
learned = functools.cache(lambda kind: learn(kind, [text for pair in PAIRS for text in pair], 120))


def translator_of(kind, piece=None):
    tokenizer = learned(kind)
    pieces = tokenizer.pieces(range(tokenizer.vocab_size))
    return biased(tokenizer, pieces.index(piece) if piece else tokenizer.eos_id, size=600)


@pytest.fixture
def folder(tmp_path):
    tokenizer = learned("unigram")
    size = tokenizer.vocab_size
    model, variables = random_model(src_vocab_size=size, tgt_vocab_size=size, num_decoder_layers=1, max_len=100)
    variables["params"]["output"]["bias"][tokenizer.pieces(range(size)).index("<mask>")] = 30
    tj.save(tmp_path / "model", model, variables, tokenizer, tj.DecodingOptions(beam_size=1, max_length=2))
    return tmp_path / "model"


def test_each_command_names_the_line_and_the_characters(folder, tmp_path, command):
    source, target = write_pairs(tmp_path / "a", [*zip(SOURCES, ["Niño.", "Der </s>.", "Der Hund."], strict=True)])
    lost = "warning: lines 2, 3: the tokenizer cannot spell '<', '{', '}', 'Ł' in the source"
    assert lost in command("translate", folder, "-i", source).ok().err
    assert lost in command("evaluate", folder, "--source", source, "--reference", target).ok().err
    said = command("score", folder, "--source", source, "--target", target).ok().err
    assert lost in said and "'ñ' in the target" in said and "line 2: '</s>' in the target is read as a control" in said
    for flags in ([], ["--target", "Der Hund."]):
        said = command("attention", folder, SOURCES[1], "-o", tmp_path / "a.html", *flags).ok().err
        assert said.count("cannot spell '<' in the source") == 1


def test_an_end_token_in_a_source_is_named_and_a_mask_is_kept_on_request(folder, command):
    text = b"The <mask> sees.\nThe <s>dog</s> sees.\n"
    result = command("translate", folder, "--keep-special-tokens", stdin=text).ok()
    assert result.out == "<mask><mask>\n" * 2 and "line 2: '<s>', '</s>' in the source is read as a" in result.err
    assert "spell" not in result.err and command("translate", folder, stdin=text).ok().out == "\n\n"


@pytest.mark.parametrize("kind", WITH_UNKNOWNS)
def test_a_prefix_or_a_needed_term_that_cannot_be_spelt_is_refused(kind):
    translator = translator_of(kind)
    with pytest.raises(tj.InputError, match=r"line 8: the tokenizer cannot spell 'Ł' in the prefix"):
        translator.translate(SOURCES[:1] * 2, prefixes=["Der", "Der Ł"], first_line=7)
    with (
        pytest.warns(UserWarning, match="cannot spell 'Ł' in the glossary"),
        pytest.raises(tj.InputError, match=r"line 2 needs the glossary's term 'Ł', but .* cannot spell 'Ł'"),
    ):
        translator.translate(["A man.", "A dog."], glossary={"dog": "Ł"}, beam_size=2)


def test_a_control_token_in_a_prefix_is_refused_and_a_folded_prefix_is_named():
    translator = translator_of("unigram")
    with pytest.raises(tj.InputError, match="reads '</s>' as a control token in the prefix"):
        translator.translate(SOURCES[:1], prefixes=["Der </s>"])
    with pytest.warns(UserWarning, match="line 1: .* 'Der…' as 'Der...'"):
        assert translator.translate(SOURCES[:1], prefixes=["Der…"]) == ["Der..."]


@pytest.mark.parametrize("kind", ["unigram", "marian"])
def test_an_unknown_token_in_an_output_is_named_or_shown(kind):
    translator = translator_of(kind, "<unk>")
    with pytest.warns(UserWarning, match="line 1: the output lacks characters"):
        assert translator.translate(SOURCES[:1], max_length=1) == [""]
    assert translator.translate(SOURCES[:1], max_length=1, keep_special_tokens=True) == ["<unk>"]


def test_generate_checks_prompts_and_keeps_special_tokens():
    model, variables, tokenizer = language_model(learned("unigram"), num_decoder_layers=1)
    variables["params"]["output"]["bias"][tokenizer.pieces(range(9)).index("<mask>")] = 60
    generate = functools.partial(tj.generate, model, variables, tokenizer, max_length=1, beam_size=1)
    with pytest.warns(UserWarning, match="line 2: the tokenizer cannot spell '<' in the prompt"):
        assert generate(SOURCES[:2]) == ["", ""]
    assert generate(SOURCES[:1] * 2, keep_special_tokens=True) == ["<mask>"] * 2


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
