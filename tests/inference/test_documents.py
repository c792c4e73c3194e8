"""HTML, Markdown and subtitles, with mock models whose right answer is known, and then through the commands."""

import json
import re
import xml.etree.ElementTree as ET

import pysubs2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import transformer_jax as tj
from tests.inference.mock_models import MODELS, backwards, through
from transformer_jax.decoding.options import TEXT_STEPS

pytestmark = pytest.mark.filterwarnings("ignore:.* translations (have|hit|lack|repeat)")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<b>one</b> two", "TWO <b>ONE</b>"),
        ("a <a href='?b&c' title=\"d\">b <I>c</I></a> d", "D <a href='?b&c' title=\"D\"><I>C</I> B</a> A"),
        ("<p>\n one\n two\n</p><p>a &lt; b", "<p>\n TWO\n ONE\n</p><p>B &lt; A"),
        ("one two\nthree four<br/>five six", "TWO ONE\nFOUR THREE<br/>SIX FIVE"),
        ("one <code>a <b>b</b></code> two", "TWO <code>a <b>b</b></code> ONE"),
        ("<div translate=no><p>one two</div>a b", "<div translate=no><p>one two</div>B A"),
        ("<!DOCTYPE html><script>a < '<b>'</script><pre>a b</pre><!-- a b -->", None),
        ("<td>&copy; 1 2</td><style>b { a: b }</style>", None),
        ("<img alt='a b'> one two", "<img alt='B A'> TWO ONE"),
        ("<b>one two <p>three</b> four five", "<b>TWO ONE <p>THREE</b> FIVE FOUR"),
        ("<b>{n}</b> one", "ONE <b>{n}</b>"),
        ("a <b>b\nc</b> d", "D <b>C\nB</b> A"),
        ("<p>a {{ user\n.name }} b</p>", "<p>B {{ user\n.name }} A</p>"),
        ("a <b>ann</b>@example.org b", "B <b>ann</b>@example.org A"),
        ("a {n, one {<b>a dog</b> <img>} other {dogs}} b", "B {n, one {<b>a dog</b> <img>} other {dogs}} A"),
        ("a https://example.org/<wbr>docs b", "B https://example.org/<wbr>docs A"),
        ("<a>one</a><a>two</a><b>Three</b>", "<b>THREE</b> <a>TWO</a> <a>ONE</a>"),
        ("<del>20</del><ins>15</ins> a", "A <ins>15</ins> <del>20</del>"),
        ("a 2.5<sup>3</sup> b H<sub>2</sub>O c m<sup>2</sup>", "m<sup>2</sup> C H<sub>2</sub>O B 2.5<sup>3</sup> A"),
        ("a Al<sub>2</sub>O<sub>3</sub> b Ca(OH)<sub>2</sub>", "Ca(OH)<sub>2</sub> B Al<sub>2</sub>O<sub>3</sub> A"),
        ("a <sup>1</sup>/<sub>2</sub> b <sup>14</sup>C", "<sup>14</sup>C B <sup>1</sup>/<sub>2</sub> A"),
        ("<a>www.example.org</a>-site", "<a>www.example.org</a>-SITE"),
        ("one<sup>[1]</sup>", "ONE<sup>[1]</sup>"),
        ("<ul><li class=notranslate>a b<li>a b</ul>", "<ul><li class=notranslate>a b<li>B A</ul>"),
        ("<p translate=no>a b<p>a b", "<p translate=no>a b<p>B A"),
        ("a b<![foo[ x ]]>c d<![CDATA[ a > b ]]>", "B A<![foo[ x ]]>D C<![CDATA[ a > b ]]>"),
    ],
)  # fmt: skip
def test_markup_stays_and_inline_tags_follow_their_words(source, expected):
    assert through(backwards, source, format="html") == (expected or source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<span>$</span><span>19</span><span>.99</span> now", "$19.99 now"),
        ("<span>Mc</span><span>Donald</span> <span>Home</span><span>About</span>", "McDonald Home About"),
        ("FREE SHIPPING<sup>*</sup> SALE<sup>1</sup>", "Free shipping sale"),
        ("请访问<a>https://example.org/</a>了解更多。", "请访问X12了解更多。"),
        ("<p>Type <b>{</b> first. Then <b>}</b>.</p>", "Type { first. Then }."),
    ],
)
def test_the_model_reads_the_words_that_a_person_sees(source, expected):
    read = []
    through(lambda sentence: read.append(sentence) or sentence, source, format="html")
    assert " ".join(read) == expected


def test_a_no_break_space_is_read_as_a_space_and_stays_between_the_same_words():
    model = {"A dog runs 10 km": "Ein Hund läuft 10 km", "Call X12": "RufX12"}.get
    assert through(model, "A&nbsp;dog runs 10&nbsp;km", format="html") == "Ein Hund läuft 10&nbsp;km"
    assert through(model, "Call {name}") == "Ruf {name}"


def test_a_word_that_an_editor_has_split_is_read_whole_and_long_html_is_not_cut():
    read, text = [], ", ".join(["the small dog sees the big cat"] * 20)
    assert through(
        lambda sentence: read.append(sentence) or sentence, "<b>O</b><i>ne</i> two", format="html"
    ) and read == ["One two"]
    assert (
        through(lambda sentence: read.append(sentence) or sentence, text, format="html", max_source_tokens=40) == text
        and len(read) > 3
    )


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
def test_whatever_the_model_does_the_output_is_well_formed_and_has_each_element(source, model, split):
    def paths(element, above=()):
        path_here = (*above, element.tag + str(element.attrib))
        return [path_here, *(path for child in element for path in paths(child, path_here))]

    output = through(MODELS[model], source, split_sentences=split, format="html")
    before, after = (paths(ET.fromstring(f"<r>{page}</r>")) for page in (source, output))
    assert sorted(path[-1] for path in before) == sorted(path[-1] for path in after)
    assert all(any(path[-1] == old[-1] and set(path) <= set(old) for old in before) for path in after)
    assert output.count("{n}") == source.count("{n}")


def test_deep_nesting_is_no_failure():
    source = "<b>" * 3000 + "one two" + "</b>" * 3000
    assert through(backwards, source, format="html") == source.replace("one two", "TWO ONE")


def test_visible_attributes_are_translated_and_the_pages_language_follows():
    page = """<html lang={}><meta name="description" content="{}"><img src="a b" alt='{}'><input type=submit value={}>
<input name="a b" value="a b" placeholder="{}"><p translate=no title="a b">a b</p></html>"""
    expected = page.format('""', "A SHOP&quot;", 'A CAT"', '"SEND&quot;"', "YOUR NAME&quot;")
    page = page.format("en", "a shop", "a cat", "send", "your name")
    assert (
        through(lambda sentence: sentence.upper() + '"', page, format="html", stored={"text_steps": TEXT_STEPS})
        == expected
    )


def test_broken_markup_costs_no_line_and_no_text():
    read = []
    assert through(str.upper, "hi <name>, you\nfigs\nplums", read=read, format="html") == "HI <name>, YOU\nFIGS\nPLUMS"
    assert read == ["hi X12, you", "figs", "plums"]
    assert through(str, f"a &#{'7' * 5000} b", format="html").count("7") == 5000
    assert through(str.upper, "a <b " * 3, format="html") == "A &lt;B " * 3


MARKDOWN = """---
title: stays
---
Big title
=========

A *small* dog
Runs to [the door](docs/a_b.md "stays") with `a cat`.\\
Next line, see [manual] and [this][manual].[^1]

> [!NOTE]
> - [ ] one item
>   goes on

    indented code

~~~py
print("a dog")
~~~

| first | second |
| --- | :-: |
| a \\| b | **bold** ![a cat](a.png) |

<p align="center">some <b>html</b></p>

[manual]: https://example.org/a
"""


def test_markdown_keeps_all_but_its_words():
    words = (
        "Big title|small|dog|Runs to|the door|with|Next line, see|and|this|one item|goes on|first|second|bold|some|html"
    )
    expected = re.sub(
        rf"(?<![\w\"])(?<!\"a )({words}|a cat(?=\])|a(?= \\)|b(?= \|))\b", lambda match: match[0].upper(), MARKDOWN
    )
    read = []
    assert through(str.upper, MARKDOWN, format="markdown", read=read) == expected
    assert {"A small dog Runs to the door with X12.", "one item goes on"} <= set(read)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("markdown", "IT IS 10<sup>3</sup> TIMES MORE CO<sub>2</sub>, OR x<sub>i</sub>"),
        ("html", "IN 1999<sup><a href='#n'>3</a></sup> IT WAS 2<sup>n</sup>, $5<small>99</small> OR 12<!-- c -->34"),
        ("html", "<?php echo $a->b; ?> {% if a > b %} A DOG {{ x && y }}<button type=submit value=go>GO</button>"),
        ("html", f"<a href=x>https://a.org{'/ab' * 200} MORE</a>"),
        ("text", f"SEE <https://a.org{'/ab' * 200} MORE>"),
        ("text", "USE THE OPTIONS `a`\n`b` TO START pkg/__init__.py AT a1b2c3d"),
        ("markdown", "USE `a`\n`b`, `git\ncommit`, <a\nhref='x' download>THIS</a> AND [THE  \nGUIDE](some/where)"),
        ("markdown", "A <code class=x>dog</code> OR <span translate=no>cat</span>"),
        ("markdown", "---\n# note\ntitle: a\n---\n> <div>A DOG</div>\n"),
        ("subtitles", "1\n00:01,000 --> 00:02,000\nWRITE TO a@b.org\n\n2\n00:03,000 --> 00:04,000\nwww.b.org NOW\n"),
    ],
)
def test_exactly_the_words_in_capitals_are_translated(format, text):
    stored = {"text_steps": ["split_sentences", "protect"]}
    expected = re.sub(r"\b(?!CO)[A-Z]+\b", lambda word: word[0].lower(), text)
    assert through(str.swapcase, text, format=format, stored=stored) == expected


def test_markup_with_a_positional_argument_keeps_its_order():
    for text in ('open <a href="%s">this</a> for %d now', "copy `%s` to `%d`", "copy %s to www.a.org/%d now"):
        result = through(backwards, text)
        assert re.findall("%.|</a>", result) == re.findall("%.|</a>", text)


def test_emphasis_that_has_no_word_left_is_dropped():
    assert through(lambda _: "Prima", "*very* **good**", format="markdown") == "*Prima*"


INLINE = st.sampled_from(["one", "two.", "*a b*", "**c**", "`d e`", "[f g](h)", "![i](j)", "%s", "<https://a.org>"])
LINES = st.builds(
    lambda start, words: start + " ".join(words),
    st.sampled_from(["", "# ", "- ", "1. ", "> ", "    "]),
    st.lists(INLINE, min_size=1, max_size=4),
)


@settings(max_examples=150)
@given(st.lists(LINES, max_size=5).map("\n\n".join), st.sampled_from([str.upper, backwards]))
def test_markdown_renders_with_the_same_tags(source, model):
    def tags(text):
        return sorted(re.findall(r"<[^>]+>|d e", re.sub(r' alt="\w"', "", MarkdownIt().render(text))))

    assert tags(through(model, source, format="markdown")) == tags(source)


SUBTITLES = {
    "srt": "1\n00:00:01,000 --> 00:00:02,500\n- who is it?\n- me.\n\n2\n00:00:03,000 --> 00:00:05,000\n"
    "{\\an8}<i>the woman in the coat\nhas the key.</i>\n\n3\n00:00:06,000 --> 00:00:07,000\nwe will have to\n\n"
    "4\n00:00:07,000 --> 00:00:08,000\nwait for her.\n",
    "vtt": "WEBVTT\n\nSTYLE\n::cue { color: red }\n\nintro\n00:01.000 --> 00:02.500 align:start\n<v Ann>who is it?\n\n"
    "NOTE check this\n\n00:03.000 --> 00:05.000\nthe woman in the coat\nhas the <c.red>key</c>.\n",
}


@pytest.mark.parametrize("kind", SUBTITLES)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_subtitles_keep_their_cues_times_and_settings(kind, line_end):
    source, read = SUBTITLES[kind].replace("\n", line_end), []
    result = through(str.upper, source, format="subtitles", read=read)
    words = r"\b(who|is|it|me|the|woman|in|coat|has|key|we|will|have|to|wait|for|her)\b"
    assert result == re.sub(words, lambda match: match[0].upper(), source)
    assert "the woman in the coat has the key." in read and (kind == "vtt" or "we will have to wait for her." in read)
    for model in (backwards, lambda _: "ja"):
        before, after = map(pysubs2.SSAFile.from_string, (source, through(model, source, format="subtitles")))
        assert [(cue.start, cue.end) for cue in after] == [(cue.start, cue.end) for cue in before]
    late = source.replace("00:00:07,000 --> 00:00:08", "00:05:07,000 --> 00:05:08")
    assert kind == "vtt" or "[wait for her.]" in through("[{}]".format, late, format="subtitles")
    with pytest.raises(tj.InputError, match="no cue times"):
        through(str, "A dog.", format="subtitles")


def test_the_extension_chooses_the_format_and_an_unknown_structure_is_refused(
    trained_run, translator, command, tmp_path
):
    files = {
        "a.html": ("html", "<p>The <b>dog</b> sees\n{name}. A cat hears the man.</p>\n<i>%s</i>\n"),
        "a.md": ("markdown", "# The dog sees a cat.\n\n    The dog\n"),
        "a.srt": ("subtitles", "1\n00:00:01,000 --> 00:00:02,000\nThe dog sees\na cat.\n\n"),
    }
    for name, (format, text) in files.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        [expected] = translator.translate([text], format=format)
        assert command("translate", trained_run, "-i", tmp_path / name).ok().out == expected != text
    for name in ("a.po", "a.csv"):
        (tmp_path / name).write_text("The dog sees\na cat.\n")
        command("translate", trained_run, "-i", tmp_path / name).refused(name, "--format text")
    lines, whole = (
        command("translate", trained_run, "-i", tmp_path / name, "--format", format) for format in ("text", "document")
    )
    assert lines.ok().out.splitlines() == translator.translate(["The dog sees", "a cat."])
    assert whole.ok().out.split() == translator.translate(["The dog sees a cat."])[0].split()


def test_a_file_of_lines_gets_one_line_for_each(trained_run, command):
    text = "The dog sees a cat. A man calls the bird.\n\n42\n- The dog\tsees\x0ba <b\nThe dog sees the\ncat %s.\n"
    lines = command("translate", trained_run, stdin=text.encode()).ok().out.split("\n")
    assert len(lines) == 7 and lines[1:3] == ["", "42"] and lines[0].count(".") == 2 and "%s" in lines[5]
    record = json.loads(command("translate", trained_run, "--alignments", stdin=b"The dog sees a cat.").ok().out)
    assert len(record["hypotheses"][0]["alignment"]) == len(record["hypotheses"][0]["text"].split()) + 1
    command("translate", trained_run, "--alignments", "--format", "html").refused("alignments", "html")
