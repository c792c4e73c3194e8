"""This checkout beside an earlier commit, in training and in decoding. They take turns, each in its own process.

Each side runs its own `training_speed.py` and `engines.py`, so the two may differ inside.
"""

import argparse
import contextlib
import gzip
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import own_process, print_machine, print_table, timed

ROOT = Path(__file__).parents[1]
_work = None


def enter(checkout):
    sys.path[:0] = [str(checkout), str(checkout / "benchmarks")]
    import transformer_jax

    assert Path(transformer_jax.__file__).is_relative_to(checkout)


def multi30k(data):
    from training_speed import tokenized

    return tokenized([data / "train.en.gz", data / "train.de.gz"], 4000)


def start_training(pairs, size, steps):
    global _work
    import training_speed

    settings = argparse.Namespace(
        size=size, precision="float32", wmt_lengths=False, vocab_size=4000, batch_tokens=2304, steps=steps
    )
    _work, (_, tokens), _ = training_speed.our_trainer(settings, *pairs)
    _work()
    return tokens


def start_decoding(data, model, beams, count):
    global _work
    import engines

    lines = gzip.decompress((data / "val.en.gz").read_bytes()).decode().splitlines()
    translate, sentences = engines.ours(model, None, None), lines[:count]

    def _work():
        translate(sentences, beams, None)

    _work()
    return len(sentences)


def one_round():
    return timed(_work)[1]


def compare(checkouts, rounds, *start):
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(own_process()) for _ in checkouts]
        for process, checkout in zip(processes, checkouts, strict=True):
            process.submit(enter, checkout).result()
        amounts = [future.result() for future in [process.submit(*start) for process in processes]]
        times = [[process.submit(one_round).result() for process in processes] for _ in range(rounds)]
    speeds = [
        [amount / seconds for seconds in own] for amount, own in zip(amounts, zip(*times, strict=True), strict=True)
    ]
    medians = [statistics.median(own) for own in speeds]
    cells = [f"{median:,.0f} ({min(own):,.0f} to {max(own):,.0f})" for median, own in zip(medians, speeds, strict=True)]
    return *cells, f"{medians[0] / medians[1]:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("model", help="a run or a model folder that both can open")
    parser.add_argument("data", type=Path, nargs="?", default="data/multi30k", help="from `download multi30k`")
    parser.add_argument("--size", default="tiny", help="as in training_speed.py")
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    print_machine()
    pairs = multi30k(given.data)
    work = {
        "training, target tokens a second": (start_training, pairs, given.size, given.steps),
        "greedy search, sentences a second": (start_decoding, given.data, given.model, 1, given.sentences),
        "beam 4, sentences a second": (start_decoding, given.data, given.model, 4, given.sentences),
    }
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", given.commit], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        rows = [(name, *compare([ROOT, Path(earlier)], given.rounds, *start)) for name, start in work.items()]
    print_table(["", "This checkout", given.commit, "Ratio"], rows)


if __name__ == "__main__":
    main()
