"""What beam size, checkpoint averaging, an ensemble and minimum Bayes risk selection each gain."""

import argparse
import warnings
from pathlib import Path

from measuring import print_table

import transformer_jax as tj
from transformer_jax.checkpoints.run_folder import average_checkpoints
from transformer_jax.data.readers.text import read_aligned
from transformer_jax.inference.evaluation import evaluate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("other", help="a second run with the same tokenizer")
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--last", nargs="+", type=int, default=[2, 4], help="numbers of checkpoints to average")
    parser.add_argument("--mbr", type=int, default=8, help="the number of candidates")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    sources, references = read_aligned(args.source, args.reference)
    model, other = tj.Translator.load(args.run), tj.Translator.load(args.other)
    trials = {
        **{f"beam {size}": (model, {"beam_size": size}) for size in args.beams},
        **{
            f"beam 4, mean of the last {last} checkpoints": (
                tj.Translator(*average_checkpoints(args.run, last)[0]),
                {"beam_size": 4},
            )
            for last in args.last
        },
        "beam 4, the second run": (other, {"beam_size": 4}),
        "beam 4, ensemble of both": (tj.Translator.ensemble([model, other]), {"beam_size": 4}),
        f"MBR among {args.mbr} beams": (model, {"mbr": args.mbr}),
        f"MBR among {args.mbr} samples at temperature 0.5": (model, {"mbr": args.mbr, "temperature": 0.5}),
    }
    scores = {
        name: evaluate(t.translate(sources, raw=True, **options), references) for name, (t, options) in trials.items()
    }
    print_table(["Search", "BLEU", "chrF"], [(n, f"{s['bleu']:.2f}", f"{s['chrf']:.2f}") for n, s in scores.items()])


if __name__ == "__main__":
    main()
