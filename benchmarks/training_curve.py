"""Draws a run's training and validation loss."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

CURVES = {"loss": ("training, with dropout and label smoothing", "-"), "valid_loss": ("validation", "o-")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    metrics = [json.loads(line) for line in (args.run / "metrics.jsonl").read_text().splitlines()]
    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for key, (label, style) in CURVES.items():
        axes.plot(
            *zip(*((line["step"], line[key]) for line in metrics if key in line), strict=True), style, label=label
        )
    axes.set(xlabel="Step", ylabel="Loss per token")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.output, dpi=110)
    print(args.output)


if __name__ == "__main__":
    main()
