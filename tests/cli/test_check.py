import json
import random
import re
import shutil

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import VALID, write_pairs
from tests.models import VARIANTS, random_model
from transformer_jax.config.loading import read_config
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.diagnostics import preflight
from transformer_jax.model import layers, transformer
from transformer_jax.model.cache import DecodingCache
from transformer_jax.ops import masks
from transformer_jax.training.compiled_step import CompiledStep


@pytest.mark.slow
def test_a_good_config_gets_a_full_report_and_nothing_is_written(tiny_config, tmp_path, command):
    before = set(tmp_path.rglob("*"))
    report = command("check", tiny_config, *VALID).ok().out
    assert set(tmp_path.rglob("*")) == before and report.endswith("No problem found\n")
    lines = dict(line.split(": ", 1) for line in report.splitlines()[:-1])
    assert {"Lengths", "Alignment", "Source pieces", "Packing", "Memory", "Speed", "Time"} <= lines.keys()
    assert "kept 101 pairs" in lines["Pairs"] and lines["Validation"].startswith("13 pairs, 0 of them")

    command("train", tiny_config, *VALID, "training.max_steps=4").ok()
    weights = sum(leaf.size for leaf in jax.tree.leaves(tj.load(tmp_path / "run")[1]))
    assert lines["Model"].startswith(f"{weights:,} parameters")
    assert "4 are done" in command("check", tiny_config, *VALID).ok().out
    command("check", tiny_config, *VALID, "seed=1").refused("cannot resume")


def shuffled(texts):
    return random.Random(0).sample(texts, len(texts))


FAULTS = {
    "a lost line": (lambda s, t: (s[:-1], t[:300] + t[301:]), "1 line.s. too early"),
    "shuffled": (lambda s, t: (s, shuffled(t)), "lengths hardly agree"),
    "cut targets": (lambda s, t: (s, ["Ja" if n % 40 == 0 else text for n, text in enumerate(t)]), "single pairs"),
    "untranslated": (lambda s, t: (s, s[:100] + t[100:]), "copies of their sources"),
    "empty lines": (lambda s, t: ([""] * 50 + s, [""] * 50 + t), "over 5% of the pairs are dropped"),
    "validation leaks": (lambda s, t: (s + list(VALID_PAIRS[0]), t + list(VALID_PAIRS[1])), "overlap"),
    "a large alphabet": (
        lambda s, t: (s, [f"{text} {chr(0x4E00 + n)}{chr(0x5E00 + n)}" for n, text in enumerate(t)]),
        "characters of the target have no piece",
    ),
    "none": (lambda s, t: (s, t), None),
}
VALID_PAIRS = ("A bird sings.", "The wind blows."), ("Ein Vogel singt.", "Der Wind weht.")


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_in_a_corpus_gives_its_warning_and_no_other(tiny_config, tmp_path, fault):
    seed, pattern = FAULTS[fault]
    sides = seed(*map(list, zip(*synthetic_pairs(600), strict=True)))
    write_pairs(tmp_path / "train", list(zip(*sides, strict=True)))
    write_pairs(tmp_path / "valid", list(zip(*VALID_PAIRS, strict=True)))
    problems = []
    for finding in preflight.preflight(read_config(str(tiny_config), VALID)):
        problems += [finding.problem] if finding.problem else []
        if finding.topic == "Target pieces":  # The rest would compile.
            break
    assert len(problems) == bool(pattern) and all(re.search(pattern, problem) for problem in problems), problems


def test_each_fault_in_the_settings_gives_its_warning(tiny_config, command, monkeypatch):
    monkeypatch.setattr(preflight, "bytes_available", lambda: 1000)
    monkeypatch.setattr(CompiledStep, "__call__", lambda self, state, batch: (state, {"loss": np.nan}))
    report = command("check", tiny_config, "training.batch_tokens=4096", "training.warmup_steps=99").ok().out
    warned = re.findall(r"^(\w+): .*\n  warning: ", report, re.M)
    assert warned == ["Validation", "Packing", "Memory", "Schedule", "Speed"] and report.endswith("5 warning(s)\n")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_a_good_model_passes(variant, tmp_path, command):
    tj.save(tmp_path / "a=b", *random_model(**VARIANTS[variant]))
    report = command("check", tmp_path / "a=b").ok().out
    assert all(word in report for word in ("checksum compared", "Padding", "Causality", "Cache", "No problem"))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "topic"),
    [
        (transformer, "Mask", lambda *_: tj.Mask(), "Padding"),
        (layers, "as_mask", lambda *inputs, causal=False: masks.as_mask(*inputs), "Causality"),
        (DecodingCache, "begin_step", lambda cache, *_: cache.replace(history=cache.history | True), "Cache"),
    ],
)
def test_each_fault_in_the_model_fails_its_check(trained_run, command, monkeypatch, owner, name, fault, topic):
    monkeypatch.setattr(owner, name, fault)
    result = command("check", trained_run)
    result.refused("changes the logits")
    assert topic in re.findall(r"^(\w+): .*\n  FAILED: ", result.out, re.M)


def test_each_fault_in_a_folder_fails_the_check(trained_run, tmp_path, command):
    def copy(name):
        return shutil.copytree(trained_run / "model", tmp_path / name)

    content = bytearray((trained_run / "model/model.safetensors").read_bytes())
    content[-400] ^= 1
    (copy("bit") / "model.safetensors").write_bytes(content)
    command("check", tmp_path / "bit").refused("model.safetensors is damaged")
    (copy("gone") / "model.safetensors").unlink()
    command("check", tmp_path / "gone").refused("model.safetensors")
    tj.Tokenizer.train(["other text"], 300).save(copy("pieces") / "tokenizer.model")
    command("check", tmp_path / "pieces").refused("not the tokenizer")
    description = json.loads((trained_run / "model/config.json").read_text())
    description["model"]["d_ff"] += 1
    (copy("size") / "config.json").write_text(json.dumps(description))
    command("check", tmp_path / "size").refused("has shape")

    model, variables, tokenizer = tj.load(trained_run)
    variables["params"]["output"]["bias"] *= np.nan
    tj.save(tmp_path / "nan", model, variables, tokenizer)
    command("check", tmp_path / "nan").refused("output/bias", "NaN")
