import json
import sys

import pytest
from rouge_score.rouge_scorer import RougeScorer

from transformer_jax.inference.evaluation import ROUGE_NAMES, Rouge


def test_english_gets_the_scores_of_the_library_with_stemming():
    output, reference = "The U.S. cats_were running, 3.5 miles - didn't they?", "A cat runs 3.5 miles in the US."
    theirs = RougeScorer(list(ROUGE_NAMES), use_stemmer=True).score(reference, output)
    assert Rouge()([output], [reference]) == pytest.approx({name: 100 * theirs[name].fmeasure for name in ROUGE_NAMES})


def test_other_scripts_count_and_the_best_reference_wins():
    result = Rouge()(["我喜欢猫。", "Größe zählt"], ["我喜欢狗。", "Grüße zahlt"], ["你好", "Grüße zählt"])
    assert result == pytest.approx({"rouge1": (75 + 50) / 2, "rouge2": 100 / 3, "rougeL": (75 + 50) / 2})


def test_evaluate_reports_rouge_or_names_the_extra(trained_run, tmp_path, command, monkeypatch):
    (tmp_path / "source").write_text("The dog sees a cat.\n")
    (tmp_path / "reference").write_text(command("translate", trained_run, "--input", tmp_path / "source").ok().out)
    call = ("evaluate", trained_run, "--source", tmp_path / "source", "--reference", tmp_path / "reference", "--rouge")
    assert json.loads(command(*call, "--json").ok().out)["rougeL"] == 100
    assert "ROUGE-2 100.00" in command(*call).ok().out
    monkeypatch.setitem(sys.modules, "rouge_score", None)
    command(*call).refused("transformer-jax[rouge]")
