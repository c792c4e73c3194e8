"""Sentences, placeholders and checks, with mock models whose right answer is known, and then with a trained one."""

import collections
import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import transformer_jax as tj
from tests.inference.mock_models import MODELS, backwards, search, through
from tests.models import random_model
from tests.tokenizer_kinds import WITH_UNKNOWNS, learn
from transformer_jax.data.tokenizers.extension import with_tokens
from transformer_jax.inference.text.checks import lost_numbers, repetitions
from transformer_jax.inference.text.placeholders import PLACEHOLDER

pytestmark = pytest.mark.filterwarnings("ignore:.* translations (have|hit|lack|repeat)")

KEPT = [
    "{name}", "{0}", "{}", "{{user.name}}", "${HOME}", "{n:,.2f}", "%s", "%1$d", "%(path)s", "%.2f", "%@", "%1",
    "https://example.org/a_(b)?c=1&d={id}", "www.example.org", "ann.lee+x@mail.example.org", "192.168.0.1:80",
    "%02o", "%1$S", "%.*f", "%'d", "%APPDATA%", "{count, plural, one {# file} other {# files}}", "#roses", "@ann_lee",
    "<name>", "&copy;", "docs/guide.md", "/usr/local/bin", "C:\\Users\\ann", "--dry-run", "max_len", "$HOME",
    "example.com", "9f86d081884c7d659a2feaa0",
]  # fmt: skip
bracketed = "[{}]".format


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Dr. Lee came.  Did he? Yes! ", "  [Dr. Lee came.]  [Did he?] [Yes!] "),
        ("Yes!\n\n\tNew one\r\nLast", "[Yes!]\n\n\t[New one]\r\n[Last]"),
        ("मैं ठीक हूँ। आप कैसे हैं?  ठीक।", "[मैं ठीक हूँ।] [आप कैसे हैं?]  [ठीक।]"),
        ("我很好。你呢？\n好！", "[我很好。] [你呢？]\n[好！]"),
        ('"We won. It was hard," he said. "Go!" she cried.', '["We won.] [It was hard," he said.] ["Go!" she cried.]'),
        ("(He left. She stayed.) Fine.", "[(He left.] [She stayed.)] [Fine.]"),
        ("Thanks 👍 See you", "[Thanks] 👍 [See you]"),
        ("One.\n---\n42\n...\n🎉", "[One.]\n---\n42\n...\n🎉"),
        ("Plums\nfigs\nrice", "[Plums]\n[figs]\n[rice]"),
        ("- one red fig\n- two ripe plums\nand more", "- [one red fig]\n- [two ripe plums]\n[and more]"),
        ("## Title\n1. Mix it\n  * [x] Done\n> > Hello", "## [Title]\n1. [Mix it]\n  * [x] [Done]\n> > [Hello]"),
        ("Name\tAge in years\n| a dog | `a|b` |", "[Name]\t[Age in years]\n| [a dog] | `a|b` |"),
        ("Run:\n```sh\nmake the dog\n```\nDone", "[Run:]\n```sh\nmake the dog\n```\n[Done]"),
        ("two cups of milk\npinch of salt\nbutter", "[two cups of milk]\n[pinch of salt]\n[butter]"),
        ("Ann: see you there\ntom: me too.", "[Ann: see you there]\n[tom: me too.]"),
        ("1、我很好。\n（2）你好\n三、猫\n@小红 你好", "1、[我很好。]\n（2）[你好]\n三、[猫]\n[@小红 你好]"),
        (" \n", " \n"),
    ],
)
def test_each_sentence_is_translated_and_all_around_it_stays(text, expected):
    assert through(bracketed, text) == expected


def test_no_sentence_of_a_very_long_line_is_left_out():
    sentences = [f"The dog sees cat number {chr(97 + n % 26) * 2}." for n in range(400)]
    assert through(bracketed, " ".join(sentences)) == " ".join(map(bracketed, sentences))
    assert through(bracketed, "我很好。" * 3000) == " ".join(["[我很好。]"] * 3000)


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\n> "])
def test_a_sentence_that_runs_over_lines_is_read_whole_and_wrapped_again(line_break):
    read, start = [], line_break.lstrip()
    text = f"{start}Would you close the{line_break}door when you leave?"
    assert through(str.upper, text, read=read) == text.upper() and read == ["Would you close the door when you leave?"]


@settings(max_examples=300)
@given(st.text() | st.text("aB .?!\"'(\n\x1c\xa0\u0301\u200b😀{}%s*_`<>[]#-|\t1"), st.booleans())
def test_a_model_that_copies_gives_any_text_back_but_for_spaces(text, protect):
    text = text.translate(dict.fromkeys(map(ord, "‘’‚“”„«»‐‑–—")))  # The tokenizer knows only their plain forms.
    result = through(str, text, stored={"text_steps": ["split_sentences"]}, protect=protect)
    assert sorted("".join(result.split())) == sorted("".join(text.split()))


def test_thousands_of_placeholders_come_through():
    assert through(str, "a" + "{}" * 5000).count("{}") == 5000


def test_the_space_between_sentences_follows_the_script():
    assert through(lambda _: "好。", "Good. Fine.\nYes.") == "好。好。\n好。"
    assert through(str, "我很好。 你呢？好。") == "我很好。 你呢？好。"
    assert through(lambda _: "สวัสดี", "Hello. World.") == "สวัสดี สวัสดี"


@pytest.mark.parametrize("limit", [40, 1000])
def test_a_sentence_that_is_too_long_is_split_after_a_clause_and_loses_nothing(limit):
    text, read = ", ".join(["the small dog sees the big cat"] * 20) + ".", []
    assert through(str, text, read=read, max_source_tokens=limit) == text
    assert all(len(part.split()) <= min(limit, 100) and part[-1] in ",." for part in read)


def test_a_word_that_the_model_cannot_take_is_copied_and_flagged():
    with pytest.warns(UserWarning, match=r"could not translate.*\(line 1\)"):
        result = search(str.upper, f"a {'xz' * 200} b", max_source_tokens=40)
    assert (result.text, result.flags) == (f"A {'xz' * 200} B", ("untranslated",))
    assert through(lambda _: "", "A dog.") == "A dog."


@pytest.mark.parametrize("kept", KEPT)
def test_each_kind_is_found_whole_and_without_the_sentences_punctuation(kept):
    for frame in ("See {}.", "({}), then", "请看{}。好", '"{}"'):
        assert [match[0] for match in PLACEHOLDER.finditer(frame.format(kept))] == [kept]
    if "plural" not in kept:
        assert through(str.upper, f"see {kept} now") == f"SEE {kept} NOW"


def test_running_text_is_not_taken_for_a_placeholder():
    text = "50% of 100%ig, 20%off, 20%-off at 3.5 a.m. @ home, and/or { alone, he/she/it, #1, R&D -- the end.then"
    assert not PLACEHOLDER.search(text)


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(*map(st.sampled_from, ([*KEPT[:8], "dog", "Cat", "12", "X13", "猫", ","], [" ", ". ", "\n", ""])))
    ),
    st.sampled_from(sorted(MODELS)),
    st.booleans(),
)
def test_whatever_the_model_does_each_placeholder_comes_through_once_and_positional_ones_in_order(words, model, split):
    text, pattern = "".join(word + gap for word, gap in words), "|".join(map(re.escape, KEPT[:8]))
    result = search(MODELS[model], text, split_sentences=split, alignments=True)
    assert sorted(re.findall(pattern, result.text)) == sorted(re.findall(pattern, text))
    assert re.findall(r"%s|\{\}", result.text) == re.findall(r"%s|\{\}", text)
    copied = "".join(result.text[slice(*b)] for a, b in result.alignment if text[slice(*a)] == result.text[slice(*b)])
    assert all(placeholder in copied for placeholder in re.findall(pattern, text))


def test_a_placeholder_takes_its_stand_ins_place_or_that_of_its_neighbours():
    text = "one {a} two %d three"
    assert through(backwards, text) == "THREE %d TWO {a} ONE"
    assert through(lambda sentence: re.sub(r"X?\d+ ", "", sentence.upper()), text) == "ONE {a} TWO %d THREE"
    assert through(str.upper, "the dog 🐶 runs 🏃!") == "THE DOG 🐶 RUNS 🏃!"


def test_what_is_put_back_into_a_translation_from_chinese_gets_spaces():
    assert through(lambda _: "Please don't", "请访问www.example.org了解").split().count("www.example.org") == 1
    assert "+86 138-1234" in through(lambda _: "Call 5.", "请问+86 138-1234。")
    assert through(lambda _: "Good.", "“我很好。”你好。") == "Good. Good."


def test_a_copy_is_searched_with_other_stand_ins_and_then_flagged():
    stored = {"text_steps": ["protect", "check_language"]}
    assert through(lambda sentence: sentence.replace("of X", "von X"), "%1$d of %2$d", stored=stored) == "%1$d von %2$d"
    assert search(str, "Bake it well", stored=stored).flags == ("untranslated",)
    assert search(str, "Ann Mary Lee", stored=stored).flags == ()


def test_positional_arguments_keep_their_meaning():
    assert through(backwards, "copy %s, to %d") == "%s, COPY %d TO"
    assert through(lambda sentence: [backwards(sentence), sentence.upper()], "copy {} to {}") == "COPY {} TO {}"
    assert through(backwards, "copy %1$s to %2$s") == "%2$s TO %1$s COPY"


def test_the_branches_of_a_plural_are_translated():
    read = []
    text = "you have {n, plural, =0 {no mail} one {# mail} other {{who, select, a {# mails. see {x}} other {#}}}} now"
    expected = (
        "YOU HAVE {n, plural, =0 {NO MAIL} one {# MAIL} other {{who, select, a {# MAILS. SEE {x}} other {#}}}} NOW"
    )
    assert through(str.upper, text, read=read) == expected
    assert through(str.upper, "{n, plural,\n\tone {a dog}\n}") == "{n, plural,\n\tone {A DOG}\n}"
    assert {"1 mail", "12 mails.", "you have 12 now"} <= set(read)


@pytest.mark.parametrize(
    "output",
    [
        "Es kostet 1.250.000.000 Euro.",
        "%50 indirim alın.",
        "Die 5 %-Grenze, ein 5%-Anteil",
        "3%p 상승",
        "Siehe www.a.org",
    ],
)
def test_output_that_only_looks_like_a_placeholder_stays(output):
    assert through(lambda _: output, "It costs a lot.") == output


def test_an_argument_that_the_model_makes_up_is_left_out():
    assert through("{} %s".format, "one") == "one"
    assert through(lambda _: "%s", "<b>Hello</b> there. Good day.") == "<b>Hello</b> there. Good day."
    assert through(lambda _: "100 %ige Ruhe", "Total calm") == "100 %ige Ruhe"


def test_a_word_that_ends_as_a_stand_in_starts_is_not_taken_for_it():
    assert through(lambda _: "Parlez aux 12", "Talk to {users}") == "Parlez aux {users}"


@pytest.mark.parametrize("text", ["Wait %dms for v%s.", "The {n}th of {name}s dogs", "Version %d.%d is out."])
def test_a_placeholder_stays_attached_to_its_neighbour(text):
    assert through(str, text) == text
    assert through(lambda sentence: sentence.replace(".", " ."), "Ask {name}.") == "Ask {name}."


@pytest.mark.parametrize("kind", ["ours", *WITH_UNKNOWNS])
def test_what_the_tokenizer_cannot_spell_comes_through(kind):
    tokenizer = learn(kind, ["It is Mr X in the town, 0 1 2 3 4 5 6 7 8 9 or C cups . 's 20 12 X12 X13"] * 5, 70)

    def model(text):
        return tokenizer.decode(tokenizer.encode(text))

    for text in [
        "It is −7 °C",
        "It is 2¾ cups",
        "Mr Peña is in Kraków",
        "It is <s>20</s>",
        "the </s> town",
        "the town™",
        "It is 红楼（２）梦",
    ]:
        assert through(model, text, tokenizer=tokenizer) == text
    assert through(model, "It’s 3", tokenizer=tokenizer).replace(" ", "") == "It's3"
    assert search(model, "Привет, как твои дела?", tokenizer=tokenizer).flags == ("untranslated",)


@pytest.mark.parametrize(("kind", "token"), [("ours", "<formal>"), ("unigram", "<mask>")])
def test_a_reserved_token_reaches_the_model(kind, token):
    tokenizer, read = with_tokens(learn(kind, ["the dog sees X 12"] * 5, 40), [token]), []
    through(str, f"{token} the dog sees <name>", tokenizer=tokenizer, read=read)
    assert read == [f"{token} the dog sees X12"]


def test_a_glossarys_term_is_not_hidden_from_the_model():
    read = []
    through(str, "Use Node.js with app.js", read=read, glossary={"node.js": "Node"})
    assert read == ["Use Node.js with X12"]


def test_a_sentence_in_capitals_is_read_in_sentence_case():
    read = []
    assert (
        through("{} ja".format, "THE DOG SEES {name}. NASA JPL.", read=read) == "THE DOG SEES {name}. JA NASA JPL. ja"
    )
    assert read == ["The dog sees X12.", "NASA JPL."]


@pytest.mark.parametrize(
    ("source", "output", "is_kept"),
    [
        ("It is 2,471,903.25 euros", "2 471 903,25", True), ("It is 2,471,903.25", "2 471 933,25", False),
        ("Number 5582", "582", False), ("Number 582", "5582", False), ("In 1984", "१९८४ में", True),
        ("At 5:30 or 6.45 pm", "17.30 oder 18.45", True), ("120,000 people", "12万人", True),
        ("120,000 people", "13万人", False), ("1200万人", "12,000,000", True), ("25 dogs", "viele", True),
        ("100 dogs", "100,000", False), ("250", "1,250", False), ("250 or 250", "250 oder 25", False),
        ("1 250 dogs on 1/5/2014", "1.250 am 1.5.2014", True),
    ],
)  # fmt: skip
def test_a_number_keeps_its_digits_in_any_form(source, output, is_kept):
    assert (not lost_numbers(source, output)) == is_kept


def test_a_changed_number_is_searched_again():
    read = []
    result = search(
        lambda sentence: sentence.replace("77", "7").replace("1,000", "1.000"), "Bus 3772 has 1,000 seats.", read=read
    )
    assert (result.text, result.flags, len(read)) == ("Bus 3772 has 1.000 seats.", (), 2)
    assert through(lambda sentence: re.sub(r"X?\d+ ", "", sentence), "Bus 3772 stops") == "Bus 3772 stops"


@given(st.lists(st.integers(0, 2), max_size=14))
def test_repetitions_are_those_of_an_exhaustive_search(ids):
    counts = [
        count
        for size in range(1, 5)
        for count in range(5 if size == 1 else 3, 15)
        for start in range(len(ids) - size * count + 1)
        if ids[start : start + size * count] == ids[start : start + size] * count
    ]
    assert repetitions(ids) == max(counts, default=0)


def test_a_loop_is_searched_again_and_flagged_if_it_stays():
    for loop in ("nie " * 30 + "…", "und so " * 5):
        result = search(lambda sentence, no_repeats, loop=loop: "nie nie" if no_repeats else loop, "never never")
        assert (result.text, result.flags) == ("nie nie", ())
    with pytest.warns(UserWarning, match=r"1 of 1 translations repeat a phrase \(line 1\)"):
        assert search(lambda sentence: "und so " * 5, "and so on").flags == ("repetition",)
    assert search(str, "ha ha ha ha ha ha ha").flags == ()


def test_a_sentence_that_hits_the_cap_is_translated_in_parts():
    def model(text):
        return text if len(text) < 30 else text[:30] + "…"

    text = "the small dog sees a cat, and the cat sees a bird"
    assert (search(model, text).text, search(model, text).flags) == (text, ())
    assert search(model, text, max_length=9).hit_cap and search(lambda _: "a…", text).flags == ("length_cap",)


def test_raw_hands_the_text_over_as_it_is():
    read, text = [], "- THE DOG RUNS. See %s\n42"
    assert through(lambda _: "%d", text, read=read, raw=True) == "%d" and read == [text]
    for arguments in ({"raw": True, "protect": True}, {"prefixes": ["a"], "format": "html"}):
        with pytest.raises(tj.InputError, match="cannot be combined"):
            through(str, text, **arguments)


def test_a_trained_model_translates_a_paragraph_as_its_sentences(translator, pairs):
    sentences = [source for source, _ in pairs[:7]]
    with warnings.catch_warnings(action="error"):
        [result] = translator.n_best(["  ".join(sentences)], 2)
    singly = translator.n_best(sentences, 2, raw=True)
    for rank, output in enumerate(result):
        assert output.text == "  ".join(one[rank].text for one in singly)
        assert output.log_probability == pytest.approx(sum(one[rank].log_probability for one in singly), abs=1e-3)


@pytest.mark.parametrize("raw", [False, True])
def test_a_trained_models_attention_aligns_the_nouns(translator, pairs, raw):
    nouns = {"Hund": "dog", "Katze": "cat", "Frau": "woman", "Kind": "child", "Pferd": "horse", "Vogel": "bird"}
    sources, counts = [source for source, _ in pairs[:60]], collections.Counter()
    result = translator.search(sources, alignments=True, raw=raw)
    assert [output.text for output in result] == translator.translate(sources, raw=raw)
    for source, output in zip(sources, result, strict=True):
        for a, b in output.alignment:
            if (noun := nouns.get(output.text[slice(*b)])) and noun in source:
                counts[source[slice(*a)] == noun] += 1
    assert counts[True] > 4 * counts[False] + 10


def test_attention_that_shows_no_weights_aligns_by_order_and_says_so(tokenizer, monkeypatch):
    sizes = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), tokenizer.vocab_size)
    translator = tj.Translator(*random_model(**sizes, num_decoder_layers=1), tokenizer)
    monkeypatch.setattr(tj.MultiHeadAttention, "sow", lambda *_: None)
    with pytest.warns(UserWarning) as said:
        [result] = translator.search(["The dog sees a cat."], alignments=True, beam_size=1, min_length=6, max_length=6)
    assert any("by order" in str(warning.message) for warning in said) and result.alignment == sorted(result.alignment)
