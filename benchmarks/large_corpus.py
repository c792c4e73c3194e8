"""Time and memory to prepare a synthetic corpus of WMT's size under `base.yaml`, and the loader's speed after."""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from measuring import in_own_process, peak_gigabytes, print_machine, print_table, timed

WORD_FORMS = 500_000


def write_corpus(folder, pairs):
    """Words of random syllables, with Zipf's frequencies, in sentences of about 25 words."""
    random = np.random.RandomState(0)
    lengths = random.gamma(3.2, 7.8, pairs)
    for language, consonants in (("en", "bcdfghlmnprstvwy"), ("de", "bdfghklmnrßstwzj")):
        syllables = np.array([a + b + c for a in consonants for b in "aeiou" for c in ("", "n", "r", "s")], object)
        sizes = 1 + (np.log10(np.arange(1, WORD_FORMS + 1)) / 1.6).astype(int)
        words = np.array(["".join(syllables[random.randint(len(syllables), size=size)]) for size in sizes], object)
        with (folder / f"train.{language}").open("w", encoding="utf-8") as file:
            for chunk in np.array_split(lengths, max(1, pairs // 50_000)):
                counts = np.maximum(1, chunk * random.lognormal(0, 0.12, len(chunk))).astype(int)
                drawn = words[(WORD_FORMS ** random.rand(counts.sum())).astype(int) - 1].tolist()
                file.writelines(
                    " ".join(drawn[end - count : end]) + ".\n"
                    for end, count in zip(counts.cumsum(), counts, strict=True)
                )


def prepare_and_load(folder):
    from transformer_jax.checkpoints.description import Bundle
    from transformer_jax.config.loading import read_config
    from transformer_jax.model.config import TransformerConfig
    from transformer_jax.runtime.allocator import keep_freed_memory
    from transformer_jax.runtime.mesh import make_mesh
    from transformer_jax.tasks.translation import Translation

    keep_freed_memory()
    base = Path(__file__).parents[1] / "configs/base.yaml"
    no_validation = ["data.valid=null", "data.split.valid=0"]
    config = read_config(str(base), [f"data.dir={folder}", *no_validation, f"output_dir={folder}/run"])
    task, reading = timed(Translation, config)
    tokenizer, learning = timed(task.tokenizer)
    bundle = Bundle(task.model(TransformerConfig()), {}, tokenizer)
    feed, encoding = timed(task.feed, bundle, make_mesh(), 0, config.folder / "cache")
    stream = feed.stream(None)
    segments, loading = timed(lambda: [loaded.batch.tgt_segments for loaded in itertools.islice(stream, 1000)])
    tokens, slots = np.sum([(np.count_nonzero(own), own.size) for own in segments], axis=0)
    stream.close()
    return (
        f"{feed.corpora[0].kept.target.lengths.mean():.1f}",
        *(f"{seconds:.0f}" for seconds in (reading, learning, encoding, reading + learning + encoding)),
        f"{peak_gigabytes():.2f}",
        f"{tokens / loading:,.0f}",
        f"{tokens / slots:.1%}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", type=int, default=[450_000, 4_500_000])
    rows = []
    print_machine("sentencepiece")
    for pairs in parser.parse_args().pairs:
        with tempfile.TemporaryDirectory() as folder:
            in_own_process(write_corpus, Path(folder), pairs)
            megabytes = sum(path.stat().st_size for path in Path(folder).iterdir()) // 10**6
            rows.append((f"{pairs:,}", megabytes, *in_own_process(prepare_and_load, folder)))
    header = ["Pairs", "MB", "Tokens a target", "Checking, s", "Learning pieces, s", "Tokenizing, s", "In all, s"]
    print_table([*header, "Peak GB", "Loader, target tokens a second", "Slots filled"], rows)
