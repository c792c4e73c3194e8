"""An encoder loaded alone in each dtype: its hidden states against transformers' in float32, and its memory."""

import argparse
import warnings

import numpy as np
from measuring import in_new_process, peak_gigabytes, print_table

TEXTS = [
    "A photograph of an astronaut riding a horse on the moon, in the style of an old postcard.",
    "Two dogs run through the snow.",
]


def theirs(name):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        encoder = transformers.AutoModelForTextEncoding.from_pretrained(name, dtype=torch.float32)
        states = torch.stack(encoder(**inputs, output_hidden_states=True).hidden_states)
    return states.numpy()[:, inputs.attention_mask.numpy() == 1]


def ours(name, dtype):
    import jax

    import transformer_jax as tj

    warnings.simplefilter("ignore")
    load = tj.load
    jax.numpy.zeros(1).block_until_ready()
    before = peak_gigabytes()
    encoder, variables, tokenizer = load(name, encoder_only=True, dtype=dtype)
    peak, size = peak_gigabytes() - before, sum(weight.nbytes for weight in jax.tree.leaves(variables)) / 1e9
    ids, mask = tokenizer.encode_batch(TEXTS)
    _, states = jax.jit(lambda variables: encoder.apply(variables, ids, mask, return_hidden_states=True))(variables)
    return np.stack(states).astype(np.float32)[:, mask], size, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google/flan-t5-small")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    arguments = parser.parse_args()
    expected, rows = in_new_process(theirs, arguments.model), []
    for dtype in arguments.dtypes:
        states, size, peak = in_new_process(ours, arguments.model, dtype)
        errors = abs(states - expected).max((1, 2)) / abs(expected).max((1, 2))
        rows.append((dtype, f"{errors[-1]:.1e}", f"{errors.max():.1e}", f"{size * 1000:.0f}", f"{peak * 1000:.0f}"))
    print_table(("`dtype`", "Output", "Worst layer", "Weights, MB", "Peak memory, MB"), rows)


if __name__ == "__main__":
    main()
