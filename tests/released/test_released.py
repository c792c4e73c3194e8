"""What a release promises. The files beside this one are never rewritten; lines may be added to `interface.txt`.

Each `format-*` folder has a run on synthetic text, that text, and what the release that wrote the run computed from it.
Only the folder's name is cut off Orbax's `commit_success.txt`, whose content nothing reads.
"""

import importlib.metadata
import json
import shutil
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import transformer_jax as tj
from docs import make_reference
from tests.commands import losses
from transformer_jax.checkpoints.migrate import FORMAT_VERSION
from transformer_jax.training.config_file import config_keys

HERE = Path(__file__).parent
FIXTURES = sorted(HERE.glob("format-*"))


def interface():
    """A line for each name, parameter, flag and key. A parameter's place counts unless it is keyword-only."""
    for name, value in make_reference.callables().items():
        yield f"api {name}"
        by_keyword = False
        for place, parameter in enumerate(make_reference.parameters(value) or ()):
            if parameter != "*":
                yield f"api {name} {'*' if by_keyword else place} {parameter}"
            by_keyword = by_keyword or parameter.startswith("*")
    for name, command in make_reference.commands().items():
        yield f"command {name} " + " ".join(
            make_reference.flag(p) for p in command.params if p.param_type_name != "option"
        )
        for option in (p for p in command.params if p.param_type_name == "option"):
            yield from (f"command {name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    yield from (f"key {key}" for key in config_keys())


def test_the_interface_is_the_pinned_one():
    pinned, current = set((HERE / "interface.txt").read_text().splitlines()), set(interface())
    assert pinned - current == set(), "released, so they must keep working"
    assert current - pinned == set(), "new; add them to interface.txt if users need them"


def test_every_format_version_has_a_fixture():
    assert {int(fixture.name.split("-")[1]) for fixture in FIXTURES} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_released_model_writes_what_it_did(fixture, command):
    expected = json.loads((fixture / "expected.json").read_text(encoding="utf-8"))
    for path in (fixture / "run/model", fixture / "run/checkpoints"):
        if "prompts" in expected:
            assert tj.generate(*tj.load(path), expected["prompts"], max_length=12) == expected["continuations"]
            continue
        found = tj.Translator.load(path).search(expected["sources"], **expected.get("arguments", {}))
        assert [translation.text for translation in found] == expected["translations"]
        assert [translation.score for translation in found] == pytest.approx(expected["scores"], abs=1e-3)
    assert "checksum compared" in command("check", fixture / "run/model").ok().out


@pytest.mark.parametrize(
    "fixture",
    [FIXTURES[0], *(pytest.param(path, marks=pytest.mark.slow) for path in FIXTURES[1:])],
    ids=lambda p: p.name,
)
def test_a_released_run_resumes_with_the_losses_that_it_had(fixture, tmp_path, command):
    expected = json.loads((fixture / "expected.json").read_text(encoding="utf-8"))
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    command("train", run / "config.yaml", f"output_dir={run}", f"data.dir={fixture}").ok()
    command("train", run, f"data.dir={fixture}", *expected["overrides"]).ok()
    assert losses(run)[-len(expected["losses"]) :] == pytest.approx(expected["losses"], abs=2e-3)


def test_a_plain_install_is_typed_and_brings_no_pytorch():
    seen, waiting = set(), [Requirement("transformer-jax")]
    while waiting:
        package = waiting.pop()
        for requirement in map(Requirement, importlib.metadata.requires(package.name) or ()):
            marker = requirement.marker
            applies = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *package.extras))
            if applies and (entry := (requirement.name.lower(), *sorted(requirement.extras))) not in seen:
                seen.add(entry)
                waiting.append(requirement)
    names = {name for name, *_ in seen}
    assert "jaxlib" in names and not names & {"torch", "tensorflow", "transformers"}
    assert Path(tj.__file__).with_name("py.typed").exists()
