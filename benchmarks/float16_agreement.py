"""Real pretrained models in float16 against float32: their greedy texts, and one training step's gradient.

`--precision float16` keeps T5's activations in float32. A second row for T5 casts them too, to show an overflow.
"""

import argparse
import warnings
from pathlib import Path

import jax.numpy as jnp
import optax
import sacrebleu
from measuring import print_table

import transformer_jax as tj
from transformer_jax.data.readers.text import read_aligned
from transformer_jax.runtime.precision import is_float16, precision_name

MODELS = ("google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base")
PREFIX = "translate English to German:"


def gradient(model, variables, batch):
    optimizer = optax.chain(optax.trace(0), optax.scale(0))  # Its state is the last gradient.
    state = tj.TrainState.create(variables["params"], optimizer, loss_scale=is_float16(model))
    state, metrics = tj.make_train_step(model, optimizer)(state, batch)
    return state.opt_state[0].trace, metrics


def compare(name, sources, references):
    model, variables, tokenizer = tj.load(name)
    tokenizer, options = tokenizer.with_source_prefix(PREFIX if "t5" in name else ""), {"beam_size": 1}
    references = references if "t5" in name else sources  # BART has learned to copy.
    batch = next(iter(tj.make_batches(sources, references, tokenizer, batch_tokens=256)))
    expected = tj.Translator(model, variables, tokenizer).translate(sources, raw=True, **options)
    exact, _ = gradient(model, variables, batch)
    default = model.clone(dtype=jnp.float16)
    keeps_float32 = default.execution.activation_dtype == jnp.float32
    for half in [default, default.clone(activation_dtype=jnp.float16)] if keeps_float32 else [default]:
        translator = tj.Translator(half, variables, tokenizer)
        outputs, (grads, metrics) = translator.translate(sources, raw=True, **options), gradient(half, variables, batch)
        error = optax.tree.norm(optax.tree.sub(grads, exact)) / optax.tree.norm(exact)
        yield (
            name,
            precision_name(half),
            "no" if is_float16(translator._models[0]) else "yes",
            f"{sum(map(str.__eq__, outputs, expected))} of {len(sources)}",
            *(f"{sacrebleu.corpus_bleu(texts, [references]).score:.2f}" for texts in (outputs, expected)),
            "overflows" if metrics["skipped"] else f"{error:.1e}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Multi30k's folder")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sentences", type=int, default=200, help="from the start of the validation set")
    args = parser.parse_args()
    sides = [side[: args.sentences] for side in read_aligned(*(args.data / f"val.{n}.gz" for n in ("en", "de")))]
    warnings.simplefilter("ignore")
    header = ["Model", "Precision", "Fell back", "Equal texts", "BLEU", "BLEU in float32", "Gradient's relative error"]
    print_table(header, [row for name in args.models for row in compare(name, *sides)])


if __name__ == "__main__":
    main()
