"""Decoding time of a user's layers and attention hooks, as a ratio to the standard layer's. The weights are random."""

import argparse
import dataclasses
import time
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp

import transformer_jax as tj
from transformer_jax.data.synthetic import synthetic_pairs


@tj.register("decoder_layer", "benchmark_from_modules")
class FromModules(nn.Module):
    config: tj.TransformerConfig

    @nn.compact
    def __call__(self, x, memory, mask, memory_mask):
        d_model, heads = self.config.d_model, self.config.num_heads
        x = nn.LayerNorm()(x + tj.MultiHeadAttention(d_model, heads)(x, mask=mask))
        x = nn.LayerNorm()(x + tj.MultiHeadAttention(d_model, heads)(x, memory, mask=memory_mask))
        return nn.LayerNorm()(x + tj.FeedForward(d_model, self.config.d_ff)(x))


@tj.register("decoder_layer", "benchmark_subclass")
class Subclass(tj.DecoderLayer):
    def __call__(self, *inputs, **options):
        return super().__call__(*inputs, **options) * 1.01


@tj.register("attention", "benchmark_alibi")
def alibi(config, is_cross):
    slopes = 2.0 ** (-8 * jnp.arange(1, config.num_heads + 1) / config.num_heads)[:, None, None]
    return tj.MultiHeadAttention.from_config(config, score_bias=None if is_cross else lambda q, k: -slopes * abs(q - k))


@tj.register("attention", "benchmark_qk_norm")
def qk_norm(config):
    return tj.MultiHeadAttention.from_config(config, query_transform=tj.RMSNorm(), key_transform=tj.RMSNorm())


VARIANTS = {
    "standard": {},
    "layer built from tj modules": {"decoder_layer": "benchmark_from_modules"},
    "subclass of DecoderLayer": {"decoder_layer": "benchmark_subclass"},
    "ALiBi through score_bias": {"attention": "benchmark_alibi", "positions": "none"},
    "QK-norm through the transforms": {"attention": "benchmark_qk_norm"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d-model", type=int, default=256)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--sentences", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64, help="the length of every output")
    parser.add_argument("--beam-sizes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--variants", type=int, default=len(VARIANTS), help="how many of them to measure")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Every output is cut off at --tokens.

    pairs = synthetic_pairs(max(300, args.sentences), seed=0)
    tokenizer = tj.Tokenizer.train([text for pair in pairs for text in pair], vocab_size=400)
    sources = [source for source, _ in pairs[: args.sentences]]
    standard = tj.TransformerConfig(
        src_vocab_size=tokenizer.vocab_size,
        tgt_vocab_size=tokenizer.vocab_size,
        d_model=args.d_model,
        d_ff=4 * args.d_model,
        num_heads=4,
        num_encoder_layers=args.layers,
        num_decoder_layers=args.layers,
    )
    translators = {}
    for name, changes in list(VARIANTS.items())[: args.variants]:
        model = tj.Transformer(dataclasses.replace(standard, **changes))
        variables = jax.jit(model.init)(jax.random.key(0), *model.example_inputs())
        translators[name] = tj.Translator(model, variables, tokenizer)

    for beam_size in args.beam_sizes:
        seconds = {name: [] for name in translators}
        for _ in range(1 + args.rounds):  # The first round compiles.
            for name, translator in translators.items():
                start = time.perf_counter()
                translator.search(
                    sources, raw=True, beam_size=beam_size, min_length=args.tokens, max_length=args.tokens
                )
                seconds[name].append(time.perf_counter() - start)
        for name, times in seconds.items():
            best = min(times[1:])
            print(
                f"beam {beam_size}, {name}: {best:.3f} s, {best / min(seconds['standard'][1:]):.2f} times the standard"
            )


if __name__ == "__main__":
    main()
