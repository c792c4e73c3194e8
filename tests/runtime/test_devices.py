import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests.commands import losses, records
from tests.models import SIZES
from transformer_jax.checkpoints.shapes import weight_shapes
from transformer_jax.decoding import slot_steps
from transformer_jax.decoding.slots import goals_of
from transformer_jax.runtime import devices as hardware
from transformer_jax.training import compiling, flops
from transformer_jax.training.config import Training
from transformer_jax.training.config_file import read_config
from transformer_jax.training.optimizer import make_optimizer

H100 = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0")
T4 = types.SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
TPU = types.SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_steps_of_base_lower_for_accelerators_with_donated_buffers_and_no_callback(platform):
    config = read_config("configs/base.yaml")
    model = tj.Transformer(tj.TransformerConfig(**config.model.model_dump()), jnp.bfloat16)
    optimizer, params = make_optimizer(config.training, 512), weight_shapes(model)
    state, ids = (
        jax.eval_shape(lambda p: tj.TrainState.create(p, optimizer), params),
        np.zeros((4, 24, 256), np.int32),
    )
    train = tj.make_train_step(model, optimizer).trace(state, tj.Batch(*[ids] * 5))

    program, variables = slot_steps.Program((model,), tj.DecodingOptions(), 2, 3, None), ({"params": params},)
    goals = goals_of([None] * 512, 64, (0, 8))
    slots = slot_steps.empty_slots.eval_shape(
        program, slot_steps.encode.eval_shape(program, variables, ids[0], ids[0]), goals
    )
    decode = slot_steps.decode.trace(program, variables, slots, goals, np.zeros(37000, bool), 0)
    for step in (train, decode):
        text = step.lower(lowering_platforms=(platform,)).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line and "x2048x" in line]
        assert products and all(line.count("xbf16>") == 2 and line.endswith("xf32>") for line in products)
        assert ("tf.aliasing_output" in text or "buffer_donor" in text) and "callback" not in text


@pytest.mark.parametrize(
    ("device", "options", "how"),
    [
        (H100, {}, "bfloat16, cuDNN attention"),
        (H100, {"attention_dropout": 0.1}, "bfloat16, plain attention (cuDNN has no attention dropout)"),
        (H100, {"d_head": 12}, "multiple of 8"),
        (T4, {}, "float32, plain attention"),
        (TPU, {}, "bfloat16, plain attention"),
    ],
)
def test_precision_and_attention_follow_the_device(device, options, how, monkeypatch):
    monkeypatch.setattr(hardware, "fused_mismatch", lambda *_: None)
    model, said = hardware.fit_to_device(tj.Transformer(tj.TransformerConfig(**options)), Training(), device)
    assert how in said and (model.attention_backend == "cudnn") == ("cuDNN attention" in said)


@pytest.mark.parametrize(
    ("flags", "d_model", "precision"),
    [("avx2 avx512_bf16", 512, "bfloat16"), ("avx2 avx512_bf16", 128, "float32"), ("avx2 avx512f", 512, "float32")],
)
def test_a_cpu_takes_bfloat16_only_with_its_instructions_and_a_wide_model(
    flags, d_model, precision, tmp_path, monkeypatch
):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr(hardware, "_CPU_INFO", tmp_path / "cpuinfo")
    model, cpu = (
        tj.Transformer(tj.TransformerConfig(d_model=d_model)),
        types.SimpleNamespace(platform="cpu", device_kind="cpu"),
    )
    assert hardware.fit_to_device(model, Training(), cpu)[0].dtype == getattr(jnp, precision)


def test_a_compiler_option_that_xla_lacks_is_left_out():
    assert not compiling._is_accepted("xla_cpu_no_such_option", "1")
    assert "xla_cpu_scheduler_type" in compiling.compiler_options(tj.Transformer(tj.TransformerConfig(), remat=True))


def test_a_kernel_that_fails_its_trial_is_not_used():
    config = tj.TransformerConfig(**SIZES | {"d_model": 32})
    assert hardware.fused_mismatch(config, "xla") is None
    assert "cudnn failed a trial" in hardware.fit_to_device(tj.Transformer(config), Training(), H100)[1]
    with pytest.raises(tj.InputError, match=r"training\.attention=cudnn cannot be used"):
        hardware.fit_to_device(tj.Transformer(config), Training(attention="cudnn"), T4)


def test_the_flop_count_is_close_to_xlas():
    model = tj.Transformer(tj.TransformerConfig(num_encoder_layers=1, num_decoder_layers=1, dropout=0))
    state, ids = (
        jax.eval_shape(lambda p: tj.TrainState.create(p, optax.sgd(1)), weight_shapes(model)),
        np.ones((64, 16), int),
    )
    counted = tj.make_train_step(model, optax.sgd(1)).lower(state, tj.Batch(*[ids] * 5)).cost_analysis()["flops"]
    assert flops.training_flops(model.config, 1024, 1024) == pytest.approx(counted, rel=0.03)
    assert (flops.peak_flops(Training(), H100), flops.peak_flops(Training(), TPU)) == (989e12, 197e12)


@pytest.mark.gpu
def test_a_gpu_trains_in_bfloat16_with_cudnn_and_resumes(tiny_config, tmp_path, command):
    settings = ["model.d_model=64", "training.peak_tflops=100"]
    assert "bfloat16, cuDNN attention" in command("train", tiny_config, *settings).ok().err
    command("train", tiny_config, *settings, "training.max_steps=30").ok()
    assert (
        losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 1
        and records(tmp_path / "run")[-1]["flops_share"] > 0
    )
