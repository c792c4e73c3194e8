"""The commands that run a model on text: `translate`, `evaluate`, `score` and `attention`."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from transformer_jax.cli.flags import (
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
from transformer_jax.cli.lines import (
    DOCUMENT_FORMATS,
    as_json,
    input_format,
    input_lines,
    json_fields,
    line_writer,
    refuse_paragraphs,
    translate_in_chunks,
)
from transformer_jax.cli.transcribe import evaluate_clips
from transformer_jax.data.readers.text import read_aligned
from transformer_jax.errors import InputError
from transformer_jax.files import require_local, write_atomically
from transformer_jax.progress import log, progress_bar

if TYPE_CHECKING:
    from transformer_jax.inference.translator import Translator

_SPEECH_OPTIONS = ("beam_size", "length_penalty", "no_repeat_ngram", "repetition_penalty", "batch_size", "raw")


@with_option_groups
def translate(
    model: ModelPath,
    loading: ModelOptions,
    languages: LanguageOptions,
    search: SearchOptions,
    input: Input = None,
    output: Output = None,
    n_best: Annotated[int | None, Option(help="Write JSON Lines with this many hypotheses and their scores.")] = None,
    alignments: Annotated[bool, Option("--alignments", help="Write JSON Lines with word alignments.")] = False,
) -> None:
    """Translate standard input or a file: lines of text, HTML, Markdown or subtitles.

    If a large translation from file to file is interrupted, run the same command again to resume it.
    """
    if n_best is not None and n_best < 1:
        raise InputError("--n-best must be 1 or more")
    detect_format = search.format is None
    if detect_format:
        supported = {} if search.raw or search.prefixes else DOCUMENT_FORMATS
        detected: Any = input_format(input, supported, "save the texts alone, or pass --format text")
        search = dataclasses.replace(search, format=detected)
    lines, total = input_lines(input)
    with line_writer(output, input, search.prefixes, search.glossary) as write:
        translator = loading.load(model)
        if search.format != "text":
            lines = ["\n".join(document)] if (document := list(lines)) else []
            total = len(lines)
        elif detect_format and _takes_whole_texts(translator, search, languages):
            lines = refuse_paragraphs(lines) if total is None else list(refuse_paragraphs(lines))
        show_progress = bool(output) or not sys.stdout.isatty()
        options: dict[str, Any] = {"n_best": n_best, "alignments": alignments, "show_progress": show_progress}
        for chunk in translate_in_chunks(translator, lines, total, search, languages, output=output, **options):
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
    source: Annotated[Path, Option(help="The source sentences, one per line; or for Whisper, a table of clips.")],
    reference: Annotated[list[Path] | None, Option(help="The reference translations. Repeatable.")] = None,
    json_output: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Save the translations to this file.")] = None,
    tokenize: Annotated[
        str | None, Option(help="sacreBLEU's tokenizer, as in validation.tokenize. Default: by the references' script.")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore letter case.")] = False,
    rouge: Annotated[bool, Option("--rouge", help="Add ROUGE-1, ROUGE-2 and ROUGE-L, for summaries.")] = False,
    confidence: Annotated[bool, Option("--confidence", help="Add 95% bootstrap intervals.")] = False,
    compare: Annotated[str | None, Option(help="A second model, for a paired significance test.")] = None,
) -> None:
    """Translate a file and score it with sacreBLEU, or give a Whisper model's word error rate.

    It scores the bare translator, as published results do. --no-raw scores the text pipeline that `translate` uses.
    For Whisper, --source is a table with the columns audio and text, and there is no --reference.
    """
    from transformer_jax.inference import evaluation
    from transformer_jax.inference.evaluation import Rouge

    if not reference:
        for_text = {"tokenize": tokenize, "lowercase": lowercase, "rouge": rouge, "confidence": confidence}
        for_text |= {"compare": compare} | vars(loading) | vars(search)
        options = {name: for_text.pop(name) for name in _SPEECH_OPTIONS}
        from_model = {name: for_text.pop(name) for name in ("step", "precision")}
        if given := [name for name, value in for_text.items() if value is not None and value is not False]:
            raise InputError(f"--{given[0].replace('_', '-')} is for scoring text, which needs --reference")
        if languages.target_lang not in (None, "en"):
            raise InputError("--reference is missing; without it the source is speech, which translates only into en")
        task = languages.target_lang and ("transcribe" if languages.source_lang == "en" else "translate")
        options |= {"language": languages.source_lang, "task": task}
        return evaluate_clips(model, source, output, json_output, from_model, options)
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
    baseline = compare and dataclasses.replace(loading, ensemble=None, step=None).load(compare)

    def best_of(translator: "Translator") -> list[str]:
        chunks = translate_in_chunks(translator, sources, len(sources), search, languages)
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
    if baseline:
        baseline_outputs = best_of(baseline)
        report["compared"] = scores_of(baseline_outputs)
        report["compared"] |= evaluation.paired_p_values(outputs, baseline_outputs, *references, **scoring)
    if json_output:
        print(json.dumps(report | {"sentences": len(sources), "raw": search.raw}))
        return
    _print_scores(report)
    if baseline:
        print(f"Compared with {compare}:")
        _print_scores(report["compared"])
    print("Scored the bare model; --no-raw scores the text pipeline" if search.raw else "Scored the text pipeline")


@with_option_groups
def score(
    model: ModelPath,
    loading: ModelOptions,
    languages: LanguageOptions,
    source: Source,
    target: Annotated[Path, Option(help="The translations to score, line by line.")],
    output: Output = None,
    keep: Annotated[float | None, Option(help="Filter: keep only this fraction, the most likely pairs.")] = None,
    min_score: Annotated[
        float | None, Option(help="Filter: keep only pairs with at least this mean log-probability per token.")
    ] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Truncate a source that is too long, instead of refusing it.")
    ] = False,
) -> None:
    """Write the log-probability of each pair and of each target token, as JSON Lines.

    With a filter, it writes `line`, `source`, `target` and `mean_score` instead, which `data.train` can read.
    """
    from transformer_jax.inference.scoring import best_pairs, mean_scores

    if keep is not None and not 0 < keep <= 1:
        raise InputError(f"--keep is a fraction, above 0 and up to 1, not {keep:g}")
    if min_score is not None and not min_score < 0:
        raise InputError(f"--min-score is a log-probability, so it must be below 0, not {min_score:g}")
    sources, targets = read_aligned(source, target)
    with line_writer(output, source, target) as write:
        translator = loading.load(model)
        if keep is None and min_score is None:
            scored = translator.score(sources, targets, truncate=truncate, **vars(languages))
            write(as_json({"line": number, **json_fields(pair)}) for number, pair in enumerate(scored, start=1))
            return
        with progress_bar("Scoring", len(sources)) as update:
            means = mean_scores(translator, sources, targets, update, **vars(languages))
        kept = best_pairs(means, keep, min_score).tolist()
        write(
            as_json({"line": n + 1, "source": sources[n], "target": targets[n], "mean_score": means[n]}) for n in kept
        )
    lowest = f", down to a mean score of {means[kept].min():.2f}" if kept else ""
    log.info("Kept %d of %d pairs%s", len(kept), len(sources), lowest)


@with_option_groups
def attention(
    model: ModelPath,
    languages: LanguageOptions,
    sentence: Annotated[str, Argument(help="The source.")],
    output: Annotated[Path, Option("--output", "-o", help="A .png, .svg or .html file.")] = Path("attention.html"),
    target: Annotated[str | None, Option(help="A translation to use instead of the model's.")] = None,
    layer: Annotated[int | None, Option(help="Counted from 1. Default: the last layer.")] = None,
    head: Annotated[int | None, Option(help="Counted from 1. Default: the mean of all heads.")] = None,
    step: Step = None,
    source_prefix: SourcePrefix = None,
) -> None:
    """Draw a sentence's encoder, decoder and cross attention."""
    from transformer_jax.inference.attention_maps import FORMATS, attention_maps, render
    from transformer_jax.inference.load_model import load_bundle

    image_format = output.suffix.lower().lstrip(".")
    if image_format not in FORMATS:
        raise InputError(f"--output must end in .png, .svg or .html, not {output.name}")
    require_local(output, "--output")
    bundle = load_bundle(model, step, source_prefix=source_prefix)
    picture = render(attention_maps(bundle, sentence, target, **vars(languages)), image_format, layer, head)
    write_atomically(output, picture, follow_link=True)
    print(output)


def _print_scores(report: dict) -> None:
    for name, key in (("BLEU", "bleu"), ("chrF", "chrf")):
        interval = f" ± {report[f'{key}_interval']:.2f}" if f"{key}_interval" in report else ""
        p_value = f", p = {report[f'{key}_p_value']:.4f}" if f"{key}_p_value" in report else ""
        print(f"{name} {report[key]:.2f}{interval}{p_value} ({report[f'{key}_signature']})")
    for key in (key for key in report if key.startswith("rouge")):
        print(f"ROUGE-{key.removeprefix('rouge')} {report[key]:.2f}")
