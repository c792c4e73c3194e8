"""Synthetic sentences that are as long as WMT's, for timings that need no download.

As a script, it writes a base model with random weights, and sentences for `decoding_speed.py` to give it.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

# The English side of newstest2014 in T5's tokens, and the spread of the log of target length over source length.
MEAN, DEVIATION, LONGEST, RATIO_DEVIATION = 28, 14, 128, 0.2


def pair_lengths(count):
    random = np.random.RandomState(0)
    sources = random.gamma((MEAN / DEVIATION) ** 2, DEVIATION**2 / MEAN, count)
    return np.clip([sources, sources * random.lognormal(0, RATIO_DEVIATION, count)], 2, LONGEST).round().astype(int)


def random_pairs(tokens, vocab_size):
    """The ids of sources and of targets, about `tokens` on each side."""
    random = np.random.RandomState(1)
    return [
        [random.randint(4, vocab_size, length).tolist() for length in side] for side in pair_lengths(tokens // MEAN)
    ]


def main():
    import jax
    from training_speed import SIZES

    import transformer_jax as tj
    from transformer_jax.checkpoints.shapes import weight_shapes
    from transformer_jax.data.readers.text import read_aligned

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Multi30k, for its words")
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--vocab-size", type=int, default=37000)
    parser.add_argument("--sentences", type=int, default=3000)
    args, random = parser.parse_args(), np.random.RandomState(0)
    sides = read_aligned(args.data / "train.en.gz", args.data / "train.de.gz")
    tokenizer = tj.Tokenizer.train(itertools.chain(*sides), args.vocab_size)
    vocabulary = {
        "src_vocab_size": tokenizer.vocab_size,
        "tgt_vocab_size": tokenizer.vocab_size,
        "max_len": 2 * LONGEST,
    }
    model = tj.Transformer(
        tj.TransformerConfig(**SIZES[args.size], **vocabulary, share_embeddings=True, tie_output=True)
    )
    weights = jax.tree.map_with_path(
        lambda path, like: np.float32(random.normal(path[-1].key == "scale", 0.04, like.shape)), weight_shapes(model)
    )
    tj.save(args.out / "model", model, {"params": weights}, tokenizer)
    tokens = itertools.cycle(token for ids in tokenizer.encode_all(sides[0]) for token in ids[:-1])
    lines = [tokenizer.decode(list(itertools.islice(tokens, length - 1))) for length in pair_lengths(args.sentences)[0]]
    (args.out / "sentences.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    print(f"{tokenizer.vocab_size:,} tokens in the vocabulary, {len(lines):,} sentences")


if __name__ == "__main__":
    main()
