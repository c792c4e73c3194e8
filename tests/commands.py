"""Running the command, and reading what it leaves behind."""

import io
import json
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import numpy as np

from transformer_jax.checkpoints.store import Checkpoint
from transformer_jax.cli.app import run

VALID = ("data.valid.source=valid.en", "data.valid.target=valid.de")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.err
        return self

    def refused(self, *words):
        """Status 2, and one line that has all the words."""
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.status == 2 and len(errors) == 1 and "Traceback" not in self.err, self
        assert self.err.endswith(errors[0] + "\n")
        assert all(str(word) in errors[0] for word in words), errors[0]


def run_in_process(arguments, stdin, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
    return run([str(argument) for argument in arguments])


def start(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen([sys.executable, "-m", "transformer_jax", *map(str, arguments)], **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.005)


def write_pairs(stem, pairs):
    paths = stem.with_suffix(".en"), stem.with_suffix(".de")
    for side, path in enumerate(paths):
        path.write_text("".join(f"{pair[side]}\n" for pair in pairs), encoding="utf-8")
    return paths


def records(run, key="loss"):
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [record for line in lines if line.endswith("\n") and key in (record := json.loads(line))]


def losses(run):
    return [record["loss"] for record in records(run)]


def saved_state(run):
    """All of the last checkpoint that training goes on from."""
    checkpoint = Checkpoint(run / "checkpoints")
    parts = [part for part in ("params", "opt_state", "average", "best") if checkpoint.has(part)]
    trees = checkpoint.read_trees({part: checkpoint.shapes(part) for part in parts})
    return trees, checkpoint.read_json("run")["progress"]


def assert_trees_equal(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_trees_close(first, second, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=1e-4), first, second)
