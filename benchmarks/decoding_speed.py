"""Sentences/s, text to text, for this package, CTranslate2 and transformers with the same weights.

The first shard of the file warms each engine up and chooses each peer's batch size. Every later shard is
new to all of them, and they take turns on it, so that a change in the machine's speed affects all alike.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
from pathlib import Path

import engines
import sacrebleu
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

from transformer_jax.data.readers.text import read_aligned

# Ours runs at its default batch size.
BATCH_SIZES = {
    "ours": [None],
    "ctranslate2": [32, 64, 128],
    "ctranslate2_workers": [32, 64],
    "ctranslate2_int8": [64],
    "transformers": [32, 64],
}
GPU_BATCH_SIZES = [128, 512]


def load(engine, *arguments):
    worker.translate = getattr(engines, engine)(*arguments)


def run(*arguments):
    return timed(worker.translate, *arguments)


def start_peer(process, settings, sentence, on_gpu):
    """Exports the model for a peer, loads it and tries it. Returns the reason if the peer cannot run here."""
    engine, model, folder, *_ = settings
    export_format, modules = (
        ("huggingface", ("transformers", "torch")) if engine == "transformers" else ("ctranslate2", ("ctranslate2",))
    )
    if reason := missing(*modules):
        return reason
    try:
        if on_gpu and not process.submit(engines.sees_a_gpu, engine).result():
            return "it cannot use the GPU"
        if not Path(folder, export_format).exists():
            in_new_process(engines.export, model, folder, [export_format])
        process.submit(load, *settings).result()
        process.submit(run, [sentence], 1, 1).result()
    except Exception as error:  # CTranslate2 needs CUDA 12's libraries on a GPU, for example.
        return repr(error)
    return None


def measure(processes, shards, references, beams, singles, on_gpu):
    def call(engine, sentences, batch):
        return processes[engine].submit(run, sentences, beams, batch).result()

    batch, compiling = {}, {}
    for engine in processes:
        sizes = GPU_BATCH_SIZES if on_gpu and engine != "ours" else BATCH_SIZES[engine]
        trials = {size: call(engine, shards[0], size)[1] for size in sizes}
        batch[engine] = min(trials, key=trials.get)
        compiling[engine] = f"{trials[None] - call(engine, shards[0], None)[1]:.1f}" if engine == "ours" else ""
    if on_gpu and "ours" in processes:  # Otherwise a shard with a new shape would mostly time compilation.
        for shard in shards[1:]:
            call("ours", shard, None)
    rounds = [{engine: call(engine, shard, batch[engine]) for engine in processes} for shard in shards[1:]]
    for engine, process in processes.items():
        outputs = [text for results in rounds for text in results[engine][0]]
        speeds = [len(results[engine][0]) / results[engine][1] for results in rounds]
        latencies = [call(engine, [sentence], batch[engine])[1] for sentence in shards[1][:singles]]
        yield (
            engine,
            beams,
            batch[engine] or "default",
            f"{statistics.harmonic_mean(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})",
            f"{sacrebleu.corpus_bleu(outputs, [references]).score:.2f}",
            f"{statistics.median(latencies) * 1000:.0f}" if latencies else "",
            compiling[engine],
            f"{process.submit(peak_gigabytes).result():.2f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--source-prefix")
    parser.add_argument("--engines", nargs="+", default=list(BATCH_SIZES), choices=BATCH_SIZES)
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--sentences", type=int, default=250, help="in each shard")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--singles", type=int, default=11, help="sentences to time alone, for the latency")
    parser.add_argument("--output-length", type=int, help="the tokens in every output")
    args = parser.parse_args()
    # The peers use one GPU, so ours gets no more.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    size, (sources, references) = args.sentences, read_aligned(args.source, args.reference)
    count = args.rounds + 1
    if size * count > len(sources):
        parser.error(f"{count} shards of {size} sentences need a longer file")
    # Interleaved, so that all shards have the same mix of topics and lengths.
    shards = [sources[start::count][:size] for start in range(count)]
    references = [line for start in range(1, count) for line in references[start::count][:size]]

    print_machine(*(name for name in ("ctranslate2", "transformers") if name in args.engines))
    on_gpu, processes, rows = in_new_process(backend) == "gpu", {}, []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        prefix = args.source_prefix or in_new_process(engines.export, args.model, folder, [])
        for engine in args.engines:
            process = stack.enter_context(new_process())
            settings = (engine, args.model, folder, prefix, args.output_length)
            if engine == "ours":
                process.submit(load, *settings).result()
            elif reason := start_peer(process, settings, sources[0], on_gpu):
                print(f"{engine} is left out: {reason}\n", flush=True)
                continue
            processes[engine] = process
        for beams in args.beams:
            rows += measure(processes, shards, references, beams, args.singles, on_gpu)
    print_table(
        ["Engine", "Beam", "Batch", "Sentences/s", "BLEU", "One sentence, ms", "Compile time, s", "Peak GB"], rows
    )


if __name__ == "__main__":
    main()
