"""A language model's perplexity on a text: ours, and that of transformers on our export."""

import argparse
import math
import tempfile
from pathlib import Path

import engines
import jax
import numpy as np
import optax
import torch
import transformers

import transformer_jax as tj
from transformer_jax.data.readers.text import read_lines
from transformer_jax.data.tokenizers.tokenizer import pad

BATCH_SIZE = 16


def ours(name: str, lines: list[str]) -> float:
    model, variables, tokenizer = tj.load(name)
    ids, is_real = pad([[tokenizer.start_id, *row, tokenizer.eos_id] for row in tokenizer.encode_plain(lines)], 0)

    @jax.jit
    def losses(variables, ids):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, ids[:, :-1]), ids[:, 1:])

    token_losses = np.concatenate([losses(variables, ids[n : n + BATCH_SIZE]) for n in range(0, len(ids), BATCH_SIZE)])
    return math.exp(token_losses[is_real[:, 1:]].mean(dtype=np.float64))


@torch.inference_mode()
def theirs(folder: str, lines: list[str]) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0.0, 0
    for row in tokenizer(lines, add_special_tokens=False).input_ids:
        ids = torch.tensor([[tokenizer.bos_token_id, *row, tokenizer.eos_token_id]])
        total, count = total + float(model(ids, labels=ids).loss) * (len(row) + 1), count + len(row) + 1
    return math.exp(total / count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    args = parser.parse_args()
    lines = [line for line in read_lines(args.text) if line.strip()]
    print(f"ours: {ours(args.model, lines):.4f}")
    with tempfile.TemporaryDirectory() as folder:
        engines.export(args.model, folder, ["huggingface"])
        print(f"transformers {transformers.__version__}: {theirs(f'{folder}/huggingface', lines):.4f}")


if __name__ == "__main__":
    main()
