"""Real target tokens a second on Multi30k, for this package and `torch.nn.Transformer`, on one device.

Both get the same sizes, tokenizer, tied tables, batch tokens, Adam, dropout, label smoothing and precision.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

from measuring import in_own_process, peak_gigabytes, print_machine, print_table, timed

SIZES = {
    "tiny": {"d_model": 128, "num_heads": 4, "num_encoder_layers": 4, "num_decoder_layers": 4, "d_ff": 256},
    "base": {"d_model": 512, "num_heads": 8, "num_encoder_layers": 6, "num_decoder_layers": 6, "d_ff": 2048},
}
TUNED_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}


def ours(arguments, sources, targets, tokenizer_file):
    import jax
    import optax

    import transformer_jax as tj
    from transformer_jax.allocator import keep_freed_memory
    from transformer_jax.training.config import Training
    from transformer_jax.training.hardware import fit_to_device

    keep_freed_memory()  # As the train command does.
    tokenizer = tj.Tokenizer.load(tokenizer_file)
    tables = {"src_vocab_size": tokenizer.vocab_size, "tgt_vocab_size": tokenizer.vocab_size}
    config = tj.TransformerConfig(**SIZES[arguments.size], **tables, share_embeddings=True, tie_output=True)
    model, _ = fit_to_device(tj.Transformer(config), Training(precision=arguments.precision), jax.devices()[0])
    batches = list(
        itertools.islice(
            tj.make_batches(sources, targets, tokenizer, batch_tokens=arguments.batch_tokens), arguments.steps
        )
    )
    optimizer = optax.adam(1e-4, 0.9, 0.98, 1e-9)
    state = tj.TrainState.create(jax.jit(model.init)(jax.random.key(0), *batches[0][:2])["params"], optimizer)
    step = tj.make_train_step(model, optimizer)

    def train(state, batches):
        for batch in batches:
            state, _ = step(state, batch)
        return jax.block_until_ready(state)

    state, warming = timed(train, state, batches[:2])
    _, seconds = timed(train, state, batches)
    return sum((batch.tgt_segments > 0).sum() for batch in batches) / seconds, warming, peak_gigabytes()


def pytorch(arguments, sources, targets, tokenizer_file, compiled):
    from torch_peer import measure

    return *measure(SIZES[arguments.size], arguments, sources, targets, tokenizer_file, compiled), peak_gigabytes()


def main():
    from transformer_jax.data.corpus import read_aligned
    from transformer_jax.data.tokenizer import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of `download multi30k`")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--vocab-size", type=int, default=4000)
    parser.add_argument("--batch-tokens", type=int, default=2304)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument(
        "--peers", nargs="*", choices=["eager", "allocator", "compiled"], default=["eager", "allocator"]
    )
    arguments = parser.parse_args()
    print_machine("torch")
    sources, targets = read_aligned(arguments.data / "train.en.gz", arguments.data / "train.de.gz")
    with tempfile.TemporaryDirectory() as folder:
        Tokenizer.train(sources + targets, arguments.vocab_size).save(tokenizer_file := Path(folder, "pieces.model"))
        results = {"ours": in_own_process(ours, arguments, sources, targets, tokenizer_file)}
        for peer in sorted(arguments.peers, key=lambda peer: peer != "eager"):
            os.environ |= {} if peer == "eager" else TUNED_ALLOCATOR
            results[f"PyTorch, {peer}"] = in_own_process(
                pytorch, arguments, sources, targets, tokenizer_file, peer == "compiled"
            )
    rows = [
        (name, f"{speed:,.0f}", f"{warming:.1f}", f"{peak:.2f}") for name, (speed, warming, peak) in results.items()
    ]
    print_table(["", "Target tokens a second", "Warm-up with compiling, s", "Peak host GB"], rows)


if __name__ == "__main__":
    main()
