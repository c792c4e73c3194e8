"""Compiles NLLB's beam search with XLA's GPU compiler, at the batch size that a card's memory would give it.

Nothing runs, and neither a GPU nor the weights are needed. The peak is the largest of the compiler's figures for
encoding, admitting and decoding, and of a cache that grows, each with all that stays in memory meanwhile.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from h100_compiler import compile_for_h100, h100s
from measuring import print_table

import transformer_jax as tj
from transformer_jax.checkpoints.shapes import weight_shapes
from transformer_jax.decoding import engine, steps
from transformer_jax.decoding.search_state import constraints_of
from transformer_jax.decoding.slot_shapes import Buckets
from transformer_jax.decoding.steps import Program
from transformer_jax.runtime.memory import bytes_needed
from transformer_jax.runtime.precision import rounded_weights

JAX_SHARE = 0.75  # Of a card's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.
SLOTS_WITHOUT_A_LIMIT = 512
# d_model, layers in each stack, d_ff; the card's GB, and the dtype that the usual card of that size takes.
MODELS = {"NLLB-600M": ((1024, 12, 4096), 16, jnp.float16), "NLLB-3.3B": ((2048, 24, 8192), 24, jnp.bfloat16)}


def nllb(d_model, layers, d_ff, dtype):
    config = tj.TransformerConfig(
        src_vocab_size=256206, tgt_vocab_size=256206, d_model=d_model, num_heads=16, d_ff=d_ff, max_len=1024,
        num_encoder_layers=layers, num_decoder_layers=layers, positions="fairseq", pre_norm=True,
        share_embeddings=True, tie_output=True, output_bias=False,
    )  # fmt: skip
    return tj.Transformer(config, dtype=dtype, activation_dtype=dtype)


def size(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def search_memory(model, card_bytes, length):
    """The batch size, and the bytes of the weights, of the library's estimate with them, and of the compiled peak."""
    device = jax.sharding.SingleDeviceSharding(h100s(1)[0])

    def needed(function, *arguments):
        def placed(leaf):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=device) if hasattr(leaf, "shape") else leaf

        return bytes_needed(compile_for_h100(function, program, *jax.tree.map(placed, arguments)))

    program = Program((model,), tj.DecodingOptions(beam_size=4, n_best=4), eos_id=2, steps_per_check=4)
    variables = ({"params": jax.eval_shape(functools.partial(rounded_weights, model), weight_shapes(model))},)
    most = engine.fitting_slots(program, SLOTS_WITHOUT_A_LIMIT, JAX_SHARE * card_bytes - size(variables))
    buckets = Buckets(most, 4)
    shape, shorter = (buckets.for_slots(room, 10**6) for room in (length, length // 2))
    ids = np.zeros(buckets.for_sources(length, 10**6), np.int32)
    sources = steps.encode.eval_shape(program, variables, ids, ids, ids.size)
    layout, group = steps.Layout.of(sources, (0, 8)), 1 + 2 * program.max_empty_slots(shape[0])
    slots, old_slots = (steps.empty_slots.eval_shape(program, layout, one) for one in (shape, shorter))
    new = (np.zeros((3, group), np.int32), constraints_of([], group, shape[1], (0, 8)))
    masks = (np.zeros(model.config.tgt_vocab_size, bool), np.ones(shape[0], bool))
    peak = max(
        needed(steps.encode, variables, ids, ids, ids.size) + size((slots, sources)),
        needed(steps.admit, slots, sources, *new) + size(variables),
        needed(steps.decode, variables, slots, *masks) + size(sources),
        size((variables, sources, old_slots, slots)),
    )
    return shape[0], size(variables), size(variables) + engine.peak_bytes(program, most), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[64, 256])
    arguments, rows = parser.parse_args(), []
    for name in arguments.models:
        sizes, card, dtype = MODELS[name]
        for length in arguments.lengths:
            sentences, *memory = search_memory(nllb(*sizes, dtype), card * 1e9, length)
            gigabytes = [f"{own / 1e9:.1f}" for own in (*memory, JAX_SHARE * card * 1e9)]
            rows.append((name, jnp.dtype(dtype).name, card, length, sentences, *gigabytes))
    header = ["Model", "dtype", "Card, GB", "Length", "Sentences", "Weights, GB", "Planned, GB", "Compiled peak, GB"]
    print_table([*header, "JAX's limit, GB"], rows)


if __name__ == "__main__":
    main()
