"""Everything that should be tried on a GPU, ending with one table to paste into a report.

    PYTHONPATH=. python benchmarks/gpu_check.py data/multi30k

It needs no network, and the package need not be installed. A stage that fails or runs out of time does not stop the
others, and a missing peer skips only its row. Without a GPU, it runs at a small size.
"""

import argparse
import contextlib
import dataclasses
import gzip
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from pathlib import Path

from measuring import missing, print_table, versions

ROOT = Path(__file__).resolve().parents[1]
GPU_SECONDS = 540
SMALL_T5 = (
    "--steps 1 --rounds 1 --set tokenizer.vocab_size=500 data.max_length=32 training.batch_tokens_per_device=16 "
    "model.d_model=24 model.d_ff=16 model.num_encoder_layers=1 model.num_decoder_layers=1"
)
DESCRIBE_DEVICES = """
import json, jax
device = jax.devices()[0]
print(json.dumps({
    "platform": device.platform,
    "name": f"{jax.device_count()} x {device.device_kind} ({' '.join(device.client.platform_version.split())})",
    "capability": getattr(device, "compute_capability", None),
}))
"""


class Failure(Exception):
    """Ends a stage. The message goes into the table."""


@dataclasses.dataclass
class Check:
    """What the stages share. Each of `rows` has what was checked, the result, and the target."""

    data: Path
    folder: Path
    rows: list = dataclasses.field(default_factory=list)
    on_gpu: bool = False
    has_cudnn_attention: bool = False
    deadline: float | None = None
    output: str = ""

    def add(self, name, result, target=""):
        self.rows.append((name, " ".join(str(result).replace("|", "/").split()), target))

    def sized(self, gpu, cpu):
        return (gpu if self.on_gpu else cpu).split()

    def find(self, pattern):
        """The first group of the last match in the last command's output, or None."""
        return (re.findall(pattern, self.output, re.MULTILINE) or [None])[-1]

    def python(self, *arguments, stop_at=None):
        """Runs a command, showing and keeping its output. It gets SIGTERM when a line matches `stop_at`."""
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), *python_path()])}
        environment |= {"JAX_COMPILATION_CACHE_DIR": str(self.folder / "compiled")}
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # JAX would leave the peers no room.
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        command, expected, self.output = (
            [sys.executable, *map(str, arguments)],
            128 + signal.SIGTERM if stop_at else 0,
            "",
        )
        # A new process group, so that the command's children are killed with it and free the GPU.
        with subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **pipes) as process:

            def read(stop_at):
                for line in process.stdout:
                    print(line, end="", flush=True)
                    self.output += line
                    if stop_at and re.search(stop_at, line):
                        process.terminate()
                        stop_at = None

            reader = threading.Thread(target=read, args=(stop_at,))
            reader.start()
            try:
                status = process.wait(self.deadline and self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise Failure("ran out of time") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                reader.join()
        if status != expected:
            reason = self.find(r"^((?:error|[\w.]*(?:Error|Exception)): .*)") or self.find(r"^(.*\S.*)") or "no output"
            raise Failure(f"exit status {status}: {reason[:200]}")


def python_path():
    return [str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def describe_machine(check):
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    if absent := [name for line in required if not is_installed(name := re.match(r"[\w.-]+", line)[0])]:
        check.add("Dependencies that are not installed", ", ".join(absent), "none; add them to PYTHONPATH")
    ours = re.search(r'__version__ = "(.*)"', (ROOT / "transformer_jax" / "__init__.py").read_text())[1]
    others = versions("jax", "flax", "torch", "transformers", "ctranslate2")
    check.add("Versions", f"transformer-jax {ours}, Python {platform.python_version()}, {others}")
    check.python("-c", DESCRIBE_DEVICES)
    device = json.loads(check.find(r"^(\{.*\})$"))
    check.on_gpu = device["platform"] == "gpu"
    check.has_cudnn_attention = bool(re.fullmatch(r"([89]|\d\d)\.\d+", str(device["capability"])))
    check.add(
        "Device", device["name"] + ("" if check.on_gpu else "; no GPU, so the sizes are small and no target applies")
    )


def is_installed(distribution):
    return any(True for _ in importlib.metadata.distributions(name=distribution))


def main_job(check):
    """Trains multi30k-quick.yaml, stops it with SIGTERM, resumes it, and scores it on the 2016 test set."""
    run, start = check.folder / "run", time.monotonic()
    small = "training.max_steps=30 training.log_every=5 training.batch_tokens=256 training.optimizer=adamw"
    small += " model.num_encoder_layers=1 model.num_decoder_layers=1"
    train = ["-m", "transformer_jax", "train", "configs/multi30k-quick.yaml", f"data.dir={check.data}"]
    train += [f"output_dir={run}", *check.sized("", f"{small} data.valid=null data.split.valid=0")]
    try:
        check.python(*train, stop_at=r"^step \d+ of")
    finally:
        if how := check.find(r"^Model: .*?; (.*)"):
            check.add("Multi30k: precision and attention", how, "bfloat16 and cuDNN from Ampere on; float16 before")
    stopped = check.find(r"^Saved step (\d+)")
    check.python(*train)
    if not stopped or check.find(r"^Resuming from step (\d+)") != stopped:
        raise Failure(f"the run did not resume from step {stopped}, where it had stopped")
    last = check.find(r"^step (\d+) of")
    check.add("Multi30k: stopped and resumed", f"at step {stopped} of {last}")
    check.add("Multi30k: target tokens/s", check.find(r"([\d,]+) tokens/s"))
    check.add("Multi30k: seconds for both commands", f"{time.monotonic() - start:.0f}")
    sides = [check.folder / f"test.{language}" for language in ("en", "de")]
    for path in sides:
        lines = gzip.decompress((check.data / f"test_2016_flickr{path.suffix}.gz").read_bytes()).splitlines(True)
        path.write_bytes(b"".join(lines if check.on_gpu else lines[:4]))
    files = ["--source", sides[0], "--reference", sides[1], "--json", *check.sized("", "--max-length 8 --beam-size 1")]
    check.python("-m", "transformer_jax", "evaluate", run, *files)
    bleu = json.loads(check.find(r"^(\{.*\})$"))["bleu"]
    check.add("Multi30k: BLEU on test 2016", f"{bleu:.1f}", "about 38.4, as in float32 on a CPU")


def training_speed(check):
    """The paper's base model beside PyTorch, on synthetic pairs of WMT's lengths."""
    sizes = check.sized(
        "--size base --vocab-size 37000 --batch-tokens 25000 --steps 16 --rounds 3",
        "--size toy --batch-tokens 256 --steps 2 --rounds 1",
    )
    arguments = "training_speed.py", "--wmt-lengths", "--precision", "auto", *sizes
    compare_training(check, "Training base", ["packed", "eager"], *arguments, target="700,000 on an H100")


def t5_speed(check):
    """Pretraining T5 1.1 Base beside transformers under `torch.compile`."""
    compare_training(check, "Pretraining T5", ["compiled"], "t5_speed.py", check.data, *check.sized("", SMALL_T5))


def compare_training(check, stage, peers, script, *arguments, target=""):
    try:
        check.python(f"benchmarks/{script}", *arguments, "--peers", *peers)
    finally:  # Our result is available before the peers have compiled.
        if ours := speed(check, "ours") or check.find(r"^Ours, while the peers start: ([\d,]+)"):
            how = check.find(r"^Ours: (.*)")
            check.add(f"{stage}: target tokens/s", f"{ours} ({how})", target)
    speeds = [add_peer(check, stage, f"PyTorch, {name}") for name in peers]
    add_ratio(check, f"{stage}: ours over the faster PyTorch peer", speeds, "1.2")


def decoding_speed(check):
    """Base with random weights beside transformers and CTranslate2, at beam 4, with 28 tokens in each output."""
    sentences = check.folder / "sentences.txt"
    small = "--size toy --vocab-size 1000 --sentences 32"
    check.python("benchmarks/wmt_lengths.py", check.data, check.folder, *check.sized("", small))
    check.python(
        *("benchmarks/decoding_speed.py", check.folder / "model", sentences, sentences, "--output-length", 28),
        *("--engines", "ours", "transformers", "ctranslate2", "--beams", 4, "--singles", 0),
        *check.sized("--sentences 1000 --rounds 2", "--sentences 16 --rounds 1"),
    )
    check.add("Decoding base: sentences/s", speed(check, "ours"))
    transformers, _ = (add_peer(check, "Decoding base", name) for name in ("transformers", "ctranslate2"))
    add_ratio(check, "Decoding base: ours over transformers", [transformers], "3")


def whisper_speed(check):
    """Whisper's turbo size with random weights beside transformers, with 100 tokens for each window of 30 seconds."""
    check.python("benchmarks/whisper_throughput.py", *check.sized("", "--size toy --windows 2 --tokens 4 --rounds 1"))
    check.add("Whisper: times real time", speed(check, "ours"))
    add_ratio(check, "Whisper: ours over transformers", [add_peer(check, "Whisper", "transformers")], "1")


def speed(check, name):
    """The speed in the row `name` of a benchmark's table, where its range follows it."""
    return check.find(rf"^\| {name} \|.*? ([\d,.]+) \([\d,.]+ to ")


def add_peer(check, stage, name):
    result, reason = speed(check, name), check.find(rf"^{name},? is left out: (.{{,200}})")
    check.add(f"{stage}: {name}", result or f"skipped: {reason}")
    return result


def add_ratio(check, name, peers, target):
    ours, *others = (float(result.replace(",", "")) for result in (speed(check, "ours"), *peers) if result)
    partly = " (without the skipped peer)" if len(others) < len(peers) else ""
    check.add(name, f"{ours / max(others):.2f}{partly}" if others else "no peer ran", target)


def attention(check):
    """cuDNN's kernel beside plain attention, forward and backward."""
    if check.on_gpu and not check.has_cudnn_attention:
        return check.add("Attention", "skipped: cuDNN's kernel needs an NVIDIA GPU from Ampere on")
    check.python("benchmarks/attention_speed.py", *check.sized("", "--tokens 256 --lengths 64"))
    for length, plain, fused in re.findall(r"^\| (\d+) \| ([\d.]+) \| ([\d.]+) \|", check.output, re.MULTILINE):
        check.add(f"Attention at length {length}: fused, and plain", f"{fused} ms, and {plain} ms")


def tests(check):
    """The tests that need a GPU."""
    if reason := missing("pytest", "hypothesis") or (
        not check.has_cudnn_attention and "they need an Ampere GPU or later"
    ):
        return check.add("Tests", f"skipped: {reason}")
    # The suite would otherwise choose the CPU, and not optimize.
    os.environ |= {"JAX_PLATFORMS": "cuda,cpu", "XLA_FLAGS": os.environ.get("XLA_FLAGS", "")}
    check.python("-m", "pytest", "-q", "-m", "gpu", "tests/ops", "tests/runtime")
    check.add("Tests", check.find(r"(\d+ passed.*)"), "all pass")


# In order of importance, each with the fraction of the total time after which it is stopped.
STAGES = {
    "multi30k": (main_job, 0.7),
    "training": (training_speed, 0.45),
    "decoding": (decoding_speed, 0.3),
    "whisper": (whisper_speed, 0.3),
    "attention": (attention, 0.1),
    "tests": (tests, 0.2),
    "t5": (t5_speed, 1),  # Last, because its peer is the slowest to compile.
}


def attempt(check, name, stage, seconds):
    """Whether the stage passed. What it had added to the table before it failed stays."""
    print(f"\n## {name}\n", flush=True)
    start = time.monotonic()
    check.deadline = None if seconds is None else start + seconds
    try:
        if seconds is not None and seconds <= 0:
            raise Failure("no time was left")
        stage(check)
    except Exception as error:
        check.add(f"Stage {name}", f"FAILED: {error if isinstance(error, Failure) else repr(error)}")
        return False
    finally:
        print(f"\n{name} took {time.monotonic() - start:.0f} s", flush=True)
    return True


def run_stages(check, names, seconds):
    """Whether all passed."""
    start = time.monotonic()
    passed = [attempt(check, "machine", describe_machine, 120)]
    seconds = seconds or (GPU_SECONDS if check.on_gpu else None)
    for name in names:
        stage, fraction = STAGES[name]
        limit = seconds and min(start + seconds - time.monotonic(), seconds * (fraction if len(names) > 1 else 1))
        passed.append(attempt(check, name, stage, limit))
    return all(passed)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that `transformer-jax download multi30k` writes")
    parser.add_argument("--seconds", type=float, help=f"for all stages; default: {GPU_SECONDS} on a GPU, else no limit")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    args = parser.parse_args(arguments)
    if not (args.data / "train.en.gz").exists():
        parser.error(f"{args.data} has no Multi30k; run `transformer-jax download multi30k` where there is a network")
    with tempfile.TemporaryDirectory() as folder:
        check, passed = Check(args.data.resolve(), Path(folder)), False
        try:
            passed = run_stages(check, [name for name in STAGES if name in args.stages], args.seconds)
        except KeyboardInterrupt:
            check.add("The remaining stages", "INTERRUPTED")
        print("\n## Report\n")
        print_table(["Check", "Result", "Target"], check.rows)
    return 0 if passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a job's time limit, too, ends with the table.
    sys.exit(main())
