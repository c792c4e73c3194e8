"""Real target tokens a second on Multi30k, for this package and PyTorch, on one device.

Both get the same sizes, token ids, tied tables, batch tokens, Adam, dropout, label smoothing and precision.
They take turns, so that a change in the machine's speed hits all alike. With --lengths, the pairs are
synthetic ones of each length, which shows how time and memory grow. The peer "packed" is
`torch_packed_peer.py`, and the others are `torch.nn.Transformer`.
"""

import argparse
import contextlib
import itertools
import os
import statistics
from pathlib import Path

import numpy as np
from measuring import backend, in_own_process, missing, own_process, peak_gigabytes, print_machine, print_table, timed
from wmt_lengths import random_pairs

SIZES = {
    "toy": {"d_model": 32, "num_heads": 2, "num_encoder_layers": 1, "num_decoder_layers": 1, "d_ff": 64},
    "tiny": {"d_model": 128, "num_heads": 4, "num_encoder_layers": 4, "num_decoder_layers": 4, "d_ff": 256},
    "base": {"d_model": 512, "num_heads": 8, "num_encoder_layers": 6, "num_decoder_layers": 6, "d_ff": 2048},
}
TUNED_ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
ENVIRONMENTS = {
    "ours": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    "eager": {},
    "allocator": TUNED_ALLOCATOR,
    "compiled": TUNED_ALLOCATOR,
    "packed": TUNED_ALLOCATOR,
}
_train = _device_peak = None


def model_config(settings):
    import transformer_jax as tj

    tables = {"src_vocab_size": settings.vocab_size, "tgt_vocab_size": settings.vocab_size}
    return tj.TransformerConfig(**SIZES[settings.size], **tables, share_embeddings=True, tie_output=True)


def automatic_precision(settings):
    """The 16-bit dtype of an accelerator, by name, so that the peers get the same. On a CPU it is float32."""
    import jax

    import transformer_jax as tj
    from transformer_jax.runtime.precision import precision_name, with_precision

    return precision_name(with_precision(tj.Transformer(model_config(settings)), "auto", jax.devices()[0]))


def packing(settings, sources, targets, multiple):
    """The batcher of the `train` command, and its first plans."""
    from transformer_jax.data.batching.batches import Batcher
    from transformer_jax.data.batching.encoded import EncodedCorpus, Sentences

    corpus = EncodedCorpus(Sentences.from_lists(sources), Sentences.from_lists(targets))
    d_model = SIZES[settings.size]["d_model"]
    batcher = Batcher([corpus], settings.batch_tokens, 2, d_model=d_model, length_multiple=multiple)
    plans = (plan for plan in batcher.plan() if not settings.wmt_lengths or plan.shape == batcher.shapes[-1])
    plans = list(itertools.islice(plans, settings.steps))
    batcher.shapes = tuple(shape for shape in batcher.shapes if any(plan.shape == shape for plan in plans))
    return batcher, plans


def our_trainer(settings, sources, targets):
    """What `torch_peer.trainer` returns, from the parts of the `train` command."""
    import jax

    import transformer_jax as tj
    from transformer_jax.cli.process import tune_for_training
    from transformer_jax.config.schema import RunConfig
    from transformer_jax.runtime.allocator import keep_freed_memory
    from transformer_jax.runtime.compiling import CompiledStep
    from transformer_jax.runtime.devices import length_multiple
    from transformer_jax.runtime.mesh import mesh_over
    from transformer_jax.runtime.precision import is_float16
    from transformer_jax.tasks.packed_feed import PackedFeed
    from transformer_jax.training.optimizer import make_optimizer
    from transformer_jax.training.start import fit_to_device
    from transformer_jax.training.state import StateMaker

    keep_freed_memory()
    tune_for_training()
    run = RunConfig(data={"synthetic": True}, training={"precision": settings.precision})
    device, plain = jax.devices()[0], tj.Transformer(model_config(settings))
    batcher, plans = packing(settings, sources, targets, length_multiple(device, settings.batch_tokens))
    feed, optimizer = PackedFeed(batcher, mesh_over([device])), make_optimizer(run.training, plain.config.d_model)
    model, how = fit_to_device(plain, run.training, feed.mesh, feed.lengths)
    print(f"Ours: {how}\n", flush=True)
    batches = [*map(feed.place, plans)]
    maker = StateMaker(plain, run.training, run.seed, optimizer, feed.mesh, loss_scale=is_float16(model))
    step = CompiledStep(tj.make_train_step(model, optimizer, mesh=feed.mesh), model, maker.abstract())
    feed.compiled_for(step, None)
    state = maker.fresh(step.like)

    def train():
        nonlocal state
        for batch in batches:
            state, _ = step(state, batch)
        jax.block_until_ready(state)

    counts = np.sum([feed.batcher.count_tokens(plan.pairs) for plan in plans], axis=0)
    return train, counts, lambda: (device.memory_stats() or {}).get("peak_bytes_in_use")


def prepare(name, settings, *pairs):
    """Builds the model and trains on every batch once, so that nothing compiles later."""
    global _train, _device_peak
    if name == "ours":
        _train, counts, _device_peak = our_trainer(settings, *pairs)
    else:
        import torch
        from torch_peer import trainer

        if settings.on_gpu and not torch.cuda.is_available():
            raise RuntimeError("this PyTorch cannot use the GPU")
        batches = None
        if name == "packed":  # Its attention kernel on a GPU is fastest on multiples of 8 too.
            batcher, plans = packing(settings, *pairs, 8 if torch.cuda.is_available() else 4)
            batches = [batcher.build(plan.pairs, plan.shape) for plan in plans]
        _train, counts, _device_peak = trainer(name, SIZES[settings.size], settings, *pairs, batches)
    _train()
    return counts


def one_round():
    return timed(_train)[1]


def peak():
    return _device_peak() / 1e9 if _device_peak() else peak_gigabytes()


def measure(settings, pairs, rate):
    from transformer_jax.tasks.flops import training_flops

    with contextlib.ExitStack() as stack:
        processes = {}
        for name in ("ours", *settings.peers):
            if name != "ours" and (reason := missing("torch")):
                print(f"PyTorch, {name}, is left out: {reason}\n", flush=True)
                continue
            # On a GPU's host, one arena would only slow a peer's threads down.
            environment = {} if settings.on_gpu and name != "ours" else ENVIRONMENTS[name]
            processes[name] = stack.enter_context(own_process(environment))
        starting = {}
        for name, process in processes.items():
            starting[name] = process.submit(timed, prepare, name, settings, *pairs)
            if os.cpu_count() < 4 * len(processes):  # With cores to spare, they compile side by side.
                starting[name].exception()
        starts = {}
        for name, future in starting.items():
            if name != "ours" and future.exception():
                print(f"PyTorch, {name}, is left out: {future.exception()!r}\n", flush=True)
                del processes[name]
                continue
            starts[name] = future.result()
            if name == "ours":  # A peer may yet run out of time.
                speed = starts[name][0][1] / processes[name].submit(one_round).result()
                print(f"Ours, while the peers start: {speed:,.0f} target tokens a second\n", flush=True)
        rounds = [{name: p.submit(one_round).result() for name, p in processes.items()} for _ in range(settings.rounds)]
        ours = starts["ours"][0][1] / statistics.mean(times["ours"] for times in rounds)
        for name, ((source_tokens, target_tokens), start) in starts.items():
            times = [times[name] for times in rounds]
            seconds, speeds = statistics.mean(times), [target_tokens / time for time in times]
            yield (
                name if name == "ours" else f"PyTorch, {name}",
                f"{target_tokens / seconds:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
                f"{ours * seconds / target_tokens:.2f}",
                f"{training_flops(model_config(settings), source_tokens, target_tokens) / seconds / rate / 1e9:.0%}",
                f"{max(0, start - seconds):.0f}",
                f"{processes[name].submit(peak).result():.1f}",
            )


def real_pairs(settings):
    files = settings.texts or [settings.data / "train.en.gz", settings.data / "train.de.gz"]
    sides = tokenized(files, settings.vocab_size)
    ends = np.random.RandomState(0).randint(1, settings.paragraphs + 1, len(sides[0])).cumsum()
    spans = list(itertools.pairwise([0, *ends[ends <= len(sides[0])]]))
    return [[[*itertools.chain(*side[start:end])] for start, end in spans] for side in sides]


def tokenized(files, vocab_size):
    from transformer_jax.data.readers.corpus import read_aligned
    from transformer_jax.data.tokenizers.learned import Tokenizer

    sides = read_aligned(*files)
    tokenizer = Tokenizer.train(itertools.chain(*sides), vocab_size)
    return [tokenizer.encode_all(side) for side in sides]


def synthetic(settings, length):
    shape = (2, settings.steps * (settings.batch_tokens // length), length)
    return np.random.RandomState(0).randint(4, settings.vocab_size, shape).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default="data/multi30k", help="from `download multi30k`")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--vocab-size", type=int, default=4000)
    parser.add_argument("--batch-tokens", type=int, default=2304)
    parser.add_argument("--steps", type=int, default=24, help="in each round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--peers", nargs="*", choices=[*ENVIRONMENTS][1:], default=[*ENVIRONMENTS][1:])
    parser.add_argument(
        "--wmt-lengths", action="store_true", help="synthetic pairs as long as WMT's, in batches of the usual shape"
    )
    parser.add_argument("--texts", nargs=2, type=Path, metavar=("SOURCE", "TARGET"), help="in place of Multi30k")
    parser.add_argument("--paragraphs", type=int, default=1, metavar="N", help="join from 1 to N sentences at random")
    parser.add_argument("--lengths", nargs="+", type=int, help="of synthetic sentences, up to 2,048")
    settings = parser.parse_args()
    settings.on_gpu = in_own_process(backend) == "gpu"
    if settings.precision == "auto":
        settings.precision = in_own_process(automatic_precision, settings)
    rate = print_machine(*["torch"][: len(settings.peers)])
    header = [
        "",
        "Target tokens a second",
        "Ours over it",
        "Share of the product rate",
        "Start and compiling, s",
        "Peak GB",
    ]
    if settings.lengths:
        rows = [(n, *row) for n in settings.lengths for row in measure(settings, synthetic(settings, n), rate)]
        print_table(["Length", *header], rows)
    else:
        # Fewer would all get the rows of the longest pair.
        tokens = max(40, 2 * settings.steps) * settings.batch_tokens
        pairs = random_pairs(tokens, settings.vocab_size) if settings.wmt_lengths else real_pairs(settings)
        print_table(header, list(measure(settings, pairs, rate)))


if __name__ == "__main__":
    main()
