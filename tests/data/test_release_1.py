"""A run keeps the text that an earlier release read from its files."""

import hashlib
import shutil
from pathlib import Path

import pytest

import transformer_jax as tj
from transformer_jax.config.schema import Data
from transformer_jax.tasks.corpora import Corpora, resuming

# A file, and the pairs that an earlier release read from it.
MISREAD = {
    "short.csv": ("id,source,target,note\n1,A.,B.,ok\nC.,D.,ok\n", [("A.", "B."), ("D.", "ok")]),
    "loose.csv": ("source;target;\nYes; sir.;Ja.;\nA.;B.;\n", [("Yes", "sir."), ("A.", "B.")]),
    "swapped.csv": ("target_text,source_text\nB.,A.\n", [("B.", "A.")]),
    "title.csv": ("Mine,of 2024-01-02\ntarget,source\n", [("Mine", "of 2024-01-02"), ("target", "source")]),
    "bare.tsv": ("In France\tEn France\nDog\tChien\n", [("Dog", "Chien")]),
    "quotes.txt": ('src\ttgt\n"A, a."\t"B, b."\nC.\tD.\n', [('"A, a."', '"B, b."'), ("C.", "D.")]),
    "mark.csv": ("source,target\nA.,\ufeffB.\n", [("A.", "\ufeffB.")]),
    "rivals.jsonl": ('{"t": {"src": "A.", "tgt": "B."}, "m": {"source": "web", "target": "de"}}', [("web", "de")]),
    "values.json": ('{"src": true, "tgt": NaN}\n{"src": 1.10, "tgt": null}', [("True", "nan"), ("1.1", "")]),
    "names.csv": ("English words/sentences,French words/sentences\nA.,B.\n", [("A.", "B.")]),
    "plain.tsv": ("a dog runs\tein hund rennt\n", [("a dog runs", "ein hund rennt")]),
    "notes.csv": ("source,target,note\nA.,B.\nC.,D.,ok\n", [("A.", "B."), ("C.", "D.")]),
    "nul.en": ("A\0.\nB.\n", [("A\0.", "A\0."), ("B.", "B.")]),
    "cr.en": ("A.\rB.\r", [("A.\rB.", "A.\rB.")]),
}


def text_of(data):
    try:
        return list(Corpora.open(data).train[0])
    except tj.InputError:
        return None


@pytest.mark.parametrize("name", MISREAD)
def test_only_a_run_that_stored_the_old_text_gets_it(tmp_path, name):
    text, pairs = MISREAD[name]
    (tmp_path / name).write_bytes(text.encode())
    data = Data(dir=tmp_path, train={"source": name, "target": name} if name.endswith(".en") else name)
    stored = hashlib.sha256("".join(f"{source}\n{target}\n" for source, target in pairs).encode()).hexdigest()
    with resuming({"train": [stored], "valid": None}):
        assert text_of(data) == pairs
    today = text_of(data)
    with resuming({"train": ["of another text"], "valid": None}):
        assert text_of(data) == today != pairs


def test_a_released_run_resumes_from_a_file_that_a_new_run_is_refused(tmp_path, command):
    fixture = Path(__file__).parents[1] / "released/format-1"
    run, text = shutil.copytree(fixture / "run", tmp_path / "run"), (fixture / "pairs.tsv").read_bytes()
    (tmp_path / "pairs.tsv").write_bytes(b"target_text\tsource_text\n" + text)
    resumed = command("train", run, f"data.dir={tmp_path}").ok().err
    source, target = text.decode().splitlines()[0].split("\t")
    assert "as it did at its start" in resumed and f"source: {source!r}\n  target: {target!r}\n" in resumed
    command("train", run / "config.yaml", f"data.dir={tmp_path}", f"output_dir={tmp_path}/new").refused("columns")
    (tmp_path / "pairs.tsv").write_bytes(text + b"One more.\tNoch eins.\n")
    command("train", run, f"data.dir={tmp_path}").refused("data.train has changed")
