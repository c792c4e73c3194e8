import csv
import io
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.data.readers.tables import Table
from transformer_jax.progress import log

PAIRS = [("Well, yes; why not?", "Na ja; warum nicht?"), ('She said "go".', "Sie sagte „geh“."), ("null", "None")]
BODY = '"Well, yes; why not?",Na ja; warum nicht?\n"She said ""go"".",Sie sagte „geh“.\nnull,None\n'
SEMICOLONS = '"Well, yes; why not?";"Na ja; warum nicht?"\n;\n"She said ""go"".";Sie sagte „geh“.\nnull;None\n'
TABS = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


def read(folder, name, text, **options):
    (folder / name).write_bytes(lzma.compress(text.encode()) if name.endswith(".xz") else text.encode())
    return list(Table(folder / name, **options))


@pytest.mark.parametrize("columns", [None, ("source", "target"), (1, 2)])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"source,target\n{BODY}"),
        ("a.CSV.xz", f"\ufeff Source , TARGET\n{BODY}\n\n".replace("\n", "\r\n")),
        ("a.csv", f"My phrases,\n,\nsource,target\n{BODY}source,target\n"),
        ("a.csv", f"sep=;\nSource;Target\n{SEMICOLONS}"),
        ("a.csv", "source,target,\n" + BODY.replace("\n", ",\n")),
        ("a.tsv", f"My phrases\n\nsource\ttarget\n{TABS}\t\n"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_pairs(tmp_path, name, text, columns):
    assert read(tmp_path, name, text, columns=columns) == PAIRS


def test_columns_are_chosen_by_name_or_number_in_any_order(tmp_path):
    swapped = [(target, source) for source, target in PAIRS]
    assert read(tmp_path, "a.csv", f"Target,Source\n{BODY}") == swapped
    assert read(tmp_path, "a.csv", f"Welsh,Breton\n{BODY}", columns=("breton", "WELSH")) == swapped
    assert read(tmp_path, "a.txt", TABS.replace("\n", "\tby someone\n"), columns=(2, 1)) == swapped


def test_a_tsvs_quotes_are_text(tmp_path):
    pairs = [
        ('"Stop, she said.', "Halt."),
        ('"Yes."', '"Ja."'),
        ('A 5" nail.', "Ein Nagel."),
        ('"A?" "B."', '"A?""B."'),
    ]
    assert read(tmp_path, "a.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs)) == pairs
    speech = [('"Yes, sir."', '"Ja, Herr."'), ("Well, no.", "Nun, nein."), ('"Go."', '"Geh."')]
    assert read(tmp_path, "a.tsv", "".join(f"{a}\t{b}\n" for a, b in speech)) == speech


def test_json_fields_go_by_name_and_a_newline_shifts_nothing(tmp_path):
    records = [{"pair": {"fr": "Un\nchat.", "EN": "A\r\ncat."}, "id": 1}, {"pair": {"EN": "Oh.", "fr": None}}]
    text = "\n\n".join(map(json.dumps, records))
    for columns in (("en", "fr"), ("pair.en", "pair.fr")):
        assert read(tmp_path, "a.jsonl", text, columns=columns) == [("A cat.", "Un chat."), ("Oh.", "")]


@pytest.mark.parametrize(
    ("name", "text", "setting", "pairs"),
    [
        ("a.csv", "Yes, sir.;Ja, Herr.;x\nNo, sir.;Nein, Herr.;x\n", {"separator": ";"}, ("Yes, sir.", "Ja, Herr.")),
        ("a.tsv", "A cat.|Ein Kater.\n", {"separator": "|"}, ("A cat.", "Ein Kater.")),
        ("a.csv", "Cat,Katze\nDog,Hund\n", {"header": False}, ("Cat", "Katze")),
        ("a.csv", "Welsh,Breton\nCath.,Kazh.\n", {"header": True}, ("Cath.", "Kazh.")),
        ("a.tsv", '"Say ""hi""."\tSag hallo.\n', {"quoted": True}, ('Say "hi".', "Sag hallo.")),
        ("a.tsv", "In France\tEn France\nDog\tChien\n", {"header": False}, ("In France", "En France")),
        ("a.tsv", "The text\tDer Text\nI am.\tIch bin.\n", {"header": False}, ("The text", "Der Text")),
        ("a.tsv", "English\tAnglais\nDog\tChien\n", {"header": False}, ("English", "Anglais")),
        ("a.tsv", "Dog\tChien\nsource\ttarget\n", {"header": False}, ("Dog", "Chien")),
        ("a.txt", 'src\ttgt\n"Yes, sir."\t"Ja, Herr."\nNo.\tNein.\n', {"quoted": True}, ("Yes, sir.", "Ja, Herr.")),
        ("a.txt", '"So; no."\tAlso, nein.\nNo.\tNein.\n', {"quoted": True}, ("So; no.", "Also, nein.")),
        ("a.tsv", 'src\ttgt\tn\n"Hi."\t"Hallo."\t1\n"No."\t"Nein."\t2\n', {"quoted": True}, ("Hi.", "Hallo.")),
        ("a.tsv", 'src\ttgt\nAt six.\t"Um\nsechs."\nNo.\tNein.\n', {"quoted": True}, ("At six.", "Um sechs.")),
        ("a.tsv", '"Hi."\t"Hallo."\n"No."\t"Nein."\n', {"quoted": False}, ('"Hi."', '"Hallo."')),
        ("a.csv", '"Hi," he said.;Hallo.\n', {"quoted": False, "separator": ";"}, ('"Hi," he said.', "Hallo.")),
    ],
)
def test_an_ambiguous_file_names_the_key_that_settles_it(tmp_path, name, text, setting, pairs):
    with pytest.raises(tj.InputError, match=rf"{name}.*data\.train\.{next(iter(setting))}"):
        read(tmp_path, name, text, columns=(1, 2))
    assert read(tmp_path, name, text, columns=(1, 2), **setting)[0] == pairs


@pytest.mark.parametrize(
    ("name", "text", "columns", "message"),
    [
        ("a.csv", "source,target\nA.,B.\nYes, sir.,Ja.\n", None, "line 3: 3 cell"),
        ("a.csv", "source,target,note\nA. B.,ok\nC.,D.,ok\n", None, r"line 2: 2 cell.*data\.train\.columns"),
        ("a.csv", "A.,B.\nen,de\nC.,D.\n", ("en", "de"), "line 1: .* may be a pair, but the header would be line 2"),
        ("a.csv", "No.,en,de\n1,A.,B.\n", (2, 3), "may be a header or a pair"),
        ("a.csv", "source,target\rA.,B.\r", None, "a CR alone"),
        ("a.csv", "id,source,target,note\n1,A.,B.,ok\nC.,D.,ok\n3,E.,F.,ok\n", None, "line 3: 3 cell"),
        ("a.csv", "source,target,\nA.,B.,\nYes, sir.,Ja.,\nC.,D.,\n", None, "line 3: 4 cell"),
        ("a.csv", "source,target,note\nYes, sir.,Ja.,\n", None, "line 2: 4 cell"),
        ("a.csv", "A.,B.,\n" * 150 + "Yes, sir.,Ja.,\n", None, "line 151: 4 cell"),
        ("a.tsv", 'source\ttarget\tnote\nA.\t"B\nC."\tok\n', None, r"line 2.*data\.train\.quoted"),
        ("a.csv", "source,target\nA.,B.\ntarget,source\nD.,C.\n", None, "line 3: the header again"),
        ("a.csv", "source,target,src,tgt\nweb,de,A.,B.\n", None, r"data\.train\.columns"),
        ("a.csv", "en-US,en-GB,de\nA.,B.,C.\n", ("en", "de"), r"'en', which matches 2.*'en-US', 'en-GB'"),
        ("a.csv", "en_notes,de\nA.,B.\n", ("en", "de"), "'en', which is not one of"),
        ("a.csv", "en,de\nA.,B.\n", ("en", 1), "'en' twice"),
        ("a.jsonl", '{"meta": {"source": "web"}, "text": "A.", "target": "B."}', None, r"data\.train\.columns"),
        ("a.tsv", "A.\tB.\nC.\tD.\nE.\n", None, "line 3: 1 cell"),
        ("a.csv", 'A.,B.\n"C.,D.\nE.,F.\n', None, "line 2: unexpected end"),
        ("a.tsv", "A.\tB.\tC.\n", None, r"3 columns.*data\.train\.columns"),
        ("a.tsv", "A.\tB.\n", (1, 3), "columns has 3"),
        ("a.csv", "en,de\nA.,B.\n", ("en", "fr"), r"'fr', which is not one of the \['en', 'de'\]"),
        ("a.csv", "en,de,DE\nA.,B.,C.\n", ("en", "de"), "'de', which matches 2"),
        ("a.jsonl", '{"en": "A.", "de": "B."}', None, r"line 1.*data\.train\.columns"),
        ("a.jsonl", '{"en": "A.", "de": "B."}\n{"en": "C."}', ("en", "de"), "line 2.*'de'"),
        ("a.jsonl", '{"en": "\\ud800", "de": "B."}', ("en", "de"), "line 1: a text is not valid Unicode"),
        pytest.param("a.jsonl", "[" * 100_000, (1, 2), "line 1: not one whole JSON", id="deep"),
    ],
)
def test_an_invalid_file_is_refused_with_its_line(tmp_path, name, text, columns, message):
    with pytest.raises(tj.InputError, match=message):
        read(tmp_path, name, text, columns=columns)


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "target_text,source_text\nB.,A.\n", ("source_text", "target_text")),
        ("a.csv", "Output,Input\nB.,A.\n", ("input", "output")),
        ("a.csv", "Target language text,Source language text\nB.,A.\n", (2, 1)),
        ("a.csv", "My pairs,exported 2024-01-02\ntarget,source\nB.,A.\n", ("source", "target")),
        ("a.csv", "Pairs,2024\nGerman,English\nB.,A.\n", ("English", "German")),
        ("a.csv", "no,de,en\nB.,C.,A.\n", ("en", "no")),
        ("a.csv", "de_DE,en-us,en_notes\nB.,A.,C.\n", ("en", "de")),
        ("a.csv", "id,translation.deu_Latn,translation.en\n1,B.,A.\n", ("en", "deu")),
        ("a.jsonl", '{"pair": {"src": "A.", "tgt": "B."}, "meta": {"source": "web", "target": "de"}}', ("src", "tgt")),
    ],
)
def test_unclear_sides_are_refused_until_columns_says_which_is_which(tmp_path, name, text, columns):
    with pytest.raises(tj.InputError, match=r"data\.train\.columns"):
        read(tmp_path, name, text)
    assert read(tmp_path, name, text, columns=columns) == [("A.", "B.")]


@pytest.mark.parametrize("header", ["src,trg", "source_text,target_text", "Source term,Target term"])
def test_a_header_that_names_both_sides_needs_no_key_even_above_single_words(tmp_path, header):
    assert read(tmp_path, "a.csv", f"{header}\nDog,Hund\nCat,Katze\n") == [("Dog", "Hund"), ("Cat", "Katze")]


@pytest.mark.parametrize(
    "pair", [("Hello!", "Hallo"), ("你好。", "Hello"), ("Go. Now", "Geh"), ('Say "no."', "Sag nein")]
)
def test_a_first_row_with_the_end_of_a_sentence_is_a_pair(tmp_path, pair):
    assert read(tmp_path, "a.tsv", "\t".join(pair) + "\nDog\tHund\n") == [pair, ("Dog", "Hund")]


@pytest.mark.parametrize(
    "row",
    [
        "English,German", "en,de", "translation.en,translation.de", "The sentence as it was written,What we made of it",
        "a dog runs in the snow,ein hund läuft im schnee", "英语,中文",
    ],
)  # fmt: skip
def test_any_other_first_row_is_refused_until_header_says_what_it_is(tmp_path, row):
    with pytest.raises(tj.InputError, match=r"line 1: .* may be a header or a pair; set data\.train\.header"):
        read(tmp_path, "a.csv", f"{row}\nA.,B.\n")
    assert [len(read(tmp_path, "a.csv", f"{row}\nA.,B.\n", header=header)) for header in (True, False)] == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "source,target,note\nA.,B.,,\nC.,D.,ok,\n",
        "source,target,\nA.,B.\nC.,D.,\n",
        "source,target\nA.,B.,\nC.,D.\n",
        "source,target,\nA.,B.,\nC.,D.,a note\n",
        'source,target\nA.,\ufeffB.\nC.,\ufeff"D."\n',
    ],
)
def test_spare_separators_and_byte_order_marks_change_nothing(tmp_path, text):
    assert read(tmp_path, "a.csv", text) == [("A.", "B."), ("C.", "D.")]


def test_short_rows_are_read_with_one_warning_if_columns_is_set(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "warning", lambda _, message: warnings.append(str(message)))
    (tmp_path / "a.csv").write_text("source,target,note\nA.,B.\nC.,D.,ok\n")
    table, warnings = Table(tmp_path / "a.csv", columns=(1, 2)), []
    assert list(table) == list(table) == [("A.", "B."), ("C.", "D.")]
    assert len(warnings) == 1 and "line 2: this row" in warnings[0]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.csv", "en,de\nA.,B.\n", {"columns": ("en", "de"), "header": False}, r"remove data\.train\.header=false"),
        ("a.jsonl", '["A.", "B."]', {"separator": ","}, r"data\.train\.separator has no effect on a \.jsonl"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tmp_path, name, text, options, message):
    with pytest.raises(tj.InputError, match=message):
        read(tmp_path, name, text, **options)


sentences = st.text('ab é,;|"\t', min_size=1).map(lambda text: f"x{text}.")


@given(st.lists(st.tuples(sentences, sentences), max_size=5), st.sampled_from(",;\t|"), st.booleans())
def test_what_a_spreadsheet_writes_comes_back(tmp_path_factory, pairs, separator, quote_all):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([("Source", "Target"), *pairs])
    assert read(tmp_path_factory.mktemp("table"), "a.csv", file.getvalue()) == pairs


@pytest.mark.parametrize(("header", "start"), [(",0\n", 0), ("id,text\n", 0), ("id,text\n", 1)])
def test_a_column_of_row_numbers_is_a_side_only_if_columns_says_so(tmp_path, header, start):
    text = header + "".join(f"{start + row},A dog runs fast.\n" for row in range(20))
    with pytest.raises(tj.InputError, match=r"column 1 holds row numbers; .*data\.train\.columns=\[1,2\]"):
        read(tmp_path, "a.csv", text, header=header.startswith("id") or None)
    assert len(read(tmp_path, "a.csv", text, header=header.startswith("id"), columns=(1, 2))) >= 20


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "de,en\nEin Hund.,A dog.\n"),
        ("a.tmx", '<tmx><header srclang="de"/><tu><tuv lang="de"><seg>Ein Hund.</seg></tuv>'
                  '<tuv lang="en"><seg>A dog.</seg></tuv></tu></tmx>'),
    ],
)  # fmt: skip
def test_a_column_that_a_language_names_is_never_read_as_the_other_side(tmp_path, name, text):
    header = name.endswith(".csv") or None
    with pytest.raises(tj.InputError, match=r"source_lang is en.*columns"):
        read(tmp_path, name, text, header=header, languages=("en", "es"))
    for languages in (("en", None), (None, "de")):
        assert read(tmp_path, name, text, header=header, languages=languages) == [("A dog.", "Ein Hund.")]
    assert read(tmp_path, name, text, header=header, languages=("de", None)) == [("Ein Hund.", "A dog.")]
    assert read(tmp_path, "a.csv", "id,source,target\n1,Ya.,Yes.\n", languages=("id", "en")) == [("Ya.", "Yes.")]


def test_a_pair_is_not_taken_for_the_header_below_one_that_lacks_a_name(tmp_path):
    with pytest.raises(tj.InputError, match=r"line 2: .* may be a pair"):
        read(tmp_path, "a.csv", ",de\nHi you.,Hallo du.\nGood day.,Guten Tag.\n", header=True)
