"""Estimated target tokens a second for base on one H100, with each `training.batching`.

    make estimate SCRIPT=h100_batching ARGS="data/wmt14/newstest2014.en data/wmt14/newstest2014.de"

The pairs have the lengths of the two files' lines, and then 1,024 and 128 tokens. Each shape of batch is compiled
whole, even if no card could hold it, and counts as often as it comes in an epoch.
"""

import argparse
import collections
import itertools
from pathlib import Path

import numpy as np
from h100_estimate import CONFIGS, compile_step
from kernel_costs import kernels
from measuring import print_table
from training_speed import tokenized

from transformer_jax.config.loading import read_config
from transformer_jax.data.batching.batches import Batcher
from transformer_jax.data.batching.encoded import EncodedCorpus, Sentences
from transformer_jax.data.batching.long_rows import LongRowBatcher
from transformer_jax.runtime.memory import bytes_needed

BATCHERS = {"long_rows": LongRowBatcher, "buckets": Batcher}
COPIES = 100  # A corpus of few batches gets few buckets.


def estimate(config, kind, sources, targets):
    corpus = EncodedCorpus(Sentences.from_lists(sources), Sentences.from_lists(targets))
    batcher = kind([corpus], config.training.batch_tokens, 2, d_model=config.model.d_model, length_multiple=8)
    plans = list(itertools.takewhile(lambda plan: not plan.after.epoch, batcher.plan()))
    counts = collections.Counter(plan.shape for plan in plans)
    programs = {shape: compile_step(config, {"data": 1}, shape) for shape in counts}
    seconds = sum(
        count * sum(kernel.seconds for kernel in kernels(programs[shape].as_text())) for shape, count in counts.items()
    )
    return (
        ", ".join(f"{rows} x ({source} + {target})" for (rows, source, target), _ in counts.most_common()),
        f"{round(sum(batcher.count_tokens(plan.pairs)[1] for plan in plans) / seconds, -3):,.0f}",
        f"{max(map(bytes_needed, programs.values())) / 1e9:.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs=2, type=Path, help="sources and targets")
    parser.add_argument("--vocab-size", type=int, default=16000, help="of the tokenizer that gives their lengths")
    given, config = parser.parse_args(), read_config(str(CONFIGS / "base.yaml"), ["model.max_len=1024"])
    corpora = {
        given.texts[0].stem: [COPIES * side for side in tokenized(given.texts, given.vocab_size)],
        "1,024 and 128": [np.full((4000, length), 4).tolist() for length in (1024, 128)],
    }
    rows = [
        (name, batching, *estimate(config, kind, *pairs))
        for name, pairs in corpora.items()
        for batching, kind in BATCHERS.items()
    ]
    print_table(["Pairs", "Batching", "Rows x slots, the commonest first", "Target tokens a second", "Held, GB"], rows)


if __name__ == "__main__":
    main()
