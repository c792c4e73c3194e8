"""Time and memory to prepare a synthetic corpus of WMT's size under `base.yaml`, and the data loader's speed."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from measuring import in_new_process, peak_gigabytes, print_machine, print_table, timed

BASE_CONFIG = Path(__file__).parents[1] / "configs/base.yaml"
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


def prepare_and_load(folder, vocab_size, num_batches):
    from transformer_jax.config.loading import read_config
    from transformer_jax.runtime.allocator import keep_freed_memory
    from transformer_jax.runtime.mesh import make_mesh
    from transformer_jax.training.loss import segments_of
    from transformer_jax.training.setup import prepare_run

    keep_freed_memory()
    settings = [f"data.dir={folder}", "data.valid=null", "data.split.valid=0", "validation={}"]
    settings += [f"tokenizer.vocab_size={vocab_size}", f"output_dir={folder}/run"]
    (setup, _), preparing = timed(prepare_run, read_config(str(BASE_CONFIG), settings))
    (loader, _), tokenizing = timed(setup.open_data, make_mesh())
    segments, loading = timed(lambda: [segments_of(loaded.batch) for loaded in loader.stream(num_batches)])
    tokens, positions = np.sum([(np.count_nonzero(array), array.size) for array in segments], axis=0)
    return (
        *(f"{seconds:.0f}" for seconds in (preparing, tokenizing, preparing + tokenizing)),
        f"{peak_gigabytes():.2f}",
        f"{tokens / loading:,.0f}",
        f"{tokens / positions:.1%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", type=int, default=[450_000, 4_500_000])
    parser.add_argument("--vocab-size", type=int, default=37_000)
    parser.add_argument("--batches", type=int, default=1000, help="to take from the data loader")
    args, rows = parser.parse_args(), []
    print_machine("sentencepiece")
    for pairs in args.pairs:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_corpus, Path(folder), pairs)
            megabytes = sum(path.stat().st_size for path in Path(folder).iterdir()) // 10**6
            results = in_new_process(prepare_and_load, folder, args.vocab_size, args.batches)
            rows.append((f"{pairs:,}", megabytes, *results))
    header = ["Pairs", "MB", "Reading and training the tokenizer, s", "Tokenizing, s", "Total, s", "Peak GB"]
    print_table([*header, "Data loader, target tokens/s", "Packing efficiency"], rows)


if __name__ == "__main__":
    main()
