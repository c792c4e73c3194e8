"""The fraction of a save or a load that checksums take, for the base model and for its train state with Adam.

    python benchmarks/checksum_cost.py [--rounds 5] [--dir FOLDER]

Each operation runs in a new process, like a command; imports are not timed. The files are in the page cache, so the
fraction would be smaller when loading from a disk.
"""

import argparse
import gc
import statistics
import tempfile
from pathlib import Path
from unittest import mock

from measuring import in_new_process, print_machine, print_table, timed

OPERATIONS = ("save", "load", "save_state", "restore_state")
MODEL = {"src_vocab_size": 37_000, "tgt_vocab_size": 37_000, "share_embeddings": True, "tie_output": True}


def measure(operation, folder):
    """Seconds of the whole operation, and of the checksums in it."""
    import jax
    import numpy as np
    import optax

    import transformer_jax as tj
    from transformer_jax.checkpoints import checksums, store, tensor_files

    model, random, spent = tj.Transformer(tj.TransformerConfig(**MODEL)), np.random.default_rng(0), []

    def timed_checksums(*arguments):
        result, seconds = timed(checksums.checksums, *arguments)
        spent.append(seconds)
        return result

    def filled(shapes):
        arrays = jax.tree.map(lambda leaf: random.standard_normal(leaf.shape, np.float32).astype(leaf.dtype), shapes)
        return jax.block_until_ready(jax.device_put(arrays))

    function = getattr(tj, operation)
    if operation == "load":
        jax.devices()
        arguments = (folder / "model",)
    else:
        variables = jax.eval_shape(lambda: model.init(jax.random.key(0), *model.example_inputs()))
        state = (variables, jax.eval_shape(optax.adam(1e-3).init, variables))
        if operation == "save":
            arguments = (folder / "model", model, filled(variables))
        else:
            arguments = (folder / "steps", 0, filled(state)) if operation == "save_state" else (folder / "steps", state)
    gc.collect()  # A collection is due after the imports, and would take longer than the checksums.
    with mock.patch.object(store if "state" in operation else tensor_files, "checksums", timed_checksums):
        _, seconds = timed(lambda: jax.block_until_ready(function(*arguments)))
    return seconds, sum(spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", help="where to write; by default, the temporary folder")
    args = parser.parse_args()
    print_machine("orbax-checkpoint", "numpy")
    times = {operation: [] for operation in OPERATIONS}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            for operation in OPERATIONS:
                times[operation].append(in_new_process(measure, operation, Path(folder)))
    rows = []
    for operation, rounds in times.items():
        total, in_checksums = map(statistics.median, zip(*rounds, strict=True))
        fractions = [part / seconds for seconds, part in rounds]
        spread = f"{statistics.median(fractions):.1%} ({min(fractions):.1%} to {max(fractions):.1%})"
        rows.append([f"`{operation}`", f"{total:.2f} s", f"{in_checksums:.3f} s", spread])
    print_table(["Median", "Total", "Checksums", "Fraction"], rows)


if __name__ == "__main__":
    main()
