"""Whisper's speed and word error rate on a CPU beside transformers and faster-whisper: greedy, English, float32.

It runs on a table's clips, and on all of them joined into one recording, with pauses of up to 2 seconds and a minute
of silence in the middle. Every engine gets decoded samples. Each of a peer's settings is first tried on a part of the
audio, and the fastest is timed on the whole. Ours has its defaults, and that trial is its warm-up.
"""

import argparse
import concurrent.futures
import csv
import os
import tempfile
from pathlib import Path

import numpy as np
from measuring import in_new_process, new_process, peak_gigabytes, print_machine, print_table, timed, worker

RATE, CLIPS_PER_TURN = 16_000, 32
# Each setting's name, with the arguments of the engine's function below.
SETTINGS = {
    "ours": {"clips": {"defaults": {}}, "joined": {"defaults": {}}},
    "transformers": {
        "clips": {f"batches of {size}": {"size": size} for size in (4, 16)},
        "joined": {"sequential": {"size": None}, "chunks in batches of 8": {"size": 8}},
    },
    "faster_whisper": {
        "clips": {
            f"{name}{', MKL' * mkl}": arguments | {"mkl": mkl}
            for name, arguments in {"a thread for each core": {"threads": True}, "batches of 8": {"size": 8}}.items()
            for mkl in (False, True)
        },
        "joined": {"sequential": {}, "batches of 8": {"size": 8}, "batches of 8, MKL": {"size": 8, "mkl": True}},
    },
}


def read_table(table, count=None):
    """The samples and the texts of the first `count` clips."""
    import transformer_jax as tj

    with table.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[:count]
    return [tj.read_audio(table.parent / row["audio"]) for row in rows], [row["text"] for row in rows]


def joined(clips, silence=60):
    pauses = np.random.default_rng(0).uniform(0.2, 2, len(clips))
    pauses[len(clips) // 2] += silence
    return np.concatenate([np.pad(clip, (0, int(RATE * pause))) for clip, pause in zip(clips, pauses, strict=True)])


def ours(model, _):
    import transformer_jax as tj
    from transformer_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()  # As the command does. The peers get the same setting.
    transcriber = tj.Transcriber.load(model, precision="float32")
    return lambda recordings: transcriber.transcribe(recordings, language="en")


def transformers(model, _, size):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32).eval()
    processor = transformers.WhisperProcessor.from_pretrained(model)
    asked = {"num_beams": 1} | ({"language": "en"} if peer.generation_config.is_multilingual else {})
    window = processor.feature_extractor.n_samples

    def generate(recordings, **options):
        long = {"truncation": False, "padding": "longest"} if options else {}
        inputs = processor(recordings, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **long)
        return [text.strip() for text in processor.batch_decode(peer.generate(**inputs, **asked, **options), True)]

    @torch.inference_mode()
    def run(recordings):
        if max(map(len, recordings)) <= window:
            return [text for i in range(0, len(recordings), size) for text in generate(recordings[i : i + size])]
        if size is None:
            return generate(recordings, return_timestamps=True)
        parts = {"model": peer, "tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
        pipeline = transformers.pipeline("automatic-speech-recognition", **parts, device="cpu")
        options = {"chunk_length_s": window / RATE, "batch_size": size, "generate_kwargs": asked}
        return [pipeline(recording, **options)["text"].strip() for recording in recordings]

    return run


def faster_whisper(_, exported, size=None, threads=False, mkl=False):
    os.environ |= {"CT2_USE_MKL": "1"} if mkl else {}  # On AMD processors, CTranslate2 does not choose it by itself.
    import faster_whisper

    cores = os.cpu_count()
    workers = cores if threads else 1
    peer = faster_whisper.WhisperModel(
        exported, "cpu", compute_type="float32", cpu_threads=cores // workers, num_workers=workers
    )
    asked = {"language": "en", "beam_size": 1, "temperature": 0.0, "condition_on_previous_text": False}

    def one(recording):
        is_long = len(recording) > peer.feature_extractor.n_samples
        segments, _ = peer.transcribe(recording, **asked, without_timestamps=not is_long, vad_filter=is_long)
        return "".join(segment.text for segment in segments).strip()

    def batched(recordings):
        ends = np.cumsum([len(recording) for recording in recordings]) / RATE
        clips = [{"start": start, "end": end} for start, end in zip([0, *ends], ends, strict=False)]
        segments, _ = faster_whisper.BatchedInferencePipeline(peer).transcribe(
            np.concatenate(recordings), **asked, batch_size=size, clip_timestamps=clips if len(clips) > 1 else None
        )
        texts = [""] * len(recordings)
        for segment in segments:
            texts[np.searchsorted(ends, segment.start + 0.05).clip(max=len(ends) - 1)] += segment.text
        return [text.strip() for text in texts]

    pool = concurrent.futures.ThreadPoolExecutor(workers)
    return batched if size else lambda recordings: list(pool.map(one, recordings))


def start(engine, arguments, settings, warm_up, trial):
    """The seconds of a first call, and of the trial after it."""
    if engine != "ours":
        from transformer_jax.runtime.allocator import keep_freed_memory

        keep_freed_memory()
    worker.run = globals()[engine](*arguments, **settings)
    return timed(worker.run, trial if engine == "ours" else warm_up)[1], timed(worker.run, trial)[1]


def run(recordings):
    return *timed(worker.run, recordings), peak_gigabytes()


def start_fastest(engine, arguments, kind, trial, skipped):
    """The name of the engine's fastest setting, and a process that has it."""
    best, warm_up = None, trial[:2] if kind == "clips" else [trial[0][: len(trial[0]) // 4]]
    for name, settings in SETTINGS[engine][kind].items():
        if any(part in name for part in skipped):
            continue
        process = new_process()
        first, seconds = process.submit(start, engine, arguments, settings, warm_up, trial).result()
        print(f"{kind}, {engine}, {name}: {first:.1f} s to warm up, {seconds:.1f} s in the trial", flush=True)
        if best is None or seconds < best[0]:
            best, process = (seconds, name, process), best and best[-1]
        if process:
            process.shutdown()
    return best[1:]


def take_turns(processes, recordings):
    """Each engine's texts, seconds and peak memory. They alternate, because a shared machine's speed drifts."""
    parts = [recordings[first : first + CLIPS_PER_TURN] for first in range(0, len(recordings), CLIPS_PER_TURN)]
    turns = [[process.submit(run, part).result() for process in processes] for part in parts]
    for process, results in zip(processes, zip(*turns, strict=True), strict=True):
        process.shutdown()
        texts, seconds, gigabytes = zip(*results, strict=True)
        yield [text for part in texts for text in part], sum(seconds), max(gigabytes)


def export(model, folder):
    from transformer_jax.cli.app import run

    assert run(["export", model, folder, "--format", "ctranslate2"]) == 0


def main():
    from transformer_jax.inference.speech.error_rate import word_error_rates

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Whisper model in transformers' format")
    parser.add_argument("table", type=Path, help="a CSV file with the columns audio and text")
    parser.add_argument("--clips", type=int, help="how many to take; default: all")
    parser.add_argument("--trial", type=int, default=16, help="clips on which the settings are tried")
    parser.add_argument("--engines", nargs="+", choices=SETTINGS, default=["faster_whisper", "ours", "transformers"])
    parser.add_argument("--skip", nargs="+", default=[], help="leave out the settings that have these in their names")
    parser.add_argument("--kinds", nargs="+", choices=["clips", "joined"], default=["clips", "joined"])
    args = parser.parse_args()
    print_machine("torch", "transformers", "ctranslate2", "faster-whisper")
    clips, texts = read_table(args.table, args.clips)
    inputs = {
        "clips": (clips[: args.trial], clips, texts),
        "joined": ([joined(clips[: 2 * args.trial], silence=0)], [joined(clips)], [" ".join(texts)]),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(export, args.model, folder)
        for kind in args.kinds:
            trial, recordings, references = inputs[kind]
            chosen = [start_fastest(engine, (args.model, folder), kind, trial, args.skip) for engine in args.engines]
            results = list(take_turns([process for _, process in chosen], recordings))
            our_texts, our_seconds, _ = results[args.engines.index("ours")]
            for engine, (name, _), (outputs, seconds, gigabytes) in zip(args.engines, chosen, results, strict=True):
                speed = f"{sum(map(len, recordings)) / RATE / seconds:.1f}", f"{seconds / our_seconds:.2f}"
                wer = word_error_rates(outputs, references, "en")["wer"]
                equal = f"{sum(map(str.__eq__, outputs, our_texts))} of {len(outputs)}" if kind == "clips" else ""
                rows.append((kind, engine, name, *speed, f"{wer:.2f}", equal, f"{gigabytes:.1f}"))
    print()
    print_table(["Audio", "Engine", "Setting", "Times real time", "Ours over it", "WER", "Equal to ours", "GB"], rows)


if __name__ == "__main__":
    main()
