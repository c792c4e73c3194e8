"""The commands that run a model on text: `translate`, `evaluate`, `score` and `attention`."""

import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from transformer_jax.cli.options import ModelOptions, ModelPath, SearchOptions, SourcePrefix, Step, with_option_groups
from transformer_jax.data.corpus import read_aligned
from transformer_jax.data.text import decode_lines, encode_lines, read_lines, through_compression
from transformer_jax.errors import InputError
from transformer_jax.files import staged, write_whole
from transformer_jax.inference.stream import chunks_as_they_come
from transformer_jax.progress import progress_bar

if TYPE_CHECKING:
    from transformer_jax.inference.translator import Translation, Translator

_CHUNK_LINES = 2048

Source = Annotated[Path, Option(help="The source sentences, one a line.")]
Output = Annotated[
    Path | None, Option("--output", "-o", help="Unset, standard output. It may end in .gz, .bz2 or .xz.")
]


@with_option_groups
def translate(
    model: ModelPath,
    loading: ModelOptions,
    search: SearchOptions,
    input: Annotated[Path | None, Option("--input", "-i", help="Unset, standard input. It may be compressed.")] = None,
    output: Output = None,
    n_best: Annotated[int | None, Option(help="Write JSON Lines with this many hypotheses and their scores.")] = None,
) -> None:
    """Write one line for each line read."""
    input = None if str(input) == "-" else input
    lines = read_lines(input) if input else decode_lines(sys.stdin.buffer, "standard input")
    # A file is read through first, for the bar's total and so that a bad line shows before the slow work.
    total = sum(1 for _ in read_lines(input)) if input and not (input.is_fifo() or input.is_char_device()) else None
    with _line_writer(output, input, search.prefixes, search.glossary) as write:
        shown = bool(output) or not sys.stdout.isatty()
        for first, chunk in _in_chunks(loading.load(model), lines, total, search, n_best or 1, shown):
            if n_best is None:
                write(found[0].text for found in chunk)
            else:
                write(_json({"line": n, "hypotheses": [*map(_entry, found)]}) for n, found in enumerate(chunk, first))


@with_option_groups
def evaluate(
    model: ModelPath,
    loading: ModelOptions,
    search: SearchOptions,
    source: Source,
    reference: Annotated[Path, Option(help="Their translations, which are scored as they are.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Keep the translations in this file.")] = None,
    tokenize: Annotated[
        str | None, Option(help="BLEU's: 13a, intl, zh, char or none. Unset, zh for Chinese, else 13a.")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore letter case.")] = False,
    confidence: Annotated[bool, Option("--confidence", help="Add 95% bootstrap intervals.")] = False,
    compare: Annotated[str | None, Option(help="A second model, to score and to test the difference against.")] = None,
) -> None:
    """Translate a file and score it with sacreBLEU."""
    from transformer_jax.inference import evaluation

    sources, references = read_aligned(source, reference)
    scoring: dict[str, Any] = {
        "tokenize": evaluation.choose_bleu_tokenizer(references, tokenize),
        "lowercase": lowercase,
    }
    translator = loading.load(model)
    rival = compare and dataclasses.replace(loading, ensemble=None, step=None).load(compare)

    def best_of(translator: "Translator") -> list[str]:
        return [found[0].text for _, chunk in _in_chunks(translator, sources, len(sources), search) for found in chunk]

    inputs = (source, reference, search.prefixes, search.glossary)
    with _line_writer(output, *inputs) if output else contextlib.nullcontext(list) as write:
        write(outputs := best_of(translator))
    report = evaluation.evaluate(outputs, references, confidence=confidence, **scoring)
    if rival:
        rival_outputs = best_of(rival)
        report["compared"] = evaluation.evaluate(rival_outputs, references, confidence=confidence, **scoring)
        report["compared"] |= evaluation.paired_p_values(outputs, rival_outputs, references, **scoring)
    if as_json:
        print(json.dumps(report | {"sentences": len(sources)}))
        return
    _print_scores(report)
    if rival:
        print(f"Compared with {compare}:")
        _print_scores(report["compared"])


@with_option_groups
def score(
    model: ModelPath,
    loading: ModelOptions,
    source: Source,
    target: Annotated[Path, Option(help="The translations to score, line by line.")],
    output: Output = None,
) -> None:
    """Write the log-probability of each given pair and of its tokens, as JSON Lines."""
    sources, targets = read_aligned(source, target)
    with _line_writer(output, source, target) as write:
        scored = loading.load(model).score(sources, targets)
        write(_json({"line": number, **_entry(pair)}) for number, pair in enumerate(scored, start=1))


def attention(
    model: ModelPath,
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
    bundle = load_bundle(model, step, source_prefix=source_prefix)
    write_whole(output, render(attention_maps(bundle, sentence, target), kind, layer, head))
    print(output)


def _in_chunks(
    translator: "Translator",
    lines: Iterable[str],
    total: int | None,
    search: SearchOptions,
    n_best: int = 1,
    shown: bool = True,
) -> Iterator[tuple[int, list[list["Translation"]]]]:
    """Each chunk's first line number and its translations. With no `total`, lines are answered as they come."""
    arguments, first = search.arguments(), 1
    translator.n_best([], n_best, **arguments)  # Refuses bad options before any input is waited for.
    pairs = zip(lines, itertools.repeat("")) if search.prefixes is None else _with_prefixes(lines, search.prefixes)
    with progress_bar("Translating", total, shown=shown) as update:
        for chunk in chunks_as_they_come(pairs, _CHUNK_LINES, patience=0.05 if total is None else None):
            sentences, prefixes = zip(*chunk, strict=True)
            prefixes = prefixes if search.prefixes else None  # type: ignore[assignment]
            yield (first, translator.n_best(sentences, n_best, prefixes=prefixes, first_line=first, **arguments))
            first += len(chunk)
            update(first - 1)


def _with_prefixes(lines: Iterable[str], path: Path) -> Iterator[tuple[str, str]]:
    for line, prefix in itertools.zip_longest(lines, read_lines(path)):
        if line is None or prefix is None:
            raise InputError(f"{path} must have one line for each line of the input")
        yield line, prefix


@contextlib.contextmanager
def _line_writer(path: Path | None, *inputs: Path | None) -> Iterator[Callable[[Iterable[str]], Any]]:
    """A file replaces the old one only once it is whole. Anything else gets each chunk at once."""
    if path and path.is_file() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"--output would replace an input, {path}")
    with contextlib.ExitStack() as stack:
        file: Any = sys.stdout.buffer
        if path and str(path) not in ("-", "/dev/stdout", "/dev/fd/1"):
            try:
                is_device = path.exists() and not path.is_file()
                file = stack.enter_context((path if is_device else stack.enter_context(staged(path))).open("wb"))
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}") from error
            file = stack.enter_context(through_compression(file, path, "wb"))
        yield lambda lines: (file.write(encode_lines(lines)), file.flush())


def _entry(translation: "Translation") -> dict:
    return dataclasses.asdict(translation) | {"log_probability": translation.log_probability}


def _json(record: dict) -> str:
    return json.dumps(record, ensure_ascii=False)


def _print_scores(report: dict) -> None:
    for name, key in (("BLEU", "bleu"), ("chrF", "chrf")):
        interval = f" ± {report[f'{key}_interval']:.2f}" if f"{key}_interval" in report else ""
        p_value = f", p = {report[f'{key}_p_value']:.4f}" if f"{key}_p_value" in report else ""
        print(f"{name} {report[key]:.2f}{interval}{p_value} ({report[f'{key}_signature']})")
