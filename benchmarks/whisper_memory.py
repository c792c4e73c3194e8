"""The peak memory of `transformer-jax transcribe`, writing subtitles, for one recording and for ten times as much.

The recording is a table's clips, joined as in `whisper_speed.py`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from measuring import in_new_process, peak_gigabytes, print_table, timed
from synthetic_speech import write_wav
from whisper_speed import RATE, joined, read_table


def write_recording(table, minutes, path):
    write_wav(path, np.resize(joined(read_table(table)[0]).clip(-1, 0.999), int(60 * RATE * minutes)))


def transcribe(model, path):
    from transformer_jax.cli.app import run
    from transformer_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()
    status, seconds = timed(run, ["transcribe", model, str(path), "-o", str(path.with_suffix(".srt"))])
    assert status == 0
    return f"{seconds:.0f}", f"{peak_gigabytes():.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table", type=Path, help="a CSV file with the columns audio and text")
    parser.add_argument("--minutes", type=float, nargs="+", default=[18, 180])
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for minutes in args.minutes:
            in_new_process(write_recording, args.table, minutes, path := Path(folder, "recording.wav"))
            rows.append((f"{minutes:g}", *in_new_process(transcribe, args.model, path)))
    print_table(["Minutes", "Seconds, with compiling", "Peak GB"], rows)


if __name__ == "__main__":
    main()
