"""The train step with JAX's real cuDNN primitives, lowered for CUDA on a machine with no GPU."""

import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from h100_compiler import _OPTIONS, h100s
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import Mesh

import transformer_jax as tj
from transformer_jax.checkpoints.shapes import initial_shapes
from transformer_jax.ops.muon import scale_by_muon
from transformer_jax.runtime import sharding
from transformer_jax.runtime.mesh import mesh_from_devices

ROWS, SOURCE, TARGET, HEADS, WIDTH = 16, 24, 40, 4, 8


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """These two ask the card. The other checks of shapes and dtypes stay."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: float(capability) <= 9)


def traced_step(
    mesh, dtype=jnp.bfloat16, lengths=(SOURCE, TARGET), how=None, optimizer=None, is_packed=True, **options
):
    sizes = {"src_vocab_size": 64, "tgt_vocab_size": 64, "d_model": HEADS * WIDTH, "num_heads": HEADS, "d_ff": 64}
    config = tj.TransformerConfig(**sizes, num_encoder_layers=1, num_decoder_layers=1, **options)
    model = tj.Transformer(config, dtype=dtype, activation_dtype=dtype, attention_backend="cudnn").clone(**how or {})
    optimizer, scaled = optimizer or optax.sgd(0.1), dtype == jnp.float16
    state = jax.eval_shape(
        lambda params: tj.TrainState.create(params, optimizer, loss_scale=scaled), initial_shapes(model)
    )
    if mesh:
        state = jax.tree.map(lambda shape, place: shape.update(sharding=place), state, tj.shardings(state, mesh))
    rows = mesh and sharding.batch_sharding(mesh)
    src, tgt = (jax.ShapeDtypeStruct((ROWS, length), jnp.int32, sharding=rows) for length in lengths)
    batch = tj.Batch(src, tgt, tgt, src if is_packed else None, tgt)
    return jax.jit(tj.make_train_step(model, optimizer, mesh=mesh)).trace(state, batch)


def cudnn_calls(traced):
    """For the forward and the backward kernels, each call's operands, such as "16x24x4x8xbf16"."""
    text, calls = traced.lower(lowering_platforms=("cuda",)).as_text(), {"": [], "Backward": []}
    assert "CustomSPMDPartitioning" not in text  # Its address in the program would defeat the compilation cache.
    for direction, operands in re.findall(r"@__cudnn\$fmha\w*?(Backward|)\(.* : \((.*?)\) ->", text):
        calls[direction].append(re.findall(r"tensor<(\w+)>", operands))
    return calls[""], calls["Backward"]


def check_calls(traced, rows=ROWS, heads=HEADS, key_heads=None, dtype="bf16", forward_passes=1):
    """Every kernel gets one device's rows and heads, a mask that the heads share, and 16-bit inputs and cotangents."""
    forward, backward = cudnn_calls(traced)
    expected, expected_backward = [], []
    for queries, keys in ((SOURCE, SOURCE), (TARGET, TARGET), (TARGET, SOURCE)):
        query, key = f"{rows}x{queries}x{heads}x{WIDTH}x{dtype}", f"{rows}x{keys}x{key_heads or heads}x{WIDTH}x{dtype}"
        mask, statistics = f"{rows}x1x{queries}x{keys}x{dtype}", f"{rows}x{heads}x{queries}xf32"
        expected.append([query, key, key, mask])
        expected_backward.append([query, key, key, statistics, query, mask, query])
    assert sorted(forward) == sorted(expected * forward_passes) and sorted(backward) == sorted(expected_backward)


def test_on_one_device_with_grouped_keys_and_odd_lengths():
    check_calls(traced_step(None, lengths=(SOURCE - 1, TARGET - 1), num_kv_heads=2), key_heads=2)


def test_full_rows_share_a_relative_bias_and_packed_rows_get_a_copy_each():
    mesh = mesh_from_devices(jax.devices()[:4], data=2, tensor=2)
    for is_packed, rows in ((False, 1), (True, ROWS // 2)):
        forward, _ = cudnn_calls(traced_step(mesh, is_packed=is_packed, positions="relative"))
        biases = {operand for operands in forward for operand in operands[3:]}
        assert {f"{rows}x{HEADS // 2}x{length}x{length}xbf16" for length in (SOURCE, TARGET)} <= biases


def test_on_a_mesh_each_device_gets_its_rows_and_heads():
    check_calls(traced_step(mesh_from_devices(jax.devices()[:8], 2, 2, 2)), rows=ROWS // 4, heads=HEADS // 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "devices", "rows", "heads"),
    [("data", 8, 2, 4), ("fsdp", 4, 4, 4), ("tensor", 4, 16, 1), ("tensor", 8, 16, 4), ("batch", 4, 4, 4)],
)
def test_on_each_kind_of_axis(axis, devices, rows, heads):
    check_calls(traced_step(Mesh(jax.devices()[:devices], axis)), rows, heads)


@pytest.mark.slow
def test_with_scanned_and_rematerialised_layers():
    traced = traced_step(mesh_from_devices(jax.devices()[:4], fsdp=4), how={"scan_layers": True, "remat": True})
    check_calls(traced, rows=ROWS // 4, forward_passes=2)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "name"), [(jnp.bfloat16, "bf16"), (jnp.float16, "f16")])
def test_beside_float32_activations(dtype, name):
    check_calls(traced_step(None, dtype, how={"activation_dtype": jnp.float32}), dtype=name)


@pytest.mark.h100
@pytest.mark.parametrize("axes", [{"data": 1}, {"data": 2, "fsdp": 2, "tensor": 2}], ids=str)
def test_xlas_gpu_compiler_partitions_and_compiles_the_step(axes):
    mesh = mesh_from_devices(h100s(math.prod(axes.values())), **axes)
    muon = optax.partition({2: scale_by_muon(), 1: optax.identity()}, lambda params: jax.tree.map(jnp.ndim, params))
    text = traced_step(mesh, optimizer=muon).lower().compile(_OPTIONS).as_text()
    outputs = re.findall(r'= \(bf16\[(\d+),(\d+),.*custom_call_target="__cudnn\$fmha', text)
    assert outputs == [(str(ROWS // sharding.num_batch_shards(mesh)), str(HEADS // mesh.shape["tensor"]))] * 6
