"""Kills a run at seeded random moments, and compares its final state with an uninterrupted run's, bit by bit."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import in_new_process

SETTINGS = [
    "model.d_model=32", "model.d_ff=64", "model.num_encoder_layers=1", "model.num_decoder_layers=1",
    "training.max_steps=1200", "training.batch_tokens=256", "training.average_decay=0.99", "training.log_every=1",
    "checkpoint.every_steps=20", "checkpoint.keep=2", "validation.every_steps=60", "validation.metric=loss",
]  # fmt: skip
START_UP_SECONDS, TRAINING_SECONDS = 6, 2


def finish(folder, settings):
    """Trains to the end. Returns the bytes of the last checkpoint's arrays and of the model, and every loss."""
    import jax

    import transformer_jax as tj
    from transformer_jax.checkpoints.store import Checkpoint
    from transformer_jax.cli.app import run
    from transformer_jax.cli.process import tune_process

    tune_process()
    assert run(["train", *settings, f"output_dir={folder}"]) == 0
    checkpoint = Checkpoint(folder / "checkpoints")
    trees = checkpoint.read_to_host(["params", "opt_state", "average", "best"]), tj.load(folder / "model")[1]
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    losses = [(line["step"], line.get("loss"), line.get("valid_loss")) for line in metrics]
    return [leaf.tobytes() for leaf in jax.tree.leaves(trees)], losses


def kill_once(folder, settings, generator):
    """A quarter of the kills fall in start-up, and the rest in the first seconds of training."""
    command = [sys.executable, "-m", "transformer_jax", "train", *settings, f"output_dir={folder}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if generator.random() < 0.25:
        time.sleep(generator.uniform(0, START_UP_SECONDS))
    else:
        next((line for line in process.stderr if line.startswith("step")), None)
        time.sleep(generator.uniform(0, TRAINING_SECONDS))
    assert process.poll() is None, "the run ended before it could be killed"
    process.kill()
    process.communicate()
    print("killed; checkpoints:", " ".join(sorted(path.name for path in folder.glob("checkpoints/*"))), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the run's settings")
    args = parser.parse_args()
    generator = random.Random(args.seed)
    settings = list({setting.partition("=")[0]: setting for setting in SETTINGS + args.set}.values())
    with tempfile.TemporaryDirectory() as root:
        for _ in range(args.kills):
            kill_once(Path(root, "killed"), settings, generator)
        killed, expected = (in_new_process(finish, Path(root, name), settings) for name in ("killed", "uninterrupted"))
        if killed != expected:
            sys.exit("The runs differ.")
    print(f"After {args.kills} kills, weights, optimizer state, model and losses are bitwise equal.")


if __name__ == "__main__":
    main()
