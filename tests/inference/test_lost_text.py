"""What users of the bare model are told when a pretrained tokenizer does not pass their text on."""

import functools

import pytest

import transformer_jax as tj
from tests.commands import write_pairs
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
    assert lost in command("translate", folder, "--raw", "-i", source).ok().err
    assert lost in command("evaluate", folder, "--source", source, "--reference", target).ok().err
    said = command("score", folder, "--source", source, "--target", target).ok().err
    assert lost in said and "'ñ' in the target" in said and "line 2: '</s>' in the target is read as a control" in said
    for flags in ([], ["--target", "Der Hund."]):
        said = command("attention", folder, SOURCES[1], "-o", tmp_path / "a.html", *flags).ok().err
        assert said.count("cannot spell '<' in the source") == 1


def test_an_end_token_in_a_source_is_named_and_a_mask_is_kept_on_request(folder, command):
    text = b"The <mask> sees.\nThe <s>dog</s> sees.\n"
    result = command("translate", folder, "--raw", "--keep-special-tokens", stdin=text).ok()
    assert result.out == "<mask><mask>\n" * 2 and "line 2: '<s>', '</s>' in the source is read as a" in result.err
    assert "spell" not in result.err and command("translate", folder, "--raw", stdin=text).ok().out == "\n\n"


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
        assert translator.translate(SOURCES[:1], max_length=1, raw=True) == [""]
    assert translator.translate(SOURCES[:1], max_length=1, keep_special_tokens=True) == ["<unk>"]


def test_generate_checks_prompts_and_keeps_special_tokens():
    model, variables, tokenizer = language_model(learned("unigram"), num_decoder_layers=1)
    variables["params"]["output"]["bias"][tokenizer.pieces(range(9)).index("<mask>")] = 60
    generate = functools.partial(tj.generate, model, variables, tokenizer, max_length=1, beam_size=1)
    with pytest.raises(tj.InputError, match="line 2: the tokenizer cannot spell '<'"):
        generate(SOURCES[:2])
    assert generate(SOURCES[:1] * 2, keep_special_tokens=True) == ["<mask>"] * 2
