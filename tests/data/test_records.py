"""JSON and Parquet."""

import json
import math
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.data.readers import records
from transformer_jax.data.readers.tables import Table

PAIRS = [("A dog.", "Ein Hund."), ('"No", [he] said {}.', "„Nein“ 🐈"), ("null", "NaN")]


def read(folder, name, text, **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(Table(folder / name, **options))


def read_parquet(folder, data, **options):
    pq.write_table(pa.table(data), folder / "a.parquet", row_group_size=2)
    return list(Table(folder / "a.parquet", **options))


texts = st.text('ab é🐈,:[]{}"\\', max_size=8).map(str.strip)


@given(st.lists(st.tuples(texts, texts), max_size=30), st.sampled_from([None, 0, 2]), st.booleans(), st.booleans())
def test_an_array_that_json_wrote_comes_back_through_a_small_buffer(tmp_path_factory, pairs, indent, escapes, lists):
    items = pairs if lists else [{"id": 1, "target": target, "source": source} for source, target in pairs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "MAX_LINE_BYTES", 300)
        text = "\ufeff" + json.dumps(items, indent=indent, ensure_ascii=escapes).replace("\n", "\r\n")
        assert read(tmp_path_factory.mktemp("json"), "a.json", text) == pairs


def test_a_json_file_may_still_hold_one_record_a_line(tmp_path):
    assert read(tmp_path, "a.json", "\n".join(json.dumps({"src": a, "tgt": b}) for a, b in PAIRS)) == PAIRS
    chats = "\n".join(json.dumps([{"says": a}, {"says": b}]) for a, b in PAIRS)
    assert read(tmp_path, "a.json", chats, columns=("1.says", "2.says")) == PAIRS


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{}\n{}\n"), ("a.json", "[{}, {}]")])
def test_nan_is_an_empty_side_and_other_values_stay_as_written(tmp_path, name, form):
    text = form.format('{"source": "\\ufeffA.", "target": NaN}', '{"source": true, "target": 1.10}')
    assert read(tmp_path, name, text) == [("A.", ""), ("true", "1.10")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[["A.", "B."], ["C.", "D."]', "record 2: neither , nor ]"),
        ('[["A.", "B."], ["C.", "D', "record 2: not one whole JSON"),
        ('[\n["A.", "B."]\n]\n[\n["C.", "D."]\n]', "more follows the end"),
        ('[{"src": "A.", "tgt": "B."}, {"src": "C."}]', r"record 2.*data\.train\.columns"),
        ('{\n"data": [{"src": "A.", "tgt": "B."}]\n}', "one array of records"),
        ('[["A.", "süß"]]'.encode("latin-1"), "UTF-8"),
        pytest.param('[["A.", "' + "b" * 2_100_000 + '"]]', "at most 1,000,000", id="long"),
        pytest.param("[" * 100_000, "record 1", id="deep"),
    ],
)
def test_an_invalid_array_is_refused_with_its_record(tmp_path, text, message):
    with pytest.raises(tj.InputError, match=message):
        read(tmp_path, "a.json", text)


def test_parquet_columns_go_by_name_path_or_number(tmp_path):
    sources, targets = map(list, zip(*PAIRS, strict=True))
    assert read_parquet(tmp_path, {"Target": targets, "id": [1, 2, 3], "Source": sources}) == PAIRS
    encoded = {"de": pa.array(targets).dictionary_encode(), "en": [source.encode() for source in sources]}
    assert read_parquet(tmp_path, encoded, columns=(2, 1)) == PAIRS
    rows = [{"de-DE": target, "en": source} for source, target in PAIRS]
    for kind in (None, pa.map_(pa.string(), pa.string())):
        assert read_parquet(tmp_path, {"translation": pa.array(rows, kind)}, columns=("en", "de")) == PAIRS
    assert read_parquet(tmp_path, {"src": ["A.", None], "tgt": [math.nan, 2.5]}) == [("A.", ""), ("", "2.5")]


def test_parquet_that_cannot_be_read_is_refused_with_the_fix(tmp_path, monkeypatch):
    with pytest.raises(tj.InputError, match=r"\['de', 'en'\] are the pair; choose them with data\.train\.columns"):
        read_parquet(tmp_path, {"de": ["B."], "en": ["A."]})
    with pytest.raises(tj.InputError, match=r"data\.train\.header has no effect on a \.parquet"):
        read_parquet(tmp_path, {"src": ["A."], "tgt": ["B."]}, header=True)
    with pytest.raises(tj.InputError, match=r"cut\.parquet: cannot be read as Parquet"):
        read(tmp_path, "cut.parquet", (tmp_path / "a.parquet").read_bytes()[:-20])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(tj.InputError, match=r"needs pyarrow.*transformer-jax\[formats\]"):
        list(Table(tmp_path / "a.parquet"))
