"""Training and decoding speed of this checkout, side by side with an earlier commit.

Each side runs in its own process, and they take turns, so that a change in the machine's speed affects both alike.

Training is `tj.train` on the first pairs of Multi30k, with MODEL's tokenizer. The earlier side resolves the config, and
this side trains from the resulting `config.yaml`, so both get the same model, seed and batches. A round is one epoch.
The table shows each side's steps and loss. The losses should be equal with `--set model.dropout=0`, since dropout masks
depend on the micro-batches. Decoding uses MODEL, without the text pipeline.
"""

import argparse
import contextlib
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import yaml
from measuring import new_process, print_machine, print_table, worker
from training_speed import SIZES, one_round, start_in_rounds, stop, tune_like_the_train_command

ROOT = Path(__file__).resolve().parents[1]


def use_checkout(checkout):
    sys.path.insert(0, str(checkout))
    import transformer_jax

    assert Path(transformer_jax.__file__).is_relative_to(checkout)
    tune_like_the_train_command()
    warnings.simplefilter("ignore")


def start_training(config, overrides, model, targets):
    """Trains the first epoch, which compiles every batch shape. Returns the target tokens per epoch."""
    import transformer_jax as tj

    tokenizer, epoch = tj.load(model)[2], 0

    def ends_epoch(metrics):
        nonlocal epoch
        previous, epoch = epoch, metrics["epoch"]
        return epoch > previous

    start_in_rounds(config, ends_epoch, overrides=overrides, tokenizer=tokenizer)
    return sum(map(len, tokenizer.encode_all(targets, target=True)))


def start_decoding(model, sentences, beam_size):
    import transformer_jax as tj

    translator = tj.Translator.load(model)
    options = {"raw": True} if hasattr(translator, "text_steps") else {}  # Version 0.2.0 has no text pipeline.
    worker.run = lambda: translator.translate(sentences, beam_size=beam_size, **options)
    worker.run()
    return len(sentences)


def compare(checkouts, starts, rounds):
    """Returns a row of speeds, and each side's result in the last round. The earlier side comes first."""
    with contextlib.ExitStack() as stack:
        processes, amounts = [], []
        for checkout, start in zip(checkouts, starts, strict=True):
            processes.append(process := stack.enter_context(new_process()))
            stack.callback(process.submit, stop)
            process.submit(use_checkout, checkout).result()
            amounts.append(process.submit(*start).result())
        results = [[process.submit(one_round).result() for process in processes] for _ in range(rounds)]
    speeds = [[amount / results[index][side][1] for index in range(rounds)] for side, amount in enumerate(amounts)]
    cells = [f"{statistics.median(side):,.0f} ({min(side):,.0f} to {max(side):,.0f})" for side in speeds]
    ratio = statistics.median(current / earlier for earlier, current in zip(*speeds, strict=True))
    return (*cells, f"{ratio:.2f}"), [result for result, _ in results[-1]]


def compare_training(checkouts, args, folder):
    sources, targets = (first_lines(args.data / f"train.{language}.gz", args.pairs) for language in ("en", "de"))
    pairs = (json.dumps(pair) + "\n" for pair in zip(sources, targets, strict=True))
    (folder / "pairs.jsonl").write_text("".join(pairs))
    config = {
        "data": {"train": str(folder / "pairs.jsonl"), "split": {"valid": 0}},
        "model": SIZES[args.size] | {"share_embeddings": True, "tie_output": True},
        "training": {"max_steps": 10**5, "batch_tokens": args.batch_tokens, "precision": "float32", "log_every": 1},
        "checkpoint": {"every_steps": 10**5},
    }
    overrides = {key: yaml.safe_load(value) for key, _, value in (setting.partition("=") for setting in args.set)}
    starts = [
        (start_training, config, overrides | {"output_dir": str(folder / "earlier")}, args.model, targets),
        (start_training, folder / "earlier/config.yaml", {"output_dir": str(folder / "current")}, args.model, targets),
    ]
    speeds, last_metrics = compare(checkouts, starts, args.rounds)
    progress = (f"step {metrics['step']}, loss {metrics['loss']:.4f}" for metrics in last_metrics)
    return [("training, target tokens/s", *speeds), ("training, at the end", *progress, "")]


def compare_decoding(checkouts, args, beam_size):
    sentences = first_lines(args.data / "val.en.gz", args.sentences)
    speeds, outputs = compare(checkouts, [(start_decoding, args.model, sentences, beam_size)] * 2, args.rounds)
    equal = f"{sum(map(str.__eq__, *outputs))} of {len(sentences)}"
    return [(f"beam {beam_size}, sentences/s", *speeds), (f"beam {beam_size}, equal outputs", "", equal, "")]


def first_lines(path, count):
    return gzip.decompress(path.read_bytes()).decode().splitlines()[:count]


def check_out(commit, folder):
    if Path(commit).is_dir():
        return Path(commit).resolve()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", help="a commit, or the folder of another checkout")
    parser.add_argument("model", help="a run, model folder or Hugging Face name that both sides can open")
    parser.add_argument("data", type=Path, nargs="?", default="data/multi30k", help="from `download multi30k`")
    parser.add_argument("--size", choices=SIZES, default="tiny", help="of the model to train")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="training settings, for both sides")
    parser.add_argument("--batch-tokens", type=int, default=2304)
    parser.add_argument("--pairs", type=int, default=1500, help="to train on; 0 skips training")
    parser.add_argument("--sentences", type=int, default=1000, help="to translate")
    parser.add_argument("--beams", nargs="*", type=int, default=[1, 4], help="no value skips decoding")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        checkouts = check_out(args.commit, folder / "checkout"), ROOT
        rows = compare_training(checkouts, args, folder) if args.pairs else []
        rows += [row for beam_size in args.beams for row in compare_decoding(checkouts, args, beam_size)]
    print_table(["", args.commit, "This checkout", "Speedup"], rows)


if __name__ == "__main__":
    main()
