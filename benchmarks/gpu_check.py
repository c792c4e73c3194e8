"""Everything that should be tried on a GPU, with no network. Without one, it runs the same steps at a small size."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import in_own_process, timed


def backend():
    import jax

    return jax.default_backend()


def steps(data, run, on_gpu):
    def sized(gpu, cpu):
        return (gpu if on_gpu else cpu).split()

    validation = [data / "val.en.gz", data / "val.de.gz"]
    small_run = "training.max_steps=30 model.num_encoder_layers=1 data.valid=null data.split.valid=0"
    small_run += " decoding.max_length=20"
    return {
        "Tests": [
            "-m",
            "pytest",
            "-q",
            "tests/model/test_fused_attention.py",
            "tests/training/test_hardware.py",
            "-k",
            "fused or gpu",
        ],
        "Fused and plain attention": ["benchmarks/attention_speed.py", *sized("", "--tokens 256 --lengths 64")],
        "Training on Multi30k": [
            *("-m", "transformer_jax", "train", "configs/multi30k-quick.yaml", f"data.dir={data}", f"output_dir={run}"),
            *sized("training.log_every=400", small_run),
        ],
        "Decoding": [
            "benchmarks/decoding_speed.py",
            run,
            *validation,
            "--engines",
            "ours",
            *sized("--sentences 500 --rounds 1 --beams 4", "--sentences 16 --rounds 1 --beams 4 --singles 0"),
        ],
        "Base beside PyTorch": [
            *("benchmarks/training_speed.py", data, "--size", "base", "--peers", "eager"),
            *sized(
                "--precision bfloat16 --vocab-size 37000 --batch-tokens 25000 --steps 16 --rounds 3",
                "--batch-tokens 128 --steps 2 --rounds 1",
            ),
        ],
    }


if __name__ == "__main__":
    data, on_gpu, failed = Path(sys.argv[1]), in_own_process(backend) == "gpu", []
    if not (data / "train.en.gz").exists():
        sys.exit(f"{data} has no Multi30k; run `transformer-jax download multi30k`, or pass DATA=its/folder")
    if on_gpu:
        # The tests would otherwise choose the CPU and switch XLA's optimisations off.
        os.environ |= {"JAX_PLATFORMS": "cuda,cpu", "XLA_FLAGS": os.environ.get("XLA_FLAGS", "")}
    print("On the GPU." if on_gpu else "No GPU found: running at a small size on the CPU.")
    with tempfile.TemporaryDirectory() as run:
        for title, arguments in steps(data, run, on_gpu).items():
            print(f"\n## {title}\n", flush=True)
            status, seconds = timed(subprocess.call, [sys.executable, *arguments])
            print(f"{title}: {'FAILED' if status else 'passed'} in {seconds:.0f} s", flush=True)
            failed += [title] if status else []
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
