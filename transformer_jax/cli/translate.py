"""The commands that run a model on text: `translate`, `evaluate` and `attention`."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from transformer_jax.cli.lines import input_lines, line_writer, translated_lines
from transformer_jax.cli.options import (
    Input,
    LanguageOptions,
    ModelOptions,
    ModelPath,
    Output,
    SearchOptions,
    Source,
    SourcePrefix,
    Step,
    with_option_groups,
)
from transformer_jax.data.readers.corpus import read_aligned
from transformer_jax.data.readers.text import read_lines
from transformer_jax.errors import InputError
from transformer_jax.files import require_local, write_whole
from transformer_jax.inference.text.html_tokens import html_documents
from transformer_jax.progress import log

if TYPE_CHECKING:
    from transformer_jax.inference.translator import Translator


@with_option_groups
def translate(
    model: ModelPath,
    loading: ModelOptions,
    languages: LanguageOptions,
    search: SearchOptions,
    input: Input = None,
    output: Output = None,
    n_best: Annotated[int | None, Option(help="Write JSON Lines with this many hypotheses and their scores.")] = None,
    alignments: Annotated[bool, Option("--alignments", help="Write JSON Lines with the words' alignment.")] = False,
) -> None:
    """Translate standard input or a file, line by line.

    From a large file to a file, the same command goes on where a killed one stopped.
    """
    if n_best == 0:
        log.warning("--n-best 0 has no effect: each line gets one hypothesis")
    lines, total = input_lines(input)
    if search.format == "html":
        lines = html_documents(lines)
        if input and total:
            total = sum(1 for _ in html_documents(read_lines(input)))
    with line_writer(output, input, search.prefixes, search.glossary) as write:
        shown = bool(output) or not sys.stdout.isatty()
        for chunk in translated_lines(
            loading.load(model),
            lines,
            total,
            search,
            languages,
            n_best=n_best,
            output=output,
            shown=shown,
            alignments=alignments,
        ):
            write(chunk)


@with_option_groups
def evaluate(
    model: ModelPath,
    loading: ModelOptions,
    languages: LanguageOptions,
    search: SearchOptions,
    source: Source,
    reference: Annotated[list[Path], Option(help="Their translations, which are scored as they are. Repeatable.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Keep the translations in this file.")] = None,
    tokenize: Annotated[
        str | None, Option(help="BLEU's, as in the key validation.tokenize. Unset, it follows the script.")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore letter case.")] = False,
    rouge: Annotated[bool, Option("--rouge", help="Add ROUGE-1, ROUGE-2 and ROUGE-L, for summaries.")] = False,
    confidence: Annotated[bool, Option("--confidence", help="Add 95% bootstrap intervals.")] = False,
    compare: Annotated[str | None, Option(help="A second model, to score and to test the difference against.")] = None,
) -> None:
    """Translate a file and score it with sacreBLEU."""
    from transformer_jax.inference import evaluation
    from transformer_jax.inference.rouge import Rouge

    sources, *references = read_aligned(source, *reference)
    scoring: dict[str, Any] = {
        "tokenize": evaluation.choose_bleu_tokenizer(references[0], tokenize),
        "lowercase": lowercase,
    }
    rouge_scores = Rouge() if rouge else None
    translator = loading.load(model)
    rival = compare and dataclasses.replace(loading, ensemble=None, step=None).load(compare)

    def best_of(translator: "Translator") -> list[str]:
        chunks = translated_lines(translator, sources, len(sources), search, languages)
        return [text for chunk in chunks for text in chunk]

    def scores_of(outputs: list[str]) -> dict[str, Any]:
        scores = evaluation.evaluate(outputs, *references, confidence=confidence, **scoring)
        return scores | (rouge_scores(outputs, *references) if rouge_scores else {})

    inputs = (source, *reference, search.prefixes, search.glossary)
    with line_writer(output, *inputs) if output else contextlib.nullcontext() as write:
        outputs = best_of(translator)
        if write:
            write(outputs)
    report = scores_of(outputs)
    if rival:
        rival_outputs = best_of(rival)
        report["compared"] = scores_of(rival_outputs)
        report["compared"] |= evaluation.paired_p_values(outputs, rival_outputs, *references, **scoring)
    if as_json:
        print(json.dumps(report | {"sentences": len(sources)}))
        return
    _print_scores(report)
    if rival:
        print(f"Compared with {compare}:")
        _print_scores(report["compared"])


@with_option_groups
def attention(
    model: ModelPath,
    languages: LanguageOptions,
    sentence: Annotated[str, Argument(help="The source.")],
    output: Annotated[Path, Option("--output", "-o", help="A .png, .svg or .html file.")] = Path("attention.html"),
    target: Annotated[str | None, Option(help="A translation to use in place of the model's own.")] = None,
    layer: Annotated[int | None, Option(help="From 1. Unset, the last.")] = None,
    head: Annotated[int | None, Option(help="From 1. Unset, the mean of all.")] = None,
    step: Step = None,
    source_prefix: SourcePrefix = None,
) -> None:
    """Draw a sentence's encoder, decoder and cross attention."""
    from transformer_jax.inference.attention_maps import attention_maps
    from transformer_jax.inference.attention_pictures import FORMATS, render
    from transformer_jax.inference.loading import load_bundle

    kind = output.suffix.lower().lstrip(".")
    if kind not in FORMATS:
        raise InputError(f"--output must end in .png, .svg or .html, not {output.name}")
    require_local(output, "--output")
    bundle = load_bundle(model, step, source_prefix=source_prefix)
    picture = render(attention_maps(bundle, sentence, target, **vars(languages)), kind, layer, head)
    write_whole(output, picture, follow_link=True)
    print(output)


def _print_scores(report: dict) -> None:
    for name, key in (("BLEU", "bleu"), ("chrF", "chrf")):
        interval = f" ± {report[f'{key}_interval']:.2f}" if f"{key}_interval" in report else ""
        p_value = f", p = {report[f'{key}_p_value']:.4f}" if f"{key}_p_value" in report else ""
        print(f"{name} {report[key]:.2f}{interval}{p_value} ({report[f'{key}_signature']})")
    for key in (key for key in report if key.startswith("rouge")):
        print(f"ROUGE-{key.removeprefix('rouge')} {report[key]:.2f}")
