"""What beam size, checkpoint averaging, an ensemble and minimum Bayes risk selection each gain."""

import argparse
import warnings
from pathlib import Path

from measuring import print_table

import transformer_jax as tj
from transformer_jax.checkpoints.run_checkpoints import average_checkpoints
from transformer_jax.data.readers.corpus import read_aligned
from transformer_jax.inference.evaluation import evaluate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("other", help="a second run with the same tokenizer")
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    sources, references = read_aligned(arguments.source, arguments.reference)
    model, other = tj.Translator.load(arguments.run), tj.Translator.load(arguments.other)
    trials = {
        **{f"beam {size}": (model, {"beam_size": size}) for size in (1, 2, 4, 8)},
        **{
            f"beam 4, mean of the last {last} checkpoints": (
                tj.Translator(*average_checkpoints(arguments.run, last)[0]),
                {"beam_size": 4},
            )
            for last in (2, 4)
        },
        "beam 4, the second run": (other, {"beam_size": 4}),
        "beam 4, ensemble of both": (tj.Translator.ensemble([model, other]), {"beam_size": 4}),
        "MBR among 8 beams": (model, {"mbr": 8}),
        "MBR among 8 samples at temperature 0.5": (model, {"mbr": 8, "temperature": 0.5}),
    }
    scores = {
        name: evaluate(t.translate(sources, raw=True, **options), references) for name, (t, options) in trials.items()
    }
    print_table(["Search", "BLEU", "chrF"], [(n, f"{s['bleu']:.2f}", f"{s['chrf']:.2f}") for n, s in scores.items()])
