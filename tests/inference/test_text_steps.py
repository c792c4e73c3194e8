"""Which steps a model gets, that models of other jobs are left alone, and which languages a model may be asked for."""

import dataclasses
import random

import pytest

import transformer_jax as tj
from tests.commands import write_pairs
from tests.inference.mock_models import search, through, usual_tokenizer
from tests.inference.test_translator import biased
from tests.tokenizer_kinds import learn
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.decoding.options import TEXT_STEPS
from transformer_jax.inference.text.step_choice import steps_for_pairs, steps_of
from transformer_jax.interop.tokenizer_files import with_task_prefixes
from transformer_jax.tasks.run_tokenizer import with_only_its_prefix

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TASKS = {
    "summarization": {"prefix": "summarize: "},
    "translation_en_to_de": {"prefix": "translate English to German: "},
    "translation_en_to_fr": {"prefix": "translate English to French: "},
}


@pytest.fixture(scope="module")
def t5():
    texts = ["The dog runs. A cat sleeps in X 0123456789 translate English to German French: summarize"] * 5
    return with_task_prefixes(learn("unigram", texts, 70), TASKS)


def in_words(number):
    return " ".join(NUMBERS[int(digit)] for digit in str(number))


def corpora(pairs):
    draw, english = random.Random(0), [source for source, _ in pairs]
    molecules = ["".join(draw.choices(["C", "Cl", "c1ccccc1", "[C@@H]", "(=O)", "%10", ".", "N"], k=9)) for _ in pairs]
    return {
        "grammar": [(source.lower().replace("sees", "see"), source) for source in english],
        "numbers": [(str(n * 37), in_words(n * 37)) for n in range(300)],
        "numbers in sentences": [
            (f"At {n} {sentence}", f"At {in_words(n)} {sentence}") for n, sentence in enumerate(english, 100)
        ],
        "chemistry": [(formula, formula[::-1]) for formula in molecules],
        "chemistry in tokens": [(" ".join(formula), " ".join(formula)) for formula in molecules],
        "summaries": [(" ".join(english[n : n + 9]), english[n]) for n in range(290)],
        "paragraphs": [tuple(map(" ".join, zip(*pairs[n : n + 1 + n % 5], strict=True))) for n in range(290)],
        "instructions": [(f"fix it: {source}", target) for source, target in pairs],
    }


def test_training_turns_on_the_steps_that_the_pairs_agree_with(pairs):
    result = {name: set(steps_for_pairs(corpus)) for name, corpus in corpora(pairs).items()}
    assert steps_for_pairs(pairs) == steps_for_pairs(pairs[:3]) == TEXT_STEPS
    assert steps_for_pairs([*pairs, ("The 200 dogs &amp; a cat run.", "Viele Hunde und eine Katze.")]) == TEXT_STEPS
    assert steps_for_pairs([(f"translate English to German: {a}", b) for a, b in pairs]) == TEXT_STEPS
    assert result["grammar"] == {*TEXT_STEPS} - {"recase", "check_language"}
    assert result["numbers in sentences"] == {"split_sentences"}
    assert result["paragraphs"] == result["instructions"] == {*TEXT_STEPS} - {"split_sentences"}
    assert not any(result[name] for name in ("numbers", "chemistry", "chemistry in tokens", "summaries"))


@pytest.mark.parametrize(
    ("job", "source", "output"),
    [
        ("grammar", "WHY ARE YOU SHOUT", "Why are you shouting?"),
        ("numbers", "4471", "four four seven one"),
        ("numbers in sentences", "4471", "four four seven one"),
        ("numbers in sentences", "At 10000 he runs.", "At one zero zero zero zero he runs."),
        ("chemistry", "C%10CC%10.N[C@@H](C)C#N", "CCCCCCCCCCCCCCCC"),
        ("summaries", "The 400 dogs ran.\n\nSee www.a.org. They won.", "Dogs won."),
    ],
)
def test_a_model_for_another_task_behaves_as_in_raw_decoding(pairs, job, source, output):
    read, stored = [], {"text_steps": steps_for_pairs(corpora(pairs)[job])}
    result = search(lambda _: output, source, stored=stored, read=read)
    assert (read, result.text, result.flags) == ([source], output, ())


@pytest.mark.slow
def test_a_run_stores_its_steps_and_a_config_may_name_them(translator, tiny_config, tmp_path, command):
    assert translator.options.text_steps == TEXT_STEPS
    write_pairs(tmp_path / "train", [(str(n * 37), in_words(n * 37)) for n in range(99)])
    assert "take each text whole" in command("train", tiny_config, "training.max_steps=1").ok().err
    assert tj.load(tmp_path / "run")[2].decoding.text_steps == ()
    command("train", tiny_config, "training.max_steps=2", "decoding.text_steps=[protect]").ok()
    assert tj.load(tmp_path / "run")[2].decoding.text_steps == ("protect",)
    command("train", tiny_config, "decoding.text_steps=[split]").refused("text_steps", "split_sentences")


def test_a_model_that_stores_no_steps_gets_them_from_its_prefix_and_languages(t5):
    ours, unset = usual_tokenizer(), tj.DecodingOptions()
    assert steps_of(unset, ours) == ("split_sentences", "protect")
    assert steps_of(unset, t5.with_source_prefix("translate English to German:")) == TEXT_STEPS
    for tokenizer in (t5, *map(t5.with_source_prefix, ("summarize:", "translate English to SQL:"))):
        assert steps_of(unset, tokenizer) == ()
    assert steps_of(unset, ours.replace(languages=Languages(sources=("en",), targets=("en",)))) == ()
    assert (
        steps_of(tj.DecodingOptions(summarizes=True), ours) == steps_of(tj.DecodingOptions(min_length=56), ours) == ()
    )


def test_a_whole_text_model_is_never_split_and_refuses_what_is_too_long(t5):
    read, text = [], "The dog runs. A cat sleeps in Łódź."
    assert through(lambda sentence: sentence[-7:], text, tokenizer=t5, stored={}, read=read) == "in Łódź."
    assert through(lambda sentence: "The dog.", text, tokenizer=t5, stored={}) == "The dog."
    assert read == ["The dog runs. A cat sleeps in X12."]
    assert through(lambda _: "12 dogs", "A ½ dog", tokenizer=t5, stored={}) == "12 dogs"
    assert through(lambda sentence: sentence.replace("A", "G"), "AA#AA", tokenizer=t5, stored={}) == "GG#GG"
    with pytest.raises(tj.InputError, match=r"line 1: .* limit is 8.*--truncate"):
        through(str, text, tokenizer=t5, stored={}, max_source_tokens=8)
    assert search(str, text, tokenizer=t5, stored={}, max_source_tokens=8, truncate=True).flags == ("truncated",)
    with pytest.raises(tj.InputError, match="whole text"):
        through(str, "<p>The dog<p>A cat", tokenizer=t5, stored={}, format="html")


def test_a_whole_text_model_refuses_a_file_in_paragraphs(trained_run, tmp_path, command):
    model, variables, tokenizer = tj.load(trained_run)
    tj.save(tmp_path / "m", model, variables, tokenizer, dataclasses.replace(tokenizer.decoding, text_steps=()))
    text = b"The dog\n\nThe dog sees a cat. A man calls the small bird.\n"
    command("translate", tmp_path / "m", stdin=text).refused("paragraphs", "--format document", "--format text")
    for format, lines in (("document", 1), ("text", 3)):
        assert command("translate", tmp_path / "m", "--format", format, stdin=text).ok().out.count("\n") == lines


def test_t5_gets_its_task_prefix_for_each_sentence(t5):
    for text, languages in (("", {"source_lang": "en", "target_lang": "fr"}), ("translate English to French: ", {})):
        read = []
        result = through(str, f"{text}The dog runs. A cat sleeps.", tokenizer=t5, stored={}, read=read, **languages)
        assert result == "The dog runs. A cat sleeps."
        assert read == ["translate English to French: The dog runs.", "translate English to French: A cat sleeps."]
    with pytest.raises(tj.InputError, match="does not translate into es, only en to de, en to fr"):
        through(str, "A cat", tokenizer=t5, stored={}, target_lang="es")
    with pytest.raises(tj.InputError, match="is not for translating into fr"):
        through(str, "A cat", tokenizer=t5.with_source_prefix("translate English to German:"), target_lang="fr")


def test_fine_tuning_keeps_only_the_direction_of_the_chosen_prefix(t5):
    assert with_only_its_prefix(t5, "translate English to French: ").prefixed_directions == (("en", "fr"),)
    assert with_only_its_prefix(t5, None).prefixed_directions == ()


def test_a_direction_that_was_never_learnt_is_refused_and_the_same_language_is_unchanged(t5):
    languages = Languages(sources=("en", "de"), targets=("de",), directions=(("en", "de"),))
    ours = usual_tokenizer().replace(languages=dataclasses.replace(languages, sources=("en", "de", "fr")))
    for tokenizer in (ours, t5):
        assert (
            through(str.upper, "Ein Hund", tokenizer=tokenizer, stored={}, source_lang="de", target_lang="de")
            == "Ein Hund"
        )
    with pytest.raises(tj.InputError, match="not trained on fr to de"):
        through(str, "Un chien", tokenizer=ours, source_lang="fr")
    with pytest.warns(UserWarning, match="not trained on fr to de"):
        assert through(str.upper, "Un chien", tokenizer=ours, source_lang="fr", raw=True) == "UN CHIEN"
    with pytest.raises(tj.InputError, match="no stored target language"):
        through(str, "A dog", target_lang="fr")
    rewriter = usual_tokenizer().replace(languages=Languages(sources=("en",), targets=("en",)))
    assert through(str.upper, "A dog", tokenizer=rewriter, source_lang="en", target_lang="en") == "A DOG"


@pytest.mark.filterwarnings("ignore:.*length cap")
def test_only_the_bare_model_writes_the_unknown_token(t5):
    translator = biased(t5, t5.unknown_id, size=600)
    assert t5.unknown_id not in translator.search(["A cat"], max_length=3)[0].ids
    with pytest.warns(UserWarning, match="line 1: the output lacks characters"):
        assert translator.search(["A cat"], max_length=3, raw=True)[0].ids == [t5.unknown_id] * 3
