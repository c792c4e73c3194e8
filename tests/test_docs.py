"""The manual's snippets run. Commands that would take long, or need a network, are only parsed."""

import csv
import re
import shlex
import shutil
import string
from pathlib import Path

import pytest
import yaml

from docs import make_reference
from tests.commands import write_pairs
from transformer_jax.cli.options import settings_from
from transformer_jax.config import resolve
from transformer_jax.config.loading import validated

ROOT = Path(__file__).parents[1]
TUTORIAL, RECIPES = ROOT / "docs/first-translator.md", ROOT / "docs/more-data.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MARKS = {"recipes.md": pytest.mark.parity, "from-python.md": pytest.mark.slow, "from-formulas.md": pytest.mark.slow}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def commands(page):
    """Each one's arguments, and what is piped to it."""
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    variables = {}
    for line in script.splitlines():
        variables |= dict(re.findall(r'(?:^|; )(\w+)="(.*?)"', line))
        line = string.Template(line).safe_substitute(variables)
        piped = re.match(r'echo "(.*?)" \|', line)
        for text in re.findall(r"(?:^|[ /])transformer-jax ([^&#]*)", line):
            arguments = shlex.split(text.rstrip().removesuffix('"') if text.count('"') % 2 else text)
            yield arguments, piped[1].encode() if piped else b""


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@each(PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


@each(
    pytest.param(page, marks=MARKS.get(page.name, ())) for page in PAGES if blocks(page, "python") and page != TUTORIAL
)
def test_python_snippets_run(page, trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    shutil.copytree(trained_run, tmp_path / "runs/demo")
    monkeypatch.chdir(tmp_path)
    snippets, names = blocks(page, "python"), {}
    for snippet in snippets:
        exec(snippet, names)
    for name, shape in re.findall(r"^(\w+) = .*# \[([\d, ]+)\]$", "".join(snippets), re.M):
        assert names[name].shape == tuple(map(int, shape.split(",")))


@each([page for page in PAGES if page != RECIPES and (any(commands(page)) or blocks(page, "yaml"))])
def test_commands_and_configs_are_valid(page):
    for (name, *arguments), _ in commands(page):
        given = make_reference.commands()[name].make_context(name, arguments).params.get("arguments")
        if given and (name == "train" or given[0].endswith(".yaml") or "=" in given[0]):
            assert validated(settings_from(list(given))).output_dir
    for text in blocks(page, "yaml"):
        assert validated(yaml.safe_load(text)).data.corpora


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
model: {d_model: 16, num_heads: 2, num_encoder_layers: 1, num_decoder_layers: 1, d_ff: 16}
training: {max_steps: 2, batch_tokens: 256, batching: long_rows}
decoding: {beam_size: 1, max_length: 8}
"""
    Path("pairs.yaml").write_text(blocks(RECIPES, "yaml")[0] + small)
    logs = "".join(command(*arguments).ok().err for arguments, _ in commands(RECIPES))
    assert all(f"{corpus} pairs" in logs for corpus in ("back.en: kept 40", "clean.jsonl: kept 45"))
    assert len(Path("distilled.de").read_text().splitlines()) == 100 and Path("runs/student/model").exists()


def test_the_reference_is_that_of_the_code():
    assert make_reference.PAGE.read_text(encoding="utf-8") == make_reference.render(), "run docs/make_reference.py"
