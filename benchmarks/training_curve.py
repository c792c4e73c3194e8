"""Draws a run's training and validation loss."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

CURVES = {"loss": ("training, with dropout and label smoothing", "-"), "valid_loss": ("validation", "o-")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    records = [json.loads(line) for line in (arguments.run / "metrics.jsonl").read_text().splitlines()]
    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for key, (label, style) in CURVES.items():
        axes.plot(*zip(*((r["step"], r[key]) for r in records if key in r), strict=True), style, label=label)
    axes.set(xlabel="Update", ylabel="Loss for each token")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(arguments.output, dpi=110)
