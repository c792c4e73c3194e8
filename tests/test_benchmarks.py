"""Every script in `benchmarks/` runs at toy size, on synthetic data and tiny models. No figure is checked.

To stay cheap, a script runs in this process, and the processes that it would start for its workers are threads.
"""

import concurrent.futures
import contextlib
import gzip
import importlib
import os
import pickle
import re
import shlex
import signal
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gpu_check
import measuring
import pytest
import synthetic_speech

import transformer_jax as tj
from tests.interop.conftest import saved_peer  # noqa: F401
from transformer_jax.cli import app
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.progress import log

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(path.stem for path in ROOT.glob("benchmarks/*.py") if '__name__ == "__main__"' in path.read_text())

SMALL = {"d_model": 16, "num_heads": 2, "num_encoder_layers": 1, "num_decoder_layers": 1, "d_ff": 16}
SMALL_SETTINGS = [f"model.{key}={value}" for key, value in SMALL.items()]
slow, parity, h100 = pytest.mark.slow, pytest.mark.parity, pytest.mark.h100


class Toy(NamedTuple):
    """How to run a script. `{name}` in `arguments` is the fixture of that name. `constants` replace the script's."""

    arguments: str
    expected_output: str
    mark: pytest.MarkDecorator = slow
    constants: dict | None = None


VALID = "{data}/val.en.gz {data}/val.de.gz"
TOYS = {
    "against_release": Toy(
        "{root} {trained_run} {data} --size toy --batch-tokens 128 --pairs 10 --sentences 4 --beams 1 --rounds 1 "
        "--set training.optimizer=adam",
        "| beam 1, equal outputs |  | 4 of 4 |",
    ),
    "attention_speed": Toy("--tokens 32 --lengths 32", "| 32 |"),
    "checksum_cost": Toy("--rounds 1", "| `restore_state` |", constants={"MODEL": SMALL | {"src_vocab_size": 9}}),
    "custom_layers": Toy(
        "--d-model 16 --layers 1 --sentences 2 --tokens 4 --beam-sizes 1 --rounds 1 --variants 2", "times the standard"
    ),
    "decoding_gains": Toy("{trained_run} {trained_run} " + VALID + " --beams 1 --last 2 --mbr 2", "| MBR among 2"),
    "decoding_memory": Toy(
        "--models toy --lengths 16", "| toy |", h100, {"MODELS": {"toy": ((32, 1, 32), 16, "bfloat16")}}
    ),
    "decoding_speed": Toy(
        "{trained_run} " + VALID + " --engines ours ctranslate2 transformers --beams 1 --sentences 4 --rounds 1 "
        "--singles 1 --output-length 4",
        "| ctranslate2 | 1 |",
        parity,
    ),
    "denoising_agreement": Toy(
        "{data}/train.en {data}/val.en --model {exported_t5} --compared 1 --set data.max_length=32 "
        "training.batch_tokens=24 training.max_steps=2",
        "| after 2 steps |",
        parity,
    ),
    "directions": Toy("{multilingual_run}", "| de to en |"),
    "documents": Toy("{trained_run} {data}/train.en.gz --sentences 4", "raw=False | 4 | 4 |"),
    "encoder_agreement": Toy("{bert} --dtypes float32", "| float32 |", parity, {"TEXTS": ["A dog.", "A man."]}),
    "export_agreement": Toy("{trained_run} {data}/val.en.gz ctranslate2 huggingface", "huggingface: ", parity),
    "filtering": Toy("{trained_run} " + VALID, "| the source, copied | 1 |"),
    "fine_tuning_speed": Toy(
        "{data} --model {exported_t5} --batch-tokens 256 --steps 1 --rounds 1", "| PyTorch, allocator |", parity
    ),
    "float16_agreement": Toy("{data} --models {trained_run} --sentences 4", "| float16 |"),
    "gpu_check": Toy("{data}", "| Decoding base: sentences/s |"),
    "h100_estimate": Toy(
        f"--configs base --meshes data=1 --kernels 1 --set training.batch_tokens=96 {' '.join(SMALL_SETTINGS)}",
        "| base | data=1 |",
        h100,
    ),
    "kill_and_resume": Toy(
        "--kills 1 --set data.train.source={data}/val.en data.train.target={data}/val.de data.split.valid=2 "
        "training.max_steps=4 training.optimizer=adam checkpoint.every_steps=2 validation.every_steps=2 "
        f"decoding.beam_size=1 decoding.max_length=4 {' '.join(SMALL_SETTINGS)}",
        "bitwise equal",
        constants={"TRAINING_SECONDS": 0},
    ),
    "large_corpus": Toy("300 --vocab-size 500 --batches 1", "| 300 |", constants={"WORD_FORMS": 200}),
    "loading_memory": Toy(
        "",
        "| toy |",
        parity,
        {"MODELS": {"toy": ("mt5", {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1})}},
    ),
    "long_sources": Toy(
        "{data}/train.en --model {trained_run} --steps 2",
        "| First loss |",
        constants={"SOURCE_TOKENS": 32, "TARGET_TOKENS": 8},
    ),
    "perplexity_agreement": Toy("{gpt2} {data}/val.en.gz", "transformers ", parity),
    "pretrained_agreement": Toy("{bart} {bert} {gpt2} {vit}", "/vit |", parity, {"TEXTS": ["A dog.", "A man."]}),
    "reading": Toy("20", "Seconds to refuse", constants={"BOMB_MEGABYTES": 10}),
    "rounded_bias": Toy("{data} {t5} --sentences 2", " of 2 |", parity),
    "serving": Toy(
        "{trained_run} {data}/val.en.gz --beam-size 1 --singles 1 --minutes 0.01 --max-source-tokens 16",
        "The server ended with status 0",
        constants={"MAX_REQUESTS": 2, "LONG_REQUEST_CHARACTERS": 100},
    ),
    "summary_agreement": Toy(
        "{data}/train.en --model {marian} --articles 1", "of 1 texts are equal", parity, {"ARTICLE_TOKENS": 10}
    ),
    "t5_speed": Toy(f"{{data}} {gpu_check.SMALL_T5} --peers compiled", "| PyTorch, compiled |", parity),
    "text_pipeline": Toy("{trained_run} " + VALID + " --timed 2 --rounds 1 --repeats 1", "| subtitles |"),
    "training_speed": Toy(
        "{data} --size toy --vocab-size 400 --batch-tokens 128 --steps 1 --rounds 1 --peers eager packed",
        "| PyTorch, packed |",
        parity,
    ),
    "whisper_agreement": Toy("{whisper} {clips} --clips 1", "| Logits: largest difference |", parity),
    "whisper_memory": Toy("{whisper} {clips} --minutes 0.05", "| 0.05 |"),
    "whisper_speed": Toy(
        "{whisper} {clips} --trial 2 --kinds clips --engines ours transformers", "| batches of ", parity
    ),
    "whisper_throughput": Toy("--size toy --windows 2 --tokens 4 --rounds 1", "| transformers |", parity),
    "wmt_lengths": Toy("{data} {tmp_path} --size toy --vocab-size 400 --sentences 4", "4 sentences"),
}


class ThreadAsProcess(concurrent.futures.ThreadPoolExecutor):
    """As with a process, the function, its arguments and its result must survive pickling."""

    def __init__(self, *_):
        super().__init__(1)

    def submit(self, function, *arguments):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        return super().submit(lambda: pickle.loads(pickle.dumps(function(*arguments))))


@pytest.fixture
def root():
    return ROOT


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Synthetic pairs under the names of Multi30k's files."""
    folder, pairs = tmp_path_factory.mktemp("data"), synthetic_pairs(1620)
    for name, part in {"train": pairs[20:], "val": pairs[:10], "test_2016_flickr": pairs[10:20]}.items():
        for language, lines in zip(("en", "de"), zip(*part, strict=True), strict=True):
            (folder / f"{name}.{language}").write_text(text := "".join(f"{line}\n" for line in lines), encoding="utf-8")
            (folder / f"{name}.{language}.gz").write_bytes(gzip.compress(text.encode()))
    return folder


@pytest.fixture
def multilingual_run(tiny_config):
    languages = {"data.train.source_lang": "en", "data.train.target_lang": "de", "data.train.both_ways": True}
    tj.train(tiny_config, overrides=languages | {"data.split": {"valid": 4, "test": 4}, "training.max_steps": 1})
    return tiny_config.parent / "run"


@pytest.fixture
def exported_t5(data, tmp_path):
    """A T5 in transformers' format whose tokenizer has sentinels."""
    settings = ["task=denoising", f"data.train={data}/val.en", "data.max_length=16", "training.max_steps=1"]
    assert app.run(["train", *settings, *SMALL_SETTINGS, f"output_dir={tmp_path / 'pretrained'}"]) == 0
    assert app.run(["export", str(tmp_path / "pretrained"), str(tmp_path / "t5"), "--format", "huggingface"]) == 0
    return tmp_path / "t5"


@pytest.fixture
def whisper(tmp_path):
    tj.save(tmp_path / "random", *synthetic_speech.random_whisper())
    assert app.run(["export", str(tmp_path / "random"), str(tmp_path / "whisper"), "--format", "huggingface"]) == 0
    return tmp_path / "whisper"


@pytest.fixture
def clips(tmp_path):
    return synthetic_speech.write_clips(tmp_path / "clips.csv", 2)


@pytest.fixture
def run_script(request, monkeypatch, tmp_path):
    """Calls a script's `main`, and undoes what it changes in the process."""

    class Paths(dict):
        def __missing__(self, name):
            if name not in ("bart", "bert", "gpt2", "marian", "t5", "vit"):
                return shlex.quote(str(request.getfixturevalue(name)))
            _, tokenizer = request.getfixturevalue("saved_peer")(name)
            if tokenizer:
                tokenizer.save_pretrained(tmp_path / name)
            return shlex.quote(str(tmp_path / name))

    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *shlex.split(arguments.format_map(Paths()))])
        assert not importlib.import_module(name).main()

    request.addfinalizer(lambda level=log.level: log.setLevel(level))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(measuring, "ProcessPoolExecutor", ThreadAsProcess)
    monkeypatch.setattr(tj.Translator, "warm_up", mock.create_autospec(tj.Translator.warm_up))  # It compiles much.
    monkeypatch.setattr(measuring, "CPU_MATMUL_SIZE", 64)
    monkeypatch.setattr("transformer_jax.data.readers.compression.MAX_DECOMPRESSED_BYTES", 10**6)
    # With a MALLOC_ variable, the scripts leave this process's allocator alone.
    with mock.patch.dict(os.environ, MALLOC_PERTURB_="0", TORCHDYNAMO_DISABLE="1", no_proxy="127.0.0.1"):
        yield run


def in_this_process(run_script, capfd):
    """A stand-in for the method by which `gpu_check.py` runs Python. `test_gpu_check.py` tests the real one."""
    in_subprocess = gpu_check.Check.python

    def python(check, first, *arguments, stop_at=None):
        def stop_the_run(record):
            if stop_at and re.search(stop_at, record.getMessage()):
                signal.raise_signal(signal.SIGTERM)
            return True

        if first == "-c":
            return in_subprocess(check, first, *arguments)
        if first == "-m":
            with mock.patch.object(log, "filters", [stop_the_run]), contextlib.suppress(SystemExit):
                assert app.run([*map(str, arguments[1:])]) == 0
        else:
            run_script(Path(first).stem, shlex.join(map(str, arguments)))
        check.output = "".join(capfd.readouterr())

    return python


def test_every_script_has_a_toy_run():
    assert sorted(TOYS) == SCRIPTS


@pytest.mark.parametrize("name", [pytest.param(name, marks=toy.mark) for name, toy in TOYS.items()])
def test_a_script_runs_at_toy_size(name, run_script, monkeypatch, capfd):
    toy = TOYS[name]
    if name == "gpu_check":
        monkeypatch.setattr(gpu_check.Check, "python", in_this_process(run_script, capfd))
        for stage in ("t5", "whisper"):  # They only pass the arguments of their scripts' toy runs.
            monkeypatch.delitem(gpu_check.STAGES, stage)
        for script in ("training_speed", "decoding_speed"):  # Their peers are covered by their own toy runs.
            monkeypatch.setattr(f"{script}.missing", lambda *_: "not in this test")
    for constant, value in (toy.constants or {}).items():
        monkeypatch.setattr(importlib.import_module(name), constant, value)
    run_script(name, toy.arguments)
    assert toy.expected_output in capfd.readouterr().out


def test_a_worker_is_a_new_process_with_its_environment():
    with measuring.new_process({"A_SETTING": "1"}) as process:
        assert process.submit(os.getpid).result() != os.getpid()
        assert process.submit(os.getenv, "A_SETTING").result() == "1" and "A_SETTING" not in os.environ
