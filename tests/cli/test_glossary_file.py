import csv
import io
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.cli.glossary_file import read_glossary

pytestmark = pytest.mark.filterwarnings("error")

TERMS = {"input": "Eingabe", "US": "USA", "us": "uns"}


def read(name, text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(text.encode())
        return read_glossary(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("terms", "\ufeffinput\tEingabe\t\r\n\r\nUS \t USA\r\nus\tuns\nus\tuns"),
        ("terms.csv", "input\tEingabe\nUS\tUSA\nus\tuns\n"),
        ("terms.csv", "input,Eingabe\nUS,USA\nus,uns\n"),
        ("terms.csv", 'Source;Target\n"input";Eingabe\nUS;USA\nus;uns\n'),
        ("terms.tsv", "target_term\tsource_term\nEingabe\tinput\nUSA\tUS\nuns\tus\n"),
        ("terms.txt", "note\ttarget\tsource\n\tEingabe\tinput\nx\tUSA\tUS\ny\tuns\tus\n"),
        (
            "terms.jsonl",
            "".join(f'{{"source": "{source}", "target": "{target}"}}\n' for source, target in TERMS.items()),
        ),
    ],
)
def test_every_row_but_a_named_header_is_read(name, text):
    assert read(name, text) == TERMS


@given(
    st.dictionaries(*[st.text('ab ,"', min_size=1).filter(lambda term: term == term.strip())] * 2, min_size=1),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_a_spreadsheets_quotes_are_taken_off(terms, quoting):
    csv.writer(text := io.StringIO(), "excel-tab", quoting=quoting).writerows(terms.items())
    assert read("terms.txt", text.getvalue()) == terms


def test_quotes_that_are_text_stay_and_a_quoted_line_break_is_a_space():
    assert read("terms", '5" disk\t5"-Diskette\nOK\t"OK"\n') == {'5" disk': '5"-Diskette', "OK": '"OK"'}
    assert read("terms", 'OK\t"OK"\n') == {"OK": '"OK"'}
    assert read("terms", '"big\ndog"\tDogge\ncat\tKatze\n') == {"big dog": "Dogge", "cat": "Katze"}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("terms", "dog,Hund\ncat,Katze\n", "one column.*a tab between"),
        ("terms", "dog\tHund\tnoun\ncat\tKatze\tnoun\n", "3 columns.*name those two source and target"),
        ("terms", 'dog\tHund\n"cat\tKatze\ncow\n', "line 2"),
        ("terms.jsonl", '{"en": "dog", "de": "Hund"}\n', "unclear which two of the fields"),
        ("terms.csv", "dog,Hund\ncat,\n", "'cat' has no counterpart"),
        ("terms", "dog\tHund\ndog\tKöter\n", "'dog' has two target terms"),
    ],
)
def test_a_refusal_names_no_config_key(name, text, words):
    with pytest.raises(tj.InputError, match=words) as caught:
        read(name, text)
    assert not any(key in str(caught.value) for key in (".columns", ".header", ".quoted", ".separator"))


def test_an_empty_file_is_named_and_a_likely_header_is_refused():
    with pytest.warns(UserWarning, match="has no terms"):
        assert read("terms", "\n") == {}
    with pytest.raises(tj.InputError, match="'English' and 'German', may be a header or a pair of terms"):
        read("terms", "English\tGerman\ndog\tHund\n")
    assert read("terms", "source\ttarget\nEnglish\tEnglisch\n") == {"English": "Englisch"}
