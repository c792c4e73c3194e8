"""What cuDNN's bfloat16 copy of a relative position bias does to BLEU. All else stays in float32."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import sacrebleu
from measuring import print_table

import transformer_jax as tj
from transformer_jax.data.readers.text import read_aligned


def compare(name, sources, references):
    model, exact, tokenizer = tj.load(name)
    tokenizer = tokenizer.with_source_prefix(tokenizer.source_prefix or "translate English to German:")

    def round_bias(path, weight):
        is_bias = "relative_bias" in jax.tree_util.keystr(path)
        return weight.astype(jnp.bfloat16).astype(weight.dtype) if is_bias else weight

    rounded = jax.tree.map_with_path(round_bias, exact)
    change = max(jax.tree.leaves(jax.tree.map(lambda a, b: float(abs(a - b).max()), exact, rounded)))
    texts = [tj.Translator(model, exact, tokenizer).translate(sources, raw=True, beam_size=1)]
    texts.append(tj.Translator(model, rounded, tokenizer).translate(sources, raw=True, beam_size=1))
    bleus = (f"{sacrebleu.corpus_bleu(outputs, [references]).score:.2f}" for outputs in texts)
    return name, f"{change:.3f}", f"{sum(map(str.__eq__, *texts))} of {len(sources)}", *bleus


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Multi30k's folder")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--sentences", type=int, default=500, help="from the start of the validation set")
    args = parser.parse_args()
    sides = [side[: args.sentences] for side in read_aligned(*(args.data / f"val.{n}.gz" for n in ("en", "de")))]
    header = ["Model", "Largest change of a bias", "Equal texts", "BLEU", "BLEU with the rounded bias"]
    print_table(header, [compare(name, *sides) for name in args.models])


if __name__ == "__main__":
    main()
