import bz2
import gzip
import io
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.readers.text import decode_lines, encode_lines, read_lines


def corpus(folder, source, target=None, name="a"):
    paths = folder / f"{name}.en", folder / f"{name}.de"
    paths[0].write_bytes(source)
    paths[1].write_bytes(source if target is None else target)
    return Corpus.open(*paths)


@pytest.mark.parametrize("separator", ["\r", "\x0b", "\x0c", "\x1c", "\x85", "\u2028", "\u2029"])
def test_only_a_line_feed_ends_a_line(tmp_path, separator):
    pairs = list(corpus(tmp_path, f"one{separator}more\ntwo\n".encode(), b"eins\nzwei\n"))
    assert pairs == [(f"one{separator}more", "eins"), ("two", "zwei")]


def test_a_file_from_windows_is_the_same_corpus(tmp_path):
    windows, clean = (
        corpus(tmp_path, "\ufeffa \ufeffb\r\n\ufeffc\r\nd".encode()),
        corpus(tmp_path, b"a b\nc\nd\n", name="b"),
    )
    assert list(windows) == list(clean) and (windows.size, windows.fingerprint) == (3, clean.fingerprint)


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n\r\0\ufeff"))))
def test_lines_come_back_as_written(lines):
    assert list(decode_lines(io.BytesIO(encode_lines(lines)), "lines")) == lines


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_read_and_a_cut_off_one_is_refused(tmp_path, suffix, library):
    path = tmp_path / f"a.en.{suffix}"
    path.write_bytes(library.compress("süß\n".encode() * 100))
    assert list(read_lines(path)) == ["süß"] * 100
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(tj.InputError, match=path.name):
        list(read_lines(path))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (b"a\nb\nc\n", b"a\nb\n", r"a\.en has 3 lines but .*a\.de has 2"),
        (b"a\nb\n", "a\ngrün\n".encode("latin-1"), r"a\.de, line 2: not valid UTF-8"),
        (b"a\n", "a\n".encode("utf-16"), r"a\.de, line 1: not valid UTF-8"),
        (b"a\nb\n", "a\nb\n".encode("utf-16-le"), r"a\.de, line 1: a NUL.*UTF-8"),
        (b"a\nb\n", b"a\n\0\0\0\n", r"a\.de, line 2: a NUL"),
        (b"a\rb\r", b"a\rb\r", r"a\.en has CRs and no LF"),
        (b"", b"", "empty"),
        pytest.param(b"a\nb\n", b"a\n" + b"b\r" * 600_000, r"a\.de, line 2: longer than 1,000,000", id="long"),
    ],
)
def test_an_invalid_corpus_is_refused_by_name(tmp_path, source, target, message):
    with pytest.raises(tj.InputError, match=message):
        corpus(tmp_path, source, target)
