"""What a release promises. The files beside this one are never rewritten; lines may be added to `interface.txt`.

`format-1/` is a run on the synthetic pairs in its `pairs.tsv`, with what that release computed from it.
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
from transformer_jax.checkpoints.description import FORMAT_VERSION
from transformer_jax.training.config_file import config_keys

HERE = Path(__file__).parent
FORMATS = pytest.mark.parametrize(
    "fixture", [HERE / f"format-{n + 1}" for n in range(FORMAT_VERSION)], ids=lambda p: p.name
)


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


@FORMATS
def test_a_released_model_translates_as_it_did(fixture, command):
    expected = json.loads((fixture / "expected.json").read_text(encoding="utf-8"))
    for path in (fixture / "run/model", fixture / "run/checkpoints"):
        found = tj.Translator.load(path).search(expected["sources"])
        assert [translation.text for translation in found] == expected["translations"]
        assert [translation.score for translation in found] == pytest.approx(expected["scores"], abs=1e-3)
    assert "checksum compared" in command("check", fixture / "run/model").ok().out


@FORMATS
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
