"""The share of a save or a load that checksums take, for the base model and its state under Adam.

    python benchmarks/checksum_cost.py [--rounds 5] [--dir FOLDER]

Each operation has a new process, as a command has; importing is not timed. The files are in the page cache, so a
load from a disk has a smaller share.
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

from measuring import in_own_process, print_machine, print_table

OPERATIONS = ("save", "load", "save_state", "restore_state")


def measure(operation, folder):
    """Seconds of the whole operation, and of the checksums in it."""
    import jax
    import numpy as np
    import optax

    import transformer_jax as tj
    from transformer_jax.checkpoints import checksums, store, tensor_files

    sizes = {"src_vocab_size": 37_000, "tgt_vocab_size": 37_000, "share_embeddings": True, "tie_output": True}
    model, random, spent = tj.Transformer(tj.TransformerConfig(**sizes)), np.random.default_rng(0), []

    def timed_checksums(tree):
        start = time.perf_counter()
        found = checksums.checksums(tree)
        spent.append(time.perf_counter() - start)
        return found

    def filled(shapes):
        arrays = jax.tree.map(lambda leaf: random.standard_normal(leaf.shape, np.float32).astype(leaf.dtype), shapes)
        return jax.block_until_ready(jax.device_put(arrays))

    store.checksums = tensor_files.checksums = timed_checksums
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
    gc.collect()  # The one that importing has made due would fall on some part by chance, and outlast the checksums.
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, sum(spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", help="Where to write; unset, the system's temporary folder.")
    options = parser.parse_args()
    print_machine("orbax-checkpoint", "numpy")
    times = {operation: [] for operation in OPERATIONS}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            for operation in OPERATIONS:
                times[operation].append(in_own_process(measure, operation, Path(folder)))
    rows = []
    for operation, rounds in times.items():
        whole, own = map(statistics.median, zip(*rounds, strict=True))
        shares = [part / total for total, part in rounds]
        spread = f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
        rows.append([f"`{operation}`", f"{whole:.2f} s", f"{own:.3f} s", spread])
    print_table(["Median", "Whole", "Checksums", "Share"], rows)


if __name__ == "__main__":
    main()
