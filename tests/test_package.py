import subprocess
import sys
from pathlib import Path

import pytest

import transformer_jax as tj
from tests.commands import write_pairs


def test_importing_starts_no_backend_and_loads_neither_orbax_nor_the_command():
    script = """
import os, sys
os.environ["JAX_PLATFORMS"] = "none_such"
import transformer_jax as tj
tj.Transformer, tj.Translator, tj.load, tj.make_train_step
assert not {"orbax.checkpoint", "typer", "torch", "transformer_jax.cli"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_exported_name_exists_and_is_documented():
    assert len(tj.__all__) > 25 and all(getattr(tj, name).__doc__ for name in tj.__all__)


@pytest.mark.slow
def test_the_example_script_trains_saves_and_translates(tmp_path, pairs):
    script = Path("examples/own_training_loop.py").resolve()
    files = write_pairs(tmp_path / "text", pairs[:8])
    result = subprocess.run(
        [sys.executable, script, *files, "120"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == pairs[0][1] and tj.load(tmp_path / "my-model")[0].config.d_model == 64


def test_the_shim_and_the_version(command):
    result = subprocess.run([sys.executable, "train.py", "absent.yaml"], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (2, "error: cannot read absent.yaml: No such file or directory\n")
    assert command("--version").ok().out == f"transformer-jax {tj.__version__}\n"
