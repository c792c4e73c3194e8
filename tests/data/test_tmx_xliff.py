"""TMX and XLIFF."""

from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.data.readers import tmx_xliff
from transformer_jax.data.readers.tables import Table
from transformer_jax.progress import log

XLIFF_1 = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en-US" target-language="de"><body><group>
<trans-unit id="1"><source>Press <g id="1">Start</g>, <x id="2" equiv-text="{name}"/>.</source>
<seg-source><mrk mtype="seg">Press Start.</mrk></seg-source>
<target><mrk mtype="seg">Drück <g id="1">Start</g>,<x id="3" ctype="lb"/><ph id="2">{name}</ph>.</mrk></target>
<alt-trans><source>Other.</source><target>Anders.</target></alt-trans><note>A note.</note></trans-unit></group>
<trans-unit id="2"><source>New.</source><alt-trans><target>Alt.</target></alt-trans></trans-unit>
</body></file></xliff>"""
XLIFF_2 = """<x:xliff version="2.0" srcLang="en-US" trgLang="de" xmlns:x="urn:oasis:names:tc:xliff:document:2.0">
<x:file id="f"><x:unit id="1"><x:notes><x:note>A note.</x:note></x:notes>
<x:segment><x:source>Press <x:pc id="1">Start</x:pc>, <x:ph id="2" equiv="{name}"/>.</x:source>
<x:target><![CDATA[Drück]]> <x:mrk id="m">Start</x:mrk>, <x:ph id="2" equiv="{name}"/>.</x:target></x:segment>
<x:ignorable><x:source> </x:source></x:ignorable><x:segment><x:source>New.</x:source></x:segment>
</x:unit></x:file></x:xliff>"""


def tmx(*units, source="en", prolog=""):
    """Each unit maps languages to the markup of their segments."""
    variants = ("".join(f'<tuv xml:lang="{a}"><seg>{b}</seg></tuv>' for a, b in unit.items()) for unit in units)
    body = "".join(f"<tu><note>A note.</note>{markup}</tu>\n" for markup in variants)
    return f'{prolog}<tmx version="1.4"><header srclang="{source}"/><body>\n{body}</body></tmx>'


def read(folder, name, text, encoding="utf-8", **options):
    (folder / name).write_bytes(text.encode(encoding))
    return list(Table(folder / name, **options))


texts = st.text("ab é🐈<>&\"']", max_size=8).map(str.strip)


@given(st.lists(st.tuples(texts, texts), max_size=5), st.sampled_from(["utf-8", "utf-16", "iso-8859-1"]))
def test_a_tmx_that_elementtree_wrote_comes_back_in_small_chunks(tmp_path_factory, pairs, encoding):
    root, path = ElementTree.Element("tmx"), tmp_path_factory.mktemp("tmx") / "a.tmx"
    ElementTree.SubElement(root, "header", srclang="EN-us")
    body = ElementTree.SubElement(root, "body")
    for source, target in pairs:
        unit = ElementTree.SubElement(body, "tu")
        for language, text in (("de", target), ("en-US", source)):
            ElementTree.SubElement(ElementTree.SubElement(unit, "tuv", lang=language), "seg").text = text
    ElementTree.ElementTree(root).write(path, encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tmx_xliff, "_CHUNK_BYTES", 7)
        assert list(Table(path)) == pairs


def test_inline_tags_keep_their_text(tmp_path):
    unit = {"en": 'A <hi>big <hi>red</hi></hi> <ph x="1">{0}</ph>.', "de": "<bpt>&lt;b></bpt>Rot<ept>&lt;/b></ept>\nda"}
    assert read(tmp_path, "a.tmx", tmx(unit)) == [("A big red {0}.", "<b>Rot</b> da")]


def test_columns_names_languages_with_or_without_their_regions(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "warning", lambda _, message: warnings.append(str(message)))
    warnings = []
    text = tmx({"no": "N.", "en-US": "A.", "de_DE": "B."}, {"en-GB": "C.", "no": "O."}, {"fr": "F.", "it": "I."})
    assert read(tmp_path, "a.tmx", text, columns=("DE", "en_us")) == [("B.", "A.")] and not warnings
    assert read(tmp_path, "a.tmx", text, columns=("en-US", "no")) == [("A.", "N."), ("", "O.")]
    assert read(tmp_path, "a.tmx", text, columns=("en", "no")) == [("A.", "N."), ("C.", "O.")]
    assert len(warnings) == 1 and "['en-gb', 'en-us']" in warnings[0]
    text = tmx({"en": "A.", "en-GB": "B."}, {"en-GB": "C."})
    assert read(tmp_path, "a.tmx", text) == [("A.", "B."), ("", "C.")]


@pytest.mark.parametrize("text", [XLIFF_1, XLIFF_2], ids=["1.2", "2.0"])
def test_an_xliff_gives_its_sources_and_targets_and_nothing_else(tmp_path, text):
    pairs = [("Press Start, {name}.", "Drück Start, {name}."), ("New.", "")]
    assert read(tmp_path, "a.xlf", text) == read(tmp_path, "a.xliff", text, columns=("en", "de")) == pairs
    for columns in (("de", "en"), ("target", "source"), (2, 1)):
        assert read(tmp_path, "a.xlf", text, columns=columns) == [pair[::-1] for pair in pairs]


@pytest.mark.parametrize(("state", "target"), [("needs-translation", ""), ("final", "New.")])
def test_a_copy_of_the_source_is_a_translation_unless_its_state_says_otherwise(tmp_path, state, target):
    text = XLIFF_1.replace("New.</source>", f'New.</source><target state="{state}">New.</target>')
    assert read(tmp_path, "a.xlf", text)[1] == ("New.", target)


def test_an_xliff_with_two_target_languages_needs_columns(tmp_path):
    french = '<file source-language="en-US" target-language="fr"><trans-unit><source>A.</source><target>F.</target>'
    text = XLIFF_1.replace("</xliff>", f"{french}</trans-unit></file></xliff>")
    with pytest.raises(tj.InputError, match=r"\['en-US', 'de', 'fr'\].*data\.train\.columns"):
        read(tmp_path, "a.xlf", text)
    assert [pair for pair in read(tmp_path, "a.xlf", text, columns=("en", "fr")) if pair[1]] == [("A.", "F.")]


PAIR = {"en": "A.", "de": "B."}
LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
BAD_FILES = {
    r"\['en', 'de', 'fr'\].*columns": (tmx(PAIR | {"fr": "C."}), None),
    r"\['en', 'de'\].*columns": (tmx(PAIR, source="*all*"), None),
    "line 152: 'fr' is a third language": (tmx(*[PAIR] * 150, {"en": "A.", "fr": "C."}), None),
    r"no unit has 'fr'.*\['en', 'de'\]": (tmx(PAIR), ("en", "fr")),
    "line 2.*'en', which matches 2": (tmx({"en-US": "A.", "en-GB": "A.", "de": "B."}), ("en", "de")),
    "no order": (tmx(PAIR), (1, 2)),
    "line 3: not well-formed": (tmx(PAIR, {"en": "A & B."}), None),
    "line 3: not well-formed XML .no element found": (tmx(PAIR).removesuffix("</tmx>"), None),
    "<xliff>, not <tmx>": (XLIFF_1, None),
    "entity 'e0'": (tmx({"en": "&e9;"}, prolog=f'<!DOCTYPE tmx [<!ENTITY e0 "ha">{LAUGHS}]>'), None),
    "entity 'file'": (tmx({"en": "&file;"}, prolog='<!DOCTYPE tmx [<!ENTITY file SYSTEM "a.tmx">]>'), None),
    "entity 'nbsp'": (tmx({"en": "A&nbsp;B."}, prolog='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'), None),
    "export it again as UTF-8": (tmx(PAIR, prolog='<?xml version="1.0" encoding="shift_jis"?>'), None),
    "line 2: a unit or tag of over": (tmx({"en": "a" * 2_200_000}), None),
    "line 1: a unit or tag of over": (tmx(PAIR, source="a" * 2_200_000), None),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_an_unclear_or_invalid_tmx_is_refused(tmp_path, message):
    text, columns = BAD_FILES[message]
    with pytest.raises(tj.InputError, match=message):
        read(tmp_path, "a.tmx", text, columns=columns)


def test_a_copy_in_an_initial_segment_of_xliff_2_is_no_translation(tmp_path):
    new = "<x:segment><x:source>New.</x:source>"
    text = XLIFF_2.replace(new, '<x:segment state="initial"><x:source>New.</x:source><x:target>New.</x:target>')
    assert read(tmp_path, "a.xlf", text)[1] == ("New.", "")
