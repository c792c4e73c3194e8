import importlib.metadata
import os
import tempfile
from pathlib import Path

# Set before JAX is imported, and passed on to the commands that tests start. Compiling dominates the
# suite, so it is cached and not optimized. The older code generator, where XLA has it, takes half the time.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    + (" --xla_cpu_use_fusion_emitters=false" if importlib.metadata.version("jaxlib").startswith("0.10.") else ""),
)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("MPLCONFIGDIR", str(Path(tempfile.gettempdir()) / "transformer-jax-tests-matplotlib"))
os.environ["HF_HUB_OFFLINE"] = "1"

import filelock
import hypothesis
import jax
import pytest

import transformer_jax as tj
from tests.commands import Result, run_in_process, write_pairs
from transformer_jax.data.synthetic import synthetic_pairs

jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def one_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_count", lambda backend=None: 1)
        yield


@pytest.fixture
def use_devices(monkeypatch):
    """Meshes and translators span one device, or as many of the eight as a test asks for."""
    return lambda count: monkeypatch.setattr(jax, "device_count", lambda backend=None: count)


@pytest.fixture
def command(capfd, monkeypatch):
    def run(*arguments, stdin=b""):
        capfd.readouterr()
        status = run_in_process(arguments, stdin, monkeypatch)
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def pairs():
    return synthetic_pairs(300, seed=1)


@pytest.fixture(scope="session")
def tokenizer(pairs):
    return tj.Tokenizer.train((text for pair in pairs for text in pair), vocab_size=400)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, worker_id):
    """A small post-norm model that has half learned the toy grammar. All workers share it; none may change it."""
    base = tmp_path_factory.getbasetemp()
    run = (base if worker_id == "master" else base.parent) / "trained run"
    with filelock.FileLock(run.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
        settings = [
            "model.pre_norm=false", "model.d_model=32", "model.d_ff=64", "model.num_encoder_layers=1",
            "model.num_decoder_layers=1", "model.max_len=120", "training.max_steps=240", "training.batch_tokens=512",
            "validation.every_steps=120", "checkpoint.every_steps=80",
        ]  # fmt: skip
        if not (run / "checkpoints" / "240").exists():
            assert run_in_process(["train", f"output_dir={run}", *settings], b"", patch) == 0
    return run


@pytest.fixture(scope="session")
def translator(trained_run):
    return tj.Translator.load(trained_run)


@pytest.fixture
def tiny_config(tmp_path, pairs):
    """A config whose epochs are about five steps long. It trains into `tmp_path / "run"`."""
    write_pairs(tmp_path / "train", pairs[:101])
    write_pairs(tmp_path / "valid", pairs[101:114])
    path = tmp_path / "tiny.yaml"
    path.write_text(f"""
output_dir: {tmp_path / "run"}
data:
  dir: {tmp_path}
  train: {{source: train.en, target: train.de}}
tokenizer: {{vocab_size: 500}}
model: {{preset: paper, d_model: 16, num_heads: 4, num_encoder_layers: 1, num_decoder_layers: 1, d_ff: 32, max_len: 64}}
training: {{max_steps: 6, batch_tokens: 256, warmup_steps: 5, learning_rate: 1e-2, log_every: 1}}
decoding: {{beam_size: 1, max_length: 16}}
""")
    return path


def pytest_collection_modifyitems(items):
    """The training tests are the longest. Begun last, they would leave one worker idle at the end."""
    items.sort(key=lambda item: item.path.parent.name != "training")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
