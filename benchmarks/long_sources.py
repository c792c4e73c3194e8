"""Fine-tunes a summarizer for a few steps on sources of 1,024 tokens, with LoRA and rematerialization.

The pairs are synthetic: a source is consecutive lines of TEXT, and its target their first 128 tokens.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import in_new_process, peak_gigabytes, print_table, timed

SOURCE_TOKENS, TARGET_TOKENS = 1024, 128


def write_pairs(model, text, path, count=16):
    import transformer_jax as tj

    tokenizer, lines = tj.load(model)[2], text.read_text(encoding="utf-8").splitlines()
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, 100 * count, 100):
            ids = tokenizer.encode(" ".join(lines[start : start + 100]))
            source, target = (tokenizer.decode(ids[: length - 1]) for length in (SOURCE_TOKENS, TARGET_TOKENS))
            print(json.dumps({"source": source, "target": target}), file=file)


def train(settings):
    """Runs the `train` command in this process, and returns the peak memory."""
    from transformer_jax.cli.app import run
    from transformer_jax.cli.process import tune_process

    tune_process()
    assert run(["train", *settings]) == 0
    return peak_gigabytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="facebook/bart-base")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(write_pairs, args.model, args.text, Path(scratch, "pairs.jsonl"))
        settings = [
            f"output_dir={scratch}/run", f"data.train={scratch}/pairs.jsonl", f"data.max_length={SOURCE_TOKENS}",
            f"training.init_from={args.model}", "training.lora.rank=8", "training.remat=true",
            f"training.batch_tokens={SOURCE_TOKENS}", f"training.max_steps={args.steps}",
            "training.warmup_steps=1", "training.learning_rate=0.001", "training.log_every=1",
        ]  # fmt: skip
        peak, seconds = timed(in_new_process, train, settings)
        losses = [json.loads(line)["loss"] for line in Path(scratch, "run/metrics.jsonl").read_text().splitlines()]
    row = (args.model, f"{losses[0]:.2f}", f"{losses[-1]:.2f}", f"{seconds:.0f}", f"{peak:.1f}")
    print_table(("Model", "First loss", "Last loss", "Seconds", "Peak GB"), [row])


if __name__ == "__main__":
    main()
