"""Resuming an interrupted translation, and filtering a corpus."""

import json

import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import write_pairs
from transformer_jax.cli import lines as cli_lines


@pytest.fixture
def translate(trained_run, pairs, tmp_path, command, monkeypatch):
    """Runs the command on chunks of 4 lines, and returns its result and the first line of each that it translated."""
    monkeypatch.setattr(cli_lines, "_CHUNK_LINES", 4)
    write_pairs(tmp_path / "in", pairs[:14])
    n_best = tj.Translator.n_best

    def run(*options, fails_at=None):
        firsts = []

        def watched(self, sentences, *arguments, **keywords):
            if sentences and keywords["first_line"] == fails_at:
                raise OSError("stopped")
            firsts.extend([keywords["first_line"]] if sentences else [])
            return n_best(self, sentences, *arguments, **keywords)

        monkeypatch.setattr(tj.Translator, "n_best", watched)
        files = ["-i", tmp_path / "in.en", "-o", tmp_path / "out.de"]
        return command("translate", trained_run, *files, "--beam-size", 1, *options), firsts

    return run


def test_an_interrupted_translate_resumes_and_gives_the_same_file(translate, tmp_path):
    translate()[0].ok()
    expected, journal = (tmp_path / "out.de").read_bytes(), tmp_path / ".out.de.journal"
    (tmp_path / "out.de").write_text("old")
    assert translate(fails_at=13)[0].status == 1 and (tmp_path / "out.de").read_text() == "old"
    journal.write_bytes(journal.read_bytes()[:-5])  # The kill tore the third chunk.
    result, firsts = translate()
    assert firsts == [9, 13] and "Resuming from line 9" in result.ok().err
    assert (tmp_path / "out.de").read_bytes() == expected and not journal.exists()


@pytest.mark.parametrize(
    ("change", "redone"),
    [("options", [1, 5, 9, 13]), ("model", [1, 5, 9, 13]), ("input", [5, 9, 13]), ("damage", [5, 9, 13])],
)
def test_only_chunks_whose_input_and_settings_are_unchanged_are_reused(translate, tmp_path, pairs, change, redone):
    translate(fails_at=13)
    journal = tmp_path / ".out.de.journal"
    if change == "input":
        write_pairs(tmp_path / "in", [*pairs[:6], pairs[20], *pairs[7:14]])
    if change == "damage":
        first, second, third = journal.read_bytes().splitlines(keepends=True)
        journal.write_bytes(first + second.replace(b'."', b'!"') + third)
    assert translate(*{"options": ["--max-length", 50], "model": ["--step", 160]}.get(change, []))[1] == redone


def test_score_finds_seeded_misaligned_pairs(trained_run, pairs, tmp_path, command):
    noisy, wrong = list(pairs[:200]), np.random.RandomState(0).choice(np.arange(2, 200), 20, replace=False)
    for index, other in zip(wrong, np.roll(wrong, 1), strict=True):
        noisy[index] = (pairs[index][0], pairs[other][1])
    noisy[:2] = [(pairs[0][0], ""), (pairs[1][0], "Hund " * 200)]
    source, target = write_pairs(tmp_path / "noisy", noisy)
    score = ["score", trained_run, "--source", source, "--target", target]
    kept = [json.loads(line) for line in command(*score, "--keep", 0.89).ok().out.splitlines()]
    assert all(noisy[pair["line"] - 1] == (pair["source"], pair["target"]) for pair in kept)
    dropped = set(range(200)) - {pair["line"] - 1 for pair in kept}
    assert len(dropped) == 22 and {0, 1} < dropped and len(dropped & set(wrong)) >= 17
    least = sorted(pair["mean_score"] for pair in kept)[-50]
    assert len(command(*score, f"--min-score={least}").ok().out.splitlines()) == 50
    command(*score, "--keep", 90).refused("--keep", "fraction")
