"""What a type checker knows about loaded models and decoding options."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import transformer_jax as tj
from transformer_jax.decoding.options import DecodingOverrides
from transformer_jax.inference.translator import TranslateArguments

PROGRAM = """
import numpy as np

import transformer_jax as tj

model, variables, tokenizer = tj.load("run")
translator, texts, ids = tj.Translator(model, variables, tokenizer), ["A dog."], np.zeros((1, 1), int)
transformer = tj.Transformer(model.config)

translator.translate(texts, beam_size=3, target_lang="de", raw=True)
translator.n_best(texts, 2, max_length=9)
tj.generate(model, variables, tokenizer, texts, max_length=9, top_k=3)
tj.generate_ids(transformer, variables, ids, eos_id=1, max_length=9, beam_size=3)

translator.translate(texts, beam_sise=3)  # wrong
translator.translate(texts, beam_size="3")  # wrong
translator.search(texts, target_language="de")  # wrong
translator.n_best(texts, 2, beam_sise=3)  # wrong
translator.warm_up(beam_sise=3)  # wrong
tj.generate(model, variables, tokenizer, texts, beam_sise=3)  # wrong
tj.generate_ids(transformer, variables, ids, eos_id=1, max_length=9, beam_sise=3)  # wrong
print(model.config.d_modle)  # wrong
print(translator.tokenizer.vocab_sise)  # wrong
"""


def test_the_typed_keywords_are_the_real_ones():
    options = {field.name for field in dataclasses.fields(tj.DecodingOptions)}
    parameters = inspect.signature(tj.Translator.n_best).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}
    assert DecodingOverrides.__optional_keys__ == options
    assert TranslateArguments.__optional_keys__ == options | keywords


@pytest.mark.slow
def test_mypy_reports_exactly_the_misspelt_names_and_wrong_types(tmp_path):
    root, program = Path(tj.__file__).parents[1], tmp_path / "program.py"
    program.write_text(PROGRAM)
    report = subprocess.run([sys.executable, "-m", "mypy", program], cwd=root, capture_output=True, text=True)
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", report.stdout))) == wrong, report.stdout
