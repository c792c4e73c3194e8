"""How often an exported model's greedy output equals ours."""

import argparse
import tempfile
from pathlib import Path

import engines

from transformer_jax.data.readers.text import read_lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("formats", nargs="+", choices=["ctranslate2", "huggingface"])
    args = parser.parse_args()
    sentences = list(read_lines(args.source))
    with tempfile.TemporaryDirectory() as folder:
        model = args.model, folder, engines.export(args.model, folder, args.formats)
        expected = engines.ours(*model)(sentences, 1, None)
        for name in args.formats:
            outputs = (engines.transformers if name == "huggingface" else engines.ctranslate2)(*model)(sentences, 1, 64)
            differing = [pair for pair in zip(expected, outputs, strict=True) if pair[0] != pair[1]]
            print(f"{name}: {len(sentences) - len(differing)} of {len(sentences)} equal")
            for ours, theirs in differing[:3]:
                print(f"  ours:   {ours}\n  theirs: {theirs}")


if __name__ == "__main__":
    main()
