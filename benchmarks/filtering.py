"""How many seeded faults `score --keep` finds in clean pairs that the model has not trained on."""

import argparse
from pathlib import Path

import numpy as np
from measuring import print_table

import transformer_jax as tj
from transformer_jax.data.readers.corpus import read_aligned
from transformer_jax.inference.filtering import best_pairs, mean_scores

FAULTS = {
    "the next line's target": lambda sources, targets, place: targets[(place + 1) % len(targets)],
    "the source, copied": lambda sources, targets, place: sources[place],
    "the first half of the target": lambda sources, targets, place: _first_half(targets[place].split()),
}


def _first_half(words):
    return " ".join(words[: len(words) // 2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    options = parser.parse_args()
    translator, (sources, targets) = tj.Translator.load(options.model), read_aligned(options.source, options.target)
    wrong, rows = set(np.random.RandomState(0).permutation(len(sources))[: len(sources) // 10].tolist()), []
    for name, fault in FAULTS.items():
        noisy = [fault(sources, targets, place) if place in wrong else text for place, text in enumerate(targets)]
        means = mean_scores(translator, sources, noisy)
        found = (len(wrong - set(best_pairs(means, share, None).tolist())) for share in (0.9, 0.8))
        rows.append((name, len(wrong), *found))
    print_table(("The target is", "Seeded", "Dropped by `--keep 0.9`", "By `--keep 0.8`"), rows)


if __name__ == "__main__":
    main()
