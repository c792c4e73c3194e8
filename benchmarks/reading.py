"""Time and peak memory to read synthetic pairs once from each format, and time to refuse decompression bombs."""

import argparse
import bz2
import csv
import gzip
import json
import lzma
import random
import tempfile
import zipfile
from pathlib import Path

from measuring import in_new_process, peak_gigabytes, print_machine, print_table, timed

FORMATS = ("tsv", "csv", "jsonl", "json", "parquet", "tmx", "tmx.zip", "xlf", "xlsx")
XML = {
    "tmx": (
        '<tmx version="1.4"><header srclang="en"/><body>\n',
        '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="de"><seg>{}</seg></tuv></tu>\n',
        "</body></tmx>",
    ),
    "xlf": (
        '<xliff version="1.2"><file source-language="en" target-language="de"><body>\n',
        "<trans-unit><source>{}</source><target>{}</target></trans-unit>\n",
        "</body></file></xliff>",
    ),
}
BOMB_MEGABYTES = 1000


def synthetic(count):
    """Twelve random words on each side."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghiklmnoprstuü", k=draw.randint(2, 9))) for _ in range(20_000)]
    for _ in range(count):
        yield [" ".join(draw.choices(words, k=12)) + "." for _ in range(2)]


def write(path, count):
    pairs, extension = synthetic(count), path.suffix[1:]
    records = ({"source": source, "target": target} for source, target in pairs)
    if extension == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(path.with_suffix(""), path.stem)
    elif extension == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
    elif extension == "xlsx":
        import openpyxl

        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()
        for pair in pairs:
            sheet.append(pair)
        workbook.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if extension in XML:
                start, unit, end = XML[extension]
                file.writelines([start, *(unit.format(*pair) for pair in pairs), end])
            elif extension == "json":
                json.dump(list(records), file)
            elif extension == "jsonl":
                file.writelines(json.dumps(record) + "\n" for record in records)
            else:
                csv.writer(file, delimiter="," if extension == "csv" else "\t").writerows(pairs)


def write_bomb(path):
    """Empty rows, which no limit on a line would stop."""
    megabyte = b"\n" * 10**6
    if library := {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(path.suffix):
        path.write_bytes(library.compress(megabyte * 10) * (BOMB_MEGABYTES // 10))
        return
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("pairs.tsv", "w") as file:
        for _ in range(BOMB_MEGABYTES):
            file.write(megabyte)


def read(path):
    """Returns the number of pairs or the error message, the seconds, and the peak megabytes."""
    from transformer_jax.data.readers.tables import Table
    from transformer_jax.errors import InputError

    def count():
        try:
            return sum(1 for _ in Table(path))
        except InputError as error:
            return str(error)

    return *timed(count), peak_gigabytes() * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", type=int, default=[100_000, 1_000_000])
    counts = parser.parse_args().pairs
    print_machine("pyarrow", "python-calamine")
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for extension in FORMATS:
            peaks = []
            for count in counts:
                in_new_process(write, path := Path(folder, f"{count}.{extension}"), count)
                result, seconds, peak = in_new_process(read, path)
                assert result == count, result
                peaks.append(f"{peak:.0f}")
            rows.append((f"`.{extension}`", path.stat().st_size // 10**6, f"{seconds:.1f}", *peaks))
        print_table(["Format", "File, MB", "Seconds", *(f"Peak MB at {count:,} pairs" for count in counts)], rows)
        rows = []
        for extension in ("tsv.gz", "tsv.bz2", "tsv.xz", "zip", "xlsx"):
            write_bomb(path := Path(folder, f"bomb.{extension}"))
            refusal, seconds, peak = in_new_process(read, path)
            assert "decompresses to" in refusal
            rows.append((f"`.{extension}`", f"{seconds:.1f}", f"{peak:.0f}"))
        print_table([f"{BOMB_MEGABYTES:,} MB of empty rows in", "Seconds to refuse", "Peak MB"], rows)


if __name__ == "__main__":
    main()
