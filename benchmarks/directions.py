"""Scores each direction of `multilingual.yaml` on its held-out test pairs, and counts outputs in the right language.

The judge is a naive Bayes classifier of character trigrams, learned from the run's held-out validation targets.
"""

import argparse
import collections
import math
from pathlib import Path

from measuring import print_table

import transformer_jax as tj
from transformer_jax.data.readers.corpus import read_aligned
from transformer_jax.data.readers.text import read_lines
from transformer_jax.inference.evaluation import evaluate


def grams(text):
    padded = f" {text.lower()} "
    return [*padded, *(padded[start : start + 3] for start in range(len(text)))]


def make_judge(split):
    counts = collections.defaultdict(collections.Counter)
    for path in split.glob("valid.*.target"):
        counts[path.stem.rpartition("-")[2]].update(gram for line in read_lines(path) for gram in grams(line))
    totals = {language: own.total() for language, own in counts.items()}

    def fit(language, text):
        return sum(math.log(counts[language][gram] / totals[language] + 1e-7) for gram in grams(text))

    return lambda text: max(counts, key=lambda language: fit(language, text))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    split = (run := parser.parse_args().run) / "split"
    translator, judge, rows = tj.Translator.load(run), make_judge(split), []
    for path in sorted(split.glob("test.*.source")):
        source, target = path.stem.removeprefix("test.").split("-")
        sources, references = read_aligned(path, path.with_suffix(".target"))
        outputs = translator.translate(sources, raw=True, source_lang=source, target_lang=target)
        shares = (f"{[*map(judge, texts)].count(target) / len(texts):.1%}" for texts in (outputs, references))
        rows.append((f"{source} to {target}", len(sources), f"{evaluate(outputs, references)['bleu']:.2f}", *shares))
    print_table(("Direction", "Pairs", "BLEU", "Outputs in the language", "References judged so"), rows)


if __name__ == "__main__":
    main()
