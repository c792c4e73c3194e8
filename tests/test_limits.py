"""Input past a stated limit is refused, in a process whose memory and processor time are capped."""

import gzip
import json
import shutil
import subprocess
import sys

import pytest

from tests.commands import Result

CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)
from transformer_jax.cli.app import run
for arguments in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        print(json.dumps([run(arguments), "", messages.getvalue()]))
"""
LAUGHS = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))
CONFIGS = {
    "nested more than 32 deep": "data: " + "[" * 100_000,
    "line 1: nested": "data: &self [*self]",
    "more than 50,000 values": LAUGHS,
    "larger than 1,000,000 bytes": "# " + "x" * 10**6,
}
CLAIMS = {
    "num_encoder_layers must be": {"num_encoder_layers": 10**9},
    "too few for the config's 2048 layers": {"num_encoder_layers": 1024, "num_decoder_layers": 1024},
    "d_model must be": {"d_model": 16.5},
    "max_len must be": {"max_len": 10**12},
    "max_len times d_model": {"max_len": 2**20, "d_model": 1024},
    "has shape": {"max_len": 2**11, "d_model": 2**16, "d_ff": 2**20, "src_vocab_size": 2**22, "tgt_vocab_size": 2**22},
    "relative_max_distance must be": {"positions": "relative", "relative_max_distance": 10**11},
    "num_experts must be": {"num_experts": 10**7},
    "pre_norm must be true or false": {"pre_norm": "false"},
}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_input_past_each_limit_is_refused(trained_run, tmp_path):
    cases = {"beam_size must be": ["translate", trained_run, "--beam-size", 10**9]}
    for number, (words, text) in enumerate(CONFIGS.items()):
        (tmp_path / f"{number}.yaml").write_text(text)
        cases[words] = ["train", f"{number}.yaml"]
    for number, (words, claim) in enumerate(CLAIMS.items()):
        file = shutil.copytree(trained_run / "model", tmp_path / f"model{number}") / "config.json"
        description = json.loads(file.read_text())
        file.write_text(json.dumps(description | {"model": description["model"] | claim}))
        cases[words] = ["translate", file.parent]
    (tmp_path / "endless").mkdir()
    with (tmp_path / "endless/config.json").open("wb") as file:
        file.truncate(4 * 10**9)
    cases["larger than 16,000,000 bytes"] = ["translate", "endless"]
    for count, words in ((20, "line 1: longer than 1,000,000 bytes"), (400, "decompresses to over 256,000,000 bytes")):
        (tmp_path / f"{count}.tsv.gz").write_bytes(gzip.compress(b"a" * 10**7) * count)
        cases[words] = ["train", f"data.train={count}.tsv.gz"]

    commands = json.dumps([[*map(str, arguments)] for arguments in cases.values()])
    done = subprocess.run([sys.executable, "-c", CAPPED], input=commands, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for words, line in zip(cases, done.stdout.splitlines(), strict=True):
        Result(*json.loads(line)).refused(words)
