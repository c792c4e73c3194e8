"""Everything that should be tried on a GPU, with no network, in under 8 minutes. Without one, it runs at a small size.

A stage that fails or runs out of time does not stop the others.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import backend, in_own_process, timed
from wmt_lengths import MEAN

GPU_SECONDS = 470


def stages(data, folder, on_gpu):
    """Each one's seconds on a GPU, and its commands. Time that a stage leaves goes to the later ones."""

    def sized(gpu, cpu):
        return (gpu if on_gpu else cpu).split()

    sentences = folder / "sentences.txt"
    tests = ["-m", "pytest", "-q", "tests/ops", "tests/runtime/test_devices.py", "-m", "gpu or not slow", "-k"]
    small_run = "training.max_steps=30 model.num_encoder_layers=1 data.valid=null data.split.valid=0"
    return {
        "Tests": (50, [*tests, "cudnn or gpu" if on_gpu else "xla"]),
        "Fused and plain attention": (25, ["benchmarks/attention_speed.py", *sized("", "--tokens 256 --lengths 64")]),
        "Base beside PyTorch, on WMT's lengths": (
            190,
            [
                *(
                    "benchmarks/training_speed.py",
                    "--wmt-lengths",
                    "--precision",
                    "bfloat16",
                    "--peers",
                    "packed",
                    "eager",
                ),
                *sized(
                    "--size base --vocab-size 37000 --batch-tokens 25000 --steps 16 --rounds 3",
                    "--size toy --batch-tokens 256 --steps 2 --rounds 1",
                ),
            ],
        ),
        "Decoding base beside transformers and CTranslate2, on WMT's lengths": (
            120,
            ["benchmarks/wmt_lengths.py", data, folder, *sized("", "--size toy --vocab-size 1000 --sentences 32")],
            [
                *("benchmarks/decoding_speed.py", folder / "model", sentences, sentences, "--output-length", str(MEAN)),
                *("--engines", "ours", "transformers", "ctranslate2", "--beams", "4", "--singles", "0"),
                *sized("--sentences 1000 --rounds 2", "--sentences 16 --rounds 1"),
            ],
        ),
        "Training on Multi30k": (
            85,
            [
                *("-m", "transformer_jax", "train", "configs/multi30k-quick.yaml", "training.scan_layers=true"),
                *(f"data.dir={data}", f"output_dir={folder / 'run'}"),
                *sized("training.log_every=400 validation.every_steps=2000 checkpoint.every_steps=2000", small_run),
            ],
        ),
    }


def run(commands, deadline):
    """What went wrong, if anything."""
    for arguments in commands:
        # A group of its own, so that the processes which it starts end with it and free the GPU.
        with subprocess.Popen([sys.executable, *arguments], process_group=0) as process:
            try:
                if process.wait(deadline and deadline - time.monotonic()):
                    return "FAILED"
            except subprocess.TimeoutExpired:
                return "RAN OUT OF TIME"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
    return None


def main():
    end = time.monotonic() + GPU_SECONDS
    data, on_gpu, failed = Path(sys.argv[1]), in_own_process(backend) == "gpu", []
    if not (data / "train.en.gz").exists():
        sys.exit(f"{data} has no Multi30k; run `transformer-jax download multi30k`, or pass DATA=its/folder")
    if on_gpu:
        # The tests would otherwise choose the CPU and not optimise, and JAX would leave PyTorch no room.
        os.environ |= {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        os.environ.setdefault("XLA_FLAGS", "")
    print("On the GPU." if on_gpu else "No GPU found: running at a small size on the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        planned = stages(data, Path(folder), on_gpu)
        reserved = sum(seconds for seconds, *_ in planned.values())
        for title, (seconds, *commands) in planned.items():
            print(f"\n## {title}\n", flush=True)
            reserved -= seconds
            problem, taken = timed(run, commands, end - reserved if on_gpu else None)
            print(f"{title}: {problem or 'passed'} in {taken:.0f} s", flush=True)
            failed += [title] if problem else []
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
