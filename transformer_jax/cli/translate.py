"""The commands that run a model on text: `translate`, `evaluate` and `attention`."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from transformer_jax.cli.lines import (
    DOCUMENTS,
    input_format,
    input_lines,
    line_writer,
    translated_lines,
    without_paragraphs,
)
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
from transformer_jax.errors import InputError
from transformer_jax.files import require_local, write_whole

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
    """Translate standard input or a file: lines of text, HTML, Markdown or subtitles.

    From a large file of lines to a file, the same command goes on where a killed one stopped.
    """
    if n_best is not None and n_best < 1:
        raise InputError("--n-best must be 1 or more")
    is_unsaid = search.format is None
    if is_unsaid:
        offered = {} if search.raw or search.prefixes else DOCUMENTS
        found: Any = input_format(input, offered, "save the texts alone, or pass --format text")
        search = dataclasses.replace(search, format=found)
    lines, total = input_lines(input)
    with line_writer(output, input, search.prefixes, search.glossary) as write:
        translator = loading.load(model)
        if search.format != "text":
            lines = ["\n".join(held)] if (held := list(lines)) else []
            total = len(lines)
        elif is_unsaid and _takes_whole_texts(translator, search, languages):
            lines = without_paragraphs(lines) if total is None else list(without_paragraphs(lines))
        shown = bool(output) or not sys.stdout.isatty()
        for chunk in translated_lines(
            translator,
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


def _takes_whole_texts(translator: "Translator", search: SearchOptions, languages: LanguageOptions) -> bool:
    if search.raw or search.prefixes or search.split_sentences is not None or search.text_steps is not None:
        return False
    is_t5_translating = languages.target_lang and translator.tokenizer.prefixed_directions
    return bool(search.summarizes or not (translator.text_steps or is_t5_translating))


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
    """Translate a file and score it with sacreBLEU.

    It scores the bare model, as published results do. --no-raw scores the text pipeline that `translate` uses.
    """
    from transformer_jax.inference import evaluation
    from transformer_jax.inference.rouge import Rouge

    if search.format in ("document", "subtitles"):
        raise InputError(f"evaluate scores a text on each line, so it cannot take --format {search.format}")
    if search.raw is None or search.prefixes:
        asks_for_steps = (
            search.split_sentences or search.protect or search.text_steps or search.format not in (None, "text")
        )
        search = dataclasses.replace(search, raw=bool(search.prefixes or not asks_for_steps))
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
        print(json.dumps(report | {"sentences": len(sources), "raw": search.raw}))
        return
    _print_scores(report)
    if rival:
        print(f"Compared with {compare}:")
        _print_scores(report["compared"])
    print("Scored the bare model; --no-raw scores the text pipeline" if search.raw else "Scored the text pipeline")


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
