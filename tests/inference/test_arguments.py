"""Arrays and columns as arguments, missing values among texts, and options that have no effect."""

import warnings

import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_equal
from tests.inference.test_generation import language_model
from transformer_jax.cli import lines as cli_lines
from transformer_jax.decoding.options import chosen_options

SOURCES, TARGETS = ["The dog sees a cat.", "A man has heard the goat."], ["Der Hund sieht", "Ein Mann"]


@pytest.fixture(scope="module")
def calls(translator, tokenizer):
    """Each takes two texts. Its key ends in the parameter's name."""
    parts = language_model(tokenizer, num_decoder_layers=1)
    return {
        "translate sentences": lambda texts: translator.translate(texts, batch_size=7),
        "translate prefixes": lambda texts: translator.translate(SOURCES, prefixes=texts, batch_size=7),
        "score sources": lambda texts: translator.score(texts, TARGETS),
        "score targets": lambda texts: translator.score(SOURCES, texts),
        "generate prompts": lambda texts: tj.generate(*parts, texts, max_length=2, beam_size=1),
        "encode_all texts": tokenizer.encode_all,
        "train sentences": lambda texts: tj.Tokenizer.train(texts, 300).fingerprint,
        "make_batches sources": lambda texts: next(tj.make_batches(texts, TARGETS, tokenizer)).src.tolist(),
        "make_batches targets": lambda texts: next(tj.make_batches(None, texts, tokenizer)).tgt.tolist(),
    }


def test_arrays_work_and_what_is_no_text_is_refused_with_its_index(calls):
    for name, call in calls.items():
        assert call(np.array(TARGETS)) == call(np.array(TARGETS, object)) == call(iter(TARGETS)) == call(TARGETS), name
        for bad in (None, float("nan"), b"dog", "gr\udcfcn"):
            for index, texts in enumerate(([bad, "A dog."], ["A dog.", bad])):
                with pytest.raises(tj.InputError, match=rf"{name.split()[1]}\[{index}\] is "):
                    call(texts)
        for bad in (3, "one string", np.array([TARGETS, TARGETS])):
            with pytest.raises(tj.InputError):
                call(bad)


@pytest.mark.parity
def test_pandas_columns_work_whatever_their_index(calls, translator, tokenizer):
    import pandas as pd

    for name, call in calls.items():
        assert call(pd.Series(TARGETS, [1, 0])) == call(pd.Series(TARGETS, ["a", "a"])) == call(TARGETS), name
        for dtype in (None, object, "string"):
            with pytest.raises(tj.InputError, match=r"\.iloc\[1\] \(label 40\) is .*not text"):
                call(pd.Series(["A dog.", None], [7, 40], dtype))
        with pytest.raises(tj.InputError, match="one of its columns"):
            call(pd.DataFrame({"en": SOURCES, "de": TARGETS}))
    expected = translator.translate(SOURCES, glossary={"dog": "Köter"})
    for glossary in (pd.Series({"dog": "Köter"}), pd.DataFrame({"en": ["dog"], "de": ["Köter"]}, [5])):
        assert translator.translate(SOURCES, glossary=glossary) == expected
    with pytest.raises(tj.InputError, match=r"entry 1 \('cat'\) is nan"):
        translator.translate(SOURCES, glossary=pd.Series({"dog": "Köter", "cat": None}))
    assert tokenizer.decode(pd.Series(tokenizer.encode("A dog."))[::-1][::-1]) == "A dog."


def test_numpy_numbers_work_and_an_array_for_one_value_is_refused(translator, tokenizer):
    numbers = {"beam_size": 4, "batch_size": 7, "first_line": 1, "max_length": 40, "length_penalty": 0.5, "n_best": 1}
    as_numpy = {name: np.array([value], np.float32 if value == 0.5 else int)[0] for name, value in numbers.items()}
    assert translator.search(SOURCES, **as_numpy) == translator.search(SOURCES, **numbers)
    for name in (*numbers, "keep_special_tokens", "exact_stopping", "glossary"):
        with pytest.raises(tj.InputError, match=name):
            translator.search(SOURCES, **{name: np.array([1, 2])})
    numbers = {"batch_tokens": 64, "max_length": 30, "seed": 1, "start_id": 2, "start_step": 1}
    as_numpy = {name: np.int32(value) for name, value in numbers.items()}
    assert_trees_equal(
        *(next(tj.make_batches(SOURCES, TARGETS, tokenizer, **options)) for options in (numbers, as_numpy))
    )
    for name in numbers:
        with pytest.raises(tj.InputError, match=name):
            tj.make_batches(SOURCES, TARGETS, tokenizer, **{name: np.array([1, 2])})
    for ids in ([5, float("nan")], [5, 6.5], np.ones((2, 2), int)):
        with pytest.raises(tj.InputError, match=r"ids\[[01]\] must be a whole number"):
            tokenizer.decode(ids)


def test_make_batches_counts_the_pairs_that_it_drops(tokenizer):
    with pytest.warns(UserWarning, match="kept 1 pairs; dropped 2 with an empty side and 1 of more than 9 tokens"):
        tj.make_batches(["A dog.", "", "A cat.", "dog " * 9], ["Hund", "Hund", " ", "Hund"], tokenizer, max_length=9)


def test_a_bad_byte_in_an_argument_is_refused_unless_it_names_a_file(trained_run, tmp_path, command):
    bad = b"gr\xfcn".decode(errors="surrogateescape")
    picture = ("attention", trained_run, "-o", tmp_path / "a.html")
    command(*picture, bad).refused("the sentence", "UTF-8", "character 3")
    command(*picture, "A dog.", "--target", bad).refused("the target", "UTF-8")
    command("translate", trained_run, "--source-prefix", bad).refused("the source prefix", "UTF-8")
    (tmp_path / bad).write_text("A dog.\n")
    command("translate", trained_run, "-i", tmp_path / bad, "-o", tmp_path / f"{bad}.de").ok()
    assert (tmp_path / f"{bad}.de").read_text().strip()


@pytest.mark.parametrize(
    ("ignored", "others", "defaults"),
    [
        ({"seed": 5}, {}, {}),
        ({"length_penalty": 3.0}, {"beam_size": 1}, {}),
        ({"length_offset": 0.0}, {}, {"beam_size": 1}),
        ({"length_offset": 0.0}, {"length_penalty": 0}, {}),
        ({"length_penalty": 3.0}, {"top_k": 9, "temperature": 1.5}, {}),
        ({"temperature": 9.0}, {"top_k": 1}, {}),
        ({"beam_size": 2}, {"mbr": 4}, {}),
        ({"mbr": 1}, {}, {}),
        ({"max_source_tokens": 9999}, {}, {}),
        ({"keep_special_tokens": True}, {}, {}),
    ],
    ids=str,
)
def test_an_option_that_changes_nothing_is_named(trained_run, ignored, others, defaults):
    translator = tj.Translator(*tj.load(trained_run), tj.DecodingOptions(**defaults))
    with pytest.warns(UserWarning, match=f"{next(iter(ignored))} has no effect"):
        assert translator.translate([], **ignored, **others) == []
    with warnings.catch_warnings(action="error"):
        translator.translate([], **others)


@pytest.mark.parametrize(
    "given",
    [
        {"top_k": 5, "beam_size": 1, "seed": 1},
        {"top_k": 5, "n_best": 2, "length_penalty": 1.0},
        {"beam_size": 1, "exact_stopping": True, "length_penalty": 1.0},
        {"beam_size": 8, "mbr": 4, "length_offset": 1.0},
        {"beam_size": 1},
    ],
    ids=str,
)
def test_effective_and_stored_options_cause_no_warning(given):
    with warnings.catch_warnings(action="error"):
        chosen_options(tj.DecodingOptions(seed=3, length_penalty=2.0), given)


def test_a_beam_size_wins_over_a_models_default_sampling():
    options = chosen_options(tj.DecodingOptions(top_k=9, temperature=1.5, beam_size=1), {"beam_size": 4})
    assert (options.samples, options.width) == (False, 4)


def test_generate_follows_a_stored_max_length(tokenizer, tmp_path):
    parts = language_model(tokenizer, num_decoder_layers=1)
    tj.save(tmp_path / "lm", *parts, tj.DecodingOptions(beam_size=1, max_length=2))
    assert tj.generate(*tj.load(tmp_path / "lm"), ["The"]) == tj.generate(*parts, ["The"], max_length=2, beam_size=1)


def test_generate_names_what_it_does_not_follow(tokenizer):
    parts = language_model(tokenizer, num_decoder_layers=1)
    for name in ("seed", "max_source_tokens"):
        with pytest.warns(UserWarning, match=name):
            tj.generate(*parts, [], **{name: 3})
    with pytest.raises(tj.InputError, match="repeat the prompt"):
        tj.generate(*parts, [], n_best=3)
    with pytest.warns(UserWarning, match="source prefix has no effect"):
        tj.generate(*parts[:2], tokenizer.with_source_prefix("The"), [])


def test_the_command_warns_once_however_many_chunks(trained_run, tmp_path, command, monkeypatch):
    monkeypatch.setattr(cli_lines, "_CHUNK_LINES", 1)
    (tmp_path / "starts").write_text("\nDer\n")
    flags = ("--seed", 1, "--prefixes", tmp_path / "starts")
    said = command("translate", trained_run, *flags, stdin=b"A dog.\n\n").ok().err
    assert said.count("seed has no effect") == 1 and "line 2: the prefix is not used" in said
