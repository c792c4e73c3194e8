"""How often a bold word's tag lands on its translation, and how often placeholders survive. English to German.

The word pairs are model-labeled. A sentence counts if it has one of the words once, and its translation has the other
once. Placeholders replace those words.
"""

import argparse
import re
import warnings
from pathlib import Path

from measuring import print_table

import transformer_jax as tj
from transformer_jax.data.readers.text import read_lines

_PAIRS = """dog:hund girl:mädchen boy:junge street:straße water:wasser shirt:hemd hat:hut red:rot blue:blau green:grün
black:schwarz white:weiß yellow:gelb sitting:sitz standing:steh playing:spiel holding:hält jumping:spring
building:gebäude table:tisch beach:strand snow:schnee jacket:jacke camera:kamera"""
STEMS = dict(pair.split(":") for pair in _PAIRS.split())
PLACEHOLDERS = ("{name}", "%s", "%1$d", "https://example.org/a?b=1", "ann@example.org")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("--source-prefix")
    parser.add_argument("--sentences", type=int, default=200)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    translator, cases = tj.Translator.load(args.model, source_prefix=args.source_prefix), []
    for line in read_lines(args.source):
        words = [word for word in re.findall(r"\w+", line) if word in STEMS and line.count(word) == 1]
        cases += [(line, words[len(cases) % len(words)])] if words else []
    cases = cases[: args.sentences]
    translate = translator.translate

    outputs = translate([line.replace(word, f"<b>{word}</b>") for line, word in cases], format="html")
    bold = [
        (STEMS[word], re.search("<b>(.*)</b>", output)[1].lower())
        for (_, word), output in zip(cases, outputs, strict=True)
        if output.lower().count(STEMS[word]) == 1
    ]
    rows = [
        ("the tag holds the word", sum(stem in text for stem, text in bold), len(bold)),
        ("and no other", sum(stem in text and " " not in text for stem, text in bold), len(bold)),
    ]
    placeholders = [PLACEHOLDERS[index % len(PLACEHOLDERS)] for index in range(len(cases))]
    sources = [line.replace(word, placeholder) for (line, word), placeholder in zip(cases, placeholders, strict=True)]
    for raw in (True, False):
        once = sum(
            text.count(placeholder) == 1
            for text, placeholder in zip(translate(sources, raw=raw), placeholders, strict=True)
        )
        rows.append((f"a placeholder appears once, raw={raw}", once, len(cases)))
    print_table(("", "Sentences", "Of"), rows)


if __name__ == "__main__":
    main()
