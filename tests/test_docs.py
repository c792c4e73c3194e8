"""The manual's snippets run. Commands that would take long, or need a network, are only parsed."""

import collections
import csv
import re
import shlex
import shutil
import string
from pathlib import Path

import jax
import numpy as np
import pytest
import synthetic_speech
import yaml

import transformer_jax as tj
from docs import make_reference
from tests.commands import write_pairs
from transformer_jax.cli.flags import settings_from
from transformer_jax.config import resolve
from transformer_jax.config.loading import validated

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def section(page, title):
    return re.search(rf"^#+ {title}\n(.*?)(?=^## |\Z)", read(ROOT / "docs" / page), re.S | re.M)[1]


TUTORIAL = read(ROOT / "docs/getting-started.md")
RECIPES = section("training.md", "Back-translation, distillation and filtering")
PLAIN_ORBAX = section("scaling.md", "Restore with plain Orbax")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def programs(text):
    """A snippet continues the one before it, unless it imports the package or is the first."""
    joined = []
    for snippet in blocks(text, "python"):
        if not joined or "transformer_jax as tj" in snippet:
            joined.append("")
        joined[-1] += snippet
    return joined


def marks(program):
    if "import grain" in program:
        return pytest.mark.parity
    return pytest.mark.slow if any(slow in program for slow in ("tj.train(", "range(1000)", "Transcriber")) else ()


def commands(text):
    """Each command's arguments, and what is piped to it."""
    variables = {}
    for line in "".join(blocks(text, "sh")).replace("\\\n", " ").splitlines():
        variables |= dict(re.findall(r'(?:^|; )(\w+)="(.*?)"', line))
        line = string.Template(line).safe_substitute(variables)
        piped = re.match(r'echo "(.*?)" \|', line)
        for command in re.findall(r"(?:^|[ /])transformer-jax ([^&#]*)", line):
            arguments = shlex.split(command.rstrip().removesuffix('"') if command.count('"') % 2 else command)
            yield arguments, piped[1].encode() if piped else b""


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    titles = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", read(page), flags=re.S | re.M), re.M)
    counts = collections.Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{index}" if index else name for name, count in counts.items() for index in range(count)}


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def beside_the_demo_run(trained_run, tmp_path, monkeypatch):
    shutil.copytree(trained_run, tmp_path / "runs/demo")
    monkeypatch.chdir(tmp_path)


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


@each_page
def test_commands_and_configs_are_valid(page):
    text = read(page).replace(RECIPES, "")
    for (name, *arguments), _ in commands(text):
        given = make_reference.commands()[name].make_context(name, arguments).params.get("arguments")
        if given and (name == "train" or given[0].endswith(".yaml") or "=" in given[0]):
            assert validated(settings_from(list(given))).output_dir
    for config in blocks(text, "yaml"):
        assert validated(yaml.safe_load(config)).data.corpora
    for script in re.findall(r"python (benchmarks/\w+\.py)", text):
        assert (ROOT / script).exists()


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(program, marks=marks(program), id=f"{page.name}-{number}")
        for page in PAGES
        for number, program in enumerate(programs(read(page).replace(TUTORIAL, "").replace(PLAIN_ORBAX, "")), 1)
    ],
)
def test_python_snippets_run(program, beside_the_demo_run, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    if "openai/whisper-tiny" in program:  # A random model and tones stand in for the download and the recording.
        tj.save("openai/whisper-tiny", *synthetic_speech.random_whisper())
        synthetic_speech.write_wav("talk.mp3", synthetic_speech.spoken(synthetic_speech.WORDS))
    # A comment such as `# [2, 8]` gives the shape of the first name that its line assigns.
    exec(re.sub(r"^(\w+)(.*)  # (\[[\d, ]+\])$", r"\1\2; assert list(\1.shape) == \3", program, flags=re.M), {})


def test_plain_orbax_restores_a_run_of_one_device_on_eight(beside_the_demo_run):
    [snippet], names = blocks(PLAIN_ORBAX, "python"), {}
    assert "transformer_jax" not in snippet
    exec(snippet, names)
    run = tj.restore_run("runs/demo")
    jax.tree.map(np.testing.assert_array_equal, names["params"], run.state.params)
    kernel = names["params"]["encoder"]["layers_0"]["self_attention"]["query"]["kernel"]
    assert [shard.data.shape for shard in kernel.addressable_shards] == [(4, 32)] * 8
    assert names["run_config"]["training"]["max_steps"] == run.step


@pytest.mark.parity
def test_the_tutorial_leads_from_a_csv_to_ctranslate2(tmp_path, pairs, command, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resolve, "_SIZES", [resolve._SIZES[0]._replace(d_model=32, encoder_layers=1, decoder_layers=1)])
    with Path("pairs.csv").open("w", encoding="utf-8", newline="") as file:
        file.write(blocks(TUTORIAL, "text")[0])
        csv.writer(file).writerows(pairs)
    printed = {arguments[0]: command(*arguments, stdin=piped).ok().out for arguments, piped in commands(TUTORIAL)}
    assert printed["check"].endswith("No problem found\n") and printed["evaluate"].startswith("BLEU ")
    exec(*blocks(TUTORIAL, "python"), {})
    assert "Hund" in capfd.readouterr().out and "Hund" in printed["translate"]


@pytest.mark.slow
def test_the_recipes_for_more_data_run(tmp_path, pairs, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, part in {
        "train": pairs[:100],
        "valid": pairs[100:110],
        "mono": pairs[110:150],
        "noisy": pairs[150:200],
    }.items():
        write_pairs(tmp_path / name, part)
    small = """
tokenizer: {vocab_size: 300}
model: {preset: paper, d_model: 16, num_heads: 2, num_encoder_layers: 1, num_decoder_layers: 1, d_ff: 16}
training: {max_steps: 2, batch_tokens: 256}
decoding: {beam_size: 1, max_length: 8}
"""
    Path("pairs.yaml").write_text(blocks(RECIPES, "yaml")[0] + small)
    logs = "".join(command(*arguments).ok().err for arguments, _ in commands(RECIPES))
    assert all(f"{corpus} pairs" in logs for corpus in ("back.en: kept 40", "clean.jsonl: kept 45"))
    assert len(Path("distilled.de").read_text().splitlines()) == 100 and Path("runs/student/model").exists()


def test_the_reference_matches_the_code():
    assert read(make_reference.PAGE) == make_reference.render(), "run docs/make_reference.py"
