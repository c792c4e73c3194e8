import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests.commands import losses, records
from tests.models import SIZES, random_model
from transformer_jax.checkpoints.shapes import initial_shapes, weight_shapes
from transformer_jax.config.loading import read_config
from transformer_jax.config.resolve import resolve
from transformer_jax.decoding import steps
from transformer_jax.decoding.steps import Program
from transformer_jax.runtime import attention_choice, compiling, precision
from transformer_jax.runtime.attention_choice import failed_trial
from transformer_jax.runtime.devices import peak_flops
from transformer_jax.training.flops import transformer_flops
from transformer_jax.training.optimizer import make_optimizer

H100 = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0")
T4 = types.SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
P100 = types.SimpleNamespace(platform="gpu", device_kind="Tesla P100-PCIE-16GB", compute_capability="6.0")
TPU = types.SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")
CPU = types.SimpleNamespace(platform="cpu", device_kind="cpu")


def fitted(device, asked="auto", lengths=(96, 96), mesh=None, **options):
    model = precision.with_training_precision(tj.Transformer(tj.TransformerConfig(**options)), "auto", device)
    backend, words = attention_choice.choose_attention(model, asked, mesh or tj.make_mesh(), device, [lengths])
    return backend, f"{precision.precision_name(model)}, {words}"


def lowered_matmuls(step, platform="cuda"):
    text = step.lower(lowering_platforms=(platform,)).as_text()
    return [line for line in text.splitlines() if "dot_general" in line]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_steps_of_base_lower_for_accelerators_with_donated_buffers_and_no_callback(platform):
    config = read_config("configs/base.yaml")
    how = {"dtype": jnp.bfloat16, "activation_dtype": jnp.bfloat16, "scan_layers": True}
    model = tj.Transformer(config.architecture(), **how)
    optimizer, params = make_optimizer(config.training, 512), initial_shapes(model)
    state, ids = (
        jax.eval_shape(lambda p: tj.TrainState.create(p, optimizer), params),
        np.zeros((4, 24, 256), np.int32),
    )
    train = jax.jit(tj.make_train_step(model, optimizer), donate_argnums=0).trace(state, tj.Batch(*[ids] * 5))

    program, variables = Program((model,), tj.DecodingOptions(), 3), ({"params": params},)
    sources = steps.encode.eval_shape(program, variables, ids[0], ids[0], ids[0].size)
    slots = steps.empty_slots.eval_shape(program, steps.Layout.of(sources, (0, 8)), (512, 64))
    decode = steps.decode.trace(program, variables, slots, np.zeros(37000, bool), np.ones(512, bool))
    assert {leaf.dtype.name for leaf in jax.tree.leaves((slots.caches[0].past, slots.caches[0].memory))} == {"bfloat16"}
    for step in (train, decode):
        text = step.lower(lowering_platforms=(platform,)).as_text()
        operands = [line.partition("->")[0] for line in text.splitlines() if "dot_general" in line]
        assert operands and all(line.count("xbf16>") == 2 for line in operands)
        assert ("tf.aliasing_output" in text or "buffer_donor" in text) and "callback" not in text


def test_float32_matmuls_are_float32_in_training_and_decoding_unless_the_user_says_otherwise():
    model, variables = random_model(num_decoder_layers=1)
    ids, optimizer = np.ones((2, 8), np.int32), optax.contrib.muon(1.0)
    state, batch = jax.eval_shape(lambda: tj.TrainState.create(variables["params"], optimizer)), tj.Batch(*[ids] * 5)
    program = Program((model,), tj.DecodingOptions(), 3)
    for step in (
        jax.jit(tj.make_train_step(model, optimizer)).trace(state, batch),
        steps.encode.trace(program, (variables,), ids, ids, ids.size),
    ):
        assert {"[HIGHEST, HIGHEST]" in line for line in lowered_matmuls(step)} == {True}
    with jax.default_matmul_precision("tensorfloat32"):
        assert not any(
            "HIGHEST" in line
            for line in lowered_matmuls(jax.jit(tj.make_train_step(model, optimizer)).trace(state, batch))
        )


@pytest.mark.parametrize(
    ("device", "options", "how"),
    [
        (H100, {}, "bfloat16, cuDNN attention"),
        (H100, {"attention_dropout": 0.1}, "bfloat16, plain attention (cuDNN has no attention dropout)"),
        (H100, {"positions": "relative"}, "bfloat16, cuDNN attention"),
        (H100, {"attention_softcap": 50.0}, "plain attention (cuDNN has no soft-capping)"),
        (H100, {"d_head": 12}, "multiple of 8"),
        (T4, {}, "float16, plain attention"),
        (T4, {"positions": "relative"}, "float16 matmuls, plain attention"),
        (P100, {}, "float32, plain attention"),
        (TPU, {}, "bfloat16, plain attention (splash gains only on rows of 512"),
        (TPU, {"asked": "splash"}, "bfloat16, splash attention"),
        (TPU, {"lengths": (1024, 128)}, "bfloat16, splash attention"),
        (TPU, {"lengths": (1024, 128), "positions": "relative"}, "plain attention (splash takes no relative bias)"),
    ],
)
def test_precision_and_attention_follow_the_device(device, options, how, monkeypatch):
    monkeypatch.setattr(attention_choice, "failed_trial", lambda *_: None)
    backend, said = fitted(device, **options)
    assert how in said and f", {backend} attention" in said.lower()


@pytest.mark.parametrize(("device", "dtype"), [(T4, "bfloat16"), (P100, "bfloat16"), (TPU, "float16")])
def test_a_dtype_that_the_device_would_only_emulate_is_refused(device, dtype):
    with pytest.raises(tj.InputError, match=f"{device.device_kind} has no {dtype} matmuls"):
        precision.with_precision(random_model()[0], dtype, device)


@pytest.mark.parametrize("heads", [{"num_heads": 2, "d_head": 64}, {"num_kv_heads": 2}])
def test_heads_that_the_tensor_axis_does_not_divide_take_plain_attention(heads, use_devices):
    use_devices(4)
    backend, said = fitted(H100, mesh=tj.make_mesh(tensor=4), **heads)
    assert backend == "plain" and "mesh.tensor (4) to divide the 2 heads" in said


@pytest.mark.parametrize(
    ("flags", "d_model", "how"),
    [
        ("avx2 avx512_bf16", 512, "bfloat16 matmuls,"),
        ("avx2 avx512_bf16", 128, "float32,"),
        ("avx2 avx512f", 512, "float32,"),
    ],
)
def test_a_cpu_takes_bfloat16_only_with_its_instructions_and_a_wide_model(flags, d_model, how, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr(precision, "_CPU_INFO", tmp_path / "cpuinfo")
    assert fitted(CPU, d_model=d_model)[1].startswith(how)


@pytest.mark.parametrize(
    ("device", "layers", "multiple", "scans"),
    [(CPU, 24, 4, False), (H100, 18, 8, False), (H100, 19, 8, True), (TPU, 24, 128, True)],
)
def test_row_lengths_and_scanning_follow_the_device_unless_they_are_given(device, layers, multiple, scans):
    def chosen(*overrides):
        config = read_config("configs/base.yaml", overrides)
        training = resolve(config, device=device, packs_rows=True, scannable_layers=layers + 6).training
        return training.length_multiple, training.scan_layers

    assert chosen() == chosen("training.scan_layers=null") == (multiple, scans)
    assert chosen("training.length_multiple=16", f"training.scan_layers={not scans}") == (16, not scans)


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA B200", 2250), ("NVIDIA GB200", 2500),
        ("TPU v4", 275), ("TPU v4 lite", 137), ("TPU v5 lite", 197), ("TPU v5e", 197), ("TPU v5p", 459),
        ("TPU7x", 1153.5), ("NVIDIA RTX A1000", None), ("cpu", None),
    ],
)  # fmt: skip
def test_peaks(kind, tflops):
    device = types.SimpleNamespace(device_kind=kind)
    assert peak_flops(device) == (tflops and tflops * 1e12) and peak_flops(device, 7) == 7e12


def test_a_compiler_option_that_xla_lacks_is_left_out():
    assert not compiling._is_accepted("xla_cpu_no_such_option", "1")
    assert "xla_cpu_scheduler_type" in compiling.compiler_options(tj.Transformer(tj.TransformerConfig(), remat=True))


@pytest.mark.parametrize("backend", ["xla", "splash"])
def test_a_sound_kernel_passes_its_trial_on_a_mesh(backend, use_devices):
    use_devices(4)
    config = tj.TransformerConfig(**SIZES | {"d_model": 32, "num_kv_heads": 2})
    assert failed_trial(backend, config, jnp.bfloat16, tj.make_mesh(tensor=2), [(12, 16)]) is None


def test_a_kernel_that_fails_its_trial_is_not_used(monkeypatch):
    sizes = SIZES | {"d_model": 32, "lengths": (12, 16)}
    assert "plain attention (cudnn failed a trial" in fitted(H100, **sizes)[1]
    with pytest.raises(tj.InputError, match=r"training\.attention=cudnn cannot be used"):
        fitted(T4, "cudnn")

    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *arrays, scale, **_: real(*arrays, scale=scale))
    assert "cudnn gave a wrong result" in fitted(H100, **sizes)[1]  # This one is not causal.


@pytest.mark.slow
def test_the_trial_of_relative_positions_checks_the_gradient_of_the_bias(monkeypatch):
    config = tj.TransformerConfig(**SIZES | {"d_model": 32}, positions="relative")
    assert failed_trial("xla", config, jnp.bfloat16, tj.make_mesh(), [(12, 16)]) is None
    real = jax.nn.dot_product_attention

    def without_it(query, key, value, bias, *others, **options):
        return real(query, key, value, jax.lax.stop_gradient(bias), *others, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", without_it)
    assert "wrong result" in failed_trial("xla", config, jnp.bfloat16, tj.make_mesh(), [(12, 16)])


def test_the_flop_count_is_close_to_xlas():
    model = tj.Transformer(tj.TransformerConfig(num_encoder_layers=1, num_decoder_layers=1, dropout=0))
    state, ids = (
        jax.eval_shape(lambda p: tj.TrainState.create(p, optax.sgd(1)), weight_shapes(model)),
        np.ones((64, 16), int),
    )
    counted = (
        jax.jit(tj.make_train_step(model, optax.sgd(1))).lower(state, tj.Batch(*[ids] * 5)).cost_analysis()["flops"]
    )
    assert transformer_flops(model.config, 1024, 1024) == pytest.approx(counted, rel=0.03)


@pytest.mark.gpu
def test_a_gpu_trains_in_bfloat16_with_cudnn_and_resumes(tiny_config, tmp_path, command):
    settings = ["model.d_model=64", "training.peak_tflops=100"]
    assert "bfloat16, cuDNN attention" in command("train", tiny_config, *settings).ok().err
    command("train", tiny_config, *settings, "training.max_steps=30").ok()
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 1 and records(tmp_path / "run")[-1]["mfu"] > 0
