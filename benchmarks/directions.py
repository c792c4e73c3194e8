"""Scores each direction of `multilingual.yaml` on its held-out test pairs, and counts outputs in the right language.

The language is classified by naive Bayes on character trigrams, trained on the run's held-out validation targets.
"""

import argparse
import collections
import math
from pathlib import Path

from measuring import print_table

import transformer_jax as tj
from transformer_jax.data.readers.text import read_aligned, read_lines
from transformer_jax.inference.evaluation import evaluate


def grams(text):
    padded = f" {text.lower()} "
    return [*padded, *(padded[start : start + 3] for start in range(len(text)))]


def train_classifier(split):
    counts = collections.defaultdict(collections.Counter)
    for path in split.glob("valid.*.target"):
        counts[path.stem.rpartition("-")[2]].update(gram for line in read_lines(path) for gram in grams(line))
    totals = {language: counter.total() for language, counter in counts.items()}

    def log_likelihood(language, text):
        return sum(math.log(counts[language][gram] / totals[language] + 1e-7) for gram in grams(text))

    return lambda text: max(counts, key=lambda language: log_likelihood(language, text))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    split = (run := parser.parse_args().run) / "split"
    translator, classify, rows = tj.Translator.load(run), train_classifier(split), []
    for path in sorted(split.glob("test.*.source")):
        source, target = path.stem.removeprefix("test.").split("-")
        sources, references = read_aligned(path, path.with_suffix(".target"))
        outputs = translator.translate(sources, raw=True, source_lang=source, target_lang=target)
        fractions = (f"{[*map(classify, texts)].count(target) / len(texts):.1%}" for texts in (outputs, references))
        rows.append((f"{source} to {target}", len(sources), f"{evaluate(outputs, references)['bleu']:.2f}", *fractions))
    print_table(("Direction", "Pairs", "BLEU", "Outputs in the language", "References classified so"), rows)


if __name__ == "__main__":
    main()
