"""A published T5's loss on our corrupted rows: ours and that of transformers, and ours after further pretraining."""

import argparse
import tempfile

import jax
import numpy as np
import torch
import transformers
from measuring import print_table

import transformer_jax as tj
from transformer_jax.config.loading import settings_of, validated
from transformer_jax.training.setup import prepare_run

SETTINGS = {
    "task": "denoising",
    "tokenizer": {"extend": False},  # The published vocabulary.
    "data": {"drop_lossy": False, "split": {"valid": 0}},
    "model": {"dropout": 0},
    "training": {
        "precision": "float32", "max_steps": 64, "batch_tokens": 342, "optimizer": "adafactor", "learning_rate": 2e-3,
        "schedule": "linear", "warmup_steps": 4,
    },
}  # fmt: skip


@torch.inference_mode()
def transformers_losses(name: str, batches: list[tj.Batch]) -> list[float]:
    """It gets only the sources and the labels, and makes the decoder's input itself."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    rows = [(batch.src, np.where(batch.tgt_segments, batch.labels, -100)) for batch in batches]
    return [float(model(torch.tensor(src).long(), labels=torch.tensor(labels).long()).loss) for src, labels in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="plain text, one document a line")
    parser.add_argument("valid")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--compared", type=int, default=5, help="how many validation batches transformers gets")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"output_dir": folder, "training.init_from": args.model, "data.train": args.train}
        settings = settings_of(SETTINGS, overrides | dict(setting.split("=", 1) for setting in args.set))
        setup, published = prepare_run(validated(settings_of(settings, {"data.valid": args.valid})))
        model, tokenizer = setup.bundle.model, setup.bundle.tokenizer
        [of_set] = setup.task.valid_batches(tokenizer).values()
        batches = [batch.take(np.arange(batch.rows)) for batch in of_set]
        # A model soon learns how common the unknown token is in a corpus, so the loss is also shown without it.
        masks = [(b.tgt_segments, b.tgt_segments * (b.labels != tokenizer.unknown_id)) for b in batches]
        counts = np.array([[mask.sum() for mask in pair] for pair in masks])

        @jax.jit
        def batch_losses(params, batch, pair):  # XLA computes the logits once for both.
            batches = [batch._replace(tgt_segments=mask) for mask in pair]
            return [tj.next_token_loss(model, {"params": params}, batch, None)[0] for batch in batches]

        def losses(params) -> np.ndarray:
            params = jax.device_put(params)
            return np.array([batch_losses(params, *arguments) for arguments in zip(batches, masks, strict=True)])

        before = losses(published)
        theirs = transformers_losses(args.model, batches[: args.compared])
        rows = [(n + 1, f"{before[n, 0]:.6f}", f"{loss:.6f}") for n, loss in enumerate(theirs)]
        print_table(["Batch", "Ours", f"transformers {transformers.__version__}"], rows)
        run = tj.train(settings)
        after = losses(run.variables["params"])
    print(f"{counts[:, 0].sum():,} target tokens; {(after < before)[:, 0].sum()} of {len(batches)} batches improved\n")
    means = {"published": before, f"after {run.step} steps": after}
    rows = [(name, *(f"{x:.3f}" for x in np.average(values, axis=0, weights=counts))) for name, values in means.items()]
    print_table(["Weights", "Validation loss", "Without unknown tokens"], rows)


if __name__ == "__main__":
    main()
