"""Small steps, compiled by XLA's real GPU compiler. Nothing runs."""

import functools
import math

import decoding_memory
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from h100_compiler import STAND_IN, compile_for_h100, h100s
from kernel_costs import kernels

import transformer_jax as tj
from transformer_jax.checkpoints.shapes import initial_shapes
from transformer_jax.decoding import steps
from transformer_jax.decoding.steps import Program
from transformer_jax.runtime import sharding
from transformer_jax.runtime.mesh import mesh_from_devices
from transformer_jax.runtime.precision import rounded_weights

pytestmark = pytest.mark.h100

ROWS, LENGTH, WIDTH, VOCAB = 64, 96, 256, 4000
SIZES = {"src_vocab_size": VOCAB, "tgt_vocab_size": VOCAB, "d_model": WIDTH, "d_ff": 1024, "num_heads": 4}


def tuned(depth=1, **how):
    layers = {"num_encoder_layers": depth, "num_decoder_layers": depth}
    config = tj.TransformerConfig(**SIZES, **layers, share_embeddings=True, tie_output=True)
    return tj.Transformer(config, dtype=jnp.bfloat16, attention_backend="cudnn").clone(**how)


def placed(tree, mesh, rules=tj.SHARDING_RULES):
    shardings = tj.shardings(tree, mesh, rules)
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree, shardings
    )


def train_step(model, rows=ROWS, **axes):
    mesh, optimizer = mesh_from_devices(h100s(math.prod(axes.values())), **axes), optax.adam(1e-3)
    state = placed(jax.eval_shape(lambda params: tj.TrainState.create(params, optimizer), initial_shapes(model)), mesh)
    ids = jax.ShapeDtypeStruct((rows, LENGTH), jnp.int32, sharding=sharding.batch_sharding(mesh))
    return compile_for_h100(
        jax.jit(tj.make_train_step(model, optimizer, mesh=mesh), donate_argnums=0), state, tj.Batch(*[ids] * 5)
    ).as_text()


def results(compiled, *kinds):
    return [(dtype, shape) for kernel in compiled if kernel.kind in kinds for dtype, shape in kernel.results]


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_train_step_writes_no_float32_activation_but_the_embeddings_gradient(fsdp):
    # With half as many rows on a device, XLA chooses to write some of these small arrays after all.
    text, tokens = train_step(tuned(), ROWS * fsdp, fsdp=fsdp), ROWS * LENGTH
    written = results(kernels(text), "matmul", "fusion")
    widths = [math.prod(shape) / tokens for dtype, shape in written if dtype == "f32"]
    assert not {1024, VOCAB} & set(widths) and widths.count(WIDTH) <= 2 * fsdp
    assert ("bf16", [tokens, VOCAB]) in written
    assert text.count(f'custom_call_target="{STAND_IN}"') == 6 and text.count('"epilogue":"BIAS_RELU"') == 2


def test_cudnn_gets_a_bfloat16_gradient_beside_float32_activations():
    assert STAND_IN in train_step(tuned(activation_dtype=jnp.float32))  # The stand-in refuses any other.


@pytest.mark.parametrize("remat", [False, True])
def test_weights_are_gathered_in_bfloat16_a_layer_at_a_time_in_both_passes(remat):
    compiled = kernels(train_step(tuned(3, scan_layers=True, remat=remat), fsdp=8))
    assert {dtype for dtype, shape in results(compiled, "all-gather") if shape != [ROWS, LENGTH]} == {"bf16"}
    layers, table = 3 * (12 * WIDTH**2 + 4 * WIDTH * 1024), VOCAB * WIDTH
    in_loops = sum(
        kernel.runs * kernel.bytes for kernel in compiled if kernel.kind == "all-gather" and kernel.runs == 3
    )
    outside = sum(kernel.bytes for kernel in compiled if kernel.kind == "all-gather" and kernel.runs == 1)
    assert in_loops == 2 * 2 * layers and outside == pytest.approx(2 * table, rel=0.05)
    assert {dtype for dtype, _ in results(compiled, "reduce-scatter", "all-reduce")} <= {"f32", "s32"}
    assert len(results(compiled, "all-to-all", "collective-permute")) <= 2  # The two embeddings' gradients.


@pytest.mark.parametrize("tensor", [2, 8], ids=["dividing the heads", "not dividing them"])
def test_a_train_step_compiles_for_a_tensor_axis(tensor):
    compiled = kernels(train_step(tuned(), data=8 // tensor, tensor=tensor))
    rows, heads = ROWS * tensor // 8, 4 // tensor or 4
    assert ("bf16", [rows, LENGTH, heads, 64]) in results(compiled, "fusion")


def test_a_decode_step_rounds_no_weight_keeps_a_bfloat16_cache_and_syncs_every_four_tokens():
    model, mesh = tuned(attention_backend="plain"), mesh_from_devices(h100s(1))
    variables = ({"params": jax.eval_shape(functools.partial(rounded_weights, model), initial_shapes(model))},)
    program, ids = Program((model,), tj.DecodingOptions(), 3, steps_per_check=4), np.zeros((4, 64), np.int32)
    sources = steps.encode.eval_shape(program, variables, ids, ids, ids.size)
    slots = steps.empty_slots.eval_shape(program, steps.Layout.of(sources, (0, 8)), (48, 64))
    arguments = placed((variables, slots, np.zeros(VOCAB, bool), np.ones(48, bool)), mesh, ())
    text = compile_for_h100(steps.decode, program, *arguments).as_text()
    # The host reads the condition only of a loop whose trip count is not known.
    loops = [line for line in text.splitlines() if " while(" in line]
    assert sum("known_trip_count" not in line for line in loops) == 1 and '"known_trip_count":{"n":"4"}' in text
    written = results(kernels(text), "matmul", "fusion")
    assert not [shape for _, shape in written if math.prod(shape) in (WIDTH * 1024, WIDTH * VOCAB)]
    assert {dtype for dtype, shape in written if math.prod(shape) == 48 * 4 * 64 * WIDTH} == {"bf16"}


def test_a_search_fits_the_memory_that_was_planned_for_it_and_the_card():
    model, card = decoding_memory.nllb(1024, 2, 4096, jnp.float16), 4e9
    sentences, _, planned, peak = decoding_memory.search_memory(model, card, 256)
    assert 1 < sentences < 256 and planned / 2 < peak <= planned <= decoding_memory.JAX_SHARE * card


def test_the_estimate_counts_a_loops_matmuls_and_only_the_slices_that_it_reads():
    def chain(x, weights):
        return jax.lax.scan(lambda x, weight: (x @ weight, None), x, weights)[0]

    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((64, 512), (20, 512, 512))]
    compiled = kernels(compile_for_h100(jax.jit(chain), *placed(arrays, mesh_from_devices(h100s(1)))).as_text())
    assert sum(kernel.runs * kernel.flop for kernel in compiled) == 20 * 2 * 64 * 512 * 512
    assert 1 < sum(kernel.runs * kernel.bytes for kernel in compiled) / (20 * 512 * 512 * 2) < 4
