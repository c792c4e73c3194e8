import csv
import io
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.data.readers.tables import Table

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
        ("a.csv", "source,target\rA.,B.\r", None, "a CR alone"),
        ("a.tsv", "A.\tB.\nC.\tD.\nE.\n", None, "line 3: 1 cell"),
        ("a.csv", 'A.,B.\n"C.,D.\nE.,F.\n', None, "line 2: unexpected end"),
        ("a.tsv", "A.\tB.\tC.\n", None, r"3 columns.*data\.train\.columns"),
        ("a.tsv", "A.\tB.\n", (1, 3), "columns has 3"),
        ("a.csv", "en,de\nA.,B.\n", ("en", "fr"), r"'fr', not one of the \['en', 'de'\]"),
        ("a.csv", "en,de,DE\nA.,B.,C.\n", ("en", "de"), "'de', not one"),
        ("a.jsonl", '{"en": "A.", "de": "B."}', None, r"line 1.*data\.train\.columns"),
        ("a.jsonl", '{"en": "A.", "de": "B."}\n{"en": "C."}', ("en", "de"), "line 2.*'de'"),
        ("a.jsonl", '{"en": "\\ud800", "de": "B."}', ("en", "de"), "line 1: not one whole JSON"),
        pytest.param("a.jsonl", "[" * 100_000, (1, 2), "line 1: not one whole JSON", id="deep"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(tmp_path, name, text, columns, message):
    with pytest.raises(tj.InputError, match=message):
        read(tmp_path, name, text, columns=columns)


sentences = st.text('ab é,;|"\t', min_size=1).map(lambda text: f"x{text}.")


@given(st.lists(st.tuples(sentences, sentences), max_size=5), st.sampled_from(",;\t|"), st.booleans())
def test_what_a_spreadsheet_writes_comes_back(tmp_path_factory, pairs, separator, quote_all):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([("Source", "Target"), *pairs])
    assert read(tmp_path_factory.mktemp("table"), "a.csv", file.getvalue()) == pairs
