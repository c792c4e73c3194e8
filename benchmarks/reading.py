"""Time and peak memory to read synthetic pairs once from each format, and time to refuse files that inflate."""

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

from measuring import in_own_process, peak_gigabytes, print_machine, print_table, timed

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
    """Twelve random words a side."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghiklmnoprstuü", k=draw.randint(2, 9))) for _ in range(20_000)]
    for _ in range(count):
        yield [" ".join(draw.choices(words, k=12)) + "." for _ in range(2)]


def write(path, count):
    pairs, ending = synthetic(count), path.suffix[1:]
    records = ({"source": source, "target": target} for source, target in pairs)
    if ending == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(path.with_suffix(""), path.stem)
    elif ending == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
    elif ending == "xlsx":
        import openpyxl

        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()
        for pair in pairs:
            sheet.append(pair)
        workbook.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if ending in XML:
                start, unit, end = XML[ending]
                file.writelines([start, *(unit.format(*pair) for pair in pairs), end])
            elif ending == "json":
                json.dump(list(records), file)
            elif ending == "jsonl":
                file.writelines(json.dumps(record) + "\n" for record in records)
            else:
                csv.writer(file, delimiter="," if ending == "csv" else "\t").writerows(pairs)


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
    """How many pairs, or the refusal; the seconds; and the process's peak megabytes."""
    from transformer_jax.data.readers.tables import Table
    from transformer_jax.errors import InputError

    def count():
        try:
            return sum(1 for _ in Table(path))
        except InputError as error:
            return str(error)

    return *timed(count), peak_gigabytes() * 1000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", type=int, default=[100_000, 1_000_000])
    counts = parser.parse_args().pairs
    print_machine("pyarrow", "python-calamine")
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for ending in FORMATS:
            peaks = []
            for count in counts:
                in_own_process(write, path := Path(folder, f"{count}.{ending}"), count)
                found, seconds, peak = in_own_process(read, path)
                assert found == count, found
                peaks.append(f"{peak:.0f}")
            rows.append((f"`.{ending}`", path.stat().st_size // 10**6, f"{seconds:.1f}", *peaks))
        print_table(["Format", "File, MB", "Seconds", *(f"Peak MB at {count:,} pairs" for count in counts)], rows)
        rows = []
        for ending in ("tsv.gz", "tsv.bz2", "tsv.xz", "zip", "xlsx"):
            write_bomb(path := Path(folder, f"bomb.{ending}"))
            refusal, seconds, peak = in_own_process(read, path)
            assert "inflates" in refusal
            rows.append((f"`.{ending}`", f"{seconds:.1f}", f"{peak:.0f}"))
        print_table([f"{BOMB_MEGABYTES:,} MB of empty rows in", "Seconds to refuse", "Peak MB"], rows)
