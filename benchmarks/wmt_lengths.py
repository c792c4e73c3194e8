"""Synthetic sentences that are as long as WMT's, for timings that need no download.

As a script, it writes a base model with random weights, and sentences for `decoding_speed.py` to give it.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

# The English side of newstest2014 in T5's pieces, and how far a translation's length strays from its source's.
MEAN, DEVIATION, LONGEST, STRAYING = 28, 14, 128, 0.2


def pair_lengths(count):
    random = np.random.RandomState(0)
    sources = random.gamma((MEAN / DEVIATION) ** 2, DEVIATION**2 / MEAN, count)
    return np.clip([sources, sources * random.lognormal(0, STRAYING, count)], 2, LONGEST).round().astype(int)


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
    from transformer_jax.data.readers.corpus import read_aligned

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Multi30k, for its words")
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--vocab-size", type=int, default=37000)
    parser.add_argument("--sentences", type=int, default=3000)
    given, random = parser.parse_args(), np.random.RandomState(0)
    sides = read_aligned(given.data / "train.en.gz", given.data / "train.de.gz")
    tokenizer = tj.Tokenizer.train(itertools.chain(*sides), given.vocab_size)
    tables = {"src_vocab_size": tokenizer.vocab_size, "tgt_vocab_size": tokenizer.vocab_size, "max_len": 2 * LONGEST}
    model = tj.Transformer(tj.TransformerConfig(**SIZES[given.size], **tables, share_embeddings=True, tie_output=True))
    weights = jax.tree.map_with_path(
        lambda path, like: np.float32(random.normal(path[-1].key == "scale", 0.04, like.shape)), weight_shapes(model)
    )
    tj.save(given.out / "model", model, {"params": weights}, tokenizer)
    pieces = itertools.cycle(piece for ids in tokenizer.encode_all(sides[0]) for piece in ids[:-1])
    lines = [
        tokenizer.decode(list(itertools.islice(pieces, length - 1))) for length in pair_lengths(given.sentences)[0]
    ]
    (given.out / "sentences.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    print(f"{tokenizer.vocab_size:,} pieces, {len(lines):,} sentences")


if __name__ == "__main__":
    main()
