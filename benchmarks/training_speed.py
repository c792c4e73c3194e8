"""Training throughput on one device, in target tokens per second without padding, for this package and for PyTorch.

Both get the same model size, token ids, tied embeddings, batch size, Adam, dropout, label smoothing and precision. They
take turns, so that a change in the machine's speed affects all alike. The pairs come from Multi30k, or are synthetic
with --lengths or --wmt-lengths. The peer "packed" is `torch_packed_peer.py`, and the others are `torch.nn.Transformer`.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import os
import queue
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from measuring import (
    backend,
    in_new_process,
    missing,
    new_process,
    peak_gigabytes,
    print_machine,
    print_table,
    timed,
    worker,
)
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
HEADER = [
    "",
    "Target tokens/s",
    "Our speedup",
    "MFU, of the measured matmul throughput",
    "Start-up and compile time, s",
    "Peak GB",
]


def model_config(settings):
    import transformer_jax as tj

    vocabulary = {"src_vocab_size": settings.vocab_size, "tgt_vocab_size": settings.vocab_size}
    return tj.TransformerConfig(**SIZES[settings.size], **vocabulary, share_embeddings=True, tie_output=True)


def automatic_precision(settings):
    """The name of the dtype that `auto` chooses on this device, so that the peers get the same."""
    import jax

    import transformer_jax as tj
    from transformer_jax.runtime.precision import precision_name, with_precision

    return precision_name(with_precision(tj.Transformer(model_config(settings)), "auto", jax.devices()[0]))


def packed_batches(settings, d_model, sources, targets, length_multiple):
    """The first batches that the `train` command would make of these pairs."""
    from transformer_jax.data.batching.batches import Batcher
    from transformer_jax.data.batching.encoded import EncodedCorpus, Sentences

    corpus = EncodedCorpus(Sentences.from_lists(sources), Sentences.from_lists(targets))
    batcher = Batcher([corpus], settings.batch_tokens, 2, d_model=d_model, length_multiple=length_multiple)
    plans = (plan for plan in batcher.plan() if not settings.wmt_lengths or plan.shape == batcher.shapes[-1])
    return [batcher.build(plan.pairs, plan.shape) for plan in itertools.islice(plans, settings.steps)]


class Repeated(itertools.cycle):
    """The same batches in every round. From `example_batches`, the trainer chooses its attention kernel."""

    def __init__(self, batches):
        self.example_batches = list({(batch.src.shape, batch.tgt.shape): batch for batch in batches}.values())


def tune_like_the_train_command():
    from transformer_jax.cli.process import tune_for_training
    from transformer_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()
    tune_for_training()


def start_in_rounds(config, ends_round, **options):
    """Starts `tj.train` in a thread that pauses whenever `ends_round(metrics)` is true, and waits for the first pause.

    After that, `worker.run()` trains one more round and returns its last metrics, and `stop()` ends the run.
    """
    import transformer_jax as tj

    finished, should_stop = queue.Queue(), queue.Queue()

    def pause(metrics):
        if not ends_round(metrics):
            return False
        finished.put(metrics)
        return should_stop.get()

    def wait_for_round():
        return finished.get() or run.result()  # If the run has failed, this raises its error.

    run = concurrent.futures.ThreadPoolExecutor(1).submit(tj.train, config, callbacks=[pause], **options)
    run.add_done_callback(lambda _: finished.put(None))
    worker.run = lambda: should_stop.put(False) or wait_for_round()
    worker.stop = lambda: should_stop.put(True) or run.exception()
    wait_for_round()


def stop():
    if hasattr(worker, "stop"):
        worker.stop()


def start_our_run(config, **options):
    """Starts a run on one device, in which each logged step ends a round. Call `tune_like_the_train_command` first."""
    import jax

    from transformer_jax.progress import log

    def print_precision_and_attention(record):
        if record.getMessage().startswith("Model: "):
            print(f"Ours: {record.getMessage().partition('; ')[2]}\n", flush=True)
        return record.levelname != "INFO"

    device = jax.devices()[0]
    worker.peak_bytes = lambda: (device.memory_stats() or {}).get("peak_bytes_in_use")
    log.setLevel("INFO")
    with mock.patch.object(log, "filters", [print_precision_and_attention]):
        start_in_rounds(config, bool, mesh=jax.sharding.Mesh([device], "data"), **options)
    log.setLevel("WARNING")


def start_ours(settings, sources, targets, folder):
    import jax

    from transformer_jax.runtime.devices import length_multiple

    tune_like_the_train_command()
    training = {"max_steps": 10**6, "log_every": settings.steps, "precision": settings.precision}
    config = {
        "output_dir": folder,
        "model": dataclasses.asdict(model_config(settings)) | {"preset": "paper"},
        "training": training | {"optimizer": "adam", "learning_rate": 1e-4},
        "checkpoint": {"every_steps": 10**6},
    }
    multiple = length_multiple(jax.devices()[0], settings.batch_tokens)
    batches = packed_batches(settings, SIZES[settings.size]["d_model"], sources, targets, multiple)
    start_our_run(config, batches=Repeated(batches))
    return np.sum([[np.count_nonzero(b.src_segments), np.count_nonzero(b.tgt_segments)] for b in batches], axis=0)


def start_peer(name, settings, sources, targets):
    import torch
    from torch_peer import trainer

    if settings.on_gpu and not torch.cuda.is_available():
        raise RuntimeError("this PyTorch cannot use the GPU")
    # On a GPU, PyTorch's attention kernel is fastest on multiples of 8 too.
    sizes, multiple = SIZES[settings.size], 8 if settings.on_gpu else 4
    batches = packed_batches(settings, sizes["d_model"], sources, targets, multiple) if name == "packed" else None
    worker.run, counts, worker.peak_bytes = trainer(name, sizes, settings, sources, targets, batches)
    worker.run()
    return counts


def one_round():
    return timed(worker.run)


def peak():
    return worker.peak_bytes() / 1e9 if worker.peak_bytes() else peak_gigabytes()


def measure(settings, pairs, gflops):
    from transformer_jax.training.flops import transformer_flops

    with tempfile.TemporaryDirectory() as folder:
        starts = {"ours": (start_ours, settings, *pairs, folder)}
        starts |= {name: (start_peer, name, settings, *pairs) for name in settings.peers}
        yield from take_turns(starts, settings, functools.partial(transformer_flops, model_config(settings)), gflops)


def take_turns(starts, settings, flops_of, gflops):
    """A row for each of `starts`: a function and its arguments. It sets `worker.run` and counts a round's tokens."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for name in starts:
            if name != "ours" and (reason := missing("torch")):
                print(f"PyTorch, {name}, is left out: {reason}\n", flush=True)
                continue
            # On a GPU's host, one arena would only slow a peer's threads down.
            environment = {} if settings.on_gpu and name != "ours" else ENVIRONMENTS[name]
            processes[name] = stack.enter_context(new_process(environment))
            stack.callback(processes[name].submit, stop)
        starting = {}
        for name, process in processes.items():
            starting[name] = process.submit(timed, *starts[name])
            if os.cpu_count() < 4 * len(processes):  # With cores to spare, they compile side by side.
                starting[name].exception()
        started = {}
        for name, future in starting.items():
            if name != "ours" and future.exception():
                print(f"PyTorch, {name}, is left out: {future.exception()!r}\n", flush=True)
                del processes[name]
                continue
            started[name] = future.result()
            if name == "ours":  # A peer may yet run out of time.
                speed = started[name][0][1] / processes[name].submit(one_round).result()[1]
                print(f"Ours, while the peers start: {speed:,.0f} target tokens/s\n", flush=True)
        rounds = [
            {name: p.submit(one_round).result()[1] for name, p in processes.items()} for _ in range(settings.rounds)
        ]
        ours = started["ours"][0][1] / statistics.mean(times["ours"] for times in rounds)
        for name, ((source_tokens, target_tokens), start) in started.items():
            times = [times[name] for times in rounds]
            seconds, speeds = statistics.mean(times), [target_tokens / time for time in times]
            yield (
                name if name == "ours" else f"PyTorch, {name}",
                f"{target_tokens / seconds:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
                f"{ours * seconds / target_tokens:.2f}",
                f"{flops_of(source_tokens, target_tokens) / seconds / gflops / 1e9:.0%}",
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
    from transformer_jax.data.readers.text import read_aligned
    from transformer_jax.data.tokenizers.tokenizer import Tokenizer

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
    parser.add_argument("--texts", nargs=2, type=Path, metavar=("SOURCE", "TARGET"), help="instead of Multi30k")
    parser.add_argument("--paragraphs", type=int, default=1, metavar="N", help="join from 1 to N sentences at random")
    parser.add_argument("--lengths", nargs="+", type=int, help="of synthetic sentences, up to 2,048")
    settings = parser.parse_args()
    settings.on_gpu = in_new_process(backend) == "gpu"
    if settings.precision == "auto":
        settings.precision = in_new_process(automatic_precision, settings)
    gflops = print_machine(*["torch"][: len(settings.peers)])
    if settings.lengths:
        rows = [(n, *row) for n in settings.lengths for row in measure(settings, synthetic(settings, n), gflops)]
        print_table(["Length", *HEADER], rows)
    else:
        # With fewer tokens there would be only one length bucket.
        tokens = max(40, 2 * settings.steps) * settings.batch_tokens
        pairs = random_pairs(tokens, settings.vocab_size) if settings.wmt_lengths else real_pairs(settings)
        print_table(HEADER, list(measure(settings, pairs, gflops)))


if __name__ == "__main__":
    main()
