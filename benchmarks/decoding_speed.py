"""Sentences a second, text to text, for this package, CTranslate2 and transformers with the same weights.

The first part of the file warms each engine up and chooses each peer's batch size. Every later part is
new to all of them, and they take turns on it, so that a change in the machine's speed hits all alike.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
from pathlib import Path

import engines
import sacrebleu
from measuring import backend, in_own_process, missing, own_process, peak_gigabytes, print_machine, print_table, timed

from transformer_jax.data.readers.corpus import read_aligned

# Ours runs at its default.
BATCH_SIZES = {
    "ours": [None],
    "ctranslate2": [32, 64, 128],
    "ctranslate2_workers": [32, 64],
    "ctranslate2_int8": [64],
    "transformers": [32, 64],
}
GPU_BATCH_SIZES = [128, 512]
_translate = None


def load(engine, *arguments):
    global _translate
    _translate = getattr(engines, engine)(*arguments)


def run(*arguments):
    return timed(_translate, *arguments)


def start_peer(process, settings, sentence, on_gpu):
    """Exports the model for it, loads that and tries it. Returns why it cannot run here, if it cannot."""
    engine, model, folder, *_ = settings
    form, modules = (
        ("huggingface", ("transformers", "torch")) if engine == "transformers" else ("ctranslate2", ("ctranslate2",))
    )
    if reason := missing(*modules):
        return reason
    try:
        if on_gpu and not process.submit(engines.sees_a_gpu, engine).result():
            return "it cannot use the GPU"
        if not Path(folder, form).exists():
            in_own_process(engines.export, model, folder, [form])
        process.submit(load, *settings).result()
        process.submit(run, [sentence], 1, 1).result()
    except Exception as error:  # CTranslate2 needs CUDA 12's libraries on a GPU, for one.
        return repr(error)
    return None


def measure(processes, parts, references, beams, singles, on_gpu):
    def call(engine, sentences, batch):
        return processes[engine].submit(run, sentences, beams, batch).result()

    batch, compiling = {}, {}
    for engine in processes:
        sizes = GPU_BATCH_SIZES if on_gpu and engine != "ours" else BATCH_SIZES[engine]
        trials = {size: call(engine, parts[0], size)[1] for size in sizes}
        batch[engine] = min(trials, key=trials.get)
        compiling[engine] = f"{trials[None] - call(engine, parts[0], None)[1]:.1f}" if engine == "ours" else ""
    if on_gpu and "ours" in processes:  # A part that needs one more shape would time its compilation, and little else.
        for part in parts[1:]:
            call("ours", part, None)
    rounds = [{engine: call(engine, part, batch[engine]) for engine in processes} for part in parts[1:]]
    for engine, process in processes.items():
        outputs = [text for results in rounds for text in results[engine][0]]
        speeds = [len(results[engine][0]) / results[engine][1] for results in rounds]
        latencies = [call(engine, [sentence], batch[engine])[1] for sentence in parts[1][:singles]]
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
    parser.add_argument("--sentences", type=int, default=250, help="in each part")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--singles", type=int, default=11, help="sentences to time alone, for the latency")
    parser.add_argument("--output-length", type=int, help="the tokens in every output")
    arguments = parser.parse_args()
    # The peers use one GPU, so ours gets no more.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    size, (sources, references) = arguments.sentences, read_aligned(arguments.source, arguments.reference)
    count = arguments.rounds + 1
    if size * count > len(sources):
        parser.error(f"{count} parts of {size} sentences need a longer file")
    # Dealt out in turn, so that all parts have the same mix of topics and lengths.
    parts = [sources[start::count][:size] for start in range(count)]
    references = [line for start in range(1, count) for line in references[start::count][:size]]

    print_machine(*(name for name in ("ctranslate2", "transformers") if name in arguments.engines))
    on_gpu, processes, rows = in_own_process(backend) == "gpu", {}, []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        prefix = arguments.source_prefix or in_own_process(engines.export, arguments.model, folder, [])
        for engine in arguments.engines:
            process = stack.enter_context(own_process())
            settings = (engine, arguments.model, folder, prefix, arguments.output_length)
            if engine == "ours":
                process.submit(load, *settings).result()
            elif reason := start_peer(process, settings, sources[0], on_gpu):
                print(f"{engine} is left out: {reason}\n", flush=True)
                continue
            processes[engine] = process
        for beams in arguments.beams:
            rows += measure(processes, parts, references, beams, arguments.singles, on_gpu)
    print_table(
        ["Engine", "Beam", "Batch", "Sentences a second", "BLEU", "One sentence, ms", "Compiling, s", "Peak GB"], rows
    )


if __name__ == "__main__":
    main()
