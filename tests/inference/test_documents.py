"""Documents, with mock models whose right answer is known, and then with a trained one."""

import collections
import json
import re
import warnings
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import transformer_jax as tj
from tests.models import random_model
from transformer_jax.inference.text.html_tokens import html_documents
from transformer_jax.inference.text.pipeline import DocumentSearch
from transformer_jax.inference.text.placeholders import PLACEHOLDER
from transformer_jax.inference.text.segments import seems_to_drop_sentences

KEPT = [
    "{name}", "{0}", "{}", "{{user.name}}", "${HOME}", "{n:,.2f}", "%s", "%1$d", "%(path)s", "%.2f", "%@", "%1",
    "https://example.org/a_(b)?c=1&d={id}", "www.example.org", "ann.lee+x@mail.example.org", "192.168.0.1:80",
    "%02o", "%1$S", "%.*f", "%'d", "%APPDATA%",
    "{count, plural, one {# file} other {# files}}",
]  # fmt: skip


GAPS = st.sampled_from([" ", ". ", "\n", ""])


def backwards(text):
    return " ".join(text.upper().split()[::-1])


MODELS = {
    "copies": backwards,
    "drops": lambda text: re.sub(r"X?\d+", "", backwards(text)),
    "repeats": lambda text: f"{text} {text}",
    "is silent": lambda text: "",
    "makes up": lambda text: "<script> & %s {name} </b> " + backwards(text),
}


class SameLetters:
    max_source_tokens = 40

    def __call__(self, pairs):
        for pair in pairs:
            source = [pair.source[start:end].upper() for start, end in pair.source_words]
            same = [[pair.target[start:end].upper() == word for word in source] for start, end in pair.target_words]
            links = np.reshape(same, (-1, len(source))) + 1e-6
            yield links / links.sum(axis=1, keepdims=True)


@pytest.fixture(scope="module")
def through(tokenizer):
    def translate(model, text, split_sentences=False, protect=False, format="text", alignments=False):
        def search(sentences, *_):
            return [[tj.Translation(model(sentence), [], 0.0, [])] for sentence in sentences]

        search.tokenizer = tokenizer
        documents = DocumentSearch(search, SameLetters(), split_sentences, protect, format, alignments)
        found = documents([text], [tokenizer], [1], None)[0][0][0]
        return found if alignments else found.text

    return translate


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Dr. Lee came.  Did he? Yes! ", "  [Dr. Lee came.]  [Did he?] [Yes!] "),
        ("Yes!\n\n\tNew one\r\nlast", "[Yes!]\n\n\t[New one]\r\n[last]"),
        ("मैं ठीक हूँ। आप कैसे हैं?  ठीक।", "[मैं ठीक हूँ।] [आप कैसे हैं?]  [ठीक।]"),
        ("我很好。你呢？\n好！", "[我很好。] [你呢？]\n[好！]"),
        ("One.\n---\n42", "[One.]\n---\n42"),
        (" \n", " \n"),
    ],
)  # fmt: skip
def test_sentences_are_translated_singly_and_the_spacing_stays(through, text, expected):
    assert through("[{}]".format, text, split_sentences=True) == expected


@settings(max_examples=200)
@given(st.text() | st.text("aB .?!\"'(\n\x1c\xa0\u0301\u200b😀{}%s"), st.booleans())
def test_a_model_that_copies_gives_any_text_back_but_for_spaces(through, text, protect):
    assert "".join(through(str, text, True, protect).split()) == "".join(text.split())


def test_thousands_of_placeholders_come_through(through):
    text = "a" + "{}" * 5000
    assert through(str, text, protect=True).count("{}") == 5000


def test_chinese_sentences_get_no_space_between_them(through):
    assert through(lambda _: "好。", "Good. Fine.\nYes.", split_sentences=True) == "好。好。\n好。"
    assert through(str, "我很好。 你呢？好。", split_sentences=True) == "我很好。 你呢？好。"


def test_thai_sentences_keep_the_space_between_them(through):
    assert through(lambda _: "สวัสดี", "Hello. World.", split_sentences=True) == "สวัสดี สวัสดี"


def test_a_sentence_that_is_too_long_is_split_and_loses_nothing(through, tokenizer):
    text, read = ", ".join(["the small dog sees the big cat"] * 20) + ".", []
    assert through(lambda own: read.append(own) or own, text, split_sentences=True) == text
    assert all(len(tokenizer.encode(own)) <= 40 and own[-1] in ",." for own in read)


@pytest.mark.parametrize("kept", KEPT)
def test_each_kind_is_found_whole_and_without_the_sentences_punctuation(kept):
    for frame in ("See {}.", "({}), then", "请看{}。好", '"{}"'):
        assert PLACEHOLDER.findall(frame.format(kept)) == [kept]


def test_running_text_is_not_taken_for_a_placeholder():
    assert not PLACEHOLDER.findall("50% of 100%ig, 20%off, 20%-off at 3.5 a.m. @home, and/or { alone")


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from([*KEPT[:8], "dog", "Cat", "12", "X13", "猫", ","]), GAPS)),
    st.sampled_from(sorted(MODELS)),
    st.booleans(),
)  # fmt: skip
def test_whatever_the_model_does_each_placeholder_comes_through_once(through, words, model, split):
    text = "".join(word + gap for word, gap in words)
    found = through(MODELS[model], text, split, protect=True, alignments=True)
    assert sorted(PLACEHOLDER.findall(found.text)) == sorted(PLACEHOLDER.findall(text))
    assert {(text[slice(*a)], found.text[slice(*b)]) for a, b in found.alignment} >= {
        (own, own) for own in PLACEHOLDER.findall(text)
    }


def test_a_placeholder_takes_its_stand_ins_place_or_that_of_its_neighbours(through):
    text = "one {a} two %d three"
    assert through(backwards, text, protect=True) == "THREE %d TWO {a} ONE"
    assert through(lambda own: re.sub(r"X?\d+ ", "", own.upper()), text, protect=True) == "ONE {a} TWO %d THREE"


@pytest.mark.parametrize(
    "output",
    [
        "Es kostet 1.250.000.000 Euro.",
        "%50 indirim alın.",
        "Die 5 %-Grenze, ein 5%-Anteil",
        "3%p 상승",
        "Siehe www.example.org",
    ],
)
def test_output_that_only_looks_like_a_placeholder_stays(through, output):
    assert through(lambda _: output, "It costs a lot.", protect=True) == output


@pytest.mark.parametrize("text", ["Wait %dms for v%s.", "The {n}th of {name}s dogs", "Version %d.%d is out."])
def test_a_placeholder_stays_attached_to_its_neighbour(through, text):
    assert through(str, text, split_sentences=True, protect=True) == text


def test_placeholders_that_are_made_up_or_change_their_meaning_get_a_warning(through):
    with pytest.warns(UserWarning, match="line 1: the model made up the placeholder %s"):
        assert through("{} %s".format, "one", protect=True) == "one"
    for text in ("Copy %s to %s", "Copy {} to {:d}"):
        with pytest.warns(UserWarning, match="line 1: .* changed their order"):
            through(backwards, text, protect=True)
    with warnings.catch_warnings(action="error"):
        through(backwards, "Copy %1$s to %2$s, {0} to {a}, %1 to %2, 5%% of %d in %HOME%", protect=True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<b>one</b> two", "TWO <b>ONE</b>"),
        ("a <a href='?b&c' title=\"d\">b <I>c</I></a> d", "D <a href='?b&c' title=\"d\"><I>C</I> B</a> A"),
        ("<p>\n one\n two\n</p><p>a &lt; b", "<p>\n TWO ONE\n</p><p>B &lt; A"),
        ("one two\nthree four<br/>five six", "TWO ONE\nFOUR THREE<br/>SIX FIVE"),
        ("one <code>a <b>b</b></code> two", "TWO <code>a <b>b</b></code> ONE"),
        ("<div translate=no><p>one two</div>a b", "<div translate=no><p>one two</div>B A"),
        ("<!DOCTYPE html><script>a < '<b>'</script><pre>a b</pre><!-- a b -->", None),
        ("<td>&copy; 1 2</td><style>b { a: b }</style>", None),
        ("<img alt='a b'> one two", "<img alt='a b'> TWO ONE"),
        ("<b>one two <p>three</b> four five", "<b>TWO ONE <p>THREE</b> FIVE FOUR"),
        ("<b>{n}</b> one", "ONE <b>{n}</b>"),
        ("a <b>b\nc</b> d", "D <b>C B</b> A"),
        ("<p>a {{ user\n.name }} b</p>", "<p>B {{ user\n.name }} A</p>"),
        ("a <b>ann</b>@example.org b", "B <b>ann</b>@example.org A"),
        ("a {n, one {<b>a dog</b> <img>} other {dogs}} b", "B {n, one {<b>a dog</b> <img>} other {dogs}} A"),
        ("a https://example.org/<wbr>docs b", "B https://example.org/<wbr>docs A"),
        ("<a>one</a><a>two</a><b>Three</b>", "<b>THREE</b> <a>TWO</a> <a>ONE</a>"),
        ("<del>20</del><ins>15</ins> a", "A <ins>15</ins> <del>20</del>"),
        ("a 2.5<sup>3</sup> b H<sub>2</sub>O c m<sup>2</sup>", "m<sup>2</sup> C H<sub>2</sub>O B 2.5<sup>3</sup> A"),
        ("a Al<sub>2</sub>O<sub>3</sub> Ca(OH)<sub>2</sub>", "Ca(OH)<sub>2</sub> Al<sub>2</sub>O<sub>3</sub> A"),
        ("a <sup>1</sup>/<sub>2</sub> b <sup>14</sup>C", "<sup>14</sup>C B <sup>1</sup>/<sub>2</sub> A"),
        ("<a>www.example.org</a>-site", "<a>www.example.org</a>-SITE"),
        ("one<sup>[1]</sup>", "ONE<sup>[1]</sup>"),
        ("<ul><li class=notranslate>a b<li>a b</ul>", "<ul><li class=notranslate>a b<li>B A</ul>"),
        ("<p translate=no>a b<p>a b", "<p translate=no>a b<p>B A"),
        ("a b<![foo[ x ]]>c d<![CDATA[ a > b ]]>", "B A<![foo[ x ]]>D C<![CDATA[ a > b ]]>"),
    ],
)  # fmt: skip
def test_markup_stays_and_inline_tags_follow_their_words(through, source, expected):
    assert through(backwards, source, protect=True, format="html") == (expected or source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<span>$</span><span>1</span><span>9</span><span>.99</span> now", "$19.99 now"),
        ("<span>Mc</span><span>Donald</span> <span>Home</span><span>About</span>", "McDonald Home About"),
        ("FREE SHIPPING<sup>*</sup> SALE<sup>1</sup>", "FREE SHIPPING SALE"),
        ("请访问<a>https://example.org/</a>了解更多。", "请访问X12了解更多。"),
        ("<p>Type <b>{</b> first. Then <b>}</b>.</p>", "Type { first. Then }."),
    ],
)
def test_the_model_reads_the_words_that_a_person_sees(through, source, expected):
    read = []
    through(lambda own: read.append(own) or own, source, protect=True, format="html")
    assert read == [expected]


def test_a_no_break_space_is_read_as_a_space_and_stays_between_the_same_words(through):
    model = {"A dog runs 10 km": "Ein Hund läuft 10 km", "Call X12": "RufX12"}.get
    assert through(model, "A&nbsp;dog runs 10&nbsp;km", format="html") == "Ein Hund läuft 10&nbsp;km"
    assert through(model, "Call {name}", protect=True) == "Ruf {name}"


def test_a_word_that_an_editor_has_split_is_read_whole_and_long_html_is_not_cut(through):
    read, text = [], ", ".join(["the small dog sees the big cat"] * 20)
    assert through(lambda own: read.append(own) or own, "<b>O</b><i>ne</i> two", format="html") and read == ["One two"]
    assert through(lambda own: read.append(own) or own, text, format="html") == text and len(read) > 3


PIECES = ["one ", "two. ", "Three", " ", "&amp;", "{n}", "\n", "www.a", "H", "<sub>2</sub>", "<sup>2</sup>", "/"]
FRAGMENTS = st.recursive(
    st.sampled_from([*PIECES, "<img src='a'/>", "<code>a</code>", "<br/>", "<wbr/>"]),
    lambda inner: st.builds(
        lambda tag, parts: f"<{tag} id='{len(parts)}'>{''.join(parts)}</{tag}>",
        st.sampled_from(["b", "i", "a", "span", "p"]),
        st.lists(inner, max_size=5),
    ),
)


@settings(max_examples=200)
@given(st.lists(FRAGMENTS, max_size=5).map("".join), st.sampled_from(sorted(MODELS)), st.booleans())
def test_whatever_the_model_does_the_output_is_well_formed_and_has_each_element(through, source, model, split):
    def paths(element, above=()):
        own = (*above, element.tag + str(element.attrib))
        return [own, *(path for child in element for path in paths(child, own))]

    output = through(MODELS[model], source, split, protect=True, format="html")
    before, after = (paths(ET.fromstring(f"<r>{own}</r>")) for own in (source, output))
    assert sorted(path[-1] for path in before) == sorted(path[-1] for path in after)
    assert all(any(path[-1] == old[-1] and set(path) <= set(old) for old in before) for path in after)
    assert output.count("{n}") == source.count("{n}")


def test_deep_nesting_is_no_failure(through):
    source = "<b>" * 3000 + "one two" + "</b>" * 3000
    assert through(backwards, source, format="html") == source.replace("one two", "TWO ONE")


def test_lines_are_joined_only_while_something_is_open():
    lines = ["<b>a</b>", "", "<p", "class=a>b", "c</p>", "d", "<script>", "e"]
    assert list(html_documents(lines)) == ["<b>a</b>", "", "<p\nclass=a>b\nc</p>", "d", "<script>\ne"]


def test_only_a_translation_that_leaves_sentences_out_is_suspected():
    source = "The dog sees a cat. A man calls the bird. The child hears a goat. A girl paints the horse."
    outputs = {
        "Der Hund sieht eine Katze.": True,
        "狗看见猫。": True,
        "The dog sees a bird.": False,
        "Der Hund sieht eine Katze, ein Mann ruft den Vogel, das Kind hört eine Ziege und ein Mädchen malt.": False,
        "狗看见猫。男人叫鸟。孩子听见羊。女孩画马。": False,
    }
    assert {output: seems_to_drop_sentences(source, output, "en") for output in outputs} == outputs


def test_a_paragraph_is_warned_of_or_split(translator, pairs):
    sentences = [source for source, _ in pairs[:7]]
    with pytest.warns(UserWarning, match=r"line 2: .* split_sentences"):
        translator.translate([sentences[0], " ".join(sentences)])
    with warnings.catch_warnings(action="error"):
        translator.translate([" ".join(sentences)], summarizes=True)
        [found] = translator.n_best(["  ".join(sentences)], 2, split_sentences=True)
    singly = translator.n_best(sentences, 2)
    for rank, own in enumerate(found):
        assert own.text == "  ".join(one[rank].text for one in singly)
        assert own.log_probability == pytest.approx(sum(one[rank].log_probability for one in singly), abs=1e-3)


def test_a_trained_models_attention_aligns_the_nouns(translator, pairs):
    nouns = {"Hund": "dog", "Katze": "cat", "Frau": "woman", "Kind": "child", "Pferd": "horse", "Vogel": "bird"}
    sources, counts = [source for source, _ in pairs[:60]], collections.Counter()
    found = translator.search(sources, alignments=True)
    assert [own.text for own in found] == translator.translate(sources)
    for source, own in zip(sources, found, strict=True):
        for a, b in own.alignment:
            if (noun := nouns.get(own.text[slice(*b)])) and noun in source:
                counts[source[slice(*a)] == noun] += 1
    assert counts[True] > 4 * counts[False] + 10


def test_attention_that_shows_no_weights_aligns_by_order_and_says_so(tokenizer, monkeypatch):
    sizes = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), tokenizer.vocab_size)
    translator = tj.Translator(*random_model(**sizes, num_decoder_layers=1), tokenizer)
    monkeypatch.setattr(tj.MultiHeadAttention, "sow", lambda *_: None)
    with pytest.warns(UserWarning) as said:
        [found] = translator.search(["The dog sees a cat."], alignments=True, beam_size=1, min_length=6, max_length=6)
    assert any("by order" in str(own.message) for own in said) and found.alignment == sorted(found.alignment)


def test_the_commands_take_documents(trained_run, translator, command, tmp_path):
    page = "<p>The <b>dog</b> sees\n{name}. A cat hears the man.</p>\n<i>%s</i>\n"
    flags = ("--format", "html", "--protect", "--split-sentences")
    [expected] = translator.translate([page], format="html", protect=True, split_sentences=True)
    assert command("translate", trained_run, *flags, stdin=page.encode()).ok().out == expected
    assert expected.count("{name}") == 1 and re.search(r"<b>\w+</b>", expected)
    record = json.loads(command("translate", trained_run, "--alignments", stdin=b"The dog sees a cat.").ok().out)
    assert len(record["hypotheses"][0]["alignment"]) == len(record["hypotheses"][0]["text"].split()) + 1
    command("translate", trained_run, "--alignments", *flags).refused("alignments", "html")
    with pytest.raises(tj.InputError, match="prefixes cannot be combined"):
        translator.translate(["A dog."], prefixes=["Ein"], protect=True)
    with pytest.raises(tj.InputError, match="text or html"):
        translator.translate(["A dog."], format="xml")
