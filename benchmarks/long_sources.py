"""Fine-tunes a summariser for a few steps on sources of 1,024 tokens, with LoRA and rematerialisation.

The pairs are synthetic: a source is consecutive lines of TEXT, and its target their first 128 tokens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import in_own_process, print_table, timed


def write_pairs(model, text, path, count=16):
    import transformer_jax as tj

    tokenizer, lines = tj.load(model)[2], text.read_text(encoding="utf-8").splitlines()
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, 100 * count, 100):
            ids = tokenizer.encode(" ".join(lines[start : start + 100]))
            print(
                json.dumps({"source": tokenizer.decode(ids[:1023]), "target": tokenizer.decode(ids[:127])}), file=file
            )


def train(arguments):
    import resource

    subprocess.run([sys.executable, "-m", "transformer_jax", "train", *arguments], check=True)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="facebook/bart-base")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        in_own_process(write_pairs, options.model, options.text, Path(scratch, "pairs.jsonl"))
        settings = [
            f"output_dir={scratch}/run", f"data.train={scratch}/pairs.jsonl", "data.max_length=1024",
            f"training.init_from={options.model}", "training.lora.rank=8", "training.remat=true",
            "training.batch_tokens=1024", f"training.max_steps={options.steps}", "training.warmup_steps=1",
            "training.learning_rate=0.001", "training.log_every=1",
        ]  # fmt: skip
        peak, seconds = timed(in_own_process, train, settings)
        losses = [json.loads(line)["loss"] for line in Path(scratch, "run/metrics.jsonl").read_text().splitlines()]
    row = (options.model, f"{losses[0]:.2f}", f"{losses[-1]:.2f}", f"{seconds:.0f}", f"{peak:.1f}")
    print_table(("Model", "First loss", "Last loss", "Seconds", "Peak GB"), [row])


if __name__ == "__main__":
    main()
