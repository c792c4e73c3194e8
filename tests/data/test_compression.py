import bz2
import gzip
import io
import lzma
import struct
import zipfile
import zlib

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import transformer_jax as tj
from transformer_jax.data.readers import compression
from transformer_jax.data.readers.tables import Table
from transformer_jax.data.readers.text import read_lines


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["A.", "B."])
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(source="A."):
    pq.write_table(pa.table({"src": [source], "tgt": ["B."]}), file := io.BytesIO(), compression="zstd")
    return file.getvalue()


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return list(Table(folder / name))


FILES = {
    "csv": b"A.,B.\n",
    "txt": b"A.\tB.\n",
    "json": b'[{"src": "A.", "tgt": "B."}]',
    "xlf": b"<xliff><trans-unit><source>A.</source><target>B.</target></trans-unit></xliff>",
    "tmx": b'<tmx><tu srclang="en"><tuv lang="en"><seg>A.</seg></tuv><tuv lang="de"><seg>B.</seg></tuv></tu></tmx>',
    "xlsx": workbook(),
    "parquet": parquet(),
}


@pytest.mark.parametrize("extension", FILES)
def test_every_format_may_be_compressed_or_alone_in_a_zip(tmp_path, extension):
    as_macos_zips = {"my/": b"", f"my/b.{extension.upper()}": FILES[extension], f"__MACOSX/my/._b.{extension}": b"\0"}
    assert read(tmp_path, "a.ZIP", zipped(as_macos_zips)) == [("A.", "B.")]
    assert read(tmp_path, f"a.{extension}.gz", gzip.compress(FILES[extension])) == [("A.", "B.")]
    with pytest.raises(tj.InputError, match=rf"cannot read .*missing\.{extension}: No such file"):
        list(Table(tmp_path / f"missing.{extension}"))


def test_lines_may_be_in_a_zip(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"a.en": b"A.\r\nB."}))
    assert list(read_lines(tmp_path / "a.zip")) == ["A.", "B."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped({"a.en": b"A.", "a.de": b"B."}), r"2 files.*'a\.en', 'a\.de'"),
        (zipped({"a.csv": b"A.,B."}, zipfile.ZIP_BZIP2), "unpack it first"),
        (zipped({"a.csv": b"A.,B."})[:-10], "not a zip"),
        (zipped({"a.csv": b"A.,B."}, zipfile.ZIP_STORED).replace(b"A.,B.", b"A.,C."), "CRC"),
    ],
    ids=["two", "bzip2", "cut", "changed"],
)
def test_another_zip_is_refused(tmp_path, content, message):
    with pytest.raises(tj.InputError, match=message):
        read(tmp_path, "a.zip", content)


def understated(content):
    """A zip that claims to hold only the first bytes of `content`, with their checksum."""
    archive = zipped({"xl/sharedStrings.xml": content}).replace(struct.pack("<I", len(content)), struct.pack("<I", 9))
    return archive.replace(struct.pack("<I", zlib.crc32(content)), struct.pack("<I", zlib.crc32(content[:9])))


BOMBS = {
    "a.tsv.gz": gzip.compress,
    "a.tsv.bz2": bz2.compress,
    "a.tsv.xz": lambda content: lzma.compress(content, preset=0),
    "a.zip": lambda content: zipped({"a.tsv": content}),
    "a.xlsx": lambda content: zipped({"xl/sharedStrings.xml": content}),
    "understated.xlsx": understated,
    "workbook.zip": lambda content: zipped({"a.xlsx": zipped({"xl/sharedStrings.xml": content})}),
    "a.parquet": lambda content: parquet(content.decode()),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_that_decompresses_past_the_limit_is_refused_before_its_first_pair(tmp_path, name, monkeypatch):
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 100_000)
    (tmp_path / name).write_bytes(BOMBS[name](b"A.\tB.\n" + b"\n" * 1_500_000))
    with pytest.raises(tj.InputError, match=rf"{name} decompresses to over 100,000 bytes and 100 times"):
        next(iter(Table(tmp_path / name)))


def test_a_file_past_only_one_of_the_two_limits_is_read(tmp_path, pairs, monkeypatch):
    assert len(read(tmp_path, "a.tsv.gz", gzip.compress(b"A.\tB.\n" * 5000))) == 5000
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 100)
    assert read(tmp_path, "b.tsv.gz", gzip.compress("".join(f"{a}\t{b}\n" for a, b in pairs).encode())) == list(pairs)
