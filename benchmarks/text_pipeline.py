"""The text pipeline beside the bare model: BLEU and speed on a test set, or time and memory as documents grow.

A sentence is clean if the pipeline passes it to the model once, unchanged. The growth is measured with a search that
copies its source, so that the model's time hides nothing.
"""

import argparse
import statistics
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from measuring import print_table, timed

import transformer_jax as tj
from transformer_jax.data.readers.text import read_aligned
from transformer_jax.inference.evaluation import evaluate
from transformer_jax.inference.sentence_search import SentenceSearch
from transformer_jax.inference.text.alignment import Aligner

SENTENCE = "A small dog runs across the street"
# Each has a format, what comes first, what is repeated, and what comes last.
SHAPES = {
    "sentences on one line": ("text", "", f"{SENTENCE}. ", ""),
    "lines": ("text", "", f"- {SENTENCE}\n", ""),
    "one sentence, wrapped": ("text", "", f"{SENTENCE.lower()}\n", ""),
    "Chinese sentences": ("text", "", "小狗跑过马路。", ""),
    "one word": ("text", "", "a" * 40, ""),
    "placeholders and emoji": ("text", "", "See %s, {name} 🙂 and www.example.org/a ", ""),
    "marks that are never closed": ("text", "", "a { b [ c ( d <e *f `` g ", ""),
    "a plural with many branches": ("text", "{n, plural, ", f"=1 {{{SENTENCE}}} ", "}"),
    "HTML paragraphs": ("html", "<body>", f"<p><b>A</b> <a href=a title=dog>{SENTENCE}</a>.</p>\n", "</body>"),
    "one HTML paragraph": ("html", "<p>", f"<b>{SENTENCE}</b>, <img alt=dog>\n", "</p>"),
    "nested HTML": ("html", "", f"<div><span>{SENTENCE}", ""),
    "HTML tags that are never closed": ("html", "", 'A dog <a b="c <d ', ""),
    "a script": ("html", "<script>", "if (a < b) { c = '<d>' }\n", "</script>A dog"),
    "Markdown": ("markdown", "", f"# A dog\n\n- *{SENTENCE}* [here](a.md)\n\n```\ncode\n```\n\n", ""),
    "one Markdown paragraph": ("markdown", "", f"**{SENTENCE}** and `code`\n", ""),
    "a Markdown table": ("markdown", "a | b\n--- | ---\n", f"{SENTENCE} | 12\n", ""),
    "subtitles": ("subtitles", "", f"1\n00:00:01,000 --> 00:00:02,000\n{SENTENCE.lower()}\n\n", ""),
}


def quality_and_speed(translator, args):
    sources, references = read_aligned(args.source, args.reference)
    searched, search = [], SentenceSearch.__call__
    with mock.patch.object(SentenceSearch, "__call__", lambda *call: searched.append(call[1::2]) or search(*call)):
        results = translator.search(sources)
    read = {line: [] for line in range(1, len(sources) + 1)}
    for texts, lines in searched:
        for text, line in zip(texts, lines, strict=True):
            read[line].append(text)
    clean = [source for source, seen in zip(sources, read.values(), strict=True) if seen == [source]]
    flagged = sum(bool(result.flags) for result in results)
    print(f"{len(clean)} of {len(sources)} lines are clean, and {flagged} are flagged")
    outputs = {True: translator.translate(sources, raw=True), False: [result.text for result in results]}
    clean, speeds = clean[: args.timed], {True: [], False: []}
    for _ in range(args.rounds + 1):  # The first round compiles.
        for raw in speeds:
            speeds[raw].append(len(clean) / timed(lambda raw=raw: translator.translate(clean, raw=raw))[1])
    scores = {raw: evaluate(texts, references) for raw, texts in outputs.items()}
    rows = [
        (name, f"{scores[raw]['bleu']:.2f}", f"{scores[raw]['chrf']:.2f}", f"{statistics.median(speeds[raw][1:]):.1f}")
        for name, raw in (("raw", True), ("default", False))
    ]
    print_table(("", "BLEU", "chrF", "Clean sentences/s"), rows)


def growth(translator, repeats):
    def copy(_, sentences, *rest):
        return [[tj.Translation(sentence, [], 0.0, [])] for sentence in sentences]

    def cost(text, format):
        seconds = min(timed(lambda: translator.translate([text], format=format))[1] for _ in range(2))
        tracemalloc.start()
        translator.translate([text], format=format)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds, peak / 1e6

    rows = []
    with mock.patch.object(SentenceSearch, "__call__", copy), mock.patch.object(Aligner, "__call__", _in_order):
        for name, (format, first, unit, last) in SHAPES.items():
            usual, large = (cost(first + unit * count + last, format) for count in (repeats, 10 * repeats))
            rows.append(
                (
                    name,
                    *(f"{value:.2f}" for value in large),
                    *(f"{b / a:.1f}" for a, b in zip(usual, large, strict=True)),
                )
            )
    print_table(("Shape", f"Seconds at {10 * repeats} repeats", "MB", f"Time, over {repeats}", "Memory"), rows)


def _in_order(_, pairs):
    return [np.eye(len(pair.target_words), len(pair.source_words)) for pair in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path, nargs="?", help="without one, the growth is measured")
    parser.add_argument("reference", type=Path, nargs="?")
    parser.add_argument("--source-prefix")
    parser.add_argument("--timed", type=int, default=1000, help="the most clean sentences to time")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--repeats", type=int, help="measure growth, from documents that repeat a unit this often")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    translator = tj.Translator.load(args.model, source_prefix=args.source_prefix)
    if args.source:
        quality_and_speed(translator, args)
    if args.repeats or not args.source:
        growth(translator, args.repeats or 300)


if __name__ == "__main__":
    main()
