"""How many corrupted pairs `score --keep` finds among clean pairs that the model has not trained on."""

import argparse
from pathlib import Path

import numpy as np
from measuring import print_table

import transformer_jax as tj
from transformer_jax.data.readers.text import read_aligned
from transformer_jax.inference.scoring import best_pairs, mean_scores

CORRUPTIONS = {
    "the next line's target": lambda sources, targets, index: targets[(index + 1) % len(targets)],
    "the source, copied": lambda sources, targets, index: sources[index],
    "the first half of the target": lambda sources, targets, index: _first_half(targets[index].split()),
}


def _first_half(words):
    return " ".join(words[: len(words) // 2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    translator, (sources, targets) = tj.Translator.load(args.model), read_aligned(args.source, args.target)
    wrong, rows = set(np.random.RandomState(0).permutation(len(sources))[: len(sources) // 10].tolist()), []
    for name, corrupt in CORRUPTIONS.items():
        noisy = [corrupt(sources, targets, index) if index in wrong else text for index, text in enumerate(targets)]
        means = mean_scores(translator, sources, noisy)
        dropped = (len(wrong - set(best_pairs(means, keep, None).tolist())) for keep in (0.9, 0.8))
        rows.append((name, len(wrong), *dropped))
    print_table(("The target is", "Corrupted", "Dropped by `--keep 0.9`", "By `--keep 0.8`"), rows)


if __name__ == "__main__":
    main()
