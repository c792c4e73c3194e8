"""Kills a run at seeded random moments, and compares its end with that of an undisturbed one, bit by bit."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = [
    "model.d_model=32", "model.d_ff=64", "model.num_encoder_layers=1", "model.num_decoder_layers=1",
    "training.max_steps=1200", "training.batch_tokens=256", "training.average_decay=0.99", "training.log_every=1",
    "checkpoint.every_steps=20", "checkpoint.keep=2", "validation.every_steps=60", "validation.metric=loss",
]  # fmt: skip


def start(folder):
    command = [sys.executable, "-m", "transformer_jax", "train", *SETTINGS, f"output_dir={folder}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(folder):
    """The last checkpoint's trees, the run's model and every loss, as bytes and numbers."""
    import jax

    from transformer_jax.checkpoints.store import Checkpoint

    process = start(folder)
    _, messages = process.communicate()
    assert process.returncode == 0, messages
    checkpoint = Checkpoint(folder / "checkpoints")
    trees = checkpoint.read_trees(
        {part: checkpoint.shapes(part) for part in ("params", "opt_state", "average", "best")}
    )
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    losses = [(record["step"], record.get("loss"), record.get("valid_loss")) for record in records]
    return (
        [leaf.tobytes() for leaf in jax.tree.leaves(trees)],
        (folder / "model/model.safetensors").read_bytes(),
        losses,
    )


def kill_once(folder, generator):
    """A quarter of the kills fall in start-up, and the rest in the first seconds of training."""
    process = start(folder)
    if generator.random() < 0.25:
        time.sleep(generator.uniform(0, 6))
    else:
        next((line for line in process.stderr if line.startswith("step")), None)
        time.sleep(generator.uniform(0, 2))
    assert process.poll() is None, "the run ended before it could be killed"
    process.kill()
    process.communicate()
    print("killed; checkpoints:", " ".join(sorted(path.name for path in folder.glob("checkpoints/*"))), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as root:
        for _ in range(arguments.kills):
            kill_once(Path(root, "killed"), generator)
        if finish(Path(root, "killed")) != finish(Path(root, "undisturbed")):
            sys.exit("The runs differ.")
    print(f"After {arguments.kills} kills, weights, optimiser state, model and losses are equal to the bit.")
