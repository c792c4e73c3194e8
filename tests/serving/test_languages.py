"""Which model a request reaches, and which language a text is taken for."""

import types

import pytest

import transformer_jax as tj
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.serving.protocol import TranslateRequest
from transformer_jax.serving.router import Router, ServedModel, check_labels

ENGLISH, GERMAN = "The dog sees a cat.", "Die Kinder spielen heute draußen im Garten."
FRENCH = "Les enfants jouent dans le jardin aujourd'hui."


def model(name, labels=(None, None), steps=("split_sentences",), prefixed=(), **languages):
    """One that answers with its name and the language codes that it was given."""

    def n_best(texts, _, source_lang=None, target_lang=None, **__):
        return [[types.SimpleNamespace(text=f"{name} {source_lang} {target_lang}")] for _ in texts]

    tokenizer = types.SimpleNamespace(languages=Languages(**languages), prefixed_directions=prefixed)
    parts = {"tokenizer": tokenizer, "text_steps": steps, "options": tj.DecodingOptions(), "n_best": n_best}
    return ServedModel(name, types.SimpleNamespace(**parts), labels=labels)


def answers(router, q, target=None, source="auto"):
    results, _ = router.translate(TranslateRequest(q=q, source=source, target=target), None)
    return [texts[0] for texts in results]


def test_a_language_that_is_not_served_is_refused(serve):
    client = serve()
    for text, source, target in [
        (ENGLISH, "en", "es"),
        (ENGLISH, "auto", "es"),
        (FRENCH, "fr", "de"),
        (FRENCH, "auto", "de"),
        ("Hund", "auto", "en"),
        (GERMAN, "de", "en"),
        (FRENCH, "fr", "fr"),
    ]:
        answer = client.post("/translate", json={"q": text, "source": source, "target": target})
        assert answer.status_code == 400 and "it has en to de" in answer.json()["error"], (source, target)


def test_each_text_is_detected_and_one_in_the_target_language_is_unchanged(serve, translator):
    client = serve()
    answer = client.post("/translate", json={"q": [GERMAN, ENGLISH], "source": "auto", "target": "de"}).json()
    assert answer["translatedText"] == [GERMAN, *translator.translate([ENGLISH])]
    assert [entry["language"] for entry in answer["detectedLanguage"]] == ["de", "en"]
    detected = client.post("/detect", data={"q": GERMAN}).json()
    assert detected == answer["detectedLanguage"][:1] and 50 < detected[0]["confidence"] <= 100
    assert client.post("/translate", data={"q": GERMAN, "target": "de"}).json()["detectedLanguage"] == detected[0]
    assert client.post("/translate", data={"q": "Tag", "source": "de", "target": "de"}).json() == {
        "translatedText": "Tag"
    }
    assert client.post("/detect", data={"q": FRENCH}).json()[0]["language"] == "fr"


def test_short_english_is_translated_whatever_it_looks_like():
    texts = ["Hello", "Die hard", "Kindergarten", "Gift", "Menu", "42", "", "👍", "Ms Müller lives in Düsseldorf."]
    texts += [
        '<a title="Die Kinder spielen heute draußen im Garten">Save</a>',
        "See https://example.org/die-kinder-spielen",
    ]
    one_way = Router([model("a", ("en", "de"))])
    both_ways = Router([model("a", ("en", "de")), model("b", ("de", "en")), model("c", ("fr", "de"))])
    for router in (one_way, both_ways):
        assert [answers(router, text, "de") for text in texts] == [["a None None"]] * len(texts)
    assert answers(both_ways, [FRENCH, "Menu"], "de") == ["c None None"] * 2
    assert answers(both_ways, [FRENCH, ENGLISH, GERMAN], "de") == ["c None None", "a None None", GERMAN]


def test_a_source_language_that_the_detector_lacks_is_not_refused_as_another():
    assert answers(Router([model("a", ("mi", "en"))]), "Kei te takaro nga tamariki i te mara.", "en") == ["a None None"]


def test_each_direction_finds_its_model_by_any_of_its_codes():
    codes = ("eng_Latn", "zho_Hans", "zho_Hant", "nob_Latn")
    router = Router(
        [
            model("t5", prefixed=(("en", "fr"),)),
            model("many", source_tag="first", sources=codes, targets=codes),
            model("some", sources=("en", "de"), targets=("pt_BR", "de"), directions=(("en", "pt_BR"), ("en", "de"))),
        ]
    )
    for q, source, target, expected in [
        (ENGLISH, "auto", "fr", "t5 en fr"),
        (ENGLISH, "en-GB", "zh", "many eng_Latn zho_Hans"),
        (ENGLISH, "en", "zt", "many eng_Latn zho_Hant"),
        (ENGLISH, "en", "pb", "some en pt_BR"),
        ("孩子们今天在花园里玩。", "auto", "zt", "many zho_Hans zho_Hant"),
        ("孩子們今天在花園裡玩。", "auto", "zh", "many zho_Hant zho_Hans"),
        ("孩子们今天在花园里玩。", "auto", "zh", "孩子们今天在花园里玩。"),
        ("Barna leker ute i hagen, og de vil ikke gå inn.", "auto", "en", "many nob_Latn eng_Latn"),
    ]:
        assert answers(router, q, target, source) == [expected]
    assert {entry.code: entry.targets for entry in router.languages}["en"] == [
        "de",
        "fr",
        "nb",
        "pt-BR",
        "zh-Hans",
        "zh-Hant",
    ]
    traditional = Router([model("a", ("en", "zt"))])
    assert traditional.directions == [("en", "zh-Hant")] and answers(traditional, ENGLISH, "zh-TW") == ["a None None"]
    for served, source, target in [(router, "de", "pb"), (router, "en", "pt-PT"), (traditional, "en", "zh")]:
        with pytest.raises(tj.InputError, match="is not supported"):
            answers(served, ENGLISH, target, source)


def test_a_whole_text_model_needs_no_languages_but_never_passes_for_a_translator():
    router = Router([model("summarizer", steps=())])
    for target, source in [(None, "auto"), ("en", "auto"), ("en", "en")]:
        assert answers(router, ENGLISH, target, source) == ["summarizer None None"]
    for source in ("en", "auto"):
        with pytest.raises(tj.InputError, match="leave target out"):
            answers(router, "The children are playing outside in the garden with their friends.", "de", source)
    assert answers(Router([model("corrector", ("en", "en"))]), ENGLISH, "en") == ["corrector None None"]


def test_models_and_flags_that_could_get_no_request_are_refused():
    german = model("german", sources=("en",), targets=("de",))
    for models, words in [
        ([german, model("second", ("en", "de"))], "second would get no request"),
        ([german, model("summarizer", steps=())], "summarizer stores no languages"),
        ([model("marian", targets=("de", "nl"))], "give --source-lang$"),
    ]:
        with pytest.raises(tj.InputError, match=words):
            Router(models)
    check_labels([german], "en", "de")
    with pytest.raises(tj.InputError, match="drop --target-lang"):
        check_labels([german], "en", "fr")
